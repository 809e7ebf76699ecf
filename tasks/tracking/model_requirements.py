"""The libraries that a saved model needs in order to score."""

from importlib.metadata import version
from pathlib import Path

from fraud_core.models.bundle import METADATA_FILE, BundleMetadata

# For every model: MLflow's loader and server, reading rows and a history, and the features.
_COMMON_LIBRARIES = (
    *("mlflow-skinny", "adbc-driver-postgresql", "aiohttp", "fastexcel", "fsspec", "numba"),
    *("numpy", "pandas", "polars", "pyarrow", "pydantic", "safetensors", "scipy", "sqlalchemy"),
)
# The GRU trains on TensorFlow and logistic regression on scikit-learn, but both score on NumPy.
_LIBRARIES_BY_FAMILY = {
    "tab_transformer": ("torch",),
    "ft_transformer": ("torch",),
    "system_one": ("huggingface-hub", "peft", "torch", "transformers"),
}


def list_requirements(bundle_directory: Path) -> list[str]:
    """Return pip requirements for a model and its base models, at the installed versions."""
    libraries, requirements = set(_COMMON_LIBRARIES), set()
    for path in bundle_directory.rglob(METADATA_FILE):
        metadata = BundleMetadata.load(path.parent)
        libraries.update(_LIBRARIES_BY_FAMILY.get(metadata.spec.family, ()))
        if metadata.plugin:
            requirements.add(metadata.plugin)
        if metadata.spec.family == "xgboost":
            requirements.update(_list_xgboost_requirements())
    # Without a build label such as +cpu, which no package index accepts.
    pinned = (f"{name}=={version(name).partition('+')[0]}" for name in libraries)
    return sorted({*pinned, *requirements})


def _list_xgboost_requirements() -> list[str]:
    """On Linux, the package `xgboost` brings about 500 MB of CUDA libraries."""
    from xgboost import __version__

    return [
        f'xgboost-cpu=={__version__}; sys_platform == "linux"',
        f'xgboost=={__version__}; sys_platform != "linux"',
    ]
