"""Whether a run continues its model's log: the same table, at the same or a later time."""

import glob
from collections.abc import Sequence
from datetime import datetime, timedelta

from fraud_core.data.sources.factory import is_built_in
from fraud_core.errors import InputError
from fraud_core.models.bundle import ModelBundle
from fraud_core.nightly.audit_log import AuditLog, RetrainRecord
from fraud_core.nightly.daily_statistics import ColumnStatistics, DailyStatistics
from fraud_core.utils.redaction import REDACTED

MAX_CLOCK_LEAD = timedelta(days=1)  # Tomorrow's date as `as_of` means all of today's rows.
MAX_FUTURE_FEED_LAG = timedelta(days=2)
MIN_EQUAL_COLUMN_FRACTION = 0.75


def find_latest_as_of(runs: Sequence[RetrainRecord]) -> datetime | None:
    """Return the latest `as_of` of `runs`, except a future one of a run that read no table."""
    times = (run.as_of for run in runs if run.issues is not None or run.as_of <= run.created_at)
    return max(times, default=None)


def is_future_dated(run: RetrainRecord) -> bool:
    return run.as_of > run.created_at + MAX_CLOCK_LEAD


def require_rows_until_as_of(run: RetrainRecord) -> None:
    """Refuse a future `as_of`, unless the table reaches it, as a simulated one does."""
    if run.feed_lag_us is None or timedelta(microseconds=run.feed_lag_us) > MAX_FUTURE_FEED_LAG:
        raise InputError(
            f"as_of {run.as_of:%F %R} UTC is in the future, so immature labels would count as "
            "final: correct `as_of`, or remove it"
        )


def get_previous_source(log: AuditLog, champion: ModelBundle | None) -> str | None:
    if sources := log.sources:
        return sources[-1]
    return champion.dataset.source if champion else None


def should_compare_tables(
    run: RetrainRecord, previous_source: str | None, log: AuditLog, has_other_query: bool = False
) -> bool:
    """Return whether the table of `run` must be compared with the champion's profile."""
    if run.accept_source or previous_source is None:
        return False
    if run.source != previous_source:
        return True
    # Equal redacted URLs may differ in their queries. An accepted table no longer matches the
    # profile, until it has produced a champion.
    is_accepted = any(r.accept_source and r.champion == run.champion for r in log.runs)
    return (has_other_query or REDACTED in previous_source) and not is_accepted


def is_source_missing(source: str) -> bool:
    """Return whether `source` is a local path or glob that matches nothing."""
    if "://" in source or is_built_in(source):
        return False
    return not any(glob.glob(pattern, recursive=True) for pattern in (glob.escape(source), source))  # noqa: PTH207


def require_same_table(
    run: RetrainRecord,
    days: Sequence[DailyStatistics],
    previous_source: str | None,
    reference_days: Sequence[DailyStatistics],
) -> None:
    """Refuse `days` unless half of those that are in `reference_days` have the same statistics."""
    by_date = {day.day: day for day in days}
    matches = [_is_same_day(by_date[day.day], day) for day in reference_days if day.day in by_date]
    if not matches or 2 * sum(matches) < len(matches):
        raise InputError(
            f"The model {run.name} belongs to {previous_source}, and the days of {run.source} do "
            "not match that table's: give this dataset its own `name`, or run "
            "`retrain --accept-source` once if it replaces that table"
        )


def _is_same_day(day: DailyStatistics, reference: DailyStatistics) -> bool:
    checksums = {day.account_checksum, reference.account_checksum} - {None}
    if day.row_count != reference.row_count or len(checksums) > 1:
        return False
    shared = day.columns.keys() & reference.columns.keys()
    equal_count = sum(_is_same_column(day.columns[n], reference.columns[n]) for n in shared)
    return bool(shared) and equal_count >= MIN_EQUAL_COLUMN_FRACTION * len(shared)


def _is_same_column(column: ColumnStatistics, reference: ColumnStatistics) -> bool:
    # Magnitudes are rounded to 0.01, and another file format may round the other way.
    is_close = abs((column.log_mean or 0) - (reference.log_mean or 0)) < 0.015
    return is_close and (column.non_null_count, column.distinct_count) == (
        reference.non_null_count,
        reference.distinct_count,
    )
