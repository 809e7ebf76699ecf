"""Retraining runs, commands and faults against one real stack."""

import contextlib
import itertools
import json
import os
import resource
import sqlite3
import subprocess
import threading
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit
from zoneinfo import ZoneInfo

import psutil
import pytest

from fraud_core.data.describe import load_dataset
from fraud_core.nightly.audit_log import AuditLog
from fraud_core.nightly.night import run_night
from fraud_core.nightly.steward import steward_of
from fraud_core.utils.manifest import verify_manifest
from tasks.tracking.registry import MlflowRegistry
from tests.support.stack import PROGRAMS, Terminal, is_alive, run_test_stack, wait_until
from tests.support.streams import generate_payments, get_run_time, write_dataset

pytestmark = pytest.mark.integration

ROWS = generate_payments(24, per_day=300)
AS_OF = get_run_time(24).isoformat()
FINAL_STATES = ("COMPLETED", "FAILED", "CRASHED")
# The schedule is due once in four years. With no entities, no run compiles history features.
OPTIONS = {"schedule": "30 3 29 2 *", "time_zone": "UTC", "entities": None}
STAGES = (
    *("load_table", "validate_data", "build_features", "train_model", "evaluate_gate"),
    *("register_model", "promote_model", "log_results"),
)


def find_process(module, processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if module in process.cmdline():
                return process
    return None


def register_schedules(stack, *files):
    """Update the schedules as a new start of `fraudflow up` does, and return its output."""
    code = (
        "from deployments.stack.environment import configure_environment; configure_environment();"
        "from deployments.schedules import Path, register_nightly;"
        f"print(register_nightly([Path(file) for file in {files}]))"
    )
    result = stack.terminal.run("python", "-c", code)
    assert result.returncode == 0, result.stderr
    return result.stdout


def assert_stages_are_chained(stack, flow_run_id):
    """Each of STAGES is a task, with an edge from the one before."""

    def read_graph():
        graph = stack.read_task_graph(flow_run_id)
        return "log_results" in graph and graph

    edges = {
        (str(upstream).split()[0], downstream.split()[0])
        for downstream, upstreams in wait_until(read_graph, 120).items()
        for upstream in upstreams
    }
    assert edges >= set(itertools.pairwise(STAGES))


class DeployedModel:
    """The model `cards` on a running stack."""

    def __init__(self, stack, file):
        self.stack, self.file = stack, file
        self.state_directory = stack.home / "nightly" / "cards"
        self.orphaned_run_ids = []  # Runs whose worker was killed.
        self._edit_numbers = itertools.count()

    @property
    def log(self):
        return AuditLog(self.state_directory)

    @property
    def aliases(self):
        aliases = self.stack.mlflow.get_registered_model("cards").aliases
        return {alias: str(version) for alias, version in aliases.items()}

    def make_next_run_win(self, **options):
        """An edited dataset file trains an equal model, and here a tie is promoted."""
        edit = {"licence": f"Edit {next(self._edit_numbers)}", "max_champion_age": "0d"}
        write_dataset(self.file.parent, ROWS, **OPTIONS, **edit, **options)

    def start_run(self):
        return self.stack.start_run("retrain/nightly", data=str(self.file), as_of=AS_OF, threads=1)

    def get_version_directory(self, version):
        uri = self.stack.mlflow.get_model_version_download_uri("cards", version)
        return Path(unquote(urlsplit(uri).path))

    def assert_intact(self):
        """The champion loads and scores, and every registered version is complete."""
        import mlflow.pyfunc

        for version in self.stack.mlflow.search_model_versions("name = 'cards'"):
            directory = self.get_version_directory(version.version)
            verify_manifest(next(directory.rglob("bundle.json")).parent)
        model = mlflow.pyfunc.load_model(str(self.get_version_directory(self.aliases["champion"])))
        rows = ROWS.tail(200)
        scores = model.predict(rows.drop("fraud").to_pandas())["fraud_probability"].to_numpy()
        is_fraud = rows["fraud"].to_numpy() == 1
        assert scores[is_fraud].mean() > 3 * scores[~is_fraud].mean()

    def suspend_trainer(self):
        """Wait until a run trains, and return its suspended training process."""
        processes = self.stack.up.list_process_tree
        trainer = wait_until(lambda: find_process("fraud_core.process", processes()))
        trainer.suspend()
        return trainer

    def wait_for_new_backup(self, flow, backups):
        """Return whether `flow` has registered its winner. If not, it has died."""
        while is_alive(flow) and self.list_backups() <= backups:
            time.sleep(0.01)
        return is_alive(flow)

    def list_backups(self):
        return set(self.state_directory.glob("spares/*/"))

    def count_log_revisions(self):
        experiment = self.stack.mlflow.get_experiment_by_name("cards nightly state")
        return len(self.stack.mlflow.search_runs([experiment.experiment_id])[0].data.params)

    @contextlib.contextmanager
    def block_local_log(self):
        """Block a run between its entry in the shared log and the alias: opening a FIFO waits."""
        file = self.log.file
        saved_file = file.rename(file.with_suffix(".saved"))
        os.mkfifo(file)
        try:
            yield
        finally:
            saved_file.replace(file)


@pytest.fixture(scope="module")
def cards(tmp_path_factory):
    directory = tmp_path_factory.mktemp("nightly")
    file = write_dataset(directory / "data", ROWS, **OPTIONS)
    with run_test_stack(directory, "--nightly", file) as stack:
        options = ("--as-of", AS_OF, "--out", "out", "--models", "logistic", "--threads", "1")
        result = stack.run_fraudflow("retrain", file, *options)
        assert result.returncode == 0, result.stderr
        assert f"Champion: {stack.mlflow_url}/#/models/cards/versions/1?" in result.stdout
        yield (model := DeployedModel(stack, file))
        # Checked last, so that the heartbeat timeout elapses during the other tests.
        for run_id in model.orphaned_run_ids:
            stack.wait_for_state(run_id, *FINAL_STATES)


@pytest.fixture
def webhook():
    """A mock webhook's URL, and the bodies that were posted to it."""
    bodies = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(self.rfile.read(int(self.headers["Content-Length"])).decode())
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}/", bodies
        server.shutdown()


