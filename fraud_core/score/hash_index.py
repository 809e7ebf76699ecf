"""A read-only multimap from 64-bit hashes to row indices."""

import numpy as np


class HashIndex:
    def __init__(self, hashes: np.ndarray) -> None:
        self._row_indices = np.argsort(hashes)
        self._hashes = hashes[self._row_indices]

    def has_hashes(self, hashes: np.ndarray) -> np.ndarray:
        return self._hashes.searchsorted(hashes, "right") > self._hashes.searchsorted(hashes)

    def find_matches(self, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return every matching pair, as indices into `hashes` and row indices."""
        starts = self._hashes.searchsorted(hashes)
        counts = self._hashes.searchsorted(hashes, "right") - starts
        queries = np.repeat(np.arange(len(hashes)), counts)
        offsets = (starts - (np.cumsum(counts) - counts))[queries]
        return queries, self._row_indices[np.arange(len(queries)) + offsets]
