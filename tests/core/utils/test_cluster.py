"""Features, bag members and batch scoring on a real Dask cluster."""

import os
import signal

import numpy as np
import pytest

from fraud_core.errors import InputError
from fraud_core.features import batch
from fraud_core.models.catalog import ModelSpec
from fraud_core.store import Store
from fraud_core.train import Job, Trained, train
from fraud_core.utils import parallel
from tests.support.payments import generate_payments, prepare_frame

pytestmark = pytest.mark.integration
distributed = pytest.importorskip("distributed")


@pytest.fixture
def client():
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with (
        distributed.LocalCluster(host="127.0.0.1", **options) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


def compute_features_and_scores(directory, progress=lambda *_: None):
    prepared = prepare_frame(generate_payments(), directory)
    spec = ModelSpec(family="xgboost")
    job = Job(model=spec, prepared=prepared.ref, store=Store(directory / "models").url)
    return prepared.rows.features, Trained.open(train(job, progress)).probabilities


def test_a_cluster_that_loses_a_worker_gives_the_same_results(client, tmp_path, monkeypatch):
    monkeypatch.setattr(batch, "EVENTS_PER_PARTITION", 500)
    monkeypatch.setattr("fraud_core.models.bagging.BATCH_ROWS", 200)
    expected = compute_features_and_scores(tmp_path / "local")

    pids_to_kill = list(client.run(os.getpid).values())[:1]

    def kill_worker(fraction_done, message):
        while pids_to_kill:
            os.kill(pids_to_kill.pop(), signal.SIGKILL)

    monkeypatch.setenv("FRAUDFLOW_DASK", client.scheduler.address)
    try:
        results = compute_features_and_scores(tmp_path / "cluster", kill_worker)
        task_names = client.run_on_scheduler(
            lambda dask_scheduler: list(dask_scheduler.task_prefixes)
        )
    finally:
        parallel._get_cluster_executor.cache_clear()
    assert not pids_to_kill
    assert all(
        any(name in task_name for task_name in task_names)
        for name in ("run_partition", "boost", "log_odds")
    )
    for result, expected_result in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result, expected_result)


def test_an_address_that_is_no_scheduler_is_named(monkeypatch):
    monkeypatch.setenv("FRAUDFLOW_DASK", "nonsense://127.0.0.1")
    with pytest.raises(InputError, match="FRAUDFLOW_DASK"):
        list(parallel.map_in_parallel(abs, [1, 2]))
