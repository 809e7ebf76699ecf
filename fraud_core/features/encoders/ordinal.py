"""Ordinal codes for the most frequent values of a column. Only hash buckets are stored."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from fraud_core.features.encoders.bucket_lookup import BucketTable
from fraud_core.features.hashing import MISSING, compute_buckets, lookup_values

MAX_CARDINALITY = 64
_MIN_ROWS = 2  # Rarer values get code 0, which trains the code of unseen values.
_BITS = 16  # Few enough that thousands of card numbers of one issuer share each bucket.


@dataclass(frozen=True)
class OrdinalEncoder:
    """Assigns codes from 1 by descending frequency. 0 is a missing, rare or unseen value."""

    buckets: np.ndarray  # Sorted.
    codes: np.ndarray
    salt: np.ndarray  # (1,) the first salt with no bucket collision.

    @classmethod
    def fit(cls, hashes: np.ndarray) -> "OrdinalEncoder | None":
        """Return None if no value repeats."""
        values, counts = np.unique(hashes[hashes != MISSING], return_counts=True)
        top_indices = np.argsort(-counts, kind="stable")[: MAX_CARDINALITY - 1]
        values = values[top_indices[counts[top_indices] >= _MIN_ROWS]]
        if not len(values):
            return None
        with_missing = np.append(values, np.uint32(MISSING))
        salt = next(
            salt
            for salt in itertools.count()
            if len(np.unique(compute_buckets(with_missing, _BITS, salt))) == len(with_missing)
        )
        buckets = compute_buckets(values, _BITS, salt)
        order = np.argsort(buckets)
        return cls(buckets[order], (order + 1).astype(np.int32), np.array([salt]))

    @property
    def size(self) -> int:
        return len(self.buckets) + 1

    def transform(self, hashes: np.ndarray) -> np.ndarray:
        return lookup_values(
            self.buckets, self.codes, compute_buckets(hashes, _BITS, int(self.salt[0]))
        )

    def to_table(self) -> BucketTable:
        return BucketTable(self.buckets, self.codes[None], _BITS, int(self.salt[0]))

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays by their keys in a saved model."""
        return {"buckets": self.buckets, "numbers": self.codes, "salt": self.salt}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "OrdinalEncoder":
        return OrdinalEncoder(
            buckets=arrays["buckets"], codes=arrays["numbers"], salt=arrays["salt"]
        )
