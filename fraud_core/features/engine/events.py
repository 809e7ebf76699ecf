"""Typed rows as the arrays that a program reads."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import Any, Self

import numpy as np
import polars as pl

from fraud_core.config.times import MICROSECONDS
from fraud_core.data import column_types
from fraud_core.data.column_types import KNOWN_AT, TIME
from fraud_core.features.aggregators.base import LABEL, REPORT, TRANSACTION
from fraud_core.features.engine.inputs import evaluate_input, hash_texts
from fraud_core.features.engine.program import Program
from fraud_core.features.expression import EVENT_KEY, LOCAL_TIME, Column, GroupValue, Input, Key
from fraud_core.features.hashing import Texts, combine_hashes, hash_numbers

Record = Mapping[str, Any]  # A typed row, as `DataFrame.row(named=True)` returns it.

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_DAY = MICROSECONDS["d"]


@dataclass(frozen=True)
class Events:
    """Transactions, labels and fraud reports. A report repeats the columns of its transaction."""

    times: np.ndarray  # (event_count,) float64 microseconds.
    kinds: np.ndarray  # (event_count,) int8 bit masks.
    numbers: np.ndarray  # (event_count, len(program.inputs)) float64.
    hashes: np.ndarray  # (event_count, len(program.hashed_keys)) uint64; 0 is null.

    def __len__(self) -> int:
        return len(self.times)

    @classmethod
    def concatenate(cls, parts: Sequence["Events"]) -> "Events":
        if len(parts) == 1:
            return parts[0]
        arrays = zip(*((p.times, p.kinds, p.numbers, p.hashes) for p in parts), strict=True)
        return cls(*map(np.concatenate, arrays))


def split_blocks(times: np.ndarray, size: int) -> Iterator[slice]:
    """Yield slices of about `size` events that never divide an instant."""
    start, count = 0, len(times)
    while start < count:
        end, step = min(start + size, count), size
        while end < count and times[end] == times[end - 1]:
            is_tied = times[end : end + step] == times[end]
            end += len(is_tied) if is_tied.all() else int(is_tied.argmin())
            step *= 2
        yield slice(start, end)
        start = end


@dataclass(frozen=True)
class Schedule:
    """The order in which the rows of a frame and their fraud reports are applied."""

    row_indices: np.ndarray
    times: np.ndarray
    kinds: np.ndarray

    @classmethod
    def list_events(cls, frame: pl.DataFrame, with_labels: bool) -> Self:
        """Return the rows of `frame`, then its fraud reports, both in row order."""
        row_indices = np.arange(frame.height)
        times = frame[TIME].to_numpy() if TIME in frame else row_indices
        event_kinds = np.full(frame.height, TRANSACTION, np.int8)
        if not with_labels or column_types.LABEL not in frame:
            return cls(row_indices, times, event_kinds)
        event_kinds[frame[column_types.LABEL].is_not_null().to_numpy()] |= LABEL
        is_reported = (frame[column_types.LABEL] == 1) & frame[KNOWN_AT].is_not_null()
        frauds = is_reported.arg_true().to_numpy().astype(np.int64)
        report_times = get_report_time(times[frauds], frame[KNOWN_AT].gather(frauds).to_numpy())
        return cls(
            np.append(row_indices, frauds),
            np.append(times, report_times),
            np.append(event_kinds, np.full(len(frauds), REPORT, np.int8)),
        )

    def sort_by_time(self) -> "Schedule":
        """Sort stably by time. At one instant, labels and reports precede transactions."""
        return self.take(np.argsort(2 * self.times + (self.kinds & TRANSACTION), kind="stable"))

    def take(self, indices: np.ndarray | slice) -> "Schedule":
        return Schedule(self.row_indices[indices], self.times[indices], self.kinds[indices])


def get_report_time(time: Any, known_at: Any) -> Any:
    """Return when a fraud starts to count. Even with no delay, that is after its own instant."""
    return np.maximum(known_at, time + 1)


class FrameEncoder:
    """Converts each column of a frame once, for all programs that read it."""

    def __init__(self, frame: pl.DataFrame, time_zone: str) -> None:
        self._frame, self._time_zone = frame, time_zone
        self._inputs: dict[Input, np.ndarray] = {}
        self._hashes: dict[Key, np.ndarray] = {}

    def encode_events(self, program: Program, schedule: Schedule) -> Events:
        indices = schedule.row_indices
        numbers = np.empty((len(indices), len(program.inputs)))
        for column, node in enumerate(program.inputs):
            if isinstance(node, GroupValue):  # A plan may have dozens, so they are not cached.
                parts = [self.get_hashes(key).take(indices) for key in node.by]
                numbers[:, column] = node.look_up(combine_hashes(parts))
                continue
            if node not in self._inputs:
                self._inputs[node] = evaluate_input(node, self)
            numbers[:, column] = self._inputs[node].take(indices)
        hashes = np.empty((len(indices), len(program.hashed_keys)), np.uint64)
        for column, key in enumerate(program.hashed_keys):
            hashes[:, column] = self.get_hashes(key).take(indices)
        return Events(schedule.times.astype(np.float64), schedule.kinds, numbers, hashes)

    def get_numbers(self, name: str) -> np.ndarray:
        column = self._frame[TIME if name == LOCAL_TIME else name]
        if name == LOCAL_TIME:
            column = _convert_to_local_time(column, self._time_zone)
        return column.to_physical().cast(pl.Float64).to_numpy()

    def get_texts(self, name: str) -> Texts:
        return self._frame[name]

    def get_hashes(self, key: Key) -> np.ndarray:
        if key not in self._hashes:
            self._hashes[key] = self._hash_column(key)
        return self._hashes[key]

    def _hash_column(self, key: Key) -> np.ndarray:
        frame = self._frame
        if key.column != EVENT_KEY:
            if frame[key.column].dtype in (pl.Float64, pl.Datetime):
                return hash_numbers(self.get_numbers(key.column))
            return hash_texts(frame[key.column], key)
        if EVENT_KEY in frame:
            return frame[EVENT_KEY].to_numpy()
        # No report can arrive later, so only the frauds need a record.
        is_fraud = (
            (frame[column_types.LABEL] == 1).fill_null(False)
            if column_types.LABEL in frame
            else False
        )
        return np.arange(1, frame.height + 1) * np.asarray(is_fraud)


@dataclass(slots=True)
class _RecordSource:
    """A record as an `InputSource`."""

    record: Record
    time_zone: str

    def get_numbers(self, name: str) -> np.ndarray:
        return np.array([self.get_number(name)], np.float64)

    def get_texts(self, name: str) -> Texts:
        return [self.record[name]]

    def get_hashes(self, key: Key) -> np.ndarray:
        if isinstance(value := self.record[key.column], float | datetime):
            return hash_numbers(self.get_numbers(key.column))
        return hash_texts([value], key)

    def get_number(self, name: str) -> float | None:
        if name == LOCAL_TIME:
            time = self.record[TIME]
            if self.time_zone == "UTC":
                return time
            start = time - time % _DAY
            offset = _get_utc_offset(start, self.time_zone)
            if offset != _get_utc_offset(start + _DAY, self.time_zone):  # It changes on this day.
                offset = _get_utc_offset(time, self.time_zone)
            return time + offset
        value = self.record[name]
        is_date = isinstance(value, datetime)
        return (value - _EPOCH) // timedelta(microseconds=1) if is_date else value


def encode_record(record: Record, program: Program, time_zone: str, time: int, kind: int) -> Events:
    """Return one event as `FrameEncoder` would, without the fixed cost of a frame."""
    source = _RecordSource(record, time_zone)
    numbers = [
        source.get_number(node.name) if type(node) is Column else evaluate_input(node, source)[0]
        for node in program.inputs
    ]
    hashes = [
        record[EVENT_KEY] if key.column == EVENT_KEY else source.get_hashes(key).item()
        for key in program.hashed_keys
    ]
    return Events(
        np.array([time], np.float64),
        np.array([kind], np.int8),
        np.array([numbers], np.float64),
        np.array([hashes], np.uint64),
    )


@lru_cache(maxsize=1024)  # A Polars call would dominate the cost of one event.
def _get_utc_offset(time: int, time_zone: str) -> int:
    return _convert_to_local_time(pl.Series([time]), time_zone).to_physical().item() - time


def _convert_to_local_time(times: pl.Series, time_zone: str) -> pl.Series:
    if time_zone == "UTC":
        return times
    local = times.cast(pl.Datetime("us", "UTC")).dt.convert_time_zone(time_zone)
    return local.dt.replace_time_zone(None)
