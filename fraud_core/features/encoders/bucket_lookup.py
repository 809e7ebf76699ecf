"""Lookup of hashed values in the tables of many columns, with one search for all of them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fraud_core.features.hashing import compute_buckets


class BucketTable(NamedTuple):
    buckets: np.ndarray  # Sorted results of `compute_buckets` with `bits` and `salt`.
    values: np.ndarray  # (output_count, len(buckets))
    bits: int
    salt: int


class BucketLookup:
    """The number of NumPy calls does not depend on the number of tables."""

    def __init__(self, tables: Sequence[BucketTable], dtype: type[np.generic]) -> None:
        self._dtype = dtype
        self._bits: Any = np.array([table.bits for table in tables], np.uint32)[:, None]
        self._salts: Any = np.array([table.salt for table in tables], np.uint32)[:, None]
        self._prefixes = np.arange(len(tables), dtype=np.int64)[:, None] << 32
        keys = [(index << 32) + t.buckets.astype(np.int64) for index, t in enumerate(tables)]
        self._keys = np.concatenate([*keys, [np.iinfo(np.int64).max]])  # A sentinel comes last.

        output_counts = [len(table.values) for table in tables]
        self._values = np.zeros((max(output_counts, default=0), len(self._keys)), dtype)
        start = 0
        for table in tables:
            self._values[: len(table.values), start : start + len(table.buckets)] = table.values
            start += len(table.buckets)
        self._table_indices = np.repeat(np.arange(len(tables)), output_counts)
        outputs = [output for count in output_counts for output in range(count)]
        self._offsets = len(self._keys) * np.array(outputs, np.int64)[:, None]

    def lookup_hashes(self, hashes: np.ndarray) -> np.ndarray:
        """Map (table_count, row_count) hashes to the tables' outputs, stacked; 0 if not found."""
        if not len(hashes):
            return np.empty(hashes.shape, self._dtype)
        keys = self._prefixes + compute_buckets(hashes, self._bits, self._salts)
        indices = self._keys.searchsorted(keys)
        indices[self._keys.take(indices) != keys] = len(self._keys) - 1
        return self._values.take(indices[self._table_indices] + self._offsets)
