"""The cost of a policy's actions on an evaluation set, and the amount-threshold baseline."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from fraud_core.evaluation.estimate import Estimate
from fraud_core.evaluation.evaluation_set import EvaluationSet
from fraud_core.evaluation.metrics import ThresholdCurve
from fraud_core.models.policy import APPROVE, DECLINE, REVIEW, Policy


@dataclass(frozen=True)
class CostTotals:
    """Totals over the rows of one currency, in that currency."""

    fraud_count: int
    fraud_total: Estimate  # The loss of approving every row.
    recall: Estimate  # The fraction of `fraud_total` that was reviewed or declined.
    loss: Estimate  # NaN if the policy has no costs in this currency.

    @property
    def saved(self) -> Estimate:
        return self.fraud_total - self.loss

    @property
    def saved_fraction(self) -> Estimate:
        return self.saved / self.fraud_total

    @property
    def has_saved_fraction(self) -> bool:
        return bool(np.isfinite(self.saved_fraction.value))


@dataclass(frozen=True)
class PolicyOutcome:
    """The result of one decision rule. Counts are totals over all the evaluation rows."""

    reviews: Estimate
    declines: Estimate
    recall: Estimate  # The fraction of frauds that were reviewed or declined.
    fpr: Estimate
    # By currency code, most frequent first; the only key is "" if there is no currency column.
    # There is no total over currencies, and rows with a null currency are in no entry.
    costs: dict[str, CostTotals]
    total_weight: float
    true_positive_count: float

    @property
    def alert_count(self) -> float:
        return self.reviews.value + self.declines.value

    @property
    def alert_fraction(self) -> float:
        return self.alert_count / self.total_weight

    @property
    def precision(self) -> float:
        """The fraction of alerts that are fraud; NaN with no alert."""
        return self.true_positive_count / self.alert_count if self.alert_count else np.nan


def evaluate_actions(
    policy: Policy, actions: np.ndarray, evaluation_set: EvaluationSet
) -> PolicyOutcome:
    """Count `actions`, and price them in each currency at the policy's costs."""
    is_flagged = actions != APPROVE
    return PolicyOutcome(
        reviews=evaluation_set.estimate_total(actions == REVIEW),
        declines=evaluation_set.estimate_total(actions == DECLINE),
        recall=evaluation_set.estimate_total(is_flagged & evaluation_set.labels)
        / evaluation_set.estimate_total(evaluation_set.labels),
        fpr=evaluation_set.estimate_total(is_flagged & ~evaluation_set.labels)
        / evaluation_set.estimate_total(~evaluation_set.labels),
        costs=_compute_cost_totals(policy, actions, evaluation_set),
        total_weight=float(evaluation_set.weights.sum()),
        true_positive_count=float(evaluation_set.weights @ (is_flagged & evaluation_set.labels)),
    )


def evaluate_reviews(
    policy: Policy, is_reviewed: np.ndarray, evaluation_set: EvaluationSet
) -> PolicyOutcome:
    """Return the outcome of reviewing the rows of a mask, and approving the others."""
    return evaluate_actions(policy, np.where(is_reviewed, REVIEW, APPROVE), evaluation_set)


def fit_amount_rule(
    policy: Policy, labels: np.ndarray, weights: np.ndarray, frame: pl.DataFrame
) -> float:
    """Return the exposure threshold that minimises the loss, within `policy`'s capacity.

    It is in the policy's main currency, and infinite if no threshold beats approving every row.
    """
    exposures = policy.compute_exposures(frame)
    alerts = ThresholdCurve.from_scores(labels, exposures, weights).alerts
    exposure_curve = ThresholdCurve.from_scores(labels, exposures, weights * exposures)
    savings = exposure_curve.frauds - alerts * policy.review_cost
    if policy.review_fraction is not None:
        savings = savings[alerts <= policy.review_fraction * alerts[-1]]
    return float(exposure_curve.thresholds[savings.argmax()])


def _compute_cost_totals(
    policy: Policy, actions: np.ndarray, evaluation_set: EvaluationSet
) -> dict[str, CostTotals]:
    amounts, scales = (
        policy.get_amounts(evaluation_set.frame),
        policy.get_scales(evaluation_set.frame),
    )
    imputed = np.where(np.isnan(amounts), policy.typical_loss * scales, amounts)
    fraud_amounts = np.nan_to_num(imputed) * evaluation_set.labels
    decline_costs = ~evaluation_set.labels * (policy.decline_cost or 0.0)
    costs = [fraud_amounts, policy.review_cost * scales, decline_costs * scales]
    losses = np.where(np.isnan(scales), np.nan, np.choose(actions, costs))
    caught_amounts = fraud_amounts * (actions != APPROVE)

    outcomes = {}
    for code, indices in _group_by_currency(policy, evaluation_set.frame).items():
        resamples, weights = (
            evaluation_set.resamples.select_rows(indices),
            evaluation_set.weights[indices],
        )
        fraud_total, caught, loss = (
            resamples.estimate_total(weights * values[indices])
            for values in (fraud_amounts, caught_amounts, losses)
        )
        fraud_count = int(evaluation_set.labels[indices].sum())
        outcomes[code] = CostTotals(fraud_count, fraud_total, caught / fraud_total, loss)
    return outcomes


def _group_by_currency(policy: Policy, frame: pl.DataFrame) -> dict[str, np.ndarray]:
    """Return the row indices of each currency, most frequent first."""
    if policy.currency is None:
        return {"": np.arange(len(frame))}
    indexed = policy.get_currencies(frame).to_frame("code").with_row_index().drop_nulls()
    groups = indexed.group_by("code").agg("index", row_count=pl.len())
    groups = groups.sort("row_count", "code", descending=[True, False])
    return {
        code: indices.to_numpy()
        for code, indices in zip(groups["code"], groups["index"], strict=True)
    }
