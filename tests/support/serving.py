"""A small trained run for the tests of real-time scoring, and a Redis server."""

import contextlib
import shutil
import subprocess
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from fraud_core.data.column_types import ROW
from tests.support.payments import ROLES, generate_payments, prepare_frame, train_models_locally
from tests.support.stack import find_free_ports, wait_until

TEST_FROM = datetime(2026, 2, 20)
_TABLE = generate_payments()
REPORTS = _TABLE.filter(fraud=1).select(
    "payment", reported=pl.col("paid_at") + pl.duration(hours=pl.col("payment") % 90)
)
TABLE = _TABLE.drop("fraud")
PAST, LIVE = (
    TABLE.filter(pl.col("paid_at") < TEST_FROM),
    TABLE.filter(pl.col("paid_at") >= TEST_FROM),
)
PAST_REPORTS = REPORTS.filter(pl.col("reported") < TEST_FROM)


def to_events(frame):
    return frame.with_columns(pl.col(pl.Datetime).dt.to_string("%FT%T")).to_dicts()


EVENTS = to_events(LIVE)
LABELS = to_events(
    REPORTS.filter(pl.col("reported") >= TEST_FROM).select(id="payment", label=1, time="reported")
)


@dataclass
class ServedRun:
    """Models that were trained on TABLE and REPORTS. The reports file then has PAST_REPORTS."""

    directory: Path
    models: dict[str, Path]
    expected: dict[str, np.ndarray]  # The benchmark's probabilities for LIVE.

    @property
    def history(self):
        return str(self.directory / "past.parquet")


@pytest.fixture(scope="session")
def served_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("served")
    REPORTS.write_csv(directory / "reports.csv")
    options = ROLES | {"label": None, "reports": str(directory / "reports.csv")}
    options["core_features_only"] = True  # These include the label features.
    prepared = prepare_frame(TABLE, directory, **options)
    trained = train_models_locally(prepared, directory / "store", ["logistic", "xgboost"])
    PAST.write_parquet(directory / "past.parquet")
    PAST_REPORTS.write_csv(directory / "reports.csv")
    test = prepared.split.test
    order = np.argsort(prepared.frame[ROW].gather(test))
    return ServedRun(
        directory,
        {name: model.bundle_folder for name, model in trained.items()},
        {name: model.probabilities[test][order] for name, model in trained.items()},
    )


def assert_probabilities(results, expected):
    actual = [result["fraud_probability"] for result in results]
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-6)


class RedisServer:
    def __init__(self, directory):
        self._program = shutil.which("redis-server") or shutil.which("valkey-server")
        if not self._program:
            pytest.skip("neither redis-server nor valkey-server is installed")
        self._directory, self._port = directory, find_free_ports(1)[0]
        self.url = f"redis://:test-password@127.0.0.1:{self._port}/0"

    def start(self):
        options = {"port": self._port, "bind": "127.0.0.1", "dir": self._directory}
        options |= {"appendonly": "yes", "requirepass": "test-password"}
        arguments = [str(part) for name, value in options.items() for part in (f"--{name}", value)]
        self._process = subprocess.Popen([self._program, *arguments], stdout=subprocess.DEVNULL)
        wait_until(self._is_ready, 120, interval=0.02)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def _is_ready(self):
        import redis

        with contextlib.suppress(redis.ConnectionError), redis.from_url(self.url) as client:
            return client.ping()


@pytest.fixture
def redis_server(tmp_path):
    server = RedisServer(tmp_path)
    server.start()
    yield server
    server.kill()
