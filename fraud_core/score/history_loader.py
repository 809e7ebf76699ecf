"""A long-lived scorer's history, reloaded in the background when its source changes."""

import logging
import threading
import time
from dataclasses import dataclass

from fraud_core.score.history import History
from fraud_core.score.history_source import HistorySource, HistoryVersion
from fraud_core.utils.tracebacks import format_error

logger = logging.getLogger(__name__)

RECHECK_SECONDS = 60  # The shortest interval between two checks of the source's version.
# How long the request that starts a reload waits for it. A small local file is read by then.
RELOAD_TIMEOUT_SECONDS = 0.25


@dataclass(frozen=True)
class VersionedHistory:
    history: History
    version: HistoryVersion


class HistoryLoader:
    """Only the first load blocks requests. Later ones run in a thread, one at a time."""

    def __init__(self, source: HistorySource) -> None:
        self._source = source
        self.latest: VersionedHistory | None = None
        self._reload: threading.Thread | None = None
        self._checked_at = 0.0
        self._lock = threading.Lock()

    def get_history(self) -> History:
        """Return the newest history, and start a reload if the last check is too old."""
        started = None
        with self._lock:
            if self.latest is None:
                self.latest, self._checked_at = self._load_if_changed(), time.monotonic()
            elif self._is_check_due():
                started = self._reload = threading.Thread(target=self._run_reload, daemon=True)
                started.start()
        if started:
            started.join(RELOAD_TIMEOUT_SECONDS)
        return self.latest.history

    def wait_for_reload(self, timeout_seconds: float) -> History:
        if self._reload:
            self._reload.join(timeout_seconds)
        assert self.latest is not None
        return self.latest.history

    def _is_check_due(self) -> bool:
        if self._source.is_in_memory or (self._reload and self._reload.is_alive()):
            return False
        return time.monotonic() > self._checked_at + RECHECK_SECONDS

    def _run_reload(self) -> None:
        try:
            self.latest = self._load_if_changed()
        except Exception as error:  # An export may be half written.
            cause = format_error(error)
            logger.warning("The history was not reloaded, so the last one is still used: %s", cause)
        finally:
            self._checked_at = time.monotonic()

    def _load_if_changed(self) -> VersionedHistory:
        version, latest = self._source.get_version(), self.latest
        if latest and latest.version == version:
            return latest
        previous = latest.history if latest else None
        return VersionedHistory(self._source.read_history(version, previous), version)
