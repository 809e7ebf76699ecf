"""Retries of downloads and of MLflow requests, against servers that fail for a while."""

import contextlib
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from mlflow.entities import LoggedModelOutput

from fraud_core.errors import InputError, TransientError
from tasks import retries
from tasks.tracking.client import create_retrying_client
from tests.support.plain_table import write_plain_table
from tests.support.stack import find_free_ports, wait_until

pytestmark = pytest.mark.integration


@contextlib.contextmanager
def serve_http(respond):
    """Yield the URL of a server that calls `respond(method, path, body)` for (status, content)."""

    class Handler(BaseHTTPRequestHandler):
        def handle_request(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, content = respond(self.command, self.path, body)
            self.send_response(status)
            self.send_header("Content-Length", str(len(content)))
            self.send_header("ETag", '"1"')
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(content)

        do_GET = do_HEAD = do_POST = do_PATCH = do_DELETE = handle_request

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_a_download_that_fails_twice_is_retried_and_bad_input_is_not(stack, tmp_path):
    table, download_counts = write_plain_table(tmp_path / "rows.csv").read_bytes(), Counter()

    def respond(method, path, body):
        download_counts[path] += method == "GET"
        if path != "/flaky.csv":
            return 404, b""
        return (503, b"") if method == "GET" and download_counts[path] <= 2 else (200, table)

    with serve_http(respond) as url:
        sources = (f"{url}/flaky.csv", f"{url}/absent.csv")
        result = stack.run_fraudflow("benchmark", *sources, "--label=fraud", "--models=logistic")

    def read_run_counts():
        filters = {"task_runs": {"name": {"any_": ["load_table flaky", "load_table absent"]}}}
        runs = stack.call_api("POST", "/task_runs/filter", filters)
        counts = {run["name"]: run["run_count"] for run in runs if run["end_time"]}
        return len(counts) == 2 and counts

    assert "logistic: trained" in result.stdout, result.stdout + result.stderr
    assert result.stderr.startswith("Error: absent: ")
    assert wait_until(read_run_counts, 60) == {"load_table flaky": 3, "load_table absent": 1}


@pytest.fixture
def no_delays(monkeypatch):
    monkeypatch.setattr(retries, "CALL_RETRY_DELAYS_SECONDS", [0, 0, 0])


def test_a_lost_response_from_mlflow_creates_nothing_twice(stack, no_delays):
    request_counts = Counter()

    def forward_and_lose_first_response(method, path, body):
        headers = {"Content-Type": "application/json"}
        response = httpx.request(method, stack.mlflow_url + path, content=body, headers=headers)
        request_counts[method, path] += 1
        is_lost = request_counts[method, path] == 1
        return (502, b"") if is_lost else (response.status_code, response.content)

    experiment = stack.mlflow.create_experiment("lost responses")
    with serve_http(forward_and_lose_first_response) as url:
        client = create_retrying_client(url)
        run_id = client.create_run(experiment, tags={"team": "risk"}).info.run_id
        model = client.create_logged_model(experiment, "model", run_id)
        client.log_outputs(run_id, [LoggedModelOutput(model.model_id, step=0)])
        client.create_registered_model("lost")
        client.create_model_version("lost", model.model_uri, run_id, model_id=model.model_id)
        versions = stack.mlflow.search_model_versions("name = 'lost'")
        client.delete_registered_model("lost")

    (run,) = stack.mlflow.search_runs([experiment], run_view_type=3)  # Deleted runs too.
    assert (run.info.run_id, run.data.tags["team"]) == (run_id, "risk")
    assert len(run.outputs.model_outputs) == len(versions) == 1
    assert len(stack.mlflow.search_logged_models([experiment])) == 1


@pytest.mark.parametrize(
    ("status", "error_type", "request_count"),
    [*((status, TransientError, 4) for status in (429, 500, 502, 503, 504)), (401, InputError, 1)],
)
def test_only_a_transient_mlflow_error_is_retried(no_delays, status, error_type, request_count):
    paths = []
    with serve_http(lambda method, path, body: paths.append(path) or (status, b"")) as url:
        client = create_retrying_client(url)
        with pytest.raises(error_type, match=url):
            client.get_run("1")
    assert sum("runs/get" in path for path in paths) == request_count


def test_an_unreachable_mlflow_is_a_transient_error(no_delays):
    (port,) = find_free_ports(1)
    with pytest.raises(TransientError, match="unavailable"):
        create_retrying_client(f"http://127.0.0.1:{port}").get_run("1")
