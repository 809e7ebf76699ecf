"""`fraudflow up`, driven as a user drives it."""

import json
import re
import socket
import stat

import httpx
import pytest

from tests.support.plain_table import write_plain_dataset
from tests.support.stack import Terminal, find_free_ports, wait_until

pytestmark = pytest.mark.integration


def test_pools_and_deployments_are_registered(stack):
    assert {pool["name"] for pool in stack.call_api("POST", "/work_pools/filter")} == {"cpu", "gpu"}
    for name in ("benchmark/quick", "benchmark/full", "retrain/nightly", "score/batch"):
        assert stack.call_api("GET", f"/deployments/name/{name}")["work_pool_name"] == "cpu"


def test_the_prefect_command_runs_a_deployment_into_mlflow(stack, watched_run):
    assert "Recommended" in stack.read_run_log(watched_run)
    assert "Recommended" in stack.up.output
    experiment = stack.mlflow.get_experiment_by_name("watched").experiment_id
    runs = stack.mlflow.search_runs([experiment], order_by=["start_time"])
    assert [run.data.params.get("model") for run in runs] == [None, "logistic", "xgboost"]
    assert {run.info.status for run in runs} == {"FINISHED"}
    assert runs[0].data.tags["prefect_run"].endswith(watched_run)


def test_each_stage_is_a_task_with_edges_to_its_inputs(stack, watched_run):
    features = "build_features watched"
    expected = {
        "load_table watched": set(),
        "split_table watched": {"load_table watched"},
        features: {"load_table watched", "split_table watched"},
        "train_model logistic": {features},
        "train_xgboost_bag xgboost": {features},
        "evaluate_models": {features, "train_model logistic", "train_xgboost_bag xgboost"},
        "log_results": {"evaluate_models", "open_experiment"},
    }
    # The server records task runs asynchronously.
    wait_until(lambda: expected.keys() <= stack.read_task_graph(watched_run).keys(), timeout=60)
    graph = stack.read_task_graph(watched_run)
    assert {name: graph[name] for name in expected} == expected


def test_a_dataset_that_fails_stops_no_other(stack, watched_run):
    (broken := stack.directory / "broken.toml").write_text('source = "absent.csv"\nlabel = "fraud"')
    files = [str(broken), write_plain_dataset(stack.directory, "valid")]
    out = stack.directory / "several"

    run_id = stack.start_run("benchmark/quick", datasets=files, models=["logistic"], out=str(out))

    assert re.match(
        "broken: .*absent.csv", stack.wait_for_state(run_id, "FAILED")["state"]["message"]
    )
    assert [path.name for path in out.iterdir()] == ["valid"]


def test_the_command_uses_the_stack_and_new_data_gets_no_stale_result(stack):
    outputs = []
    for seed in (1, 2):
        dataset = write_plain_dataset(stack.directory, "changing", seed)
        outputs.append(stack.run_fraudflow("benchmark", dataset, "--models", "logistic").stdout)

    assert all("logistic: trained" in output for output in outputs)
    assert f"Report: {stack.mlflow_url}/" in outputs[1]
    runs = stack.mlflow.search_runs([stack.mlflow.get_experiment_by_name("changing").experiment_id])
    assert len({run.data.params["data_digest"] for run in runs}) == 2


def test_a_web_page_cannot_start_a_run(stack):
    deployment = stack.call_api("GET", "/deployments/name/benchmark/full")["id"]
    url = f"{stack.prefect_url}/api/deployments/{deployment}/create_flow_run"
    origin_header = {"Origin": "https://shop.example"}
    cached_credentials = tuple(stack.secret.split(":"))

    assert httpx.post(url, content="{}", headers=origin_header).status_code in (401, 403)
    assert (
        httpx.post(url, content="{}", headers=origin_header, auth=cached_credentials).status_code
        == 403
    )
    new_experiment = f"{stack.mlflow_url}/api/2.0/mlflow/experiments/create"
    assert httpx.post(new_experiment, json={"name": "x"}, headers=origin_header).status_code == 403
    deployment_filter = {"deployments": {"id": {"any_": [deployment]}}}
    assert stack.call_api("POST", "/flow_runs/count", deployment_filter) == 0


def test_everything_listens_on_loopback_with_telemetry_off(stack):
    services = [stack.get_process(name) for name in ("prefect", "mlflow", "cpu-worker")]
    processes = [*services, *services[1].children()]
    sockets = [connection for process in processes for connection in process.net_connections()]

    assert {connection.laddr.ip for connection in sockets} == {"127.0.0.1"}
    assert {service.environ()["DO_NOT_TRACK"] for service in services} == {"1"}


def test_only_the_owner_can_read_the_secret(stack, watched_run):
    password = stack.secret.partition(":")[2]
    files = [path for path in stack.directory.rglob("*") if path.is_file()]
    secret_files = {path for path in files if password.encode() in path.read_bytes()}

    assert {path.name for path in secret_files} == {".env", "stack.env", "secret"}
    assert {stat.S_IMODE(path.stat().st_mode) for path in secret_files} == {0o600}
    assert password not in json.dumps(stack.read_flow_run(watched_run))


def test_a_busy_port_gets_one_line(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        ports = ("--prefect-port", *find_free_ports(1), "--mlflow-port", port)
        result = Terminal(tmp_path).run_fraudflow("up", *ports)

    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert f"Port {port}" in line
    assert "--mlflow-port" in line
