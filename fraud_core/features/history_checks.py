"""Checks that a history can serve a model's features, over times and counts alone.

Times are microseconds since 1970, and days are days since 1970, both in UTC.
"""

import math
from typing import Self

import numpy as np
import polars as pl
from pydantic import BaseModel

from fraud_core.config.times import MICROSECONDS, parse_duration_us
from fraud_core.data.column_types import TIME
from fraud_core.errors import InputError
from fraud_core.features.catalog.calendar import WEEKDAY
from fraud_core.features.plan import FeaturePlan

STALE_AFTER = "36h"  # Today's rows pass with last night's export; a missed night soon does not.
NO_HISTORY_FIX = "give earlier rows with --history, or pass --no-history if there are none"
MAX_GAP_DAYS = 7  # A longer gap counts as this long, so one mistyped date adds little coverage.
MIN_COMPLETE_FRACTION = 0.95
MIN_ACCOUNTS = 10  # With fewer accounts to score, their absence from the history shows nothing.
_SUMMARY_DAYS = 90
_LATEST_DAYS = 3
_RECENT_ROWS = 1000
_EXAMINED_GAP_COUNT = 10
_REFERENCE_DAYS = 7  # One of each weekday.
_MIN_MISSING_ROWS = 10  # A period that usually has this many rows is not empty by chance.
_MIN_UNIQUE_DIGITS = 8  # Two numbers this long are not equal by chance.
_DAY = MICROSECONDS["d"]


