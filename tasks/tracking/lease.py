"""A lock on an MLflow experiment that expires when its holder dies.

MLflow has no atomic update, so a worker sets a tag of its own and then reads all tags: it holds
the lock if no other worker has one. Of two workers that race, at least one sees the other.
"""

import contextlib
import logging
import threading
import uuid
from pathlib import Path
from time import monotonic

from mlflow import MlflowClient, MlflowException

from fraud_core.errors import FraudflowError, InputError, TransientError
from tasks.tracking.error_codes import NOT_FOUND, suppress_error_codes

logger = logging.getLogger(__name__)

HEARTBEAT_INTERVAL_SECONDS = 10.0
EXPIRY_SECONDS = 90.0
# Two tags per worker, so that a late heartbeat cannot restore a claim that has expired.
_CLAIM_PREFIX, _HEARTBEAT_PREFIX = "fraudflow.lock.", "fraudflow.heartbeat."
_HELD = "held"


class Lease:
    def __init__(self, client: MlflowClient, experiment_id: str, token_file: Path) -> None:
        """The caller holds a file lock on `token_file`, so the token in it is a dead process's."""
        self._client, self._experiment_id = client, experiment_id
        self._token, self._dead_token = uuid.uuid4().hex, ""
        with contextlib.suppress(FileNotFoundError):
            self._dead_token = token_file.read_text()
        self._token_file = token_file
        self._released = threading.Event()
        # When each heartbeat was first read. Only this clock counts: the workers' may differ.
        self._first_read_at: dict[tuple[str, str | None], float] = {}

    def try_acquire(self) -> bool:
        tags, now = self._read_tags(), monotonic()
        claims = [(token, tags.get(_HEARTBEAT_PREFIX + token)) for token in _list_claims(tags)]
        # A withdrawn claim is dropped: its worker may acquire the lock later, with the same token.
        self._first_read_at = {claim: self._first_read_at.get(claim, now) for claim in claims}
        is_expired = [
            self._expire_claim(token, now - first_read_at)
            for (token, _), first_read_at in self._first_read_at.items()
        ]
        if not all(is_expired):
            return False
        with contextlib.suppress(OSError):  # On a full disk, a crash costs EXPIRY_SECONDS.
            self._token_file.write_text(self._token)
        self._client.set_experiment_tag(self._experiment_id, _CLAIM_PREFIX + self._token, _HELD)
        tags = self._read_tags()
        if _list_claims(tags) != [self._token]:
            self._delete_tags(self._token)
            return False
        threading.Thread(target=self._send_heartbeats, daemon=True).start()
        return True

    def require_held(self) -> None:
        if self._token not in _list_claims(self._read_tags()):
            raise TransientError(
                f"This run lost the model's lock, after sending no heartbeat to MLflow for "
                f"{EXPIRY_SECONDS:g} s: see `fraudflow status`, and run it again"
            )

    def release(self) -> None:
        self._released.set()
        with contextlib.suppress(FraudflowError, MlflowException):  # Then the claim expires.
            self._delete_tags(self._token)

    def _expire_claim(self, token: str, idle_seconds: float) -> bool:
        """Delete the claim of `token` if its worker is dead, and return whether it was."""
        if token != self._dead_token:
            if idle_seconds < EXPIRY_SECONDS:
                return False
            logger.warning(f"Taking over a lock with no heartbeat for {EXPIRY_SECONDS:g} s.")
        self._delete_tags(token)
        return True

    def _send_heartbeats(self) -> None:
        key = _HEARTBEAT_PREFIX + self._token
        while not self._released.wait(HEARTBEAT_INTERVAL_SECONDS):
            with contextlib.suppress(FraudflowError, MlflowException):  # The next one may arrive.
                self._client.set_experiment_tag(self._experiment_id, key, uuid.uuid4().hex)

    def _read_tags(self) -> dict[str, str]:
        return self._client.get_experiment(self._experiment_id).tags

    def _delete_tags(self, token: str) -> None:
        for prefix in (_CLAIM_PREFIX, _HEARTBEAT_PREFIX):
            try:
                with suppress_error_codes(NOT_FOUND):
                    self._client.delete_experiment_tag(self._experiment_id, prefix + token)
            except InputError:  # A user with MLflow's EDIT permission can set a tag, not delete it.
                self._client.set_experiment_tag(self._experiment_id, prefix + token, "released")


def _list_claims(tags: dict[str, str]) -> list[str]:
    keys = (key for key, value in tags.items() if key.startswith(_CLAIM_PREFIX) and value == _HELD)
    return [key.removeprefix(_CLAIM_PREFIX) for key in keys]