def create_failure_notification(stack, url):
    """Create the block and the automation that the manual describes."""
    block_type = stack.call_api("GET", "/block_types/slug/custom-webhook")["id"]
    query = {"block_schemas": {"block_type_id": {"any_": [block_type]}}}
    schema = stack.call_api("POST", "/block_schemas/filter", query)[0]["id"]
    block = {"name": "alerts", "block_type_id": block_type, "block_schema_id": schema}
    block["data"] = {"name": "alerts", "url": url, "json_data": {"text": "{{body}}"}}
    action = {"type": "send-notification", "body": "{{ flow_run.state.message }}"}
    action["block_document_id"] = stack.call_api("POST", "/block_documents/", block)["id"]
    trigger = {"type": "event", "posture": "Reactive", "threshold": 1}
    trigger["expect"] = ["prefect.flow-run.Failed", "prefect.flow-run.Crashed"]
    trigger["match_related"] = {"prefect.resource.role": "flow", "prefect.resource.name": "retrain"}
    automation = {"name": "alerts", "trigger": trigger, "actions": [action]}
    stack.call_api("POST", "/automations/", automation)


def test_the_first_run_registers_a_champion_with_its_card(cards):
    stack = cards.stack
    record = json.loads((stack.directory / "out" / "decision.json").read_text())
    version = stack.mlflow.get_model_version("cards", "1")
    run = stack.mlflow.get_run(version.run_id)

    assert record["promoted"] is True and "beats chance" in record["reason"]
    assert "beats chance" in version.description and "fraudflow retrain" in version.description
    assert run.data.metrics["challenger/auroc"] == record["gate"]["challenger"]["auroc"]["value"]
    assert (run.info.run_name, run.info.status) == (f"{record['day']} promoted", "FINISHED")
    cards.assert_intact()
    flow_runs = stack.call_api("POST", "/flow_runs/filter", {"sort": "START_TIME_ASC"})
    assert_stages_are_chained(stack, next(r["id"] for r in flow_runs if not r["deployment_id"]))


