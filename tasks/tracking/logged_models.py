"""A trained model in MLflow: its settings, its metrics, and a model that scores raw rows."""

import json
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mlflow.entities import Dataset as MlflowDataset
from mlflow.entities import DatasetInput, InputTag, LoggedModelOutput, Metric

from fraud_core.prepare import Prepared
from fraud_core.train import Trained
from fraud_core.utils.cache_keys import get_code_version
from tasks.tracking.model_format import save_mlflow_model
from tasks.tracking.runs import format_parameters, get_mlflow_client, log_values

DIGEST_LENGTH = 32  # MLflow keeps 36 characters at most.


def log_dataset(prepared: Prepared, run_id: str) -> None:
    """Name the data by the digest of all its bytes: MLflow's own digest reads 10,000 rows."""
    dataset = MlflowDataset(
        name=prepared.dataset.name,
        digest=prepared.digest[:DIGEST_LENGTH],
        source_type="local",
        source=json.dumps({"uri": prepared.dataset.source}),
    )
    context = InputTag("mlflow.data.context", "train and test")
    get_mlflow_client().log_inputs(run_id, [DatasetInput(dataset, [context])])
    log_values(run_id, params={"data_digest": prepared.digest, "code_version": get_code_version()})


def log_model(
    trained: Trained,
    run_id: str,
    metrics: Mapping[str, float] | None = None,
    copy_directory: Path | None = None,
) -> str:
    """Log a model with its settings, curves and `metrics` to a run, and return the model's id.

    `copy_directory` is a new directory that gets a copy of the MLflow model.
    """
    mlflow = get_mlflow_client()
    parameters = format_parameters(_collect_parameters(trained))
    log_values(run_id, params=parameters, curves=get_training_curves(trained))

    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = copy_directory or Path(temporary_directory) / "model"
        save_mlflow_model(trained.bundle_folder, directory)
        experiment = mlflow.get_run(run_id).info.experiment_id
        model = mlflow.create_logged_model(experiment, trained.name, run_id, params=parameters)
        mlflow.log_model_artifacts(model.model_id, str(directory))
    mlflow.log_outputs(run_id, [LoggedModelOutput(model.model_id, step=0)])
    now = int(time.time() * 1000)
    items = (metrics or {}).items()
    mlflow.log_batch(run_id, [Metric(k, v, now, 0, model_id=model.model_id) for k, v in items])
    mlflow.finalize_logged_model(model.model_id, "READY")
    return model.model_id


def get_training_curves(trained: Trained) -> dict[str, list[float]]:
    return {f"training/{name}": values for name, values in trained.curves.items()}


def _collect_parameters(trained: Trained) -> dict[str, Any]:
    return {
        "model": trained.name,
        "preset": trained.spec.preset,
        "calibration": trained.calibration.method,
        # The prefixes sort family-specific parameters below the common ones.
        **{f"settings.{name}": value for name, value in trained.settings.items()},
        **{f"tuned.{name}": value for name, value in trained.facts.items()},
    }
