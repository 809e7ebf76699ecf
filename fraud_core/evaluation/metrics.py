"""Point metrics of one set of scores, and the validation of their arrays."""

from dataclasses import dataclass
from typing import Self

import numpy as np

MIN_PROBABILITY = float(np.finfo(np.float64).eps)


@dataclass(frozen=True)
class ThresholdCurve:
    """Cumulative weights at each distinct score, in descending order from a threshold of inf.

    Unlike scikit-learn's curves, it accepts the -inf of a row that the incumbent did not score.
    """

    thresholds: np.ndarray
    frauds: np.ndarray  # Weight of the frauds that score at least the threshold.
    legitimate: np.ndarray

    @classmethod
    def from_scores(
        cls, labels: np.ndarray, scores: np.ndarray, weights: np.ndarray | None = None
    ) -> Self:
        labels, scores, weights = validate_arrays(labels, scores, weights)
        order = np.argsort(-scores)
        ranked, weights = scores[order], weights[order]
        fraud_weights = weights * labels[order]
        last_of_tie = np.append(ranked[1:] != ranked[:-1], True)
        return cls(
            np.append(np.inf, ranked[last_of_tie]),
            np.append(0, np.cumsum(fraud_weights)[last_of_tie]),
            np.append(0, np.cumsum(weights - fraud_weights)[last_of_tie]),
        )

    @property
    def alerts(self) -> np.ndarray:
        return self.frauds + self.legitimate

    @property
    def recall(self) -> np.ndarray:
        return self.frauds / self.frauds[-1]

    @property
    def fpr(self) -> np.ndarray:
        return self.legitimate / self.legitimate[-1]

    @property
    def precision(self) -> np.ndarray:
        alerts = self.alerts
        return np.divide(self.frauds, alerts, out=np.ones_like(alerts), where=alerts > 0)


def validate_arrays(
    labels: np.ndarray, scores: np.ndarray, weights: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return labels as booleans, and scores and weights as float64, or raise ValueError."""
    labels, scores = np.asarray(labels), np.asarray(scores, np.float64)
    weights = np.ones(scores.shape) if weights is None else np.asarray(weights, np.float64)
    if labels.ndim != 1 or not labels.shape == scores.shape == weights.shape:
        raise ValueError(
            f"Expected (row_count,) arrays: {labels.shape=}, {scores.shape=}, {weights.shape=}"
        )
    is_fraud = labels == 1
    if invalid_count := np.count_nonzero(~is_fraud & (labels != 0)):
        raise ValueError(f"{invalid_count} labels are neither 0 nor 1")
    if invalid_count := np.count_nonzero(np.isnan(scores)):
        raise ValueError(f"{invalid_count} scores are NaN")
    return is_fraud, scores, weights


def compute_auroc(
    labels: np.ndarray, scores: np.ndarray, weights: np.ndarray | None = None
) -> float:
    """Return the probability that a fraud outscores a legitimate row; NaN with one class only."""
    from sklearn.metrics import roc_auc_score  # Scoring imports this module, without scikit-learn.

    labels, scores, weights = validate_arrays(labels, scores, weights)
    if labels.all() or not labels.any():
        return np.nan
    return float(roc_auc_score(labels, scores, sample_weight=weights))


def compute_average_precision(
    labels: np.ndarray, scores: np.ndarray, weights: np.ndarray | None = None
) -> float:
    """Return the mean, over frauds, of the precision at their score; NaN with no fraud."""
    from sklearn.metrics import average_precision_score

    labels, scores, weights = validate_arrays(labels, scores, weights)
    if not labels.any():
        return np.nan
    return float(average_precision_score(labels, scores, sample_weight=weights))


def compute_row_log_loss(is_fraud: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    likelihood = np.where(is_fraud, probabilities, 1 - probabilities)
    return -np.log(likelihood.clip(MIN_PROBABILITY, 1 - MIN_PROBABILITY))


def compute_daily_card_precision(
    labels: np.ndarray, scores: np.ndarray, accounts: np.ndarray, days: np.ndarray, k: int = 100
) -> np.ndarray:
    """Return (model_count, day_count) fraud rates among each day's `k` top-scored accounts.

    This is the Fraud Detection Handbook's card precision: an account caught on one day is left
    out of later days. `scores` is (model_count, row_count). `accounts` are numbered from 0.
    """
    account_count = int(accounts.max()) + 1
    keys = (days - days.min()).astype(np.int64) * account_count + accounts
    order = np.argsort(keys)
    starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
    # From here on, an entry is one account on one day.
    entry_days, entry_accounts = np.divmod(keys[order[starts]], account_count)
    has_fraud = np.logical_or.reduceat(labels[order] == 1, starts)
    entries_by_day = np.split(np.arange(len(starts)), np.flatnonzero(np.diff(entry_days)) + 1)
    precisions = np.zeros((len(scores), len(entries_by_day)))
    for model, row_scores in enumerate(scores):
        max_scores, caught = (
            np.maximum.reduceat(row_scores[order], starts),
            np.zeros(account_count, bool),
        )
        for day, entries in enumerate(entries_by_day):
            entries = entries[~caught[entry_accounts[entries]]]
            if len(entries) > k:
                entries = entries[np.argpartition(-max_scores[entries], k)[:k]]
            detected = entry_accounts[entries[has_fraud[entries]]]
            caught[detected] = True
            precisions[model, day] = len(detected) / k
    return precisions
