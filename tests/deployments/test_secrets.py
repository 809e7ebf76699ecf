"""A source URL with secrets, followed through a real stack into everything that it stores."""

import contextlib
import functools
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from tests.support.streams import generate_payments, get_run_time, write_dataset

pytestmark = pytest.mark.integration

SECRET = "hunter2"


@contextlib.contextmanager
def serve_directory(directory):
    handler = functools.partial(SimpleHTTPRequestHandler, directory=directory)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://{SECRET}@127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_a_source_urls_secrets_reach_no_file_database_or_terminal(stack, tmp_path):
    data_directory, output_directory = tmp_path / "data", tmp_path / "output"
    options = ("--models", "logistic", "--as-of", get_run_time(24).isoformat())
    with serve_directory(data_directory) as site:
        source = f"{site}/rows.parquet?sig={SECRET}"
        file = write_dataset(
            data_directory, generate_payments(24, per_day=300), source=source, name="signed"
        )
        results = [
            stack.run_fraudflow(command, file, *options, "--out", output_directory)
            for command in ("benchmark", "retrain")
        ]
        (data_directory / "rows.parquet").unlink()
        failed_run = stack.wait_for_state(
            stack.start_run("benchmark/quick", datasets=[str(file)]), "FAILED"
        )

    outputs = [result.stdout + result.stderr for result in results]
    assert [result.returncode for result in results] == [0, 0], outputs
    assert "rows.parquet" in failed_run["state"]["message"]
    assert SECRET not in "".join([*outputs, stack.up.output])
    paths = [*stack.home.rglob("*"), *output_directory.rglob("*")]
    files = [path for path in paths if path.is_file()]
    expected_names = {"bundle.json", "MLmodel", "mlflow.db", "prefect.db", "decisions.jsonl"}
    assert expected_names <= {path.name for path in files}
    assert not [path for path in files if SECRET.encode() in path.read_bytes()]
