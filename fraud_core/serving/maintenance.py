"""The service's background threads."""

import logging
import threading
import time
from collections.abc import Callable

from fraud_core.serving.follower import ModelFollower
from fraud_core.serving.service import ScoringService
from fraud_core.utils.tracebacks import format_error

logger = logging.getLogger(__name__)

LOG_POLL_SECONDS = 0.1
FLUSH_SECONDS = 1.0
MODEL_POLL_SECONDS = 2.0
SNAPSHOT_SECONDS = 600.0
_DELETE_BATCH_SIZE = 200  # Requests wait for the log while one batch is deleted.

Step = tuple[str, float, Callable[[], object]]  # A name, an interval in seconds, and a function.


class Maintenance:
    """Runs periodic steps. A failure is logged and counted, and the step is tried again."""

    def __init__(self, service: ScoringService) -> None:
        self._service = service
        self._stopped = threading.Event()
        self.errors: dict[str, str] = {}  # By step, if its last run failed.
        # The steps of one list share a thread, so a slow build delays neither log nor shadow.
        groups: list[list[Step]] = [
            [("follow_log", LOG_POLL_SECONDS, service.follow_log)],
            [("flush_log", FLUSH_SECONDS, service.log.flush)],
            [
                *_list_refresh_steps("champion", service.champion),
                ("expire_log", SNAPSHOT_SECONDS, self.expire_log),
            ],
        ]
        if service.shadow:
            groups.append([("score_shadow", LOG_POLL_SECONDS, service.run_shadow)])
            groups.append(_list_refresh_steps("shadow", service.shadow))
        self._threads = [
            threading.Thread(target=self._run_steps, args=[steps], daemon=True) for steps in groups
        ]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        self._stopped.set()
        for thread in self._threads:
            thread.join()

    def expire_log(self) -> None:
        """Delete the entries that are past the retention limit and covered by a snapshot."""
        service = self._service
        until = min(
            time.time_ns() // 1000 - service.retention_us, service.champion.snapshot_position
        )
        while service.log.delete_entries(until, _DELETE_BATCH_SIZE):
            if self._stopped.wait(0.01):
                return

    def _run_steps(self, steps: list[Step]) -> None:
        due_times = dict.fromkeys((name for name, _, _ in steps), 0.0)
        while not self._stopped.wait(max(0.0, min(due_times.values()) - time.monotonic())):
            for name, interval, run_step in steps:
                if time.monotonic() >= due_times[name]:
                    self._run_step(name, run_step)
                    due_times[name] = time.monotonic() + interval

    def _run_step(self, name: str, run_step: Callable[[], object]) -> None:
        try:
            run_step()
        except Exception as error:
            self._service.metrics.background_errors.labels(name).inc()
            if (message := format_error(error)) != self.errors.get(name):
                logger.warning("%s failed, and is tried again: %s", name, message)
            self.errors[name] = message
        else:
            self.errors.pop(name, None)


def _list_refresh_steps(role: str, follower: ModelFollower) -> list[Step]:
    return [
        (f"save_{role}_snapshot", SNAPSHOT_SECONDS, follower.save_snapshot),
        (f"refresh_{role}_model", MODEL_POLL_SECONDS, follower.refresh_model),
        (f"refresh_{role}_history", MODEL_POLL_SECONDS, follower.refresh_history),
    ]
