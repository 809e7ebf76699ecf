"""Every environment variable that configures fraudflow."""

import contextlib
import os
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from fraud_core.utils.permissions import create_private_directory

DEBUG_VARIABLE = "FRAUDFLOW_DEBUG"
SYSTEM_ONE_BASE_VARIABLE = "FRAUDFLOW_SYSTEM_ONE_BASE"
TORCH_HELPER_VARIABLE = "FRAUDFLOW_TORCH_HELPER"
MLFLOW_DATABASE_VARIABLE = "FRAUDFLOW_MLFLOW_DATABASE"
PREFECT_DATABASE_VARIABLE = "FRAUDFLOW_PREFECT_DATABASE"
# The command-line parser reads and validates these two, as defaults of `fraudflow up`'s options.
MLFLOW_PORT_VARIABLE = "FRAUDFLOW_MLFLOW_PORT"
PREFECT_PORT_VARIABLE = "FRAUDFLOW_PREFECT_PORT"

_HOME_SUBDIRECTORIES = ("bad_days", "cache", "logs", "mlflow", "nightly", "prefect", "serving")


@dataclass(frozen=True, repr=False)  # URLs may contain credentials.
class Settings:
    """The environment at the time of `get_settings`. An empty variable counts as unset."""

    home_location: str
    data_location: str | None  # A directory with the user's copies of the FDB sets.
    lookup_location: str | None  # Replaces the directory of a saved model's lookup files.
    store_url: str | None
    artifacts_url: str | None
    dask_address: str | None
    mlflow_server_url: str | None  # Set by `fraudflow up`.
    mlflow_database_url: str | None
    prefect_database_url: str | None
    event_log_url: str | None
    api_token: str | None
    system_one_base: str | None
    uses_torch_helper: bool
    is_gpu_hidden: bool
    is_debug: bool
    # Defaults of the MLflow model. Saved MLflow models read these three, so their names are fixed.
    history: str | None
    no_history: bool
    allow_stale: bool

    @cached_property
    def home(self) -> Path:
        """The directory that holds all state, created with private permissions if possible.

        Every writer gets the path from here, so none can create it with the default mode.
        """
        directory = Path(self.home_location).expanduser().resolve()
        with contextlib.suppress(OSError):  # Scoring needs no writable home.
            create_private_directory(directory, _HOME_SUBDIRECTORIES)
        return directory

    @property
    def cache_directory(self) -> Path:
        return self.home / "cache"

    @property
    def log_directory(self) -> Path:
        return self.home / "logs"


def get_settings() -> Settings:
    """Read the environment. It is not cached: commands set variables after they start."""
    return Settings(
        home_location=_read_text("FRAUDFLOW_HOME") or "~/.fraudflow",
        data_location=_read_text("FRAUDFLOW_DATA"),
        lookup_location=_read_text("FRAUDFLOW_LOOKUPS"),
        store_url=_read_text("FRAUDFLOW_STORE"),
        artifacts_url=_read_text("FRAUDFLOW_ARTIFACTS"),
        dask_address=_read_text("FRAUDFLOW_DASK"),
        mlflow_server_url=_read_text("FRAUDFLOW_MLFLOW_URL"),
        mlflow_database_url=_read_text(MLFLOW_DATABASE_VARIABLE),
        prefect_database_url=_read_text(PREFECT_DATABASE_VARIABLE),
        event_log_url=_read_text("FRAUDFLOW_EVENT_LOG"),
        api_token=_read_text("FRAUDFLOW_API_TOKEN"),
        system_one_base=_read_text(SYSTEM_ONE_BASE_VARIABLE),
        uses_torch_helper=_read_flag(TORCH_HELPER_VARIABLE, default=sys.platform == "darwin"),
        is_gpu_hidden=os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"),
        is_debug=_read_flag(DEBUG_VARIABLE),
        history=_read_text("FRAUDFLOW_HISTORY"),
        no_history=_read_flag("FRAUDFLOW_NO_HISTORY"),
        allow_stale=_read_flag("FRAUDFLOW_ALLOW_STALE"),
    )


def _read_text(variable: str) -> str | None:
    return os.environ.get(variable) or None


def _read_flag(variable: str, default: bool = False) -> bool:
    text = _read_text(variable)
    return default if text is None else text.lower() in ("1", "true")
