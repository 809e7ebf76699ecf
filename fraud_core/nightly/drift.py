"""The population stability index (PSI) of a column against its training distribution."""

import zlib
from typing import Annotated

import numpy as np
import polars as pl
from pydantic import BaseModel, Field

QUANTILE_COUNT = 10
HASH_BUCKET_COUNT = 16
LARGE_DRIFT_PSI = 0.25  # The customary threshold for a large shift.


class Histogram(BaseModel, frozen=True, validate_by_name=True, serialize_by_alias=True):
    """A column's distribution. Edges are rounded and strings hashed: it holds no raw value."""

    edges: list[float] | None  # None for strings.
    fractions: Annotated[list[float], Field(alias="shares")]  # The last bin is for missing values.

    @classmethod
    def from_values(cls, values: pl.Series) -> "Histogram":
        edges = None
        if values.dtype.is_numeric():
            non_null = values.cast(pl.Float64).drop_nans().drop_nulls().to_numpy()
            levels = np.arange(1, QUANTILE_COUNT) / QUANTILE_COUNT
            quantiles = np.quantile(non_null, levels) if len(non_null) else []
            edges = sorted({float(f"{quantile:.4g}") for quantile in quantiles})
        counts = _count_by_bin(values, edges)
        return cls(edges=edges, fractions=(counts / max(len(values), 1)).tolist())

    def count_values(self, values: pl.Series) -> np.ndarray:
        """Return the number of `values` in each bin."""
        return _count_by_bin(values, self.edges)

    def compute_psi(self, values: pl.Series) -> float | None:
        """Return the PSI of `values`, or None if they are empty."""
        if values.is_empty():
            return None
        # Add 0.5 to every bin of both distributions, so that an empty bin gives a finite PSI.
        expected = np.array(self.fractions) * len(values) + 0.5
        observed = self.count_values(values) + 0.5
        expected, observed = expected / expected.sum(), observed / observed.sum()
        return float(np.sum((observed - expected) * np.log(observed / expected)))


def _count_by_bin(values: pl.Series, edges: list[float] | None) -> np.ndarray:
    if edges is None:
        counts = np.zeros(HASH_BUCKET_COUNT + 1)
        for text, count in values.cast(pl.String).alias("text").value_counts().iter_rows():
            counts[-1 if text is None else zlib.crc32(text.encode()) % HASH_BUCKET_COUNT] += count
        return counts
    numbers = values.cast(pl.Float64, strict=False).to_numpy()
    bins = np.where(np.isnan(numbers), len(edges) + 1, np.searchsorted(edges, numbers))
    return np.bincount(bins, minlength=len(edges) + 2)
