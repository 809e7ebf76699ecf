"""Label maturity: which labels were final, and what they said, at a given time."""

from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl

from fraud_core.config.dataset import DatasetConfig
from fraud_core.config.times import MICROSECONDS
from fraud_core.data.column_types import KNOWN_AT, LABEL, TIME
from fraud_core.data.parsing.times import to_epoch_us

_MAX_OUTLIER_FRACTION = 0.1
_MIN_OUTLIER_GAP_US = 3 * MICROSECONDS["d"]  # Longer than a weekend.
_MIN_MISSING_ROWS = 10  # A gap in which fewer rows were expected is ordinary.
_MISSING_ROWS_PER_OUTLIER = 3


def get_export_time(frame: pl.DataFrame, dataset: DatasetConfig) -> int:
    """Return the time at which the labels were exported: `as_of`, or else the end of the table.

    Without `as_of`, the export may have directly followed the last row. `frame` is sorted by time.
    """
    if dataset.as_of is not None:
        return to_epoch_us(dataset.as_of, dataset)
    return _find_last_regular_time(frame[TIME].to_numpy())


def find_mature_rows(frame: pl.DataFrame, dataset: DatasetConfig) -> np.ndarray:
    """Return a mask of the rows that were at least `label_delay` old at the export time."""
    if not dataset.label_delay_us or TIME not in frame:
        return np.ones(frame.height, bool)
    return frame[TIME].to_numpy() + dataset.label_delay_us <= get_export_time(frame, dataset)


def get_labels_at(frame: pl.DataFrame, cutoff: int) -> np.ndarray:
    """Return (n_rows,) float32 labels as they were known at `cutoff`.

    A fraud that was reported after `cutoff` is 0. A row that was immature at `cutoff` is NaN, even
    if it was reported: including only the reported ones would inflate the fraud rate.
    """
    labels = frame[LABEL].cast(pl.Float32).to_numpy()
    if KNOWN_AT not in frame:
        return labels
    times, known_at = frame[TIME].to_numpy(), frame[KNOWN_AT].to_numpy()
    # A legitimate row's label becomes known exactly `label_delay` after the row.
    label_delay = (known_at - times)[labels == 0].max(initial=0)
    labels = np.where((labels == 1) & (known_at > cutoff), np.float32(0), labels)
    return np.where(times + label_delay < cutoff, labels, np.float32("nan"))


def to_local_date(time_us: int, dataset: DatasetConfig) -> date:
    """Return the date of a time in the dataset's `time_zone`."""
    time = datetime(1970, 1, 1, tzinfo=UTC) + timedelta(microseconds=int(time_us))
    return time.astimezone(ZoneInfo(dataset.time_zone)).date()


def _find_last_regular_time(times: np.ndarray) -> int:
    """Return the last of the sorted `times`, excluding outliers such as a mistyped year.

    Outliers follow a gap that, at the table's usual rate, would hold far more rows than they are.
    A false positive only moves the export time back, so it never makes an immature row mature.
    """
    row_count = len(times)
    first, last = row_count // 5, row_count * 4 // 5
    mean_gap = (times[last] - times[first]) / max(last - first, 1)
    tail = times[row_count - 1 - int(_MAX_OUTLIER_FRACTION * row_count) :]
    following_counts = np.arange(len(tail) - 1, 0, -1)
    min_missing_rows = np.maximum(_MISSING_ROWS_PER_OUTLIER * following_counts, _MIN_MISSING_ROWS)
    is_break = np.diff(tail) > np.maximum(min_missing_rows * mean_gap, _MIN_OUTLIER_GAP_US)
    return int(tail[is_break.argmax()] if is_break.any() else tail[-1])
