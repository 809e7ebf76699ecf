"""Resolution of a model's path or `models:/` URI to a local directory."""

import contextlib
import math
import re
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from fraud_core.errors import classify_remote_error
from fraud_core.serving.model_source import ModelDirectory, ModelSource

if TYPE_CHECKING:
    from mlflow import MlflowClient

STATE_REFRESH_SECONDS = 60


@dataclass
class RegisteredModel:
    """A `models:/` URI. MLflow, which is slow to import, is loaded on first use."""

    uri: str
    _refreshed_at: float = field(default=-math.inf, init=False, compare=False)

    def get_revision(self) -> str:
        """Return the URI with the version number that its alias points to now."""
        self._refresh_quarantine()
        if not (match := re.fullmatch(r"models:/([^/@]+)@(.+)", self.uri)):
            return self.uri
        with self._translate_errors(self.uri):
            version = self._client.get_model_version_by_alias(*match.groups()).version
        return f"models:/{match[1]}/{version}"

    @contextlib.contextmanager
    def fetch_model(self, revision: str) -> Iterator[tuple[Path, str]]:
        from mlflow.artifacts import download_artifacts

        from fraud_core.nightly.backups import find_backup
        from tasks.tracking.client import call_mlflow
        from tasks.tracking.registry import MlflowRegistry

        tracking_uri = self._client.tracking_uri
        with tempfile.TemporaryDirectory() as temporary_directory:
            with self._translate_errors(revision):
                # Scoring must not wait for the next nightly run to repair the registry's files.
                match = re.fullmatch(r"models:/([^/@]+)/(\d+)", revision)
                backup = match and find_backup(MlflowRegistry(match[1]), match[2])
                directory = backup or call_mlflow(
                    lambda: download_artifacts(revision, dst_path=temporary_directory), tracking_uri
                )
            yield Path(directory), revision

    def _refresh_quarantine(self) -> None:
        """Copy the quarantined dates to this home: retraining may run on another machine."""
        from tasks.tracking.registry import refresh_model_state

        match = re.fullmatch(r"models:/([^/@]+)[/@].+", self.uri)
        if match and time.monotonic() - self._refreshed_at >= STATE_REFRESH_SECONDS:
            self._refreshed_at = time.monotonic()
            refresh_model_state(match[1])

    @cached_property
    def _client(self) -> "MlflowClient":
        from tasks.tracking.runs import get_mlflow_client

        return get_mlflow_client()

    @staticmethod
    @contextlib.contextmanager
    def _translate_errors(uri: str) -> Iterator[None]:
        from mlflow import MlflowException

        try:
            yield
        except MlflowException as error:
            cause = error.message.splitlines()[0].rstrip(".")
            raise classify_remote_error(error)(
                f"{uri} cannot be fetched ({cause}): `fraudflow status` lists the champions"
            ) from None


def create_model_source(model: str) -> ModelSource:
    is_registered = model.startswith("models:/")
    return RegisteredModel(model) if is_registered else ModelDirectory(Path(model).expanduser())


def fetch_model(model: str) -> contextlib.AbstractContextManager[tuple[Path, str | None]]:
    """Yield the model's directory, and its URI by version number if it is registered."""
    source = create_model_source(model)
    # The alias is read once, so that a promotion cannot separate the files from their version.
    return source.fetch_model(source.get_revision())