class HistorySummary(BaseModel, frozen=True):
    """The extent of a table. A model stores that of its training table."""

    first_day: int
    covered_days: int
    row_counts: dict[int, int] = {}  # By day, for the latest days that have rows.

    @classmethod
    def from_counts(cls, days: np.ndarray, row_counts: np.ndarray) -> Self:
        """Summarise the non-empty result of `count_rows_by_day`."""
        latest = zip(days[-_SUMMARY_DAYS:], row_counts[-_SUMMARY_DAYS:], strict=True)
        return cls(
            first_day=get_first_day(days),
            covered_days=count_covered_days(days),
            row_counts={int(day): int(count) for day, count in latest},
        )

    @classmethod
    def from_training_table(cls, table: pl.DataFrame, account: str, trained_until: int) -> Self:
        """Summarise the rows up to `trained_until` of a table in canonical order."""
        times, account_keys = table[TIME].to_numpy(), table[account].hash().to_numpy()
        days, row_counts = count_rows_by_day(times, account_keys)
        end = np.searchsorted(days, trained_until // _DAY, "right")
        return cls.from_counts(days[:end], row_counts[:end])

    @classmethod
    def from_plan(cls, plan: FeaturePlan, trained_until: int) -> Self:
        """Return a lower bound for a model that was saved without a summary."""
        covered_days = 6 if WEEKDAY.name in plan.features else 0  # See `plan_features`.
        return cls(first_day=trained_until // _DAY - covered_days, covered_days=covered_days)


def count_rows_by_day(times: np.ndarray, account_keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the days of rows that are sorted by time and account, and the row count of each.

    Rows with the same time and account count once, so removing a double load loses no rows.
    """
    is_first = np.ones(len(times), bool)
    is_first[1:] = (times[1:] != times[:-1]) | (account_keys[1:] != account_keys[:-1])
    days = times[is_first] // _DAY
    starts = np.flatnonzero(np.diff(days, prepend=days[:1] - 1))
    return days[starts], np.diff(starts, append=len(days))


def count_covered_days(days: np.ndarray) -> int:
    return int(np.minimum(np.diff(days), MAX_GAP_DAYS).sum())


def get_first_day(days: np.ndarray) -> int:
    """Return the first of sorted `days` that is not an isolated outlier."""
    is_followed = np.diff(days) <= MAX_GAP_DAYS
    return int(days[is_followed.argmax() if is_followed.any() else 0])


def get_lookback_days(plan: FeaturePlan) -> int:
    """Return the number of days that the model's longest window reaches back."""
    return math.ceil(plan.lookback_us / _DAY)


def require_fresh(history_times: np.ndarray, times: np.ndarray) -> None:
    """Refuse `times` that follow a gap. Rows later than the history fill it for one another."""
    # One row with a mistyped year must not make the history look fresh for ever.
    past = history_times[: np.searchsorted(history_times, times.max(), "right")]
    if not len(past):
        if _is_unusual_gap(history_times[0] - times.max(), history_times):
            raise InputError(f"The history begins after the last row to score: {NO_HISTORY_FIX}")
        return
    gap = np.diff(np.sort(times[times > past[-1]]), prepend=past[-1]).max(initial=0)
    if _is_unusual_gap(gap, past):
        raise InputError(
            f"The history is stale: it ends at {format_time(past[-1])}, and {gap / _DAY:,.1f} "
            "days of rows are missing before those to score: bring it up to date, give newer "
            "rows with --history, or pass --allow-stale"
        )


def find_missing_period(history_times: np.ndarray, times: np.ndarray) -> tuple[int, int] | None:
    """Return the bounds of a gap, after the history and before one of `times`, that lacks rows.

    A gap lacks rows if the same hours had traffic on each of the history's latest days. So a
    quiet night or weekend is no such gap, and a busy half hour is.
    """
    past = history_times[: np.searchsorted(history_times, times.max(), "right")]
    if not len(past):
        return None
    later_times = pl.Series(times[times > past[-1]]).unique().sort()  # Faster than np.unique.
    bounds = np.append(past[-1], later_times.to_numpy())
    for index in np.argsort(-np.diff(bounds), kind="stable")[:_EXAMINED_GAP_COUNT]:
        start, end = int(bounds[index]), int(bounds[index + 1])
        first_shift = -((past[-1] - end) // _DAY)
        shifts = (first_shift + np.arange(_REFERENCE_DAYS)) * _DAY
        shifts = shifts[start - shifts >= past[0]]
        counts = np.searchsorted(past, end - shifts) - np.searchsorted(
            past, start - shifts, "right"
        )
        if (len(counts) and counts.min() >= _MIN_MISSING_ROWS) or _is_unusual_gap(
            end - start, past
        ):
            return start, end
    return None


def format_time(time: int) -> str:
    return f"{np.datetime_as_string(np.datetime64(int(time), 'us'), 'm')} UTC"


def require_coverage(
    days: np.ndarray, last_time: int, lookback_days: int, training: HistorySummary
) -> None:
    """Refuse a history whose `days` up to `last_time` span less than the model's windows.

    A history is long enough if it starts with the training table, or is as long as that was.
    """
    covered_days = count_covered_days(days[: np.searchsorted(days, last_time // _DAY, "right")])
    # Both spans are rounded to whole days.
    required_days = min(lookback_days, training.covered_days) - 1
    if covered_days < required_days and get_first_day(days) > training.first_day:
        raise InputError(
            f"The history is too short: it covers {covered_days + 1} days, and the model's "
            f"features look back {lookback_days}: give a longer one with --history, or pass "
            "--allow-stale"
        )


def compute_completeness(
    days: np.ndarray, row_counts: np.ndarray, reference: HistorySummary, *, may_end_earlier: bool
) -> float:
    """Return the rows of a history as a fraction of those that `reference` had on the same days.

    Old rows may expire, so days up to the history's first are not compared. With
    `may_end_earlier`, nor are those from its last on.
    """
    expected = {
        day: count
        for day, count in reference.row_counts.items()
        if day > days[0] and not (may_end_earlier and day >= days[-1])
    }
    if not expected:
        return 1.0
    actual = dict(zip(days.tolist(), row_counts.tolist(), strict=True))
    periods = [list(expected)]
    if not may_end_earlier and days[-1] <= max(expected):
        periods.append(periods[0][-_LATEST_DAYS:])  # All that a truncated file in time order lacks.
    return min(
        sum(actual.get(day, 0) for day in period) / sum(expected[day] for day in period)
        for period in periods
    )


def require_complete(completeness: float, reference_name: str, fix: str) -> None:
    if completeness < MIN_COMPLETE_FRACTION:
        raise InputError(
            f"The history is incomplete: it has {completeness:.0%} of the rows that "
            f"{reference_name} had for the same days: wait until its export has finished, {fix}"
        )


def require_same_id_format(history_ids: pl.Series, unknown_ids: pl.Series) -> None:
    """Refuse `unknown_ids` if most are `history_ids` in another format. New ids are accepted.

    `history_ids` is the result of `normalize_ids`, and `unknown_ids` are distinct raw values.
    """
    normalized = normalize_ids(unknown_ids)
    is_match = normalized.is_in(history_ids.implode())
    if normalized.str.contains(r"^[0-9]+$").all():  # The history's prefix may have been dropped.
        is_match |= normalized.is_in(history_ids.str.replace_all(r"[^0-9]", "").implode())
    if 2 * is_match.sum() >= len(unknown_ids):
        raise InputError(
            f"The history has none of the {len(unknown_ids):,} values of {unknown_ids.name} to "
            f"score, but has {is_match.sum():,} of them in another format: write them as the "
            f"history does, {NO_HISTORY_FIX}"
        )


def normalize_ids(ids: pl.Series) -> pl.Series:
    """Return ids without case, punctuation or zero padding, and a long number without its affix."""
    text = (
        ids.cast(pl.String)
        .str.to_lowercase()
        .str.replace(r"\.0+$", "")
        .str.replace_all(r"[\W_]", "")
    )
    text = text.str.replace_all(r"(^|[^0-9])0+([0-9])", "${1}${2}")
    return text.str.replace(rf"^[^0-9]*([0-9]{{{_MIN_UNIQUE_DIGITS},}})[^0-9]*$", "${1}")


def _is_unusual_gap(gap: int, times: np.ndarray) -> bool:
    """Return whether `gap` is longer than a weekend, and than the gaps of a sparse table."""
    if gap <= parse_duration_us(STALE_AFTER):
        return False
    recent_count = len(times) - int(np.searchsorted(times, times[-1] - parse_duration_us("28d")))
    recent = times[-max(recent_count, _RECENT_ROWS) :]
    gaps = np.sort(np.diff(recent, prepend=recent[0]))
    return gap > 2 * int(gaps[-min(2, len(gaps))])  # The longest of all may be an outage.
