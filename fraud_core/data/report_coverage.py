"""Detects periods that the table of fraud reports does not cover.

With no `label` column, every unreported row is legitimate, so a missing month of reports would
mislabel that month's frauds. An export may have been filtered by the time of the report or by the
time of the transaction, so both sequences are searched for a gap that is too long to be chance.
"""

import numpy as np
import polars as pl

from fraud_core.config.dataset import DatasetConfig
from fraud_core.config.times import MICROSECONDS
from fraud_core.data.column_types import KNOWN_AT, LABEL, TIME
from fraud_core.data.maturity import get_export_time, to_local_date
from fraud_core.data.parsing.times import to_epoch_us
from fraud_core.errors import InputError

_SIGNIFICANCE_LEVEL = 1e-4
_EDGE_SIGNIFICANCE_LEVEL = 2e-4
_MAX_GAP_COUNT = 5  # A few stray reports divide one uncovered period into several gaps.
_MIN_EVENT_COUNT = 10
_NEIGHBOR_COUNT = 15  # On each side.
_LOCAL_LIMIT_SCALES = 12
_EDGE_LOCAL_LIMIT_SCALES = 8
_MIN_GAP_FRACTION = 0.02  # Of the expected events.
_MIN_TRANSACTION_GAP_US = 3 * MICROSECONDS["d"]
_MIN_REPORT_GAP_US = 6 * MICROSECONDS["d"]  # Reporting pauses over weekends and holidays.
_LAG_QUANTILE_LEVELS = (np.arange(32) + 0.5) / 32


def require_report_coverage(
    frame: pl.DataFrame, dataset: DatasetConfig, is_labelled: np.ndarray
) -> None:
    """Raise InputError if `reports` omits part of the period that training and the test use.

    `frame` is sorted by time, and `is_labelled` marks the rows that may be trained or tested on.
    `missing_label = "legitimate"` states that the reports are complete.
    """
    if not dataset.reports or dataset.label or dataset.missing_label == "legitimate":
        return
    label_delay = dataset.label_delay_us or 0
    end = get_export_time(frame, dataset)
    if dataset.test_until is not None:
        end = min(end, to_epoch_us(dataset.test_until, dataset) + label_delay)
    is_used = is_labelled & (frame[TIME].to_numpy() <= end)
    if dataset.train_from is not None:
        is_used &= frame[TIME].to_numpy() >= to_epoch_us(dataset.train_from, dataset)
    row_times = frame[TIME].to_numpy()[is_used]
    is_reported = (frame[LABEL] == 1) & (frame[KNOWN_AT] <= end) & pl.Series(is_used)
    frauds = frame[[TIME, KNOWN_AT, *dataset.entities[:1]]].filter(is_reported)
    if dataset.account:
        frauds = _drop_repeat_frauds(frauds, dataset.account)
    if frauds.height < _MIN_EVENT_COUNT:
        return

    fraud_times, report_times = frauds[TIME].to_numpy(), frauds[KNOWN_AT].to_numpy()
    lags = np.quantile(report_times - fraud_times, _LAG_QUANTILE_LEVELS).astype(np.int64)
    searches = {
        "is dated": (np.sort(report_times), lags, end, _MIN_REPORT_GAP_US),
        "names a row": (fraud_times, np.zeros(1, int), end - label_delay, _MIN_TRANSACTION_GAP_US),
    }
    for description, search in searches.items():
        if gaps := _find_gaps(row_times, *search):
            raise InputError(_describe_gaps(gaps, description, row_times[0], search[2], dataset))


def _drop_repeat_frauds(frauds: pl.DataFrame, account: str) -> pl.DataFrame:
    """Keep an account's first fraud in each `_MIN_TRANSACTION_GAP_US`: a burst is one event."""
    episodes = frauds[[account]].hstack([frauds[TIME] // _MIN_TRANSACTION_GAP_US])
    return frauds.filter(episodes.hash_rows().is_first_distinct() | frauds[account].is_null())


def _find_gaps(
    row_times: np.ndarray, event_times: np.ndarray, lags: np.ndarray, end: int, min_duration: int
) -> list[tuple[int, int]]:
    """Return the (start, end) times of significant gaps between sorted events, in time order.

    A gap's size is the number of rows whose events were due in it, given the quantiles `lags` of
    the time from a row to its event. So neither the lag nor a period with no rows makes a gap.
    """
    bounds = np.concatenate([row_times[:1], event_times[event_times <= end], [end]])
    if len(bounds) - 2 < _MIN_EVENT_COUNT:
        return []
    sizes = np.diff(np.mean([np.searchsorted(row_times, bounds - lag) for lag in lags], axis=0))
    is_material = (np.diff(bounds) >= min_duration) & (sizes >= _MIN_GAP_FRACTION * sizes.sum())
    largest_first = np.argsort(-sizes)
    for count in range(_MAX_GAP_COUNT, 0, -1):
        largest, others = np.sort(largest_first[:count]), np.sort(largest_first[count:])
        is_one_period = largest[-1] - largest[0] < count
        if not is_one_period and sizes[others].sum() < sizes.sum() / 2:
            continue  # Frauds that come in a few bursts leave such gaps too.
        if all(sizes[index] > _compute_gap_limit(sizes, others, index) for index in largest):
            return [(bounds[i], bounds[i + 1]) for i in largest if is_material[i]]
    return []


def _compute_gap_limit(sizes: np.ndarray, others: np.ndarray, index: int) -> float:
    """Return the size that gap `index` rarely exceeds, if it is exponential like the `others`.

    The tail is Lomax, which allows for the error of estimating the scale from few events. An
    inner gap is the largest of many, so its level is Bonferroni-corrected; an edge gap's is not.
    """
    if not (total := sizes[others].sum()):
        return np.inf
    event_count = total / _estimate_scale(sizes[others])
    level, scale_count = _SIGNIFICANCE_LEVEL / event_count, _LOCAL_LIMIT_SCALES
    if index in (0, len(sizes) - 1):
        level, scale_count = _EDGE_SIGNIFICANCE_LEVEL, _EDGE_LOCAL_LIMIT_SCALES
    # The fraud rate drifts, so the gap must also be large among its neighbors.
    middle = int(np.searchsorted(others, index))
    neighbors = sizes[others[max(middle - _NEIGHBOR_COUNT, 0) : middle + _NEIGHBOR_COUNT]]
    local_limit = scale_count * _estimate_scale(neighbors) if neighbors.any() else 0.0
    return max(total * (level ** (-1 / event_count) - 1), local_limit)


def _estimate_scale(sizes: np.ndarray) -> float:
    """Return the mean gap, size-weighted so that a burst or a batch counts as one event."""
    return max(np.square(sizes).sum() / (2 * sizes.sum()), sizes.mean())


def _describe_gaps(
    gaps: list[tuple[int, int]], description: str, start: int, end: int, dataset: DatasetConfig
) -> str:
    gap_start, gap_end = max(gaps, key=lambda gap: gap[1] - gap[0])
    fixes = ["export `reports` for the whole period"]
    if gaps[-1][1] < end:
        fixes.append(f"set `train_from` to {to_local_date(gaps[-1][1], dataset)}")
    if gaps[0][0] > start:
        fixes.append(f"set `as_of` to {to_local_date(gaps[0][0], dataset)}")
    return (
        f"No report {description} between {to_local_date(gap_start, dataset)} and "
        f"{to_local_date(gap_end, dataset)}, although many were due, so that period's frauds would "
        f"count as legitimate: {', or '.join(fixes)}. If it had no fraud, set "
        'missing_label = "legitimate"'
    )