def test_a_worker_with_another_home_waits_for_a_run_and_continues_its_log(
    cards, monkeypatch, caplog
):
    stack, expected_champion = cards.stack, str(int(cards.aliases["champion"]) + 1)
    monkeypatch.setenv("FRAUDFLOW_MLFLOW_URL", stack.mlflow_url)
    caplog.set_level("INFO", "fraud_core")
    cards.make_next_run_win()
    run_id, trainer = cards.start_run(), cards.suspend_trainer()

    def run_in_other_home():
        with steward_of(registry := MlflowRegistry("cards")) as manager:
            registry.end_stale_runs()
            return run_night(load_dataset(cards.file, as_of=AS_OF), manager)

    with ThreadPoolExecutor() as pool:
        future = pool.submit(run_in_other_home)
        wait_until(lambda: "Waiting for another retrain" in caplog.text or future.done())
        trainer.resume()
        record = future.result()

    stack.wait_for_state(run_id, "COMPLETED")
    assert record.champion == cards.aliases["champion"] == expected_champion
    assert "No new data has matured" in record.reason
    status = stack.run_fraudflow("status")
    assert status.returncode == 0 and record.reason in status.stdout
    assert_stages_are_chained(stack, run_id)


def test_a_run_survives_killed_servers_in_training_and_in_promotion(cards):
    stack, before, backups = cards.stack, cards.aliases["champion"], cards.list_backups()
    cards.make_next_run_win()
    run_id, trainer = cards.start_run(), cards.suspend_trainer()
    flow = trainer.parent()

    def kill_servers(suspended):
        servers = [stack.get_process(name) for name in ("mlflow", "prefect")]
        for server in servers:
            server.kill()
        suspended.resume()
        wait_until(lambda: not any(map(is_alive, servers)))

    kill_servers(trainer)
    assert cards.wait_for_new_backup(flow, backups)
    flow.suspend()
    stack.wait_until_healthy()
    kill_servers(flow)
    stack.wait_until_healthy()

    stack.wait_for_state(run_id, "COMPLETED")
    assert cards.aliases["champion"] == cards.log.champion == str(int(before) + 1)
    cards.assert_intact()


def test_the_next_run_recovers_from_a_killed_flow_or_worker(cards):
    stack, before = cards.stack, cards.aliases["champion"]
    cards.make_next_run_win()
    run_id, trainer = cards.start_run(), cards.suspend_trainer()
    trainer.parent().kill()
    trainer.resume()
    wait_until(lambda: not is_alive(trainer))
    stack.wait_for_state(run_id, *FINAL_STATES)
    assert cards.aliases["champion"] == before
    cards.make_next_run_win()

    cards.orphaned_run_ids.append(cards.start_run())
    trainer, revision_count = cards.suspend_trainer(), cards.count_log_revisions()
    flow = trainer.parent()
    with cards.block_local_log():
        trainer.resume()
        wait_until(lambda: cards.count_log_revisions() > revision_count)
        stack.get_process("cpu-worker").kill()
        with contextlib.suppress(psutil.NoSuchProcess):
            flow.kill()
    assert cards.aliases["champion"] == before
    cards.assert_intact()

    state = stack.wait_for_state(cards.start_run(), "COMPLETED")["state"]
    assert "No new data" in state["message"]
    assert cards.aliases["champion"] == cards.log.champion == str(int(before) + 1)
    experiment = stack.mlflow.get_experiment_by_name("cards nightly").experiment_id
    assert not stack.mlflow.search_runs([experiment], "attributes.status = 'RUNNING'")


