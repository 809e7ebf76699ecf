"""A large table through two small Dask workers, one of which is killed midway."""

import argparse
import os
import signal
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import psutil
from distributed import Client, LocalCluster

from benchmarks.common import create_temporary_store, print_table, train_locally
from benchmarks.scale import generate_takeovers, run_in_subprocess
from fraud_core.config.dataset import DatasetConfig
from fraud_core.prepare import Prepared, prepare


def measure_training(dataset: DatasetConfig, address: str) -> tuple[np.ndarray, float, float]:
    """Return the probabilities, the seconds, and the GB of the table with its features."""
    os.environ["FRAUDFLOW_DASK"] = address
    with create_temporary_store() as store:
        started = time.perf_counter()
        prepared = Prepared.open(prepare(dataset, store))
        probabilities = train_locally("xgboost", prepared, store).probabilities
        size = prepared.frame.estimated_size() + prepared.rows.features.nbytes
        return probabilities, time.perf_counter() - started, size / 1e9


class WorkerMonitor(threading.Thread):
    """Records the workers' peak memory, and kills one as soon as it is boosting."""

    def __init__(self, client: Client) -> None:
        super().__init__()
        self._client, self.done = client, threading.Event()
        self.peak, self.killed_count = 0, 0

    def run(self) -> None:
        while not self.done.wait(0.2):
            children = psutil.Process().children(recursive=True)
            workers = self._client.run(os.getpid, on_error="ignore").values()
            sizes = [child.memory_info().rss for child in children if child.pid in workers]
            self.peak = max(self.peak, *sizes, 0)
            if not self.killed_count and "boost" in str(self._client.processing()):
                os.kill(next(iter(workers)), signal.SIGKILL)
                self.killed_count += 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--million-rows", type=int, default=20)
    parser.add_argument("--worker-gb", type=float, default=1)
    arguments = parser.parse_args()
    options = {"n_workers": 2, "threads_per_worker": 1, "memory_limit": arguments.worker_gb * 1e9}
    with tempfile.TemporaryDirectory() as directory:
        file = Path(directory, "rows.parquet")
        dataset = run_in_subprocess(generate_takeovers, 2 * arguments.million_rows, file)
        expected, local_seconds, size = run_in_subprocess(measure_training, dataset, "")
        with (
            LocalCluster(host="127.0.0.1", dashboard_address=None, **options) as cluster,
            Client(cluster) as client,
        ):
            (monitor := WorkerMonitor(client)).start()
            try:
                probabilities, seconds, _ = run_in_subprocess(
                    measure_training, dataset, cluster.scheduler_address
                )
            finally:
                monitor.done.set()
                monitor.join()
    lines = {
        "Table and features": f"{size:.1f} GB",
        "A worker's limit": f"{arguments.worker_gb:.1f} GB",
        "A worker's peak": f"{monitor.peak / 1e9:.2f} GB",
        "Workers killed": monitor.killed_count,
        "Time with no cluster": f"{local_seconds:.0f} s",
        "Time on the cluster": f"{seconds:.0f} s",
        "Same probabilities, to the bit": np.array_equal(probabilities, expected, equal_nan=True),
    }
    print_table([f"{len(expected):,} rows, features and `xgboost`", "Result"], list(lines.items()))


if __name__ == "__main__":
    main()
