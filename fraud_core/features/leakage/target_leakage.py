"""Detects a column that alone predicts the label almost perfectly."""

import functools
from collections.abc import Sequence

import numpy as np
import polars as pl

from fraud_core.data.column_types import ColumnType
from fraud_core.data.split import Split
from fraud_core.features.encoders.cross_fitting import FOLD_COUNT, CrossFitter
from fraud_core.features.hashing import hash_values

LEAKAGE_PRECISION = 0.98
_MIN_FRAUDS = 8  # Among many columns, one may rank fewer frauds first by chance.
_MAJORITY_FRAUD_RATE = 0.9
_SAMPLE_ROWS_PER_CLASS = 2000
_SUSPECT_PRECISION = 0.9  # On the sample, without folds: the threshold for the full test.


def get_target_class(split: Split) -> tuple[np.ndarray, str]:
    """Return a mask over `split.train` of the class that leakage tests predict, and its name."""
    is_fraud = split.labels[split.train] == 1
    if is_fraud.mean() >= _MAJORITY_FRAUD_RATE:  # Any ranking of the frauds is precise then.
        return ~is_fraud, "legitimate rows"
    return is_fraud, "frauds"


class TargetLeakageDetector:
    """Tests columns that hold the training rows, in the order of `split.train`."""

    def __init__(self, split: Split) -> None:
        self._split = split
        self._labels = get_target_class(split)[0].astype(np.float64)
        classes = [np.flatnonzero(self._labels == label) for label in (0, 1)]
        samples = [rows[:: max(1, len(rows) // _SAMPLE_ROWS_PER_CLASS)] for rows in classes]
        self._sample = np.concatenate(samples)
        self._has_enough_rows = min(map(len, classes)) >= _MIN_FRAUDS

    def detect_leakage(
        self, column: pl.Series, column_type: ColumnType, reference_times: Sequence[pl.Series]
    ) -> str | None:
        """Return a description of the leak in `column`, or None.

        A date is also tested by its distance to each of `reference_times`, in epoch microseconds.
        """
        if not self._has_enough_rows:
            return None
        views = (
            [column]
            if column_type in (ColumnType.NUMBER, ColumnType.CATEGORY, ColumnType.HIGH_CARDINALITY)
            else []
        )
        if column_type == ColumnType.DATE:
            dates = column.dt.epoch("us")
            views = [dates, *(dates - times for times in reference_times)]
        if column.has_nulls():
            views = views or [column.is_null().cast(pl.Int8)]
        for view in filter(self._is_suspect, views):
            if (precision := self._estimate_average_precision(view)) >= LEAKAGE_PRECISION:
                return f"alone it has an average precision of {precision:.3f} on training rows"
        return None

    @functools.cached_property
    def _folds(self) -> CrossFitter:
        return CrossFitter(self._labels, self._split.assign_folds(FOLD_COUNT, 0)[self._split.train])

    def _is_suspect(self, column: pl.Series) -> bool:
        labels = self._labels[self._sample]
        bins = _assign_bins(column.gather(self._sample), labels)
        rates = np.bincount(bins, labels) / np.maximum(np.bincount(bins), 1)
        return _compute_average_precision(labels, rates[bins]) >= _SUSPECT_PRECISION

    def _estimate_average_precision(self, column: pl.Series) -> float:
        count, frauds = self._folds.sum_by_value(_assign_bins(column, self._labels))
        rankings = [(frauds + self._labels.mean()) / (count + 1)]
        if column.dtype.is_numeric():  # Ranking by the value learns nothing, so it needs no folds.
            values = column.cast(pl.Float64).to_numpy()
            null_score = np.inf if self._labels[np.isnan(values)].sum() else -np.inf
            rankings += [np.nan_to_num(sign * values, nan=null_score) for sign in (1, -1)]
        return max(_compute_average_precision(self._labels, ranking) for ranking in rankings)


def _assign_bins(column: pl.Series, labels: np.ndarray) -> np.ndarray:
    """Return bin indices: one bin per category, or per interval between each class's quantiles."""
    if not column.dtype.is_numeric():
        return np.unique(hash_values(column), return_inverse=True)[1]
    values = column.cast(pl.Float64).to_numpy()
    legitimate, fraud = (np.sort(values[(labels == label) & ~np.isnan(values)]) for label in (0, 1))
    candidate_edges = [
        sorted_values[(quantiles * (len(sorted_values) - 1)).astype(int)]
        for sorted_values, quantiles in (
            (legitimate, np.linspace(0, 1, 65)),
            (fraud, np.arange(1, 8) / 8),
        )
        if len(sorted_values)
    ]
    edges, edge_counts = np.unique(np.concatenate([[np.inf], *candidate_edges]), return_counts=True)
    # A common value, such as 0, gets a separate bin, as do values below the legitimate range.
    just_below = np.nextafter(np.append(edges[edge_counts > 1], legitimate[:1]), -np.inf)
    return np.searchsorted(np.union1d(edges, just_below), values)  # NaN sorts past the last edge.


def _compute_average_precision(labels: np.ndarray, scores: np.ndarray) -> float:
    _, score_ranks = np.unique(-scores, return_inverse=True)
    frauds = np.bincount(score_ranks, labels)
    return float(frauds @ (np.cumsum(frauds) / np.cumsum(np.bincount(score_ranks))) / frauds.sum())
