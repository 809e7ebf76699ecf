"""Every metric of a set of scores, on all resamples at once.

The values equal scikit-learn's, which would sort the rows again for each resample and metric.
"""

import numpy as np

from fraud_core.evaluation.estimate import Estimate
from fraud_core.evaluation.metrics import compute_row_log_loss, validate_arrays
from fraud_core.evaluation.resamples import Resamples
from fraud_core.utils.jit import jit

FPR_LIMITS = {"recall_at_1pct_fpr": 0.01, "recall_at_01pct_fpr": 0.001}
RECALL_TARGETS = {"fpr_at_95pct_recall": 0.95, "fpr_at_99pct_recall": 0.99}
ECE_BIN_COUNT = 10
_RELATIVE_TOLERANCE = 1e-12  # So that 1% of 2,900 rows is 29 despite rounding errors.


def measure(
    labels: np.ndarray, probabilities: np.ndarray, weights: np.ndarray | None, resamples: Resamples
) -> dict[str, Estimate]:
    """Compute the ranking and calibration metrics, with 95% bootstrap intervals.

    Args:
        labels: (row_count,) 1 for fraud and 0 for legitimate.
        probabilities: (row_count,) predicted probabilities of fraud.
        weights: (row_count,) sample weights, or None for equal weights.
        resamples: Resamples of the same rows. Share them between models for paired differences.

    Returns:
        An `Estimate` for each metric, keyed by its column name in the leaderboard.

    Raises:
        ValueError: The shapes differ, a label is not 0 or 1, or a probability is outside [0, 1].

    Example:
        >>> labels, probabilities = np.array([0, 0, 1, 1]), np.array([0.1, 0.4, 0.35, 0.8])
        >>> measure(labels, probabilities, None, Resamples.draw(np.arange(4)))["auroc"].value
        0.75
    """
    arguments = (labels, probabilities, weights, resamples)
    return compute_ranking_metrics(*arguments) | compute_calibration_metrics(*arguments)


def compute_ranking_metrics(
    labels: np.ndarray,
    scores: np.ndarray,
    weights: np.ndarray | None,
    resamples: Resamples,
    alerts: Estimate | None = None,
) -> dict[str, Estimate]:
    """Return the metrics that depend only on the ranking of `scores`.

    Given a number of `alerts`, add `recall_at_same_alerts`: the recall of that many top rows.
    """
    is_fraud, scores, weights = validate_arrays(labels, scores, weights)
    frauds = resamples.estimate_total(weights * is_fraud).replicates
    legitimate = resamples.estimate_total(weights * ~is_fraud).replicates
    order = np.argsort(-scores)
    alert_counts = np.zeros_like(frauds) if alerts is None else alerts.replicates
    totals = np.zeros((7, len(frauds)))
    limits = np.array(
        [fpr * legitimate * (1 + _RELATIVE_TOLERANCE) for fpr in FPR_LIMITS.values()]
        + [recall * frauds * (1 - _RELATIVE_TOLERANCE) for recall in RECALL_TARGETS.values()]
        + [alert_counts]
    )
    _accumulate_curve_metrics(
        _find_step_ends(scores[order], is_fraud[order]),
        is_fraud[order].view(np.uint8),
        weights[order],
        resamples.clusters[order],
        resamples.counts,
        limits,
        totals,
    )
    has_one_class = (frauds == 0) | (legitimate == 0)
    divisors = {
        "auroc": frauds * legitimate,
        "average_precision": frauds,
        **dict.fromkeys(FPR_LIMITS, frauds),
        **dict.fromkeys(RECALL_TARGETS, legitimate),
        **({} if alerts is None else {"recall_at_same_alerts": frauds}),
    }
    return {
        name: Estimate(total / np.where(has_one_class, np.nan, divisor))
        for (name, divisor), total in zip(divisors.items(), totals, strict=False)
    }


