"""The scoring service: append an event to the log, apply the log up to it, and answer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl
from pydantic_core import from_json, to_json

from fraud_core.config.times import MICROSECONDS, parse_duration_us
from fraud_core.data.column_types import TIME
from fraud_core.errors import InputError
from fraud_core.features.engine.events import Record
from fraud_core.score.results import DECISION
from fraud_core.serving.event_log import open_log
from fraud_core.serving.event_log.base import EVENT, LABEL, READ_BATCH_SIZE, Answer, Entry
from fraud_core.serving.follower import ModelFollower
from fraud_core.serving.metrics import ServiceMetrics
from fraud_core.serving.model_source import ModelSource
from fraud_core.serving.requests import FieldError
from fraud_core.serving.state import ServingState

MIN_RETENTION_US = 30 * MICROSECONDS["d"]
RETENTION_MARGIN_US = 14 * MICROSECONDS["d"]  # Live performance needs labels that have matured.


class IdConflictError(FieldError):
    """An event has the id of another account's event, so it is no retry."""


@dataclass(frozen=True)
class ServiceOptions:
    model: ModelSource
    shadow: ModelSource | None = None
    history: str | None = None
    no_history: bool = False
    event_log_url: str | None = None
    retention: str | None = None


class ScoringService:
    """It is thread-safe. `Maintenance` runs its background steps."""

    def __init__(self, options: ServiceOptions, metrics: ServiceMetrics | None = None) -> None:
        self.metrics = metrics or ServiceMetrics()
        try:
            self._retention_us = parse_duration_us(options.retention) if options.retention else None
        except ValueError as error:
            raise InputError(f"--retention: {error}") from None
        self.champion = ModelFollower(
            options.model,
            lambda dataset_name: open_log(dataset_name, options.event_log_url),
            options.history,
            options.no_history,
            _lacks_answer,
        )
        self.log = self.champion.log
        self._unsaved_answers: list[Answer] = []
        self.shadow = None
        if options.shadow:
            self.shadow = ModelFollower(
                options.shadow, lambda _: self.log, options.history, options.no_history
            )

    @property
    def retention_us(self) -> int:
        label_delay = self.champion.state.parser.bundle.dataset.label_delay_us or 0
        return self._retention_us or max(MIN_RETENTION_US, label_delay + RETENTION_MARGIN_US)

    def score_events(self, events: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
        """Return the result columns of each event, which then is history for later ones.

        Raises:
            InputError: An event is invalid. None is logged.
            TransientError: The log is unavailable. Retry with the same ids.
        """
        if not events:
            return []
        with self.champion.lock:
            state = self.champion.state
            entries, records = _parse_events(state, events)
            if len(events) > 1:  # A single event with a logged id appends nothing.
                self._validate_ids(entries, records)
            # The events of one request see one another in time order, as the rows of a file do.
            order = sorted(range(len(events)), key=lambda index: entries[index].time or 0)
            appended = self.log.append_entries([entries[index] for index in order])
            self._catch_up(appended.previous_position)
            self.champion.latest_event = entries[-1].payload

            new_indices, last_position = [], appended.previous_position
            for index, position in zip(order, appended.positions, strict=True):
                entries[index] = entries[index]._replace(position=position)
                if position > last_position:
                    new_indices.append(index)
                    last_position = position
            results = self._answer_new_events(
                [entries[index] for index in new_indices], [records[index] for index in new_indices]
            )
            by_index = dict(zip(new_indices, results, strict=True))
            return [
                by_index.get(index) or self._answer_retry(entries[index], records[index])
                for index in range(len(events))
            ]

    def add_labels(self, items: Sequence[Mapping[str, Any]]) -> dict[str, int]:
        """Log and apply labels. One whose id is unknown is kept, in case its event arrives."""
        if not items:
            return {"matched": 0, "unmatched": 0}
        with self.champion.lock:
            state = self.champion.state
            labels = state.requests.parse_labels(items)
            entries = [
                Entry(LABEL, event_id, time, state.history_end, b"%d" % label)
                for event_id, label, time in labels
            ]
            self._catch_up(self.log.append_entries(entries).positions[-1])
            matched_count = sum(state.has_event(label.event_id) for label in labels)
        counts = {"matched": matched_count, "unmatched": len(labels) - matched_count}
        for result, count in counts.items():
            self.metrics.labels.labels(result).inc(count)
        return counts

    def follow_log(self) -> None:
        """Apply other replicas' entries, so that the next request does not have to."""
        last_position = self.log.get_last_position()
        while (position := self.champion.state.position) < last_position:
            if not (entries := self.log.read_entries(position, last_position, limit=20)):
                return
            with self.champion.lock:
                self._catch_up(entries[-1].position)

    def run_shadow(self) -> None:
        """Log the shadow model's answers to one batch of new events, however far it lags."""
        assert self.shadow is not None
        with self.shadow.lock:
            state, last_position = self.shadow.state, self.log.get_last_position()
            entries = self.log.read_entries(state.position, last_position, READ_BATCH_SIZE)
            answers = state.apply_entries(entries, _lacks_shadow_answer)
        if answers:
            self.log.save_shadow_answers(answers)

    def close(self) -> None:
        for follower in filter(None, (self.champion, self.shadow)):
            follower.close()
        self.log.close()

    def _validate_ids(self, entries: list[Entry], records: list[Record]) -> None:
        """Raise IdConflictError before any event of an array is logged."""
        first_entries: dict[str, Entry] = {}
        for index, (entry, record) in enumerate(zip(entries, records, strict=True)):
            if event_id := entry.event_id:
                first = first_entries.get(event_id) or self.log.find_event(event_id) or entry
                first_entries[event_id] = first
                _require_same_account(self.champion.state, first, entry, record, index)

    def _catch_up(self, until: int) -> None:
        """Answer what another replica has not: it may have died, and its caller will retry."""
        state = self.champion.state
        if state.position < until and (answers := state.catch_up(until, _lacks_answer)):
            self._save_answers(answers)

    def _save_answers(self, answers: list[Answer]) -> list[bytes]:
        """If the log fails, keep the answers for the retry, by when the state has changed."""
        start = len(self._unsaved_answers)
        self._unsaved_answers += answers
        bodies = self.log.save_answers(self._unsaved_answers)
        self._unsaved_answers = []
        return bodies[start:]

    def _answer_new_events(self, entries: list[Entry], records: list[Record]) -> list[dict]:
        if not entries:
            return []
        state = self.champion.state
        late_count = sum(state.is_late(record) and state.find_row(record) < 0 for record in records)
        answers = state.score_events(entries, records)
        results = list(map(from_json, self._save_answers(answers)))
        if late_count:
            self.metrics.late_events.inc(late_count)
        for result in results:
            self.metrics.events.labels(result[DECISION]).inc()
        return results

    def _answer_retry(self, entry: Entry, record: Record) -> dict[str, Any]:
        state = self.champion.state
        if self._unsaved_answers:
            self._save_answers([])
        first = next(iter(self.log.get_entries([entry.position])), entry)
        _require_same_account(state, first, entry, record)
        self.metrics.duplicate_events.inc()
        if first.answer:
            return from_json(first.answer)
        # The process died before it answered, and the source has overtaken the event since.
        answers = state.score_events([entry], [record], remember=False)
        return from_json(self._save_answers(answers)[0])


def _parse_events(
    state: ServingState, events: Sequence[Mapping[str, Any]]
) -> tuple[list[Entry], list[Record]]:
    entries, records, is_array = [], [], len(events) > 1
    for index, fields in enumerate(events):
        event_id, record = state.requests.parse_event(fields, index if is_array else None)
        entries.append(Entry(EVENT, event_id, record.get(TIME), state.history_end, to_json(fields)))
        records.append(record)
    if is_array:
        state.online.validate_frame(pl.DataFrame(records, state.online.schema))
    return entries, records


def _require_same_account(
    state: ServingState, first: Entry, entry: Entry, record: Record, index: int | None = None
) -> None:
    """Raise IdConflictError unless `entry`, parsed as `record`, may be a retry of `first`."""
    account = state.parser.dataset.account
    if account and account in record and first.payload != entry.payload:
        first_record = state.requests.parse_logged_event(first.payload)
        if first_record and first_record[account] != record[account]:
            problem = f"an event of another {account} has this id: give each event its own"
            raise IdConflictError(str(state.requests.id_field), problem, index)


def _lacks_answer(entry: Entry) -> bool:
    return entry.answer is None


def _lacks_shadow_answer(entry: Entry) -> bool:
    return entry.shadow_answer is None