def test_a_full_disk_fails_a_run_and_the_next_reuses_its_work(cards):
    stack, before = cards.stack, cards.aliases["champion"]
    cards.make_next_run_win(promotion="manual")
    retrain = [PROGRAMS / "fraudflow", "retrain", cards.file, "--as-of", AS_OF]
    terminal = {"env": stack.terminal.env, "text": True, "cwd": stack.directory}

    with subprocess.Popen(retrain, stderr=subprocess.PIPE, **terminal) as process:
        # The training process starts with no limit on its files; only its parent then gets one.
        wait_until(
            lambda: find_process("fraud_core.process", psutil.Process(process.pid).children())
        )
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (1_000, 1_000))
        message = process.communicate()[1]

    assert process.returncode == 1 and "File too large" in message and "Traceback" not in message
    assert cards.aliases == {"champion": before}
    cards.assert_intact()
    assert "reused from an earlier run" in stack.run_fraudflow(*retrain[1:]).stdout
    assert cards.aliases == {"champion": before, "challenger": str(int(before) + 1)}


def test_promotions_from_two_homes_at_once_then_a_rollback_to_an_altered_version(cards):
    stack = cards.stack
    if not cards.log.pending_version:
        cards.make_next_run_win(promotion="manual")
        stack.wait_for_state(cards.start_run(), "COMPLETED")
    before, pending = cards.aliases["champion"], cards.aliases["challenger"]

    other = Terminal(stack.directory / "other", {"FRAUDFLOW_MLFLOW_URL": stack.mlflow_url})

    with ThreadPoolExecutor() as pool:
        results = pool.map(lambda t: t.run_fraudflow("promote", "cards"), [stack.terminal, other])

    assert sorted(result.returncode for result in results) == [0, 1]
    assert cards.aliases == {"champion": pending}

    next(cards.get_version_directory(before).rglob("*.safetensors")).write_bytes(b"altered")
    (cards.get_version_directory(before) / "MLmodel").unlink()
    rollback = stack.run_fraudflow("rollback", "cards", "--reason", "Too many alerts")

    assert "restoring its files" in rollback.stdout and cards.aliases == {"champion": before}
    cards.assert_intact()
    run_id = stack.mlflow.get_model_version("cards", pending).run_id
    logged_page = stack.mlflow.download_artifacts(run_id, "nightly.html", str(other.directory))
    for page in (Path(logged_page), cards.state_directory / "nightly.html"):
        assert f"Version {before} is the champion" in page.read_text()
        assert "Reason: Too many alerts" in page.read_text()


def test_set_policy_promotes_a_version_with_the_new_threshold(cards):
    options = ("--threshold", "0.25", "--review-cost", "none", "--reason", "Committee")

    result = cards.stack.run_fraudflow("set-policy", "cards", *options)

    assert "with threshold 0.25 (was unset)" in result.stdout, result.stderr
    version = cards.stack.mlflow.get_model_version("cards", cards.aliases["champion"])
    assert version.version == cards.log.champion and "Committee" in version.description
    cards.assert_intact()


def test_a_backdated_run_and_another_table_are_not_logged(cards):
    stack, before = cards.stack, cards.log.file.read_bytes()
    options = tomllib.loads(cards.file.read_text()) | {
        "source": str(cards.file.parent / "rows.parquet")
    }
    backdated = stack.start_run("retrain/nightly", data=options, as_of=get_run_time(22).isoformat())
    other_file = write_dataset(stack.directory / "us", generate_payments(24, per_day=300, seed=1))

    assert (
        "before the latest run" in stack.wait_for_state(backdated, "COMPLETED")["state"]["message"]
    )
    other = stack.run_fraudflow("retrain", other_file, "--as-of", AS_OF, "--out", "refused")

    assert other.returncode == 1 and "its own `name`" in other.stderr
    assert (
        json.loads((stack.directory / "refused" / "decision.json").read_text())["promoted"] is False
    )
    assert cards.log.file.read_bytes() == before


