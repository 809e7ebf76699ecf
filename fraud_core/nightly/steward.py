"""The lock that serializes a model's retraining runs, promotions and rollbacks."""

import contextlib
import logging
import random
import time
from collections.abc import Iterator

from filelock import FileLock, Timeout

from fraud_core.errors import TransientError
from fraud_core.nightly.audit_log import AuditLog, get_state_directory
from fraud_core.nightly.promotion_manager import PromotionManager, save_quarantine
from fraud_core.nightly.registry import Registry
from fraud_core.nightly.replication import ReplicatedLog

logger = logging.getLogger(__name__)

LOCK_TIMEOUT_SECONDS = 3600
POLL_INTERVAL_SECONDS = 1.0


@contextlib.contextmanager
def steward_of(registry: Registry) -> Iterator[PromotionManager]:
    """Lock a model, finish any change of champion that a crash interrupted, and manage it.

    The lock covers every process of this home and, if the registry has shared state as MLflow's
    does, every other home too. It is released if its process dies.

    Args:
        registry: The model's versions.

    Returns:
        A context manager that yields the manager for `run_night`, promotions and rollbacks.

    Raises:
        TransientError: Another process has held the lock for an hour.
        InputError: The audit log is corrupt, or belongs to another registry.

    Example:
        >>> from pathlib import Path
        >>> from tempfile import mkdtemp
        >>> from fraud_core import FolderRegistry
        >>> with steward_of(FolderRegistry("new", Path(mkdtemp()))) as manager:
        ...     print(manager.log.champion)
        None
    """
    directory, state = get_state_directory(registry.name), registry.shared_state
    deadline = time.monotonic() + LOCK_TIMEOUT_SECONDS
    log_before_wait: AuditLog | None = None

    def wait_for_holder() -> None:
        if time.monotonic() >= deadline:
            raise TransientError(
                f"Timed out after {LOCK_TIMEOUT_SECONDS} s waiting for the lock of model "
                f"{registry.name!r}: cancel the other run, or retry"
            )
        # Random, so that two workers that backed off together do not collide again.
        time.sleep(POLL_INTERVAL_SECONDS * random.uniform(0.5, 1.5))

    waiting = f"Waiting for another retrain, promotion or rollback of {registry.name} to end."
    with contextlib.ExitStack() as locks:
        while not _try_lock_home(registry.name, locks):
            if not log_before_wait:
                log_before_wait = AuditLog(directory)
                logger.info(waiting)
            wait_for_holder()
        if not state:
            yield PromotionManager(registry, AuditLog(directory), log_before_wait)
            return
        locks.callback(state.release_lock)
        while not state.try_lock():
            if not log_before_wait:
                log_before_wait = ReplicatedLog(directory, registry, state)
                logger.info(waiting)
            wait_for_holder()
        log = ReplicatedLog(directory, registry, state)
        log.publish_local_entries()
        yield PromotionManager(registry, log, log_before_wait)


def refresh_replica(registry: Registry) -> None:
    """Update this home's audit log and quarantined dates from the shared state, without waiting."""
    if not (state := registry.shared_state) or not state.list_revisions():
        return
    with contextlib.ExitStack() as locks:
        if _try_lock_home(registry.name, locks):  # Otherwise the holder updates the replica.
            log = ReplicatedLog(get_state_directory(registry.name), registry, state)
            save_quarantine(registry.name, log)


def _try_lock_home(name: str, locks: contextlib.ExitStack) -> bool:
    get_state_directory(name).mkdir(parents=True, exist_ok=True)
    try:
        locks.enter_context(FileLock(get_state_directory(name) / "lock", timeout=0))
    except Timeout:
        return False
    return True
