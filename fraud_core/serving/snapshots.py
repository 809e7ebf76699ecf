"""Snapshots of a serving state, from which a restart resumes without reading the source."""

import contextlib
import json
import logging
import shutil
import threading
import uuid
from pathlib import Path

import polars as pl
from filelock import FileLock
from pydantic import BaseModel

from fraud_core.data.schema import Schema
from fraud_core.score.history import REPORT_SCHEMA, History
from fraud_core.score.history_source import HistorySource, HistoryVersion
from fraud_core.score.online import STATE_VERSION, OnlineScorer
from fraud_core.score.parser import RowParser
from fraud_core.score.quarantine import QuarantinedDates
from fraud_core.serving.event_log import get_serving_directory
from fraud_core.serving.event_log.base import EventLog
from fraud_core.serving.state import ServingState
from fraud_core.utils.atomic import TEMPORARY_SUFFIX, create_directory_atomically
from fraud_core.utils.manifest import compute_sha256, verify_manifest, write_manifest
from fraud_core.utils.permissions import PRIVATE_MODE
from fraud_core.utils.tracebacks import format_error

logger = logging.getLogger(__name__)

SNAPSHOT_VERSION = 1  # A snapshot is a cache: one of another version is rebuilt, not migrated.
KEPT_MODEL_COUNT = 4  # The champion, the shadow model, and the predecessor of each.


class _Metadata(BaseModel):
    position: int
    history_end: int
    fingerprint: str
    quarantined_dates: QuarantinedDates
    table_schema: Schema  # With the inferred formats of a format 1 model.
    has_legacy_columns: bool
    legitimate_ids: list[str]


class SnapshotStore:
    """The latest snapshot for one combination of model, history source and log."""

    def __init__(self, parser: RowParser, source: HistorySource, log: EventLog) -> None:
        self._parser, self._log = parser, log
        self._root = get_serving_directory(parser.dataset.name) / "snapshots"
        location = source.location if source.is_used else None
        parts = [SNAPSHOT_VERSION, STATE_VERSION, parser.bundle.sha256, location, log.identity]
        self._key = compute_sha256(json.dumps(parts).encode())[:24]

    def load_state(self, model_version: str) -> ServingState | None:
        """Return None if there is no usable snapshot."""
        try:
            with self._lock_root():
                for directory in self._list_snapshots(self._key)[:1]:
                    return self._read_state(directory, model_version)
        except Exception as error:  # A power cut may have damaged it.
            logger.warning("The snapshot is not used: %s", format_error(error))
        return None

    def save_state(self, state: ServingState, state_lock: threading.Lock) -> int:
        """Write a snapshot and return its position. Only the mutable parts take `state_lock`."""
        assert state.history is not None
        directory = self._root / f"{self._key}-{uuid.uuid4().hex}"
        with self._lock_root():
            with create_directory_atomically(directory, PRIVATE_MODE) as temporary:
                with state_lock:
                    state.online.save(temporary)
                    position, report_times = state.position, state.report_times.copy()
                    legitimate_ids = list(state.legitimate_ids)
                metadata = _Metadata(
                    position=position,
                    history_end=state.history_end,
                    fingerprint=state.history_version.fingerprint,
                    quarantined_dates=state.history_version.quarantined_dates,
                    table_schema=self._parser.saved_schema,
                    has_legacy_columns=bool(self._parser.legacy_columns),
                    legitimate_ids=legitimate_ids,
                )
                (temporary / "state.json").write_text(metadata.model_dump_json(), encoding="utf-8")
                reports = pl.DataFrame(
                    [list(report_times), list(report_times.values())], REPORT_SCHEMA, orient="col"
                )
                reports.write_ipc(temporary / "reports.arrow")
                state.history.reports.write_ipc(temporary / "history_reports.arrow")
                state.history.frame.write_ipc(temporary / "history.arrow", compression="lz4")
                write_manifest(temporary)
            self._delete_old_snapshots()
        return position

    def _read_state(self, directory: Path, model_version: str) -> ServingState | None:
        verify_manifest(directory)
        metadata = _Metadata.model_validate_json((directory / "state.json").read_bytes())
        if metadata.position < self._log.get_expired_position():
            return None
        parser = self._parser
        if parser.legacy_columns and not metadata.has_legacy_columns:
            parser.set_schema(metadata.table_schema)
            parser.legacy_columns = []
        frame, history_reports, reports = (
            pl.read_ipc((directory / f"{name}.arrow").read_bytes())
            for name in ("history", "history_reports", "reports")
        )
        history = History(frame, parser, history_reports, is_canonical=True)
        return ServingState(
            model_version,
            parser,
            self._log,
            OnlineScorer.load(directory, parser.bundle, history.get_keyed_rows().schema),
            history,
            HistoryVersion(metadata.fingerprint, metadata.quarantined_dates),
            metadata.history_end,
            metadata.position,
            dict(reports.iter_rows()),
            set(metadata.legitimate_ids),
        )

    def _lock_root(self) -> contextlib.AbstractContextManager:
        """Replicas on one machine share the directory."""
        self._root.mkdir(PRIVATE_MODE, parents=True, exist_ok=True)
        return FileLock(self._root / ".lock")

    def _list_snapshots(self, key: str = "*") -> list[Path]:
        """Return the complete snapshots, newest first."""
        paths = (path for path in self._root.glob(f"{key}-*") if path.suffix != TEMPORARY_SUFFIX)
        return sorted(paths, key=lambda path: path.stat().st_mtime_ns, reverse=True)

    def _delete_old_snapshots(self) -> None:
        latest: dict[str, Path] = {}
        for path in self._list_snapshots():
            latest.setdefault(path.name.partition("-")[0], path)
        kept = list(latest.values())[:KEPT_MODEL_COUNT]
        for path in self._root.glob("*-*"):
            if path not in kept:
                shutil.rmtree(path, ignore_errors=True)
