"""A table as it was known at the `as_of` of a retraining run, partitioned by day."""

import math
import zlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from functools import cached_property
from typing import Self
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl

from fraud_core.config.dataset import DatasetConfig
from fraud_core.config.times import MICROSECONDS, parse_duration_us
from fraud_core.data.column_types import KNOWN_AT, LABEL, ROW, TIME
from fraud_core.data.groups import group_rows
from fraud_core.data.maturity import get_labels_at
from fraud_core.data.parsing.times import to_epoch_us
from fraud_core.data.split import Split, SplitStrategy
from fraud_core.data.splitter import build_split_from_indices
from fraud_core.data.table import TypedTable
from fraud_core.nightly.attacks import find_fraud_waves, sample_fraud_waves
from fraud_core.nightly.audit_log import RetrainRecord
from fraud_core.nightly.baseline import REFERENCE_DAYS
from fraud_core.nightly.daily_statistics import (
    DAY,
    MATURE,
    DailyStatistics,
    compute_daily_statistics,
)
from fraud_core.nightly.day_checks import MIN_ROWS
from fraud_core.nightly.issues import DataQualityIssue
from fraud_core.nightly.serving_report import PeriodSummary

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
ONE_DAY = timedelta(1)

# A challenger trains on the newest rows only, so that training cost does not grow with the table
# and a new pattern is not diluted. It uses more rows if it needs them for TRAINING_FRAUDS.
TRAINING_ROWS = 400_000
TRAINING_FRAUDS = 2_000
MAX_TRAINING_ROWS = 2_000_000


def to_datetime(microseconds: int) -> datetime:
    return EPOCH + timedelta(microseconds=microseconds)


def to_local_day(microseconds: int, dataset: DatasetConfig) -> date:
    return to_datetime(microseconds).astimezone(ZoneInfo(dataset.time_zone)).date()


def to_day_column(microseconds: pl.Expr, dataset: DatasetConfig) -> pl.Expr:
    times = microseconds.cast(pl.Int64).cast(pl.Datetime("us", "UTC"))
    return times.dt.convert_time_zone(dataset.time_zone).dt.date().alias(DAY)


def to_day_count(duration: str) -> int:
    return math.ceil(parse_duration_us(duration) / MICROSECONDS["d"])


def summarize_period(frame: pl.DataFrame) -> PeriodSummary:
    days = pl.col(DAY)
    summary = frame.select(
        first=days.min(), last=days.max(), row_count=pl.len(), fraud_count=pl.sum(LABEL)
    )
    return PeriodSummary(**summary.row(0, named=True))


