"""Frequency and target encoding of a high-cardinality column."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from fraud_core.features.encoders.bucket_lookup import BucketTable
from fraud_core.features.encoders.cross_fitting import VALIDATION_FOLD, CrossFitter
from fraud_core.features.hashing import compute_buckets

# About 1 unseen value in 400 collides with a used bucket, and each bucket matches too many card
# numbers to identify one.
_EXTRA_BITS = 8
_MIN_SEEN_FRACTION = 0.005
_PRIOR_FRAUDS = (0.3, 1.0, 3.0, 10.0, 30.0)  # Candidate smoothing strengths, in frauds.


@dataclass(frozen=True)
class TargetEncoder:
    """Both statistics are 0 for an unseen value. Null is encoded like any other value."""

    buckets: np.ndarray  # Sorted.
    bits: np.ndarray  # (1,)
    statistics: np.ndarray  # (1 or 2, bucket_count): log count, then log lift if predictive.

    @classmethod
    def fit(
        cls, hashes: np.ndarray, folds: CrossFitter, finer: np.ndarray | None = None
    ) -> "tuple[TargetEncoder, np.ndarray] | None":
        """Return the encoder fitted on all rows, and their out-of-fold statistics.

        Return None if values seldom recur in other folds, as with identifiers.
        For a coarse key, such as a prefix, `finer` has the hashes of the full value: return None
        unless the key is predictive across different full values.
        """
        values, value_indices = np.unique(hashes, return_inverse=True)
        count, frauds = folds.sum_by_value(value_indices)
        train_count, rate = folds.train_totals
        is_train = folds.fold_ids != VALIDATION_FOLD
        if len(values) < 2 or np.mean(count[is_train] > 0) < _MIN_SEEN_FRACTION:
            return None
        prior = _select_prior(frauds[is_train], (count * rate)[is_train], folds.labels[is_train])
        lift = _compute_log_lift(frauds, count * rate, prior)
        if finer is None:
            has_signal = folds.has_signal(lift)
        else:
            pair_indices = np.unique(hashes.astype(np.uint64) << 32 | finer, return_inverse=True)[1]
            pair_count, pair_frauds = folds.sum_by_value(pair_indices)
            cross_lift = _compute_log_lift(frauds - pair_frauds, (count - pair_count) * rate, prior)
            if not (has_signal := folds.has_signal(cross_lift, pair_indices)):
                return None

        bits = min(32, len(values).bit_length() + _EXTRA_BITS)
        buckets, value_buckets = np.unique(compute_buckets(values, bits), return_inverse=True)
        row_buckets = value_buckets[value_indices]
        all_count = np.bincount(row_buckets)
        # Scale counts up to all rows. A count of 1 stays 1, because trees split there.
        scaled = np.where(count > 1, 1 + (count - 1) * len(hashes) / train_count, count)
        out_of_fold, final = [np.log1p(scaled)], [np.log1p(all_count)]
        if has_signal:
            all_frauds = np.bincount(row_buckets, folds.labels)
            out_of_fold.append(lift)
            final.append(_compute_log_lift(all_frauds, all_count * folds.labels.mean(), prior))
        encoder = cls(buckets, np.array([bits]), np.array(final, dtype=np.float32))
        return encoder, np.array(out_of_fold, dtype=np.float32)

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("frequency", "fraud rate")[: len(self.statistics)]

    def to_table(self) -> BucketTable:
        return BucketTable(self.buckets, self.statistics, int(self.bits[0]), 0)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays by their keys in a saved model."""
        return {"buckets": self.buckets, "bits": self.bits, "figures": self.statistics}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "TargetEncoder":
        return TargetEncoder(
            buckets=arrays["buckets"], bits=arrays["bits"], statistics=arrays["figures"]
        )


def _compute_log_lift(frauds: np.ndarray, expected: np.ndarray, prior: float) -> np.ndarray:
    return np.log((frauds + prior) / (expected + prior))


def _select_prior(frauds: np.ndarray, expected: np.ndarray, labels: np.ndarray) -> float:
    def compute_squared_error(prior: float) -> float:
        return np.mean((labels.mean() * (frauds + prior) / (expected + prior) - labels) ** 2)

    return min(_PRIOR_FRAUDS, key=compute_squared_error)
