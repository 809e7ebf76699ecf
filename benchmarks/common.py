"""Shared benchmark utilities: the real datasets, a temporary store, timers and Markdown tables."""

import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from deployments.stack.servers import is_healthy
from deployments.stack.services import Service
from fraud_core.config.dataset import DatasetConfig
from fraud_core.data.describe import load_dataset
from fraud_core.evaluation.estimate import Estimate
from fraud_core.models.catalog import ModelSpec
from fraud_core.prepare import Prepared
from fraud_core.settings import get_settings
from fraud_core.store import Store
from fraud_core.train import Job, Trained, train

EXAMPLES = Path(__file__).parents[1] / "examples"


def get_data_directory() -> Path:
    if not (directory := get_settings().data_location):
        sys.exit("Set FRAUDFLOW_DATA to the directory with the benchmark data: see docs/figures.md")
    return Path(directory).resolve()


def run_baseline(script: str, *arguments: str) -> dict:
    """Run a published recipe from the `tools` directory beside the data; return its last line."""
    command = [sys.executable, str(get_data_directory().parent / "tools" / script), *arguments]
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return json.loads(output.splitlines()[-1])


def load_article_dataset() -> DatasetConfig:
    """The article's own rows and account split, with no look-ahead column."""
    return load_dataset(
        str(get_data_directory() / "ato" / "article_rows.parquet"),
        label="fraud",
        time="timestamp",
        time_unit="d",
        entities=("account_id",),
        amount="txn_amount",
        train_column="is_train",
    )


def load_handbook_dataset() -> DatasetConfig:
    source = get_data_directory() / "handbook" / "transactions.parquet"
    return load_dataset(str(EXAMPLES / "handbook.toml"), source=str(source))


@contextmanager
def create_temporary_store() -> Iterator[Store]:
    """An empty store, so that nothing timed is reused."""
    with tempfile.TemporaryDirectory() as directory:
        yield Store(directory)


def train_locally(model: str, prepared: Prepared, store: Store, seed: int = 0) -> Trained:
    spec, threads = ModelSpec.parse(model), os.cpu_count() or 1
    job = Job(model=spec, prepared=prepared.ref, seed=seed, threads=threads, store=store.url)
    return Trained.open(train(job))


@contextmanager
def serve_model(model: Path, **settings: str) -> Iterator[str]:
    """Run `mlflow models serve` on a free loopback port, and yield the URL to post rows to."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        host, port = listener.getsockname()
    arguments = ["mlflow", "models", "serve", "-m", str(model), "--env-manager", "local"]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # To find uvicorn.
    address = ["--host", host, "--port", str(port)]
    with Service("model-server", [*arguments, *address], {"PATH": path, **settings}) as server:
        server.wait_until(lambda: is_healthy(f"http://{host}:{port}/ping"))
        yield f"http://{host}:{port}/invocations"


def measure_seconds(function: Callable[[], object]) -> float:
    started = time.perf_counter()
    function()
    return time.perf_counter() - started


def format_median_ms(function: Callable[[Any], object], items: Sequence[Any]) -> str:
    times = [measure_seconds(lambda item=item: function(item)) for item in items]
    return f"{1000 * statistics.median(times):.1f} ms"


def format_difference(difference: Estimate) -> str:
    """Format a paired difference and its interval. A star marks one that excludes zero."""
    star = " *" if difference.low > 0 or difference.high < 0 else ""
    return f"{difference.value:+.3f} ({difference.low:+.3f} to {difference.high:+.3f}){star}"


def write_dataset_file(file: Path, options: dict[str, Any]) -> Path:
    lines = (
        f"{key} = {json.dumps(value)}\n" for key, value in options.items() if value is not None
    )
    file.write_text("".join(lines))
    return file


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    for values in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, values)) + " |")
