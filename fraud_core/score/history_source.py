"""The table from which a model's history is read."""

import contextlib
import os
import threading
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from fraud_core.data import column_names
from fraud_core.data.column_types import LABEL
from fraud_core.data.files import read_raw_files
from fraud_core.data.frames import is_pandas
from fraud_core.data.fraud_reports import apply_fraud_reports, read_fraud_reports
from fraud_core.data.sources.factory import open_report_source, open_source
from fraud_core.errors import InputError, TransientError
from fraud_core.features.history_checks import NO_HISTORY_FIX
from fraud_core.score.frames import to_frame
from fraud_core.score.history import History
from fraud_core.score.legacy import infer_legacy_formats
from fraud_core.score.parser import RowParser
from fraud_core.score.quarantine import QuarantinedDates


@dataclass(frozen=True)
class HistoryVersion:
    """A history must be read again when this value changes."""

    fingerprint: str = ""
    quarantined_dates: QuarantinedDates = field(default_factory=QuarantinedDates)


class HistorySource:
    """`history` is a path or URL, rows in memory, or None for the dataset's own source."""

    def __init__(self, parser: RowParser, history: Any = None, no_history: bool = False) -> None:
        if no_history and history is not None:
            raise InputError("--history and --no-history contradict each other: pass one of them")
        self._parser = parser
        is_location = isinstance(history, str | os.PathLike)
        self.location = str(history) if is_location else parser.training_dataset.source
        self._rows = None if is_location else history
        self.is_training_source = history is None
        self.is_used = bool(parser.bundle.plan.entities) and not no_history
        self._is_training_source_examined = False
        self._legacy_lock = threading.Lock()

    @property
    def is_in_memory(self) -> bool:
        return self._rows is not None

    def get_version(self) -> HistoryVersion:
        """Return the current version, without downloading the rows."""
        if self.is_in_memory or not self.is_used:
            return HistoryVersion()
        dataset = self._parser.training_dataset
        sources = [open_source(self.location, dataset)]
        sources += [open_report_source(dataset)] if dataset.reports else []
        fingerprint = "\n".join(source.get_fingerprint() for source in sources)
        fingerprint += self._parser.lookups.refresh_fingerprint()
        if not self.is_training_source:
            return HistoryVersion(fingerprint)
        return HistoryVersion(fingerprint, QuarantinedDates.load_for_dataset(dataset))

    def read_history(self, version: HistoryVersion, previous: History | None = None) -> History:
        """Read and label the rows. Raises InputError if rows of `previous` have been lost."""
        parser, dataset = self._parser, self._parser.training_dataset
        if not self.is_used:
            return History(parser.create_empty_frame(), parser)
        files = self._read_files()
        if not sum(map(len, files)):
            raise InputError("the history has no rows")
        self.infer_legacy_formats(files)
        frame = parser.parse_files(files, self.is_training_source, is_pandas(self._rows))
        reports = None
        if dataset.reports:
            reports = read_fraud_reports(dataset, parser.saved_schema)
            frame, _ = apply_fraud_reports(frame, dataset, parser.saved_schema, reports)
        if dataset.label and frame[LABEL].null_count() == len(frame):
            label = column_names.quote_text(dataset.label)
            raise InputError(f"the model uses past frauds, and {label} has no values")
        frame = version.quarantined_dates.apply_to_history(frame, parser.bundle.plan)
        history = History(frame, parser, reports)
        if previous is not None:
            history.validate_refresh(previous)
        return history

    def describe_failure(self, error: InputError | TransientError) -> InputError | TransientError:
        """Return `error` with the reason why a history is needed, and the options that help."""
        return (InputError if isinstance(error, InputError) else TransientError)(
            f"This model looks back on each {self._parser.bundle.plan.entities[0]}'s earlier rows, "
            f"and they cannot be read ({error}): {NO_HISTORY_FIX}"
        )

    def infer_legacy_formats(self, history_files: list[pl.DataFrame] | None = None) -> None:
        """Infer a format 1 model's text formats once: from its source, or else from the history."""
        parser, files = self._parser, history_files
        with self._legacy_lock:
            if not parser.legacy_columns or (self._is_training_source_examined and files is None):
                return
            if not self._is_training_source_examined and not (files and self.is_training_source):
                with contextlib.suppress(InputError, TransientError):
                    files = read_raw_files(parser.training_dataset.source, parser.training_dataset)
            if files is None and not self.is_training_source:
                files = self._read_files()
            self._is_training_source_examined = True
            if files is not None:
                inputs = parser.bundle.plan.inputs
                parser.set_schema(infer_legacy_formats(parser.saved_schema, files, inputs))
                parser.legacy_columns = []

    def _read_files(self) -> list[pl.DataFrame]:
        if self.is_in_memory:
            return [to_frame(self._rows, self._parser.schema)]
        if self.is_training_source:
            return read_raw_files(self.location, self._parser.training_dataset)
        return read_raw_files(self.location, self._parser.get_file_dataset(self.location))