def compute_calibration_metrics(
    labels: np.ndarray, probabilities: np.ndarray, weights: np.ndarray | None, resamples: Resamples
) -> dict[str, Estimate]:
    """Return the metrics that depend on the values of `probabilities`."""
    is_fraud, probabilities, weights = validate_arrays(labels, probabilities, weights)
    if invalid_count := np.count_nonzero((probabilities < 0) | (probabilities > 1)):
        raise ValueError(f"{invalid_count} probabilities are outside [0, 1]")
    total_weight, frauds = (
        resamples.estimate_total(weights),
        resamples.estimate_total(weights * is_fraud),
    )
    errors = probabilities - is_fraud
    brier = resamples.estimate_total(weights * errors**2) / total_weight
    rate = (frauds / total_weight).replicates
    bins = np.searchsorted(np.linspace(0, 1, ECE_BIN_COUNT + 1)[1:-1], probabilities, "right")
    bin_errors = np.array(
        [
            bin_error.replicates
            for bin_error in resamples.estimate_bin_totals(weights * errors, bins, ECE_BIN_COUNT)
        ]
    )
    return {
        "brier": brier,
        # Always predicting the fraud rate has the labels' variance as its Brier score.
        "brier_skill": Estimate(1 - (brier / Estimate(rate * (1 - rate))).replicates),
        "log_loss": resamples.estimate_total(
            weights * compute_row_log_loss(is_fraud, probabilities)
        )
        / total_weight,
        "ece": Estimate(np.abs(bin_errors).sum(axis=0)) / total_weight,
        "mean_ratio": Estimate(frauds.replicates + bin_errors.sum(axis=0)) / frauds,
        "accuracy": resamples.estimate_total(weights * ((probabilities >= 0.5) == is_fraud))
        / total_weight,
    }


def _find_step_ends(ranked: np.ndarray, is_fraud: np.ndarray) -> np.ndarray:
    """Return the end index of each linear segment of the ROC curve, for sorted scores."""
    starts = np.append(0, np.flatnonzero(ranked[1:] != ranked[:-1]) + 1)
    has_fraud = np.logical_or.reduceat(is_fraud, starts)
    return np.append(starts[1:][has_fraud[1:] | has_fraud[:-1]], len(ranked))


@jit(error_model="numpy")
def _accumulate_curve_metrics(
    step_ends: np.ndarray,
    is_fraud: np.ndarray,
    weights: np.ndarray,
    clusters: np.ndarray,
    counts: np.ndarray,
    limits: np.ndarray,
    totals: np.ndarray,
) -> None:
    """Iterate over the ranked rows once, with the resamples vectorised in the inner loops.

    The rows of `totals` receive the unnormalised AUROC and average precision, then one value for
    each row of `limits`: frauds at 2 FPR limits, legitimate rows at 2 recall targets, and frauds
    at the alert count.
    """
    replicate_count = counts.shape[1]
    # Plain loops, because array expressions take numba seconds to compile.
    state = np.zeros((4, replicate_count))
    new_legitimate, new_frauds, legitimate, frauds = state[0], state[1], state[2], state[3]
    start = 0
    for end in step_ends:
        for row in range(start, end):
            step, multiplicities, weight = state[is_fraud[row]], counts[clusters[row]], weights[row]
            for replicate in range(replicate_count):
                step[replicate] += weight * multiplicities[replicate]
        start = end
        area, precision = totals[0], totals[1]
        for replicate in range(replicate_count):
            caught = frauds[replicate] + new_frauds[replicate]
            alerts = caught + legitimate[replicate] + new_legitimate[replicate]
            area[replicate] += new_legitimate[replicate] * (caught - new_frauds[replicate] / 2)
            precision[replicate] += new_frauds[replicate] * caught / max(alerts, 1e-300)
        for limit_index in (0, 1, 4):
            limit, result, includes_frauds = (
                limits[limit_index],
                totals[2 + limit_index],
                limit_index == 4,
            )
            for replicate in range(replicate_count):
                remaining = (
                    limit[replicate] - legitimate[replicate] - includes_frauds * frauds[replicate]
                )
                width = new_legitimate[replicate] + includes_frauds * new_frauds[replicate]
                result[replicate] += new_frauds[replicate] * min(
                    max(remaining, 0.0) / max(width, 1e-300), 1.0
                )
        for limit_index in (2, 3):
            limit, result = limits[limit_index], totals[2 + limit_index]
            for replicate in range(replicate_count):
                result[replicate] += new_legitimate[replicate] * (
                    frauds[replicate] < limit[replicate]
                )
        for replicate in range(replicate_count):
            legitimate[replicate] += new_legitimate[replicate]
            frauds[replicate] += new_frauds[replicate]
            new_legitimate[replicate] = new_frauds[replicate] = 0.0
