"""The periods of a backtest, and a split for each that uses only what was known at its start."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl

from fraud_core.config.dataset import DatasetConfig
from fraud_core.config.times import MICROSECONDS, parse_duration_us
from fraud_core.data.column_inference import infer_column
from fraud_core.data.column_types import LABEL, TIME, ColumnType
from fraud_core.data.groups import group_rows
from fraud_core.data.maturity import find_mature_rows, get_export_time
from fraud_core.data.parsing.times import to_epoch_us
from fraud_core.data.split import Split
from fraud_core.data.split_checks import require_mature_rows
from fraud_core.data.splitter import build_split, build_split_from_indices
from fraud_core.data.table import TypedTable
from fraud_core.errors import InputError

MAX_PERIOD_COUNT = 366
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_TEXT_TYPES = (
    *(ColumnType.CATEGORY, ColumnType.HIGH_CARDINALITY, ColumnType.TEXT),
    *(ColumnType.URL, ColumnType.EMAIL, ColumnType.IP),
)


@dataclass(frozen=True)
class Period:
    """The half-open interval [start, end), in microseconds since 1970."""

    start: int
    end: int

    def select_indices(self, times: np.ndarray) -> slice:
        """Return the slice of the sorted `times` that lies in the period."""
        return slice(*np.searchsorted(times, [self.start, self.end]).tolist())


def parse_period(text: str) -> timedelta:
    """Return the length of a period such as "14d". Raises InputError unless it is 1 s to 10 y."""
    try:
        duration_us = parse_duration_us(text)
    except (ValueError, OverflowError):
        duration_us = 0
    if not MICROSECONDS["s"] <= duration_us <= 3660 * MICROSECONDS["d"]:
        raise InputError(
            f"period={text!r} is not a duration from 1s to 3660d: write a number and s, m, h or d, "
            "as in 14d"
        )
    return duration_us * _MICROSECOND


def to_local_time(time_us: int, dataset: DatasetConfig) -> datetime:
    return (_EPOCH + int(time_us) * _MICROSECOND).astimezone(ZoneInfo(dataset.time_zone))


def plan_periods(
    frame: pl.DataFrame, dataset: DatasetConfig, period: str, test_fraction: float
) -> list[Period]:
    """Return consecutive periods up to the last mature label. `frame` is sorted by time.

    The first starts at `test_from`, or else at the local midnight that leaves about
    `test_fraction` of the mature rows after it. Whole days follow the local clock.
    """
    length = parse_period(period)
    is_labelled, is_mature = frame[LABEL].is_not_null().to_numpy(), find_mature_rows(frame, dataset)
    require_mature_rows(frame, _use_time_split(dataset), is_mature, is_labelled)
    times = frame[TIME].to_numpy()[is_labelled & is_mature]
    first = -np.inf if dataset.train_from is None else to_epoch_us(dataset.train_from, dataset)
    until = np.inf if dataset.test_until is None else to_epoch_us(dataset.test_until, dataset)
    # The export time excludes outliers, such as a mistyped year.
    times = times[(first <= times) & (times < until) & (times <= get_export_time(frame, dataset))]

    unit = min(length, timedelta(days=1))
    if dataset.test_from is not None:
        start = to_local_time(to_epoch_us(dataset.test_from, dataset), dataset)
    elif len(times):
        index = int((len(times) - 1) * (1 - test_fraction))
        start = _round_down(to_local_time(times[index], dataset), unit)
    if not len(times) or _to_epoch_us(start) > times[-1]:
        raise InputError(
            "No row with a mature label is left to test on: check `train_from`, `test_from` and "
            "`test_until`"
        )

    last = to_local_time(times[-1], dataset)
    if (count := (last - start) // length + 1) > MAX_PERIOD_COUNT:
        raise InputError(
            f"period={period!r} gives {count:,} periods, and the limit is {MAX_PERIOD_COUNT}: set "
            "a longer `period` or a later `test_from`"
        )
    end = _to_epoch_us(min(_round_down(last, unit) + unit, start + count * length))
    # A set, because two local times are one instant where daylight saving time begins.
    bounds = {_to_epoch_us(start + index * length) for index in range(count)}
    bounds.add(int(min(max(end, times[-1] + 1), until)))
    return [Period(*pair) for pair in pairwise(sorted(bounds))]


def retype_text_columns(table: TypedTable, row_count: int) -> TypedTable:
    """Return `table` with each text column's type inferred from the first `row_count` rows.

    The type decides a column's encoding, and depends on its number of distinct values.
    """
    column_types = dict(table.schema.column_types)
    for name, column_type in table.candidate_columns.items():
        if column_type in _TEXT_TYPES:
            inferred = infer_column(table.frame[name].head(row_count), table.dataset).column_type
            column_types[name] = inferred if inferred in _TEXT_TYPES else column_type
    return replace(table, schema=table.schema.model_copy(update={"column_types": column_types}))


def build_first_split(
    frame: pl.DataFrame, dataset: DatasetConfig, periods: Sequence[Period], content: Sequence[str]
) -> Split:
    """Return the split that trains before the first period, and tests on all `periods`."""
    start, end = periods[0].start, periods[-1].end
    bounds = {"test_from": to_local_time(start, dataset), "test_until": to_local_time(end, dataset)}
    split = build_split(frame, _use_time_split(dataset).model_copy(update=bounds), content)
    return _build_split_at(frame, dataset, start, split.test, split.groups, content)


def build_period_split(
    frame: pl.DataFrame,
    dataset: DatasetConfig,
    period: Period,
    first_split: Split,
    content: Sequence[str],
) -> Split:
    """Return the split that trains before `period`, and tests on its part of `first_split.test`."""
    test = first_split.test[period.select_indices(frame[TIME].to_numpy()[first_split.test])]
    return _build_split_at(frame, dataset, period.start, test, first_split.groups, content)


def _build_split_at(
    frame: pl.DataFrame,
    dataset: DatasetConfig,
    start: int,
    test: np.ndarray,
    groups: np.ndarray,
    content: Sequence[str],
) -> Split:
    times = frame[TIME].to_numpy()
    first = times[0] if dataset.train_from is None else to_epoch_us(dataset.train_from, dataset)
    train = np.arange(len(times))[Period(first, start).select_indices(times)]
    # Groups decide the folds, and `group_rows` uses statistics of every row that it is given.
    earlier_groups = group_rows(frame.head(int(np.searchsorted(times, start))), dataset, content)
    groups = np.concatenate([earlier_groups, groups[len(earlier_groups) :]])
    return build_split_from_indices(frame, "time", train, test, groups, start)


def _use_time_split(dataset: DatasetConfig) -> DatasetConfig:
    return dataset.model_copy(update={"split": "time", "train_column": None})


def _round_down(time: datetime, unit: timedelta) -> datetime:
    """Return the latest multiple of `unit` after local midnight that is not after `time`."""
    midnight = time.replace(hour=0, minute=0, second=0, microsecond=0)
    return midnight + (time - midnight) // unit * unit


def _to_epoch_us(time: datetime) -> int:
    return (time - _EPOCH) // _MICROSECOND
