"""The median statistics of the reference days, against which each day is checked."""

from collections.abc import Sequence
from statistics import median

from fraud_core.nightly.daily_statistics import ColumnStatistics, DailyStatistics

REFERENCE_DAYS = 56


def compute_baseline(days: Sequence[DailyStatistics]) -> DailyStatistics:
    """Return the median day. Its label counts are those of a day that has matured."""
    row_count = round(median(day.row_count for day in days))
    mature = [day for day in days if day.mature_count]
    labelled = _compute_median([day.labelled_count / day.mature_count for day in mature]) or 0
    fraud_rate = (
        _compute_median(
            [day.mature_fraud_count / day.labelled_count for day in mature if day.labelled_count]
        )
        or 0
    )
    fraud_count = round(row_count * labelled * fraud_rate)
    return DailyStatistics(
        day=days[-1].day,
        row_count=row_count,
        duplicate_count=round(
            row_count * median(day.duplicate_count / day.row_count for day in days)
        ),
        mature_count=row_count,
        labelled_count=round(row_count * labelled),
        mature_fraud_count=fraud_count,
        fraud_count=fraud_count,
        negative_fraction=_compute_median([day.negative_fraction for day in days]),
        columns={
            name: _get_median_statistics(
                [(day.row_count, day.columns[name]) for day in days], row_count
            )
            for name in days[-1].columns
        },
        amounts={
            currency: _get_median_statistics(
                [(day.row_count, day.amounts[currency]) for day in days if currency in day.amounts],
                row_count,
            )
            for currency in {currency for day in days for currency in day.amounts}
        },
    )


def _get_median_statistics(
    samples: Sequence[tuple[int, ColumnStatistics]], row_count: int
) -> ColumnStatistics:
    """Return the median of (row count, statistics) samples, for a day of `row_count` rows."""
    return ColumnStatistics(
        non_null_count=round(
            row_count * median(sample.non_null_count / count for count, sample in samples)
        ),
        distinct_count=round(median(sample.distinct_count for _, sample in samples)),
        log_mean=_compute_median([sample.log_mean for _, sample in samples]),
        log_std=_compute_median([sample.log_std for _, sample in samples]),
    )


def _compute_median(values: Sequence[float | None]) -> float | None:
    non_null = [value for value in values if value is not None]
    return median(non_null) if non_null else None
