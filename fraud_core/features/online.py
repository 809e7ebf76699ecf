"""The online driver: features of events as they arrive, equal to those of the batch driver."""

import bisect
import itertools
import statistics
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import polars as pl

from fraud_core.config.times import parse_duration_us
from fraud_core.data import column_types
from fraud_core.data.column_types import KNOWN_AT, TIME
from fraud_core.data.ordering import compute_canonical_order
from fraud_core.features.aggregators.base import LABEL, REPORT, TRANSACTION
from fraud_core.features.engine.events import (
    Events,
    FrameEncoder,
    Record,
    Schedule,
    encode_record,
    get_report_time,
)
from fraud_core.features.engine.program import compile_program
from fraud_core.features.engine.state import FeatureState
from fraud_core.features.expression import EVENT_KEY
from fraud_core.features.plan import FeaturePlan

CLOCK_EVENT_COUNT = 21  # The present is the median time of this many latest events.
MAX_CLOCK_STEP = parse_duration_us("25h")  # The next date, even across a change of daylight saving.
# A terminal with a wrong year may send any number of events, which all stay pending.
MAX_PREVIEWED_FUTURE_EVENTS = 100
# The last rows of a frame do not advance the clock if they are few, and follow a long gap.
_MAX_OUTLIER_FRACTION = 0.01
_MIN_OUTLIER_GAP = parse_duration_us("30d")
_NO_TIME = -(2**63)


@dataclass(order=True, slots=True)
class _PendingEvent:
    """An event that waits until a later one arrives. The order is the batch driver's."""

    time: int
    is_transaction: bool  # At one instant, labels and reports come first.
    values: tuple  # The record's time and columns.
    kind: int = field(compare=False)
    record: Record = field(compare=False)
    encoded: Events | None = field(default=None, compare=False)


