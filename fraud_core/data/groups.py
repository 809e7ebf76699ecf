"""Groups of dependent rows, which splits, folds and resamples never divide."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from fraud_core.config.dataset import DatasetConfig
from fraud_core.data.ordering import find_first_occurrences

_MIN_DISTINCT_FRACTION = 0.25


def group_rows(
    frame: pl.DataFrame, dataset: DatasetConfig, content: Sequence[str] = ()
) -> np.ndarray:
    """Return each row's group id: by account, or else by equal values of `content`."""
    row_indices = np.arange(frame.height)
    if dataset.account:
        accounts = frame[dataset.account]
        is_single_account = accounts.min() == accounts.max()
        return row_indices if is_single_account else find_first_occurrences(accounts)
    if not content:
        return row_indices
    duplicate_ids = find_first_occurrences(frame[list(content)].hash_rows())
    # Equal rows are independent events, not duplicates, if their values are very frequent or the
    # table has few distinct rows.
    sizes = np.bincount(duplicate_ids)
    if np.count_nonzero(sizes) < _MIN_DISTINCT_FRACTION * frame.height:
        return row_indices
    is_coarse = sizes[duplicate_ids] > max(5, frame.height / 100)
    return np.where(is_coarse, row_indices, duplicate_ids)


def assign_group_quantiles(groups: np.ndarray, labels: np.ndarray, seed: int) -> np.ndarray:
    """Return a random quantile in [0, 1) per group, stratified by fraud and row counts."""
    sizes = np.bincount(groups)
    present = np.flatnonzero(sizes)
    fraud_counts = np.bincount(groups, labels)
    shuffled = np.random.default_rng(seed).permutation(present)
    has_fraud = fraud_counts[shuffled] > 0
    quantiles = np.zeros(len(sizes))
    for stratum, mass in ((shuffled[has_fraud], fraud_counts), (shuffled[~has_fraud], sizes)):
        if len(stratum):
            ends = np.cumsum(mass[stratum])
            quantiles[stratum] = (ends - mass[stratum] / 2) / ends[-1]
    return quantiles[groups]
