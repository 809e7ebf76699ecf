"""Performance on accounts with no fraud in training, which a model cannot have memorised."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from fraud_core.data.split import Split
from fraud_core.evaluation.estimate import Estimate
from fraud_core.evaluation.evaluation_set import EvaluationSet
from fraud_core.evaluation.intervals import compute_ranking_metrics

MIN_FRAUDS = 5
# The name of each overall metric, and of the same metric on the subset.
SUBSET_METRICS = {name: f"{name}_no_prior_fraud" for name in ("average_precision", "auroc")}


@dataclass(frozen=True)
class NoPriorFraudSubset:
    """The test rows whose account has no fraud among the training rows."""

    indices: np.ndarray  # Into the test rows.
    fraud_count: int

    @classmethod
    def from_split(cls, accounts: pl.Series, split: Split, test: EvaluationSet) -> Self:
        """`accounts` covers the whole table. A null account has no prior fraud."""
        defrauded = accounts.gather(np.flatnonzero(split.labels == 1)).drop_nulls()
        has_prior_fraud = accounts.gather(split.test).is_in(defrauded.implode()).fill_null(False)
        indices = np.flatnonzero(~has_prior_fraud.to_numpy())
        return cls(indices, int(test.labels[indices].sum()))

    @property
    def row_count(self) -> int:
        return len(self.indices)

    @property
    def is_measurable(self) -> bool:
        return MIN_FRAUDS <= self.fraud_count < self.row_count

    def compute_metrics(self, test: EvaluationSet, scores: np.ndarray) -> dict[str, Estimate]:
        """Return SUBSET_METRICS, paired with the overall metrics; none if not measurable."""
        if not self.is_measurable:
            return {}
        indices = self.indices
        resamples = test.resamples.select_rows(indices)
        metrics = compute_ranking_metrics(
            test.labels[indices], scores[indices], test.weights[indices], resamples
        )
        return {subset_name: metrics[name] for name, subset_name in SUBSET_METRICS.items()}
