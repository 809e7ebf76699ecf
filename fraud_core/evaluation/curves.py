"""Curves of a model's test scores: reliability, operating points and performance over time."""

from dataclasses import dataclass

import numpy as np

from fraud_core.data.column_types import TIME
from fraud_core.evaluation.estimate import Estimate
from fraud_core.evaluation.evaluation_set import EvaluationSet
from fraud_core.evaluation.intervals import compute_ranking_metrics
from fraud_core.evaluation.metrics import ThresholdCurve

MIN_FRAUDS_PER_BIN = 8
MIN_FRAUDS_PER_PERIOD = 15
MAX_PERIODS = 12
OPERATING_FPRS = (0.001, 0.01, 0.05)
OPERATING_RECALLS = (0.5, 0.8, 0.95, 0.99)
_NORMAL_QUANTILE = 1.959963984540054  # At 0.975.
# Deciles of the score. Frauds concentrate in the top one, so it is split into quintiles, twice.
_BIN_QUANTILES = np.unique([*np.arange(1, 5) / 250, *np.arange(1, 5) / 50, *np.arange(1, 11) / 10])


@dataclass(frozen=True)
class ReliabilityCurve:
    """Predicted and observed fraud rates in quantile bins, by descending score."""

    predicted: np.ndarray
    observed: np.ndarray
    low: np.ndarray  # Wilson's 95% interval of `observed`.
    high: np.ndarray


def compute_reliability(curve: ThresholdCurve, fraud_count: int) -> ReliabilityCurve:
    """Bin a curve of probabilities. Bins with under MIN_FRAUDS_PER_BIN frauds are merged."""
    alerts, recall = curve.alerts, curve.recall
    min_recall_step = MIN_FRAUDS_PER_BIN / fraud_count
    edges = [0]
    for edge in np.searchsorted(alerts, _BIN_QUANTILES[:-1] * alerts[-1]):
        if min(recall[edge] - recall[edges[-1]], 1 - recall[edge]) >= min_recall_step:
            edges.append(edge)
    edges.append(len(alerts) - 1)
    expected = np.append(0, np.cumsum(curve.thresholds[1:] * np.diff(alerts)))
    sizes = np.diff(alerts[edges])
    rate = (np.diff(curve.frauds[edges]) / sizes).clip(max=1)
    # With weights, a bin's effective sample size is its unweighted fraud count over its rate.
    fraud_counts = np.diff(recall[edges]) * fraud_count
    # Wilson's interval in closed form, because scipy.stats takes 0.5 s to import.
    shrinkage = _NORMAL_QUANTILE**2 * rate / fraud_counts
    half_width = np.sqrt(shrinkage * rate * (1 - rate) + shrinkage**2 / 4)
    low, high = ((rate + shrinkage / 2 + sign * half_width) / (1 + shrinkage) for sign in (-1, 1))
    return ReliabilityCurve(np.diff(expected[edges]) / sizes, rate, low, high)


def find_operating_thresholds(curve: ThresholdCurve) -> dict[str, float]:
    """Return a probability threshold for each target FPR and recall, by ascending alert count.

    Each has few digits and lies strictly between two scores, so `>` and `>=` flag the same rows.
    """
    indices = {
        f"Flag at most {limit * 100:g}% of legitimate rows": int(
            np.searchsorted(curve.fpr, limit, "right") - 1
        )
        for limit in OPERATING_FPRS
    }
    for target in OPERATING_RECALLS:
        indices[f"Catch {target:.0%} of fraud"] = int(np.searchsorted(curve.recall, target))
    scores = np.append(curve.thresholds, 0)
    return {
        goal: _find_shortest_decimal(scores[index + 1], scores[index])
        for goal, index in sorted(indices.items(), key=lambda item: item[1])
        if index > 0
    }


def _find_shortest_decimal(low: float, high: float) -> float:
    """Return a number with few digits in (low, high), or `low` if no float lies between them."""
    candidates = (float(f"{(low + high) / 2:.{digit_count}g}") for digit_count in range(1, 18))
    return next((value for value in candidates if low < value < high), float(low))


def compute_precision_over_time(
    evaluation_set: EvaluationSet, scores: np.ndarray
) -> dict[int, Estimate]:
    """Return average precision in periods of equal length, keyed by each period's midpoint.

    The result is empty without a time column, or with too few frauds for two periods.
    """
    period_count = min(MAX_PERIODS, evaluation_set.fraud_count // MIN_FRAUDS_PER_PERIOD)
    if TIME not in evaluation_set.frame.columns or period_count < 2:
        return {}
    times = evaluation_set.frame[TIME].to_numpy()
    edges = np.linspace(times.min(), times.max(), period_count + 1)
    period_of_row = np.searchsorted(edges[1:-1], times, "right")
    precision = {}
    for period in np.unique(period_of_row[evaluation_set.labels]):
        indices = np.flatnonzero(period_of_row == period)
        metrics = compute_ranking_metrics(
            evaluation_set.labels[indices],
            scores[indices],
            evaluation_set.weights[indices],
            evaluation_set.resamples.select_rows(indices),
        )
        precision[int(edges[period : period + 2].mean())] = metrics["average_precision"]
    return precision if len(precision) > 1 else {}
