"""One model's versions in MLflow's registry, and its retraining runs as MLflow runs."""

import hashlib
import logging
import tempfile
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from mlflow import MlflowException
from mlflow.entities.model_registry import ModelVersion
from mlflow.store.artifact.artifact_repo import ArtifactRepository
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from fraud_core.errors import FraudflowError, InputError
from fraud_core.nightly.registry import Alias
from fraud_core.nightly.steward import refresh_replica
from fraud_core.utils.manifest import MANIFEST_FILE, compute_file_sha256
from tasks.tracking.client import call_mlflow
from tasks.tracking.error_codes import NOT_FOUND, suppress_error_codes
from tasks.tracking.runs import ensure_experiment, get_mlflow_client, get_page_url
from tasks.tracking.shared_state import MlflowSharedState

if TYPE_CHECKING:
    from fraud_core.prepare import Prepared
    from fraud_core.train import Trained

logger = logging.getLogger(__name__)

BUNDLE_TAG = "fraudflow.bundle_sha256"  # Only the versions that retraining registered have it.
EXPERIMENT_SUFFIX = " nightly"


class MlflowRegistry:
    """A `Registry`. The caller of a method that writes holds the model's lock."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.shared_state = self._lock = MlflowSharedState(name)
        self._client = get_mlflow_client()

    @cached_property
    def experiment_id(self) -> str:
        return ensure_experiment(self.name + EXPERIMENT_SUFFIX)

    @cached_property
    def run_id(self) -> str:
        """The MLflow run of this retraining run, created when there is something to log."""
        return self._client.create_run(self.experiment_id, run_name="unfinished run").info.run_id

    def end_stale_runs(self) -> None:
        """End the MLflow runs of killed processes, and delete their incomplete models."""
        if not self._client.get_experiment_by_name(self.name + EXPERIMENT_SUFFIX):
            return
        for run in self._client.search_runs([self.experiment_id], "attributes.status = 'RUNNING'"):
            for model in self._client.search_logged_models(
                [self.experiment_id], f"source_run_id = '{run.info.run_id}'"
            ):
                if model.status != "READY":
                    repository = get_artifact_repository(model.artifact_location)
                    self._call_artifact_store(repository.delete_artifacts)
                    self._client.delete_logged_model(model.model_id)
            self._client.set_terminated(run.info.run_id, "KILLED")

    def is_registered(self) -> bool:
        with suppress_error_codes(NOT_FOUND, "INVALID_PARAMETER_VALUE"):
            return self._client.get_registered_model(self.name) is not None
        return False

    def get_alias_version(self, alias: Alias) -> str | None:
        version = self._get_aliases().get(alias)
        return None if version is None else str(version)

    def set_alias(self, alias: Alias, version: str | None) -> None:
        self._lock.require_lock()
        if version is None:
            self._client.delete_registered_model_alias(self.name, alias)
        else:
            self._get_version(version)
            self._client.set_registered_model_alias(self.name, alias, version)

    def register_version(self, trained: "Trained", prepared: "Prepared", reason: str) -> str:
        # Commands that only move an alias should not wait for these imports.
        from fraud_core.compare import compare
        from fraud_core.report.model_cards import render_model_card
        from tasks.tracking.logged_models import log_dataset, log_model

        digest = compute_file_sha256(trained.bundle_folder / MANIFEST_FILE)
        if version := self._find_version(digest):
            return version
        card = render_model_card(compare(prepared, [trained], []), trained.name, reason, "retrain")
        log_dataset(prepared, self.run_id)
        return self._create_version(log_model(trained, self.run_id), self.run_id, digest, card)

    def register_copy(self, bundle_directory: Path, original: str, description: str) -> str:
        from fraud_core.models.bundle import BundleMetadata
        from fraud_core.report.formatting import escape_markdown
        from tasks.tracking.model_format import save_mlflow_model

        digest = compute_file_sha256(bundle_directory / MANIFEST_FILE)
        if version := self._find_version(digest):
            return version
        # If this process dies, `end_stale_runs` finds the incomplete model by this run.
        run_name = f"policy change of version {original}"
        run_id = self._client.create_run(self.experiment_id, run_name=run_name).info.run_id
        with tempfile.TemporaryDirectory() as temporary_directory:
            save_mlflow_model(bundle_directory, directory := Path(temporary_directory, "model"))
            name = BundleMetadata.load(bundle_directory).spec.name
            model_id = self._client.create_logged_model(self.experiment_id, name, run_id).model_id
            self._client.log_model_artifacts(model_id, str(directory))
        self._client.finalize_logged_model(model_id, "READY")
        card = f"{escape_markdown(description)} The model card is that of version {original}."
        version = self._create_version(model_id, run_id, digest, card)
        self._client.set_terminated(run_id)
        return version

    def get_version_url(self, version: str) -> str | None:
        return get_page_url(f"models/{quote(self.name, safe='')}/versions/{version}")

    def get_fingerprint(self, version: str) -> str:
        return hashlib.sha256(str(self._get_version(version).source).encode()).hexdigest()[:32]

    def download_version(self, version: str, destination: Path) -> None:
        repository = self._get_repository(version)
        self._call_artifact_store(
            lambda: (
                repository.list_artifacts("")
                and repository.download_artifacts("", str(destination))
            )
        )
        # MLflow leaves this among a version's own files when it loads them from a local disk.
        (destination / "registered_model_meta").unlink(missing_ok=True)

    def restore_version(self, version: str, directory: Path) -> None:
        repository = self._get_repository(version)
        self._call_artifact_store(repository.delete_artifacts)
        self._call_artifact_store(lambda: repository.log_artifacts(str(directory)))

    def list_unaliased_versions(self) -> list[str]:
        aliased = set(map(str, self._get_aliases().values()))
        registered = (str(v.version) for v in self._list_versions() if BUNDLE_TAG in v.tags)
        return sorted(set(registered) - aliased, key=int)

    def delete_version(self, version: str) -> None:
        repository = self._get_repository(version)
        self._client.delete_model_version(self.name, version)
        self._call_artifact_store(repository.delete_artifacts)

    def _find_version(self, digest: str) -> str | None:
        versions = (v for v in self._list_versions() if v.tags.get(BUNDLE_TAG) == digest)
        return next((str(version.version) for version in versions), None)

    def _create_version(self, model_id: str, run_id: str, digest: str, description: str) -> str:
        self._lock.require_lock()
        with suppress_error_codes("RESOURCE_ALREADY_EXISTS"):
            self._client.create_registered_model(self.name)
        # The files are complete by now, and this one call creates the version with its tag.
        version = self._client.create_model_version(
            self.name,
            f"models:/{model_id}",
            run_id,
            tags={BUNDLE_TAG: digest},
            description=description,
            model_id=model_id,
        )
        return str(version.version)

    def _get_aliases(self) -> dict[str, str]:
        with suppress_error_codes(NOT_FOUND):
            return self._client.get_registered_model(self.name).aliases
        return {}

    def _get_version(self, version: str) -> ModelVersion:
        if version.isdecimal():
            with suppress_error_codes(NOT_FOUND):
                return self._client.get_model_version(self.name, version)
        raise InputError(f"{self.name} has no version {version}: MLflow's Models page lists them")

    def _list_versions(self) -> list[ModelVersion]:
        return self._client.search_model_versions(f"name = '{self.name}'")

    def _get_repository(self, version: str) -> ArtifactRepository:
        self._get_version(version)
        location = self._client.get_model_version_download_uri(self.name, version)
        return get_artifact_repository(location)

    def _call_artifact_store(self, request: Callable[[], object]) -> None:
        call_mlflow(request, self._client.tracking_uri)


def refresh_model_state(name: str) -> None:
    """Copy the audit log and the quarantined dates of the model `name` from MLflow to the home.

    A failure is only a warning: the home's copy stays in use, and may be outdated.
    """
    try:
        refresh_replica(MlflowRegistry(name))
    except (FraudflowError, OSError, MlflowException) as error:
        logger.warning(f"Cannot update this home's audit log of {name}: {error}")
