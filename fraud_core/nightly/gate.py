"""The promotion gate: a challenger against the champion, on rows that neither trained on."""

import math
from typing import Annotated, Literal

import numpy as np
from pydantic import BaseModel, Field

from fraud_core.evaluation.estimate import Estimate
from fraud_core.evaluation.evaluation_set import EvaluationSet
from fraud_core.evaluation.intervals import measure

MIN_FRAUDS = 10
MAX_MISCALIBRATION = 2  # The largest allowed factor between predicted and actual frauds.
MAX_ALERT_GROWTH = 1.5
REPORTED_METRICS = ("average_precision", "auroc", "log_loss", "mean_ratio")


MetricEstimates = dict[str, Estimate]


class GateResult(BaseModel, frozen=True, validate_by_name=True, serialize_by_alias=True):
    result: Literal["better", "tie", "worse", "unsafe"]
    reason: str
    challenger: MetricEstimates
    difference: MetricEstimates = {}  # Challenger minus champion, paired.
    # The result is "unsafe" because of the alerts alone.
    fails_only_on_alerts: Annotated[bool, Field(alias="only_alerts")] = False


def compute_gate_metrics(
    evaluation_set: EvaluationSet, probabilities: np.ndarray, is_alert: np.ndarray
) -> MetricEstimates:
    """Return the metrics that the gate compares, for one model."""
    labels = evaluation_set.labels
    metrics = measure(labels, probabilities, evaluation_set.weights, evaluation_set.resamples)
    alerts, frauds, true_positives = map(
        evaluation_set.estimate_total, (is_alert, labels, is_alert & labels)
    )
    return {name: metrics[name] for name in REPORTED_METRICS} | {
        "alerts": alerts,
        "precision": true_positives / alerts,
        "recall": true_positives / frauds,
    }


def select_finite_estimates(estimates: MetricEstimates) -> MetricEstimates:
    """Drop the metrics that are undefined, as with one class only. JSON cannot store NaN."""
    return {
        name: estimate
        for name, estimate in estimates.items()
        if math.isfinite(estimate.value + estimate.low + estimate.high)
    }


def evaluate_first_model(evaluation_set: EvaluationSet, challenger: MetricEstimates) -> GateResult:
    """Evaluate a model against a random ranking, when there is no champion."""
    metrics = select_finite_estimates(challenger)
    summary = f"AUROC {metrics['auroc']}, average precision {metrics['average_precision']}"
    if _is_better_than_random(evaluation_set, challenger):
        reason = f"The first model beats chance: {summary}."
        return GateResult(result="better", reason=reason, challenger=metrics)
    reason = f"The first model does not beat chance: {summary}."
    return GateResult(result="worse", reason=reason, challenger=metrics)


def evaluate_challenger(
    evaluation_set: EvaluationSet,
    challenger: MetricEstimates,
    champion: MetricEstimates,
    min_gain: float = 0,
) -> GateResult:
    """Compare the average precision, then check the challenger's calibration and alerts.

    The result is "better" only if the gain is significant and its estimate is at least `min_gain`.
    """
    metrics = select_finite_estimates(challenger)
    difference = select_finite_estimates(
        {name: challenger[name] - champion[name] for name in challenger}
    )
    gain = difference["average_precision"]
    result: Literal["better", "tie", "worse", "unsafe"]
    only_alerts = False
    if gain.high < 0:
        result, description = "worse", "ranks worse than the champion"
    elif not _is_better_than_random(evaluation_set, challenger):
        result, description = "worse", "does not beat chance"
    elif failure := _check_calibration(challenger, champion):
        result, description = "unsafe", failure
    elif failure := _check_alerts(challenger, champion):
        result, description, only_alerts = "unsafe", failure, True
    elif gain.low > 0 and gain.value < min_gain:
        result, description = (
            "tie",
            f"ranks better than the champion, but by less than {min_gain=:g}",
        )
    elif gain.low > 0:
        result, description = "better", "ranks better than the champion"
    else:
        result, description = "tie", "ties with the champion"
    reason = f"The challenger {description}: average precision differs by {gain}."
    return GateResult(
        result=result,
        reason=reason,
        challenger=metrics,
        difference=difference,
        fails_only_on_alerts=only_alerts,
    )


def _is_better_than_random(evaluation_set: EvaluationSet, model: MetricEstimates) -> bool:
    estimate_total = evaluation_set.estimate_total
    fraud_rate = estimate_total(evaluation_set.labels) / estimate_total(1)
    return model["auroc"].low > 0.5 and (model["average_precision"] - fraud_rate).low > 0


def _check_calibration(challenger: MetricEstimates, champion: MetricEstimates) -> str | None:
    """Return a failure relative to the champion: in a new fraud wave, both models underpredict."""
    if (challenger["log_loss"] - champion["log_loss"]).low > 0:
        return "gives worse probabilities than the champion, by log loss"
    ratio = challenger["mean_ratio"]
    is_miscalibrated = ratio.low > MAX_MISCALIBRATION or ratio.high < 1 / MAX_MISCALIBRATION
    is_worse = abs(math.log(ratio.value)) > abs(math.log(champion["mean_ratio"].value)) + 0.2
    if is_miscalibrated and is_worse:
        return f"is badly calibrated, and predicts {ratio.value:.2g} times the real frauds"
    return None


def _check_alerts(challenger: MetricEstimates, champion: MetricEstimates) -> str | None:
    """Return a failure of the alerts. More alerts pass if precision holds, as in a new pattern."""
    growth = challenger["alerts"] / champion["alerts"]
    keeps_precision = challenger["precision"] / champion["precision"]
    if growth.low > MAX_ALERT_GROWTH and keeps_precision.high < 1 / MAX_ALERT_GROWTH:
        return f"raises {growth.value:.1f} times the alerts, and far fewer of them are frauds"
    if (challenger["recall"] / champion["recall"]).high < 1 / MAX_ALERT_GROWTH:
        return "raises alerts on far fewer of the frauds"
    return None
