"""Store keys that change with their inputs, the library's source and its dependencies."""

import functools
import json
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from fraud_core.utils.manifest import (
    compute_file_sha256,
    compute_sha256,
)

_RESULT_LIBRARIES = (
    *("numpy", "scipy", "numba", "polars", "scikit-learn", "xgboost", "xgboost-cpu"),
    *("torch", "transformers", "peft", "tensorflow", "keras"),
)


def compute_cache_key(kind: str, *inputs: object) -> str:
    """Return a store key that changes with any of the JSON-able inputs, and with the code."""
    text = json.dumps([get_code_version(), *inputs], sort_keys=True, default=str)
    return f"{kind}/{compute_sha256(text.encode())[:32]}"


@functools.cache
def get_code_version() -> str:
    """Return a digest of the library's source and of the versions of what it computes with."""
    package = Path(__file__).parents[1]
    sources = sorted(path for suffix in ("py", "toml") for path in package.rglob(f"[!.]*.{suffix}"))
    parts = [*map(compute_file_sha256, sources), *map(_get_library_version, _RESULT_LIBRARIES)]
    return compute_sha256(" ".join(parts).encode())[:12]


def _get_library_version(name: str) -> str:
    try:
        # Without the build label, so that torch 2.13.0+cpu can hand jobs to a CUDA build of 2.13.0.
        return version(name).partition("+")[0]
    except PackageNotFoundError:
        return "absent"
