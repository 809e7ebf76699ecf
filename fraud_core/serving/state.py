"""One model's state: a pure function of its history and of the event log up to a position."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import polars as pl
from pydantic_core import to_json

from fraud_core.data import column_types
from fraud_core.data.column_types import KNOWN_AT, TIME
from fraud_core.errors import TransientError
from fraud_core.features.engine.events import Record
from fraud_core.features.expression import EVENT_KEY
from fraud_core.score.files import VERSION_COLUMN
from fraud_core.score.history import NO_TIME, History
from fraud_core.score.history_source import HistoryVersion
from fraud_core.score.online import OnlineScorer
from fraud_core.score.parser import RowParser
from fraud_core.score.results import compute_results
from fraud_core.serving.event_log.base import LABEL, Answer, Entry, EventLog
from fraud_core.serving.requests import RequestParser
from fraud_core.utils.tracebacks import format_error

logger = logging.getLogger(__name__)

EntryFilter = Callable[[Entry], bool]


@dataclass(eq=False)
class ServingState:
    """It is not thread-safe. `history` is None for a model with no entities, which has no state."""

    model_version: str
    parser: RowParser
    log: EventLog
    online: OnlineScorer
    history: History | None = None
    history_version: HistoryVersion = field(default_factory=HistoryVersion)
    history_end: int = NO_TIME
    position: int = 0  # Of the last applied entry.
    report_times: dict[str, int] = field(default_factory=dict)  # The first report of each id.
    legitimate_ids: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.requests = RequestParser(self.parser)
        self._uses_labels = self.parser.bundle.plan.uses_labels

    def catch_up(
        self, until: int | None = None, needs_answer: EntryFilter | None = None
    ) -> list[Answer]:
        """Apply the log up to `until` or to its end. Score the events that `needs_answer`."""
        batches = self.log.iterate_batches(self.position, until)
        return [answer for batch in batches for answer in self.apply_entries(batch, needs_answer)]

    def apply_entries(
        self, entries: Iterable[Entry], needs_answer: EntryFilter | None = None
    ) -> list[Answer]:
        answers = []
        for entry in entries:
            try:
                if entry.kind == LABEL:
                    self._apply_label(entry)
                else:
                    answers += self._apply_event(entry, bool(needs_answer and needs_answer(entry)))
            except TransientError:
                raise
            except Exception as error:  # One entry must not block all later ones.
                logger.error("Skipped log entry %d: %s", entry.position, format_error(error))
            self.position = entry.position
        return answers

    def score_events(
        self, entries: Sequence[Entry], records: Sequence[Record], *, remember: bool = True
    ) -> list[Answer]:
        """Answer events. With `remember` they are the log's next entries, and are applied."""
        known = [index for index, record in enumerate(records) if self.find_row(record) >= 0]
        answers = self._score_by_replay(entries, records, known) if known else {}
        for index, (entry, record) in enumerate(zip(entries, records, strict=True)):
            if remember:
                self.position = entry.position
            if index not in answers:
                record = self._label_record(record, entry.event_id, entry.position)
                result, features = self.online.score_event(record, remember=remember)
                answers[index] = self._create_answer(entry, result, features.tobytes())
        return [answers[index] for index in range(len(entries))]

    def find_row(self, record: Record) -> int:
        """Return the index of the history row that is this event, or -1."""
        if self.history is None or record[TIME] > self.history_end:
            return -1
        return int(self.history.find_rows(pl.DataFrame([record], self.history.frame.schema))[0])

    def is_late(self, record: Record) -> bool:
        return self.history is not None and record[TIME] < self.online.committed_until

    def has_event(self, event_id: str) -> bool:
        return self.log.find_event(event_id) is not None or self._find_id(event_id) >= 0

    def _apply_event(self, entry: Entry, needs_answer: bool) -> list[Answer]:
        if not needs_answer and self.history is None:
            return []
        if (record := self.requests.parse_logged_event(entry.payload)) is None:
            return []
        if needs_answer:
            return self.score_events([entry], [record])
        if self.find_row(record) < 0:
            self.online.add_event(self._label_record(record, entry.event_id, entry.position))
        return []

    def _score_by_replay(
        self, entries: Sequence[Entry], records: Sequence[Record], indices: list[int]
    ) -> dict[int, Answer]:
        """Score events that the history holds as of their own time. They are already counted."""
        assert self.history is not None
        rows = pl.DataFrame([records[index] for index in indices], self.history.frame.schema)
        model_input, row_indices = self.history.build_model_input(self.history.label_rows(rows))
        results = compute_results(self.parser.bundle, model_input, row_indices, rows).to_dicts()
        return {
            index: self._create_answer(entries[index], result, features.tobytes())
            for index, result, features in zip(
                indices, results, model_input.features[row_indices], strict=True
            )
        }

    def _create_answer(self, entry: Entry, result: dict[str, Any], features: bytes) -> Answer:
        body = {**result, VERSION_COLUMN: self.model_version}
        return Answer(entry.position, to_json(body), features)

    def _label_record(self, record: Record, event_id: str | None, event_key: int) -> Record:
        """Return `record` with its key and with the label that `label_reported_rows` would give."""
        record, dataset = {**record, EVENT_KEY: event_key}, self.parser.dataset
        if not self._uses_labels or record.get(dataset.declined or "") == 1:
            return record
        if (report_time := self.report_times.get(event_id or "")) is not None:
            record[column_types.LABEL], record[KNOWN_AT] = 1, max(report_time, record[TIME])
        elif record[column_types.LABEL] is None and (
            not dataset.label or event_id in self.legitimate_ids
        ):
            record[column_types.LABEL] = 0
        return record

    def _apply_label(self, entry: Entry) -> None:
        if not self._uses_labels:
            return
        event_id, time = str(entry.event_id), entry.time or 0
        found = self._find_record(event_id, entry.position)
        before = found and self._label_record(found[0], event_id, found[1])
        # The label is kept by id, because its event may arrive after it.
        if int(entry.payload):
            self.report_times[event_id] = min(time, self.report_times.get(event_id, time))
        else:
            self.legitimate_ids.add(event_id)
        if not (found and before):
            return
        after = self._label_record(found[0], event_id, found[1])
        previous_label = before[column_types.LABEL]
        if after != before and (previous_label != 1 or self.online.cancel_report(before)):
            self.online.add_label(after, had_label=previous_label is not None)

    def _find_record(self, event_id: str, before: int) -> tuple[Record, int] | None:
        """Return the counted row with this id and its EVENT_KEY, or None."""
        assert self.history is not None
        entry = self.log.find_event(event_id)
        record = (
            entry and entry.position < before and self.requests.parse_logged_event(entry.payload)
        )
        index = self.find_row(record) if record else self._find_id(event_id)
        if index >= 0:
            return self.history.frame.row(index, named=True), index + 1
        return (record, entry.position) if record and entry else None

    def _find_id(self, event_id: str) -> int:
        return -1 if self.history is None else int(self.history.find_ids(pl.Series([event_id]))[0])
