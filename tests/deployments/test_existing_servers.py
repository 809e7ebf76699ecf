"""The commands and deployments on Prefect and MLflow servers that fraudflow did not start."""

import pytest

from tests.support.plain_table import write_plain_dataset
from tests.support.stack import Terminal, is_alive, run_test_stack
from tests.support.streams import generate_payments, get_run_time, write_dataset

pytestmark = pytest.mark.integration

# As docs/scoring.md shows it.
LOAD_CHAMPION = """
import mlflow, pandas
rows = pandas.read_parquet("data/rows.parquet").tail(5)
model = mlflow.pyfunc.load_model("models:/external@champion", model_config={"no_history": True})
print(len(model.predict(rows)), *model.predict(rows, params={"explain": True}).columns)
"""


def create_foreign_deployment(servers, flow_name, name):
    flow_id = servers.call_api("POST", "/flows/", {"name": flow_name})["id"]
    deployment = {"name": name, "flow_id": flow_id, "entrypoint": "etl.py:main"}
    return f"/deployments/{servers.call_api('POST', '/deployments/', deployment)['id']}"


def find_secrets(servers, directory, *texts):
    """Return the files under `directory` or on the servers, and the `texts`, with a password."""
    passwords = (servers.mlflow_password, servers.secret.partition(":")[2])
    files = [path for root in (directory, servers.directory) for path in root.rglob("*")]
    contents = {path: path.read_bytes() for path in files if path.is_file()}
    contents |= {text: text.encode() for text in texts}
    return [name for name, data in contents.items() if any(p.encode() in data for p in passwords)]


def test_deploy_refuses_to_replace_another_projects_deployment(existing_servers, tmp_path):
    path = create_foreign_deployment(existing_servers, "benchmark", "full")
    before = existing_servers.call_api("POST", "/deployments/filter")

    result = existing_servers.create_terminal(tmp_path).run_fraudflow("deploy")

    after = existing_servers.call_api("POST", "/deployments/filter")
    existing_servers.call_api("DELETE", path)
    assert result.returncode == 1
    assert "benchmark/full that is not fraudflow's" in result.stderr
    assert after == before


def test_a_plain_worker_runs_a_deployment_into_the_existing_mlflow(existing_servers, tmp_path):
    servers = existing_servers
    foreign_path = create_foreign_deployment(servers, "train", "recommender")
    foreign = servers.call_api("GET", foreign_path)
    result = servers.create_terminal(tmp_path).run_fraudflow("deploy", "--cpu-pool", "fraud")
    assert result.returncode == 0, result.stderr
    # The worker has only the credentials: the deployment supplies MLflow's URL.
    with servers.run_worker(tmp_path / "worker", "fraud", {"MLFLOW_TRACKING_URI": ""}):
        dataset = write_plain_dataset(tmp_path, "deployed")
        run_id = servers.start_run("benchmark/quick", datasets=[dataset], models=["logistic"])
        servers.wait_for_state(run_id, "COMPLETED")

    assert servers.mlflow_url in result.stdout
    assert servers.prefect_url in result.stdout
    assert servers.call_api("GET", foreign_path) == foreign
    assert servers.call_api("GET", "/deployments/name/retrain/nightly")["schedules"] == []
    experiment = servers.mlflow.get_experiment_by_name("deployed")
    parent, _ = servers.mlflow.search_runs([experiment.experiment_id], order_by=["start_time"])
    assert parent.data.tags["prefect_run"].endswith(run_id)
    assert list((servers.directory / "mlflow").rglob("report.html"))
    assert not list(tmp_path.rglob("mlflow.db"))
    assert not find_secrets(servers, tmp_path, result.stdout)


def test_with_only_mlflow_set_the_champion_loads_from_it(existing_servers, tmp_path):
    terminal = Terminal(tmp_path, existing_servers.mlflow_env)
    file = write_dataset(tmp_path / "data", generate_payments(24, per_day=300), name="external")
    as_of = get_run_time(24).isoformat()

    result = terminal.run_fraudflow("retrain", file, "--models", "logistic", "--as-of", as_of)
    loaded = terminal.run("python", "-c", LOAD_CHAMPION)

    assert result.returncode == 0, result.stderr
    assert f"MLflow: {existing_servers.mlflow_url} (from" in result.stdout
    assert "Prefect: a temporary server" in result.stdout
    assert loaded.stdout.startswith("5 fraud_probability decision"), loaded.stderr
    assert not list(tmp_path.rglob("mlflow.db"))
    assert not find_secrets(existing_servers, tmp_path, result.stdout)


@pytest.mark.parametrize("variable", ["PREFECT_API_AUTH_STRING", "MLFLOW_TRACKING_PASSWORD"])
def test_a_wrong_password_gets_one_line_before_training(existing_servers, tmp_path, variable):
    terminal = existing_servers.create_terminal(tmp_path, {variable: "me:hunter2"})

    result = terminal.run_fraudflow("benchmark", write_plain_dataset(tmp_path, "refused"))

    (line,) = result.stderr.splitlines()
    assert variable in line
    assert "hunter2" not in result.stdout + line
    assert "trained" not in result.stdout
    assert "Retrying" not in result.stdout


def test_with_only_prefect_set_up_starts_the_rest_and_stops_mid_run(existing_servers, tmp_path):
    with run_test_stack(tmp_path, "--demo", env=existing_servers.prefect_env) as stack:
        stack.up.wait_for_output("ato-small: training")
        processes = stack.up.list_process_tree()
        commands = [" ".join(p.cmdline()) for p in processes[0].children()]

    assert any("mlflow server" in command for command in commands)
    assert not any("prefect server" in command for command in commands)
    assert stack.up.popen.returncode == 0
    assert not list(filter(is_alive, processes))
    assert not (tmp_path / ".env").exists()
    assert "Traceback" not in stack.up.output
    assert not find_secrets(existing_servers, tmp_path)
