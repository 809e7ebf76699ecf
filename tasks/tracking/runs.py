"""MLflow's experiments and runs. Tasks run on any thread, so every call names its run."""

import contextlib
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import mlflow
from filelock import FileLock, Timeout
from mlflow import MlflowClient, MlflowException
from mlflow.entities import Metric, Param

from fraud_core.errors import InputError
from fraud_core.settings import get_settings
from tasks.tracking.client import create_retrying_client
from tasks.tracking.database import prepare_database
from tasks.tracking.locations import (
    get_experiment_artifacts_url,
    get_external_tracking_uri,
    get_mlflow_ui_url,
    get_tracking_uri,
    log_tracking_location,
)

MAX_PARAMETER_LENGTH = 6000


def get_mlflow_client() -> MlflowClient:
    """Return a client of the user's MLflow, else of the stack's server, else of its database.

    Its requests retry with backoff. From then on, MLflow resolves `models:/` URIs there too.
    """
    log_tracking_location()
    if not (get_external_tracking_uri() or get_settings().mlflow_server_url):
        prepare_database()
    mlflow.set_tracking_uri(uri := get_tracking_uri())
    return create_retrying_client(uri)


def ensure_experiment(name: str) -> str:
    """Return the id of the experiment `name`, creating it if it does not exist."""
    mlflow_client = get_mlflow_client()
    if not mlflow_client.get_experiment_by_name(name):
        try:
            mlflow_client.create_experiment(
                name,
                artifact_location=get_experiment_artifacts_url(name),
                tags={"mlflow.experimentKind": "custom_model_development"},
            )
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":  # Another run has just created it.
                raise
    experiment = mlflow_client.get_experiment_by_name(name)
    assert experiment is not None
    if experiment.lifecycle_stage != "active":
        raise InputError(
            f"The MLflow experiment {name} was deleted: restore it, or set another `name`"
        )
    return experiment.experiment_id


@contextlib.contextmanager
def open_run(
    experiment: str, name: str, parent: str | None = None, tags: Mapping[str, str] | None = None
) -> Iterator[str]:
    """Yield the id of a new run, which ends as finished or failed with the block."""
    mlflow_client = get_mlflow_client()
    all_tags = {**(tags or {}), **({"mlflow.parentRunId": parent} if parent else {})}
    run_id = mlflow_client.create_run(experiment, tags=all_tags, run_name=name).info.run_id
    status, lock_file = "FAILED", _get_lock_directory() / run_id
    with FileLock(lock_file):
        try:
            yield run_id
            status = "FINISHED"
        finally:
            mlflow_client.set_terminated(run_id, status)
            lock_file.unlink(missing_ok=True)


def end_stale_runs() -> None:
    """Mark as KILLED each open run of this home whose process has died."""
    for lock_file in _get_lock_directory().glob("*"):
        with contextlib.suppress(Timeout), FileLock(lock_file, timeout=0):
            with contextlib.suppress(MlflowException, InputError):  # Deleted, or on another server.
                if get_mlflow_client().get_run(lock_file.name).info.status == "RUNNING":
                    get_mlflow_client().set_terminated(lock_file.name, "KILLED")
            lock_file.unlink(missing_ok=True)


def _get_lock_directory() -> Path:
    """Return the directory with a lock file for each open run, held by the run's process."""
    return get_settings().cache_directory / "open_runs"


def log_values(
    run_id: str,
    *,
    params: Mapping[str, Any] | None = None,
    metrics: Mapping[str, float | None] | None = None,
    curves: Mapping[str, Sequence[float]] | None = None,
) -> None:
    """Log in one batch. `curves` have one value per step. Non-finite values are omitted."""
    series = {**{key: [value] for key, value in (metrics or {}).items()}, **(curves or {})}
    now = int(time.time() * 1000)
    get_mlflow_client().log_batch(
        run_id,
        params=[Param(key, text) for key, text in format_parameters(params or {}).items()],
        metrics=[
            Metric(key, float(value), now, step)
            for key, values in series.items()
            for step, value in enumerate(values)
            if value is not None and math.isfinite(value)
        ],
    )


def format_parameters(values: Mapping[str, Any]) -> dict[str, str]:
    """Return `values` as strings of at most MAX_PARAMETER_LENGTH characters, omitting None."""
    texts = {
        key: ", ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
        for key, value in values.items()
        if value is not None
    }
    return {key: text[:MAX_PARAMETER_LENGTH] for key, text in texts.items()}


def get_page_url(path: str, query: str = "") -> str | None:
    """Return the URL of a page of MLflow's UI, or None if no server is in use."""
    if not (url := get_mlflow_ui_url()):
        return None
    # Without the workflow type, MLflow opens in its layout for generative models.
    return f"{url}/#/{path}?workflowType=machine_learning{query}"
