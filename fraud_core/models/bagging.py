"""Sampling, batching and out-of-fold averaging for bagged models."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

BATCH_ROWS = 16_384


@dataclass(frozen=True)
class WeightedSampler:
    """Poisson sampling with inverse-probability weights, so that weighted sums are unbiased."""

    probabilities: np.ndarray
    weights: np.ndarray

    @classmethod
    def from_class_counts(
        cls, labels: np.ndarray, weights: np.ndarray, n_frauds: float, n_legitimate: float
    ) -> "WeightedSampler":
        """Sample `n_frauds` and `n_legitimate` rows in expectation, or all of a smaller class."""
        fractions = np.array([n_legitimate, n_frauds]) / np.bincount(
            labels.astype(int), minlength=2
        )
        return cls(np.minimum(fractions, 1)[labels.astype(int)], weights)

    def sample(self, mask: np.ndarray, seed: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices sampled among the true values of `mask`, and their weights."""
        uniform_draws = np.random.default_rng(seed).random(len(mask), np.float32)
        indices = np.flatnonzero(mask & (uniform_draws < self.probabilities))
        return indices, self.weights[indices] / self.probabilities[indices]


def average_out_of_fold(n_rows: int, parts: Sequence[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """Average (indices, scores) pairs per row; NaN where no member scored the row."""
    total, count = np.zeros(n_rows), np.zeros(n_rows)
    for indices, scores in parts:
        total[indices] += scores
        count[indices] += 1
    return total / np.where(count == 0, np.nan, count)


def compute_logistic_loss(log_odds: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> float:
    return float(np.average(np.logaddexp(0, log_odds) - labels * log_odds, weights=weights))


def split_into_batches(row_indices: np.ndarray) -> list[np.ndarray]:
    """Split `row_indices` into batches of at most `BATCH_ROWS`, to bound encoding memory."""
    return np.array_split(row_indices, len(row_indices) // BATCH_ROWS + 1)


def sum_by_source(sources: Sequence[str], contributions: np.ndarray) -> dict[str, np.ndarray]:
    """Sum the columns of (n_rows, len(sources)) `contributions` that have the same source."""
    totals: dict[str, np.ndarray] = {}
    for source, column in zip(sources, contributions.T, strict=True):
        totals[source] = totals.get(source, 0) + column
    return totals
