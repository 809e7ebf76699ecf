"""Cross-fitting folds for target encoding. Validation rows are never used to fit an encoding."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fraud_core.data.folds import Fold
from fraud_core.data.split import Split

FOLD_COUNT = 5
VALIDATION_FOLD = FOLD_COUNT  # The fold id of validation rows.
_MIN_Z_SCORE = 2.0


@dataclass(frozen=True)
class CrossFitter:
    """Labels and folds of the training rows, in the order of `split.train`.

    A row is encoded from the other folds, never from VALIDATION_FOLD, so no validation label
    reaches a training row.
    """

    labels: np.ndarray
    fold_ids: np.ndarray
    periods: np.ndarray | None = None  # Under a time split: numbered like folds, but in time order.

    @classmethod
    def from_split(cls, split: Split, seed: int) -> "CrossFitter":
        fold_ids = split.assign_folds(FOLD_COUNT, seed).copy()
        fold_ids[split.held] = VALIDATION_FOLD
        periods = None
        if split.strategy == "time":
            periods = np.full(len(fold_ids), VALIDATION_FOLD)
            periods[split.fit] = np.arange(len(split.fit)) * FOLD_COUNT // len(split.fit)
            periods = periods[split.train]
        return cls(split.labels[split.train].astype(np.float64), fold_ids[split.train], periods)

    def __getitem__(self, row_indices: np.ndarray) -> "CrossFitter":
        return CrossFitter(
            self.labels[row_indices],
            self.fold_ids[row_indices],
            None if self.periods is None else self.periods[row_indices],
        )

    def get_fold(self, fold_id: int) -> Fold:
        """Return the rows of `fold_id`, and those that their encoding may be fitted on."""
        is_in_fold = self.fold_ids == fold_id
        return Fold(~is_in_fold & (self.fold_ids != VALIDATION_FOLD), is_in_fold)

    def sum_by_value(self, value_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's out-of-fold count of rows with its value, and of frauds among them.

        Rows of its own period are excluded too: fraud comes in bursts, and at scoring time no label
        of the current burst is known.
        """
        # Inclusion-exclusion: all rows, minus its fold and its period, plus their intersection.
        terms = [(1, np.zeros_like(self.fold_ids)), (-1, self.fold_ids)]
        if self.periods is not None:
            terms += [(-1, self.periods), (1, self.periods * (VALIDATION_FOLD + 1) + self.fold_ids)]
        train_weights = (self.fold_ids != VALIDATION_FOLD).astype(np.float64)
        count, frauds = np.zeros((2, len(value_indices)))
        for sign, group_ids in terms:
            group_indices = value_indices * (int(group_ids.max()) + 1) + group_ids
            count += sign * np.bincount(group_indices, train_weights)[group_indices]
            frauds += sign * np.bincount(group_indices, train_weights * self.labels)[group_indices]
        return count, frauds

    @cached_property
    def train_totals(self) -> tuple[np.ndarray, np.ndarray]:
        """For each row: the number of rows that `sum_by_value` reads, and their fraud rate."""
        count, frauds = self.sum_by_value(np.zeros(len(self.labels), np.int64))
        return np.maximum(count, 1), frauds / np.maximum(count, 1)

    def has_signal(self, scores: np.ndarray, clusters: np.ndarray | None = None) -> bool:
        """Return whether the z-score of the covariance of `scores` and labels is over 2.

        With `clusters`, an id for each row, the standard error is cluster-robust.
        """
        is_train = self.fold_ids != VALIDATION_FOLD
        scores, labels = scores[is_train], self.labels[is_train]
        products = (scores - scores.mean()) * (labels - labels.mean())
        if clusters is None:
            standard_error = np.sqrt(len(labels)) * scores.std() * labels.std()
        else:
            # Two clusters that score each other count the same evidence twice.
            standard_error = np.sqrt(2) * np.linalg.norm(np.bincount(clusters[is_train], products))
        return bool(np.ptp(scores) and products.sum() > _MIN_Z_SCORE * standard_error)
