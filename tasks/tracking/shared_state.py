"""A model's lock, audit log and profiles in MLflow, where workers with separate homes share them.

They are in the experiment "NAME nightly state". Its one run has the files as artifacts, and each
revision of the log as a parameter, because MLflow lets a parameter be set only once.
"""

import tempfile
from pathlib import Path, PurePosixPath

from mlflow import MlflowException

from fraud_core.errors import TransientError
from fraud_core.nightly.audit_log import get_state_directory
from tasks.tracking.error_codes import NOT_FOUND, suppress_error_codes
from tasks.tracking.lease import Lease
from tasks.tracking.runs import ensure_experiment, get_mlflow_client

EXPERIMENT_SUFFIX = " nightly state"
_RUN_TAG = "fraudflow.state_run_id"
_REVISION_PREFIX = "revision."


class MlflowSharedState:
    """A `SharedState`. Only `try_lock` and the holder of the lock create anything in MLflow."""

    def __init__(self, name: str) -> None:
        self._name, self._client = name, get_mlflow_client()
        self._lease: Lease | None = None
        self._experiment_id: str | None = None
        self._run_id: str | None = None

    def try_lock(self) -> bool:
        if not self._lease:
            self._experiment_id = ensure_experiment(self._name + EXPERIMENT_SUFFIX)
            token_file = get_state_directory(self._name) / "lock-token"
            self._lease = Lease(self._client, self._experiment_id, token_file)
        return self._lease.try_acquire()

    def release_lock(self) -> None:
        lease, self._lease = self._lease, None
        if lease:
            lease.release()

    def require_lock(self) -> None:
        """Raise TransientError if the lock has expired, and another worker has taken it over."""
        if self._lease:
            self._lease.require_held()

    def list_revisions(self) -> list[str]:
        self._run_id = None
        experiment = self._client.get_experiment_by_name(self._name + EXPERIMENT_SUFFIX)
        if not experiment or _RUN_TAG not in experiment.tags:
            return []
        with suppress_error_codes(NOT_FOUND):
            run = self._client.get_run(experiment.tags[_RUN_TAG])
            if run.info.lifecycle_stage == "active":  # Otherwise the replicas restore the log.
                self._run_id, parameters = run.info.run_id, run.data.params
                return [parameters[k] for k in sorted(parameters) if k.startswith(_REVISION_PREFIX)]
        return []

    def commit_revision(self, index: int, revision: str) -> None:
        self.require_lock()
        try:
            self._client.log_param(self._ensure_run(), f"{_REVISION_PREFIX}{index:08}", revision)
        except MlflowException as error:
            if error.error_code != "INVALID_PARAMETER_VALUE":
                raise
            raise TransientError(
                f"Another worker wrote to the audit log of {self._name} during this run: see "
                "`fraudflow status`, and run it again"
            ) from None

    def read_file(self, path: str) -> bytes | None:
        if not self._run_id:
            return None
        siblings = self._client.list_artifacts(self._run_id, str(PurePosixPath(path).parent))
        if all(artifact.path != path for artifact in siblings):
            return None
        with tempfile.TemporaryDirectory() as directory:
            return Path(self._client.download_artifacts(self._run_id, path, directory)).read_bytes()

    def write_file(self, path: str, content: bytes) -> None:
        artifact = PurePosixPath(path)
        with tempfile.TemporaryDirectory() as directory:
            (file := Path(directory, artifact.name)).write_bytes(content)
            self._client.log_artifact(self._ensure_run(), str(file), str(artifact.parent))

    def _ensure_run(self) -> str:
        if not self._run_id:
            self.list_revisions()  # Another worker may have created the run since the last call.
        if not self._run_id:
            assert self._lease and self._experiment_id
            self.require_lock()
            run_id = self._client.create_run(self._experiment_id, run_name="audit log").info.run_id
            self._client.set_terminated(run_id)
            self._client.set_experiment_tag(self._experiment_id, _RUN_TAG, run_id)
            self._run_id = run_id
        return self._run_id


def list_shared_model_names() -> list[str]:
    experiments = get_mlflow_client().search_experiments(
        filter_string=f"name LIKE '%{EXPERIMENT_SUFFIX}'"
    )
    return [e.name.removesuffix(EXPERIMENT_SUFFIX) for e in experiments if _RUN_TAG in e.tags]
