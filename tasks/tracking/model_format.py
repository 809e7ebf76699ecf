"""A saved model as an MLflow model, which holds its scoring code and no pickle."""

import functools
import io
import warnings
import zipfile
from pathlib import Path

import mlflow.pyfunc
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema

import fraud_core
from fraud_core.models.bundle import BundleMetadata
from fraud_core.score import PROBABILITY
from tasks.tracking.model_requirements import list_requirements

CODE_ARCHIVE = "fraud_core.zip"  # `mlflow_model.py` looks for it beside itself.
# There is no input schema, on purpose. MLflow would refuse nullable integers, categories, and
# either dates or their text, and its errors quote the rows. The scorer checks the columns itself.
SIGNATURE = ModelSignature(
    outputs=Schema([ColSpec("double", PROBABILITY)]),
    params=ParamSchema(
        [ParamSpec("explain", "boolean", False), ParamSpec("remember", "boolean", True)]
    ),
)


def save_mlflow_model(bundle_directory: Path, destination: Path) -> None:
    """Write the MLflow model of a saved model into a new directory."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*input example")  # An example would be a raw row.
        mlflow.pyfunc.save_model(
            str(destination),
            python_model=str(Path(__file__).with_name("mlflow_model.py")),
            artifacts={"bundle": str(bundle_directory)},
            signature=SIGNATURE,
            model_config={"history": "", "no_history": False, "allow_stale": False},
            metadata={"inputs": _describe_inputs(BundleMetadata.load(bundle_directory))},
            pip_requirements=list_requirements(bundle_directory),
        )
    # Not `code_paths`: MLflow would put that copy ahead of an installed fraudflow for the whole
    # process, and upload its files one by one.
    (destination / CODE_ARCHIVE).write_bytes(_build_code_archive())


def _describe_inputs(metadata: BundleMetadata) -> dict[str, str]:
    """Return the type of each raw column that a row to score must have."""
    dataset, schema = metadata.dataset, metadata.table_schema
    time = None if schema.time_columns else dataset.time
    required = {*metadata.plan.columns, time, metadata.policy.amount, dataset.currency}
    raw_types = schema.select(filter(None, required - {dataset.declined})).raw_column_types
    inputs = dict(zip(schema.time_columns, ("date", "time of day", "time zone"), strict=False))
    return inputs | {name: str(column_type) for name, column_type in raw_types.items()}


@functools.cache
def _build_code_archive() -> bytes:
    package, content = Path(fraud_core.__file__).parent, io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for path in sorted([*package.rglob("[!.]*.py"), *package.rglob("[!.]*.toml")]):
            archive.write(path, path.relative_to(package.parent))
    return content.getvalue()