def test_missed_runs_make_one_run_and_a_stopped_feed_fails_it_and_notifies(cards, webhook):
    stack, (webhook_url, notifications) = cards.stack, webhook
    create_failure_notification(stack, webhook_url)
    deployment = stack.call_api("GET", "/deployments/name/retrain/nightly")
    assert [s["parameters"] for s in deployment["schedules"]] == [{"data": str(cards.file)}]

    def create_missed_run(days_ago):
        due = (datetime.now(UTC) - timedelta(days_ago)).isoformat()
        state = {"type": "SCHEDULED", "state_details": {"scheduled_time": due}}
        body = {"parameters": {"data": str(cards.file)}, "state": state}
        run = stack.call_api("POST", f"/deployments/{deployment['id']}/create_flow_run", body)["id"]
        database = sqlite3.connect(stack.home / "prefect" / "prefect.db", timeout=60)
        with contextlib.closing(database), database:  # Only Prefect's scheduler can set this flag.
            database.execute("UPDATE flow_run SET auto_scheduled = 1 WHERE id = ?", [run])
        return run

    stack.call_api("PATCH", "/work_pools/cpu", {"is_paused": True})
    missed = [create_missed_run(days_ago) for days_ago in (3, 2, 0)]
    assert "cards retrains next" in register_schedules(stack)
    stack.call_api("PATCH", "/work_pools/cpu", {"is_paused": False})

    assert "no rows came" in stack.wait_for_state(missed[-1], "FAILED")["state"]["message"]
    ids = {"id": {"any_": missed}}
    assert stack.call_api("POST", "/flow_runs/count", {"flow_runs": ids}) == 1
    # After sleep there is no new start, so a late run must see for itself that it is not needed.
    assert stack.wait_for_state(create_missed_run(1), "COMPLETED")["state_name"] == "Skipped"
    status = stack.run_fraudflow("status")
    assert status.returncode == 1 and "found bad data" in status.stdout
    assert "no rows came" in stack.run_fraudflow("accept", "cards").stdout
    # A run that an earlier test killed may be reported too.
    assert wait_until(lambda: any("no rows came" in text for text in notifications), 120)


def test_cron_starts_a_run_of_each_dataset_in_its_zone(cards):
    stack, zone = cards.stack, "Asia/Kathmandu"
    hour = datetime.now(ZoneInfo(zone)).hour
    options = {"schedule": f"* {hour},{(hour + 1) % 24} * * *", "time_zone": zone}
    names = ("shops", "phones")
    files = [
        str(write_dataset(stack.directory / n, ROWS.head(50), name=n, **options)) for n in names
    ]
    path = "/deployments/name/retrain/nightly"
    deployment = stack.call_api("GET", path)
    paused = f"/deployments/{deployment['id']}/schedules/{deployment['schedules'][0]['id']}"
    stack.call_api("PATCH", paused, {"active": False})

    register_schedules(stack, *files)

    def find_first_run(file):
        runs = stack.call_api("POST", "/flow_runs/filter", {"sort": "EXPECTED_START_TIME_ASC"})
        return next((run for run in runs if run["parameters"].get("data") == file), None)

    runs = [wait_until(partial(find_first_run, file), 120) for file in files]
    for name, run in zip(names, runs, strict=True):
        assert "Too few frauds" in stack.wait_for_state(run["id"], "COMPLETED")["state"]["message"]
        record = AuditLog(stack.home / "nightly" / name).runs[0]
        assert record.created_at >= datetime.fromisoformat(run["expected_start_time"])
    deployment = stack.call_api("GET", path)
    assert [s["slug"] for s in deployment["schedules"] if not s["active"]] == ["cards"]
    assert deployment["parameters"] == {"data": files[0]}
