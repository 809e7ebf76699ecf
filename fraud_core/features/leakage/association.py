"""A univariate significance test of whether a column is associated with the label."""

import math

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from fraud_core.data.column_types import ColumnType
from fraud_core.features.encoders import derived_columns

_SIGNIFICANCE_LEVEL = 0.01
_BIN_COUNT = 10
_MIN_EXPECTED_COUNT = 0.5  # Of frauds in a value, for the chi-squared approximation.


def has_association(values: pl.Series, column_type: ColumnType, is_fraud: np.ndarray) -> bool:
    """Return whether `values`, or a part that the encoder derives from them, predicts `is_fraud`.

    The tests are Bonferroni-corrected, and treat the rows as independent.
    """
    if is_fraud.all() or not is_fraud.any():
        return False
    p_values = []
    for view in _derive_views(values, column_type):
        if view.n_unique() < 2:
            continue
        if view.dtype.is_numeric():
            ranks = view.rank()
            p_values.append(_run_rank_sum_test(ranks.to_numpy().astype(np.float64), is_fraud))
            view = ranks * _BIN_COUNT // (view.count() + 1)
        bins = view.rank("dense").fill_null(0).to_numpy()
        counts, fraud_counts = np.bincount(bins), np.bincount(bins, is_fraud)
        for test in (_run_riskiest_bin_test, _run_chi_squared_test):
            p_values.append(test(counts, fraud_counts, float(is_fraud.mean())))
    return bool(p_values) and min(p_values) * len(p_values) < _SIGNIFICANCE_LEVEL


def compute_negative_log_p_value(
    counts: ArrayLike, fraud_counts: ArrayLike, fraud_rate: float
) -> np.ndarray:
    """Return -log of the Chernoff bound on finding `fraud_counts` frauds among `counts` rows."""
    rates = np.minimum(np.divide(fraud_counts, counts), 1 - 1e-12)
    divergences = rates * np.log(rates / fraud_rate)
    return np.multiply(counts, divergences + (1 - rates) * np.log((1 - rates) / (1 - fraud_rate)))


def _derive_views(values: pl.Series, column_type: ColumnType) -> list[pl.Series]:
    if column_type in (ColumnType.NUMBER, ColumnType.DATE):
        return [values.to_physical()]
    inputs = {"value": column_type}
    parts = derived_columns.derive_categorical_columns(
        inputs
    ) | derived_columns.derive_numeric_columns(inputs, has_time=False)
    expressions = {name: part.expression for name, part in parts.items()}
    return values.to_frame("value").select(**expressions).get_columns()


def _run_rank_sum_test(ranks: np.ndarray, is_fraud: np.ndarray) -> float:
    """Return the two-sided p-value of the Wilcoxon rank-sum test. NaN ranks are skipped."""
    ranks, is_fraud = ranks[~np.isnan(ranks)], is_fraud[~np.isnan(ranks)]
    if not (variance := len(ranks) * ranks.var() * is_fraud.var()):
        return 1.0
    return math.erfc(abs((ranks - ranks.mean()) @ is_fraud) / math.sqrt(2 * variance))


def _run_riskiest_bin_test(
    counts: np.ndarray, fraud_counts: np.ndarray, fraud_rate: float
) -> float:
    """Return a Chernoff bound on the p-value of the bin with the most significant excess."""
    is_risky = (counts > 1) & (fraud_counts > counts * fraud_rate)
    exponent = compute_negative_log_p_value(
        counts[is_risky], fraud_counts[is_risky], fraud_rate
    ).max(initial=0)
    return min(1.0, max(1, int(np.sum(counts > 1))) * math.exp(-exponent))


def _run_chi_squared_test(counts: np.ndarray, fraud_counts: np.ndarray, fraud_rate: float) -> float:
    """Return the p-value of Pearson's chi-squared test, which detects many weak differences."""
    from scipy.special import chdtrc  # Slow to import, and most tables never get here.

    expected = counts * fraud_rate
    is_large = expected >= _MIN_EXPECTED_COUNT
    if np.count_nonzero(is_large) < 2:
        return 1.0
    expected = expected[is_large]
    statistic = np.sum((fraud_counts[is_large] - expected) ** 2 / expected) / (1 - fraud_rate)
    # Small expected counts add variance, which Satterthwaite's scaling matches.
    scale = 1 + np.mean(1 / expected) / 2
    return float(chdtrc(len(expected) / scale, statistic / scale))
