"""The same flows on PostgreSQL and S3, with workers that share no directory."""

import contextlib
import json
import shutil
from types import SimpleNamespace
from urllib.parse import urlsplit

import psutil
import psycopg2
import pytest

from tests.support.plain_table import write_plain_table
from tests.support.servers import run_postgresql, run_s3_server
from tests.support.stack import Terminal, run_test_stack, wait_until

pytestmark = pytest.mark.integration

BUCKET = "fraud"
MODELS = ["xgboost", "system_one"]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, tiny_checkpoint):
    """Servers and two workers, each with its own home, after one benchmark."""
    root = tmp_path_factory.mktemp("cluster")
    with contextlib.ExitStack() as cleanup:
        s3, aws = cleanup.enter_context(run_s3_server(root / "s3", BUCKET))
        databases = cleanup.enter_context(run_postgresql("prefect", "mlflow"))
        settings = {
            "FRAUDFLOW_PREFECT_DATABASE": databases[0],
            "FRAUDFLOW_MLFLOW_DATABASE": databases[1],
            "FRAUDFLOW_STORE": f"s3://{BUCKET}/store",
            "FRAUDFLOW_ARTIFACTS": f"s3://{BUCKET}/artifacts",
        }
        stack = cleanup.enter_context(
            run_test_stack(root / "servers", "--no-workers", env=aws | settings)
        )
        workers = {}
        for pool in ("cpu", "gpu"):
            base = {"FRAUDFLOW_SYSTEM_ONE_BASE": str(tiny_checkpoint)}
            terminal = Terminal(root / pool, aws | base)
            shutil.copy(stack.directory / ".env", terminal.directory)
            workers[pool] = cleanup.enter_context(
                terminal.run_in_background("worker", "--pool", pool)
            )
        wait_until(lambda: stack.call_api("POST", "/work_pools/gpu/workers/filter"))

        s3.upload_file(str(write_plain_table(root / "cards.csv")), BUCKET, "data/cards.csv")
        dataset = {"name": "cards", "source": f"s3://{BUCKET}/data/cards.csv", "label": "fraud"}
        run_id = stack.start_run("benchmark/quick", datasets=[dataset], models=MODELS)
        stack.wait_for_state(run_id, "COMPLETED")
        yield SimpleNamespace(
            root=root,
            s3=s3,
            aws=aws,
            databases=databases,
            stack=stack,
            workers=workers,
            run_id=run_id,
        )


def test_each_worker_trains_its_model_and_no_state_is_local(cluster):
    assert "xgboost: trained" in cluster.workers["cpu"].output
    assert "system_one: trained" in cluster.workers["gpu"].output
    for machine in ("servers", "cpu", "gpu"):
        home = cluster.root / machine / "home"
        assert not [*home.rglob("*.db"), *home.glob("cache/store"), *home.glob("mlflow/*")]


def test_a_third_machine_scores_with_a_logged_model(cluster):
    mlflow = cluster.stack.mlflow
    experiment = mlflow.get_experiment_by_name("cards").experiment_id
    models = {model.name: model for model in mlflow.search_logged_models([experiment])}
    assert set(models) == set(MODELS)
    assert models["xgboost"].artifact_location.startswith(f"s3://{BUCKET}/artifacts/")

    scores = cluster.root / "scores.csv"
    arguments = (models["xgboost"].model_uri, cluster.root / "cards.csv", "--out", scores)
    result = cluster.stack.run_fraudflow("score", *arguments)

    assert result.returncode == 0, result.stderr
    assert "fraud_probability" in scores.read_text()


def test_no_secret_is_in_a_log_a_database_the_bucket_or_a_command_line(cluster):
    contents = {str(path): path.read_bytes() for path in cluster.root.rglob("*.log")}
    for entry in cluster.s3.list_objects_v2(Bucket=BUCKET)["Contents"]:
        contents[entry["Key"]] = cluster.s3.get_object(Bucket=BUCKET, Key=entry["Key"])[
            "Body"
        ].read()
    for url in cluster.databases:
        with contextlib.closing(psycopg2.connect(url)) as database, database.cursor() as cursor:
            cursor.execute("SELECT tablename FROM pg_tables WHERE schemaname = 'public'")
            for (table,) in cursor.fetchall():
                cursor.execute(f'TABLE "{table}"')
                contents[table] = json.dumps(cursor.fetchall(), default=str).encode()
    for process in cluster.stack.up.list_process_tree():
        with contextlib.suppress(psutil.NoSuchProcess):
            contents[f"process {process.pid}"] = " ".join(process.cmdline()).encode()
    secrets = [
        cluster.aws["AWS_SECRET_ACCESS_KEY"],
        urlsplit(cluster.databases[0]).password,
        cluster.stack.secret.partition(":")[2],
    ]

    assert cluster.run_id.encode() in contents["flow_run"]
    assert any(b"mlflow server" in text for name, text in contents.items() if "process" in name)
    assert b"xgboost" in contents["params"]
    assert not [name for name, text in contents.items() for s in secrets if s.encode() in text]