@dataclass(frozen=True)
class TableSnapshot:
    table: TypedTable
    frame: pl.DataFrame  # With DAY and MATURE, and with no label that was unknown at `as_of`.
    as_of: int

    @classmethod
    def from_table(
        cls, table: TypedTable, as_of: int, earlier_runs: Sequence[RetrainRecord]
    ) -> Self:
        dataset, frame = table.dataset, table.frame
        if TIME not in frame:
            day = _get_arrival_day(earlier_runs, to_local_day(as_of, dataset))
            return cls(table, frame.with_columns(day.alias(DAY), pl.lit(True).alias(MATURE)), as_of)
        frame = frame.with_columns(
            to_day_column(pl.col(TIME), dataset),
            (pl.col(TIME) + dataset.label_delay_us <= as_of).alias(MATURE),
            pl.when(pl.col(KNOWN_AT) <= as_of).then(pl.col(LABEL)).alias(LABEL),
        )
        return cls(table, frame, as_of)

    @property
    def dataset(self) -> DatasetConfig:
        return self.table.dataset

    @property
    def checked_columns(self) -> list[str]:
        excluded = (self.dataset.label, *self.dataset.ignore)
        return [name for name in self.table.schema.column_types if name not in excluded]

    @cached_property
    def daily_statistics(self) -> list[DailyStatistics]:
        """The statistics of each day that has rows, in order."""
        dataset = self.dataset
        return compute_daily_statistics(
            self.frame,
            self.checked_columns,
            dataset.id,
            account=dataset.account,
            amount=dataset.amount,
            currency=dataset.currency,
        )

    @property
    def has_time(self) -> bool:
        return TIME in self.frame

    @property
    def today(self) -> date:
        return to_local_day(self.as_of, self.dataset)

    @property
    def last_mature_day(self) -> date:
        """The last day of which every label is final."""
        if not self.has_time:
            return self.today
        return to_local_day(self.as_of - (self.dataset.label_delay_us or 0), self.dataset) - ONE_DAY

    @property
    def feed_lag(self) -> int | None:
        return self.as_of - self.frame.select(pl.max(TIME)).item() if self.has_time else None

    def get_last_due_day(self, baseline_lag: int | None) -> date | None:
        """Return the last day that has ended, and of which most should have arrived by now."""
        if baseline_lag is None:
            return None
        arrived = self.as_of - baseline_lag - 18 * MICROSECONDS["h"]
        return min(self.today - ONE_DAY, to_local_day(arrived, self.dataset))

    def find_unreported_days(self) -> list[date]:
        """If reports have stopped, return the matured days that were still due some."""
        if not self.dataset.reports:
            return []
        times = self.frame.filter(pl.col(LABEL) == 1)[KNOWN_AT].sort().to_numpy()
        if len(times) < MIN_ROWS:
            return []
        recent = times[times >= times[-1] - REFERENCE_DAYS * MICROSECONDS["d"]]
        time_since_last = self.as_of - recent[-1]
        max_gap = max(np.diff(recent).max(initial=0), MICROSECONDS["d"])
        overdue_count = len(recent) * (time_since_last / max(np.ptp(recent), max_gap))
        if time_since_last <= 2 * max_gap or overdue_count < MIN_ROWS:
            return []
        first = to_local_day(int(recent[-1]) - (self.dataset.label_delay_us or 0), self.dataset)
        days = self.frame.filter(self.is_mature, pl.col(DAY) >= first)[DAY]
        return days.unique().sort().to_list()

    def exclude_issues(
        self, issues: Collection[DataQualityIssue], keep_rows: Collection[DataQualityIssue] = ()
    ) -> pl.DataFrame:
        """Null the labels of days with `issues`, and drop invalid rows, except for `keep_rows`."""
        issue_dates = [issue.day for issue in issues]
        invalid_row_dates = [
            issue.day for issue in issues if issue.invalidates_rows and issue not in keep_rows
        ]
        day = pl.col(DAY)
        valid_labels = pl.when(~day.is_in(pl.lit(issue_dates, pl.List(pl.Date)))).then(
            pl.col(LABEL)
        )
        rows = self.frame.filter(~day.is_in(pl.lit(invalid_row_dates, pl.List(pl.Date))))
        return rows.with_columns(valid_labels.alias(LABEL)).drop(MATURE)

    def build_training_table(self, issues: Collection[DataQualityIssue]) -> TypedTable:
        """Return the valid rows of complete days, so a rerun on the same day has the same table."""
        dataset, frame = self.dataset, self.exclude_issues(issues)
        if self.has_time:
            zone = ZoneInfo(dataset.time_zone)
            end = datetime.combine(self.last_mature_day + ONE_DAY, time(), zone).astimezone(UTC)
            as_of = end + timedelta(microseconds=dataset.label_delay_us or 0)
            is_known = pl.col(KNOWN_AT) < to_epoch_us(as_of, dataset)
            labels = pl.when(self.is_mature | is_known).then(pl.col(LABEL)).alias(LABEL)
            frame = frame.filter(pl.col(DAY) < self.today).with_columns(labels)
            dataset = dataset.model_copy(update={"as_of": as_of})
        return TypedTable(
            frame, self.table.schema, dataset, self.table.digest, self.table.diagnostics
        )

    @property
    def is_mature(self) -> pl.Expr:
        return pl.col(DAY) <= self.last_mature_day

    def get_evaluation_mask(self, frame: pl.DataFrame) -> np.ndarray:
        """Return a mask of the gate window: the newest matured days that have labels.

        With no time column, it is a fixed fraction of the accounts or rows, never trained on.
        """
        is_usable = self.is_mature & pl.col(LABEL).is_not_null()
        if self.has_time:
            days = frame.select(pl.col(DAY).filter(is_usable).unique().sort()).to_series()
            newest = days.tail(max(to_day_count(self.dataset.gate_window), 1))
            return (
                frame.select(is_usable & pl.col(DAY).is_in(newest.implode())).to_series().to_numpy()
            )
        units = frame[self.dataset.account or self.dataset.id or ROW].cast(pl.String).fill_null("")
        uniform_draws = np.array([zlib.crc32(unit.encode()) for unit in units]) / 2**32
        return (uniform_draws < self.dataset.test_fraction) & frame.select(
            is_usable
        ).to_series().to_numpy()

    def build_split(self, frame: pl.DataFrame) -> Split:
        """Train on the rows that were mature when the gate window begins. `frame` is sorted."""
        dataset, is_evaluated = self.dataset, self.get_evaluation_mask(frame)
        evaluation_indices = np.flatnonzero(is_evaluated)
        train_indices = np.flatnonzero(frame[LABEL].is_not_null().to_numpy() & ~is_evaluated)
        strategy: SplitStrategy = "entity" if dataset.account else "random"
        window_start = None
        if self.has_time:
            strategy, window_start = (
                "time",
                to_epoch_us(frame[DAY][int(evaluation_indices[0])], dataset),
            )
            # The split drops immature rows too, but they must not count towards the size limit.
            labels = get_labels_at(frame, window_start)
            train_indices = train_indices[~np.isnan(labels[train_indices])]
            if dataset.train_from is not None:
                first = to_epoch_us(dataset.train_from, dataset)
                train_indices = train_indices[frame[TIME].to_numpy()[train_indices] >= first]
            waves = find_fraud_waves(self.daily_statistics)
            train_indices = train_indices[
                sample_fraud_waves(frame[DAY].gather(train_indices), labels[train_indices], waves)
            ]
            frauds_by_age = np.cumsum(labels[train_indices[::-1]], dtype=np.int64)
            required_row_count = int(np.searchsorted(frauds_by_age, TRAINING_FRAUDS)) + 1
            train_indices = train_indices[
                -min(max(TRAINING_ROWS, required_row_count), MAX_TRAINING_ROWS) :
            ]
        content = [name for name in self.table.schema.column_types if name != dataset.id]
        groups = group_rows(frame, dataset, content)
        return build_split_from_indices(
            frame, strategy, train_indices, evaluation_indices, groups, window_start
        )


def _get_arrival_day(earlier_runs: Sequence[RetrainRecord], today: date) -> pl.Expr:
    """Date each row of an append-only table with no time column by the first run that read it."""
    days = pl.Series([*(run.day for run in earlier_runs), today])
    ends = pl.Series([run.row_count for run in earlier_runs], dtype=pl.Int64).cum_max()
    return pl.lit(days).gather(pl.lit(ends).search_sorted(pl.col(ROW), "right"))