class OnlineFeatures:
    """Feature state that follows a stream of typed rows. It is not thread-safe.

    A row has the plan's columns and TIME; for label features also LABEL, KNOWN_AT and a non-zero
    EVENT_KEY that no other row has.

    An event is committed to the state once an event with a later time arrives, so events at one
    instant do not see one another, whatever their order of arrival. An event that is far ahead of
    the recent ones, such as one with a mistyped year, commits nothing: it is computed on a preview
    of the state. An event that is earlier than `committed_until` is computed on the present state.
    """

    def __init__(self, plan: FeaturePlan) -> None:
        self._plan, self._columns = plan, plan.columns
        self._uses_labels = plan.uses_labels
        self.state = FeatureState(compile_program(plan.specs))
        self._pending: list[_PendingEvent] = []  # Sorted.
        self._recent_times: deque[int] = deque(maxlen=CLOCK_EVENT_COUNT)
        self.committed_until = _NO_TIME

    @classmethod
    def from_snapshot(
        cls, plan: FeaturePlan, arrays: dict[str, np.ndarray], pending_rows: pl.DataFrame
    ) -> Self:
        """Restore what `to_snapshot` returned for the same plan and `ENGINE_VERSION`."""
        online = cls(plan)
        online.state = FeatureState.from_arrays(online.state.program, arrays)
        online._pending = online._create_events(
            pending_rows, arrays["pending_times"], arrays["pending_kinds"]
        )
        online.committed_until, *recent_times = arrays["clock"].tolist()
        online._recent_times.extend(recent_times)
        return online

    def to_snapshot(self, schema: pl.Schema) -> tuple[dict[str, np.ndarray], pl.DataFrame]:
        """Return arrays that are valid until the next event, and the rows of pending events."""
        rows, schedule = self._list_pending(self._pending, schema)
        return self.state.to_arrays() | {
            "pending_times": schedule.times,
            "pending_kinds": schedule.kinds,
            "clock": np.array([self.committed_until, *self._recent_times], np.int64),
        }, rows

    def add_event(self, record: Record) -> tuple[np.ndarray, list[Record]]:
        """Return the (1, feature_count) features of a row, and the rows that it committed."""
        committed = self._commit_until(self._advance_clock([record[TIME]]))
        event = self._create_event(record, record[TIME], TRANSACTION | self._get_label_kind(record))
        features = self._preview_event(event)
        bisect.insort(self._pending, event)
        self._add_report(record)
        return features, committed

    def preview_event(self, record: Record) -> np.ndarray:
        """Return the features that `add_event` would, and change nothing."""
        if not self._plan.has_time:  # Such a plan has no history either.
            record = {**record, TIME: 0}
        return self._preview_event(self._create_event(record, record[TIME], TRANSACTION))

    def add_label(self, record: Record, had_label: bool) -> None:
        """Record the label of an earlier row, which `record` repeats with LABEL and KNOWN_AT set.

        Call it at most once with a fraud label for each row.
        """
        if self._uses_labels and not had_label:
            self._mark_labelled(record)
        self._add_report(record)

    def cancel_report(self, record: Record) -> bool:
        """Remove the fraud report that `record` scheduled. Return False if none is pending."""
        if record.get(KNOWN_AT) is None:
            return False
        time = int(get_report_time(record[TIME], record[KNOWN_AT]))
        for index in reversed(range(self._count_before(time))):
            event = self._pending[index]
            if event.time < time:
                break
            if event.kind == REPORT and event.record[EVENT_KEY] == record[EVENT_KEY]:
                del self._pending[index]
                return True
        return False

    def add_frame(self, frame: pl.DataFrame) -> tuple[np.ndarray, pl.DataFrame]:
        """Add many rows at once. Return their features, and the rows that they committed."""
        times = np.sort(frame[TIME].to_numpy())
        limit = self._advance_clock(_drop_future_outliers(times)[-CLOCK_EVENT_COUNT:].tolist())
        due_count = self._count_due(max(limit, int(times[-1])))
        rows, schedule = self._schedule_frame(frame, self._pending[:due_count])
        is_transaction = schedule.kinds & TRANSACTION > 0
        end = int(np.count_nonzero(schedule.times + is_transaction <= limit))
        features = self._run_schedule(rows, schedule, end)

        remaining = schedule.take(slice(end, None))
        events = self._create_events(rows[remaining.row_indices], remaining.times, remaining.kinds)
        self._pending = sorted([*events, *self._pending[due_count:]])
        self.committed_until = max(self.committed_until, limit)
        return features[: frame.height], rows[schedule.row_indices[:end][is_transaction[:end]]]

    def preview_frame(self, frame: pl.DataFrame) -> np.ndarray:
        """Return the features that `add_frame` would, and change nothing."""
        due = self._pending[: self._count_due(int(frame[TIME].to_numpy().max()))]
        return self._run_schedule(*self._schedule_frame(frame, due), 0)[: frame.height]

    def get_uncommitted_rows(self, before: int) -> list[Record]:
        """Return the pending transactions that an event at the time `before` sees, in order."""
        return [event.record for event in self._list_visible(before) if event.is_transaction]

    def _list_visible(self, time: int) -> list[_PendingEvent]:
        """Return the events due at `time`. Of many far-future transactions, only the latest."""
        pending, end = self._pending, self._count_due(time)
        if end <= MAX_PREVIEWED_FUTURE_EVENTS:
            return pending[:end]
        future = range(self._count_before(self.committed_until + MAX_CLOCK_STEP + 1), end)
        latest_first = (index for index in reversed(future) if pending[index].is_transaction)
        last_omitted = next(itertools.islice(latest_first, MAX_PREVIEWED_FUTURE_EVENTS, None), None)
        if last_omitted is None:
            return pending[:end]
        first_omitted = next(index for index in future if pending[index].is_transaction)
        return pending[:first_omitted] + pending[last_omitted + 1 : end]

    def _create_event(self, record: Record, time: int, kind: int) -> _PendingEvent:
        values = ((record[name] is not None, record[name]) for name in self._columns)
        label = record.get(column_types.LABEL)
        order = (record[TIME], *values, -1 if label is None else label)
        return _PendingEvent(time, kind & TRANSACTION > 0, order, kind, record)

    def _create_events(
        self, rows: pl.DataFrame, times: np.ndarray, event_kinds: np.ndarray
    ) -> list[_PendingEvent]:
        return list(map(self._create_event, rows.to_dicts(), times.tolist(), event_kinds.tolist()))

    @staticmethod
    def _list_pending(
        events: Sequence[_PendingEvent], schema: pl.Schema
    ) -> tuple[pl.DataFrame, Schedule]:
        return pl.DataFrame([event.record for event in events], schema), Schedule(
            np.arange(len(events)),
            np.array([event.time for event in events], np.int64),
            np.array([event.kind for event in events], np.int8),
        )

    def _advance_clock(self, times: Sequence[int]) -> int:
        """Note the times of new events, and return the time up to which events may be committed."""
        self._recent_times.extend(times)
        present = statistics.median_low(self._recent_times)
        if len(self._recent_times) == 1:  # Nothing confirms the first time of a stream.
            return _NO_TIME
        return max((time for time in times if time <= present + MAX_CLOCK_STEP), default=present)

    def _count_due(self, time: int) -> int:
        """Count the pending events that a transaction at `time` sees."""
        return self._count_before(max(time, self.committed_until))

    def _count_before(self, time: int) -> int:
        return bisect.bisect_left(
            self._pending, (time, True), key=lambda event: (event.time, event.is_transaction)
        )

    def _commit_until(self, time: int) -> list[Record]:
        self.committed_until = max(self.committed_until, time)
        due = self._pending[: self._count_due(self.committed_until)]
        if due:
            self.state.apply_events(self._encode_events(due))
            del self._pending[: len(due)]
        return [event.record for event in due if event.is_transaction]

    def _preview_event(self, event: _PendingEvent) -> np.ndarray:
        due = self._list_visible(event.time)
        return self.state.preview_events(self._encode_events([*due, event]))[-1:]

    def _encode_events(self, events: Iterable[_PendingEvent]) -> Events:
        parts = []
        for event in events:
            event.encoded = event.encoded or encode_record(
                event.record, self.state.program, self._plan.time_zone, event.time, event.kind
            )
            parts.append(event.encoded)
        return Events.concatenate(parts)

    def _get_label_kind(self, record: Record) -> int:
        return LABEL if self._uses_labels and record.get(column_types.LABEL) is not None else 0

    def _mark_labelled(self, record: Record) -> None:
        """Mark the row as labelled: in place if it is still pending, which keeps its rank exact."""
        time = record[TIME]
        for event in self._pending[self._count_before(time) : self._count_before(time + 1)]:
            if event.is_transaction and event.record[EVENT_KEY] == record[EVENT_KEY]:
                event.kind, event.record, event.encoded = event.kind | LABEL, record, None
                return
        bisect.insort(self._pending, self._create_event(record, time, LABEL))

    def _add_report(self, record: Record) -> None:
        if (
            self._uses_labels
            and record.get(column_types.LABEL) == 1
            and record[KNOWN_AT] is not None
        ):
            time = int(get_report_time(record[TIME], record[KNOWN_AT]))
            bisect.insort(self._pending, self._create_event(record, time, REPORT))

    def _schedule_frame(
        self, frame: pl.DataFrame, pending: Sequence[_PendingEvent]
    ) -> tuple[pl.DataFrame, Schedule]:
        """Return `frame` followed by the pending events' rows, and the order of their events."""
        schedule = Schedule.list_events(frame, self._uses_labels)
        rows = frame
        if pending:
            pending_rows, earlier = self._list_pending(pending, frame.schema)
            rows = frame.vstack(pending_rows)
            schedule = Schedule(
                np.append(schedule.row_indices, frame.height + earlier.row_indices),
                np.append(schedule.times, earlier.times),
                np.append(schedule.kinds, earlier.kinds),
            )
        ranks = np.empty(rows.height, np.int64)
        ranks[compute_canonical_order(rows, self._columns)] = np.arange(rows.height)
        return rows, schedule.take(np.argsort(ranks[schedule.row_indices])).sort_by_time()

    def _run_schedule(
        self, rows: pl.DataFrame, schedule: Schedule, commit_count: int
    ) -> np.ndarray:
        """Apply the first `commit_count` events, preview the others, and return features by row."""
        program, encoder = self.state.program, FrameEncoder(rows, self._plan.time_zone)
        is_transaction = schedule.kinds & TRANSACTION > 0
        end = max(commit_count, int(np.flatnonzero(is_transaction)[-1]) + 1)
        features = np.empty((rows.height, program.feature_count), np.float32)
        for run, part in (
            (self.state.apply_events, slice(commit_count)),
            (self.state.preview_events, slice(commit_count, end)),
        ):
            values = run(encoder.encode_events(program, schedule.take(part)))
            features[schedule.row_indices[part][is_transaction[part]]] = values[
                is_transaction[part]
            ]
        return features


def _drop_future_outliers(sorted_times: np.ndarray) -> np.ndarray:
    """Omit times such as mistyped years, which sorting would gather at the end of a frame."""
    tail_start = len(sorted_times) - 1 - int(_MAX_OUTLIER_FRACTION * len(sorted_times))
    gaps = np.flatnonzero(np.diff(sorted_times[tail_start:]) > _MIN_OUTLIER_GAP)
    return sorted_times[: tail_start + gaps[0] + 1] if len(gaps) else sorted_times
