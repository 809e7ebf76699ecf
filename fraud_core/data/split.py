"""The training, validation and test rows of a table. Other rows are history only."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, Self

import numpy as np

from fraud_core.data.groups import assign_group_quantiles

SplitStrategy = Literal["time", "entity", "random"]


@dataclass(frozen=True)
class Split:
    """Sorted row indices of the training (`fit`), validation (`held`) and test sets."""

    strategy: SplitStrategy
    fit: np.ndarray
    held: np.ndarray  # Split from `train` by the same strategy as `test` from the table.
    test: np.ndarray
    labels: np.ndarray  # (n_rows,) float32, as known when the test begins; NaN outside training.
    weights: np.ndarray  # (n_rows,)
    groups: np.ndarray  # (n_rows,) the account, or else rows of equal content.

    @cached_property
    def train(self) -> np.ndarray:
        return np.flatnonzero(~np.isnan(self.labels))

    def assign_folds(self, n_folds: int, seed: int) -> np.ndarray:
        """Return (n_rows,) stratified fold numbers, -1 outside training.

        A group is never divided, so with few groups some of the `n_folds` folds are empty.
        """
        folds = np.full(len(self.labels), -1, np.int8)
        folds[self.train] = (
            assign_group_quantiles(self.groups[self.train], self.labels[self.train], seed) * n_folds
        )
        return folds

    def compute_recency_weights(self, indices: np.ndarray, half_life: float = 0.25) -> np.ndarray:
        """Return weights for `train[indices]` that halve every `half_life` of the training rows.

        The latest training row has 1. Unless the split is by time, every row has 1.
        """
        if self.strategy != "time":
            return np.ones(len(indices))
        return 0.5 ** ((1 - (indices + 1) / len(self.train)) / half_life)

    def reorder(self, order: np.ndarray) -> "Split":
        """Return the same split of the rows `frame[order]`."""
        new_indices = np.empty_like(order)
        new_indices[order] = np.arange(len(order))
        train_indices, validation_indices, test = (
            np.sort(new_indices[indices]) for indices in (self.fit, self.held, self.test)
        )
        labels, weights, groups = self.labels[order], self.weights[order], self.groups[order]
        return Split(
            self.strategy, train_indices, validation_indices, test, labels, weights, groups
        )

    def save(self, path: Path) -> None:
        np.savez(
            path,
            kind=self.strategy,
            fit=self.fit,
            held=self.held,
            test=self.test,
            labels=self.labels,
            weights=self.weights,
            groups=self.groups,
        )

    @classmethod
    def load(cls, path: Path) -> Self:
        with np.load(path) as stored:
            return cls(
                strategy=stored["kind"].item(),
                fit=stored["fit"],
                held=stored["held"],
                test=stored["test"],
                labels=stored["labels"],
                weights=stored["weights"],
                groups=stored["groups"],
            )
