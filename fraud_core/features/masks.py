"""Masks, which hide the suspect part of a column from models and leave the rest usable.

Setting suspect values to null is not enough: a null would then mark the same frauds. So a mask also
nulls an equal fraction of the legitimate rows' values, so that nulls are uninformative.
"""

from typing import Self

import numpy as np
import polars as pl
from pydantic import BaseModel

from fraud_core.data.column_types import ColumnType
from fraud_core.features.hashing import compute_buckets, hash_values

_BUCKET_BITS = 16  # As in `OrdinalEncoder`: too few to identify a value.
_BUCKET_SALT = 0x9E3779B9  # Independent of the encoders' buckets.
_RANGE_CANDIDATE_COUNT = 64


class ColumnMask(BaseModel, frozen=True):
    """An idempotent function of each single value. It is saved with the model."""

    prefix_length: int | None = None  # Only this many leading characters remain.
    null_ranges: tuple[tuple[float, float], ...] = ()  # Numbers in these closed ranges are null.
    allowed_buckets: tuple[int, ...] | None = None  # Values in any other hash bucket are null.
    max_null_bucket: int | None = None  # Values in hash buckets up to this one are null.

    @classmethod
    def fit(
        cls,
        values: pl.Series,
        column_type: ColumnType,
        is_fraud: np.ndarray,
        is_suspect: np.ndarray,
    ) -> Self:
        """Return a mask that merges the `is_suspect` values with as many legitimate ones.

        Numbers and categories lose their lowest-risk values, and other types a hashed sample.
        """
        fraction = float(is_suspect[is_fraud].mean())
        is_usable = ~is_suspect & values.is_not_null().to_numpy()
        if column_type == ColumnType.NUMBER:
            numbers = values.to_numpy()
            sentinels = np.unique(numbers[is_suspect & ~np.isnan(numbers)]).tolist()
            lowest_risk = _find_lowest_risk_range(numbers[is_usable], is_fraud[is_usable], fraction)
            return cls(null_ranges=(lowest_risk, *((value, value) for value in sentinels)))
        buckets = _compute_buckets(values)
        if column_type != ColumnType.CATEGORY:
            return cls(max_null_bucket=int(np.quantile(buckets[is_usable & ~is_fraud], fraction)))
        merged = _find_lowest_risk_buckets(buckets[is_usable], is_fraud[is_usable], fraction)
        allowed = np.setdiff1d(buckets[is_usable], np.union1d(merged, buckets[is_suspect]))
        return cls(allowed_buckets=tuple(allowed.tolist()))

    def apply(self, values: pl.Series) -> pl.Series:
        """Return `values` as models may read them."""
        if self.prefix_length is not None:
            values = values.str.slice(0, self.prefix_length)
        is_hidden = np.zeros(len(values), bool)
        for low, high in self.null_ranges:
            numbers = values.to_numpy()
            is_hidden |= (numbers >= low) & (numbers <= high)
        if self.allowed_buckets is not None:
            is_hidden |= ~np.isin(_compute_buckets(values), self.allowed_buckets)
        if self.max_null_bucket is not None:
            is_hidden |= _compute_buckets(values) <= self.max_null_bucket
        return values.set(pl.Series(is_hidden), None) if is_hidden.any() else values


def _compute_buckets(values: pl.Series) -> np.ndarray:
    text = values.to_physical().cast(pl.String)
    return compute_buckets(hash_values(text), _BUCKET_BITS, _BUCKET_SALT)


def _find_lowest_risk_range(
    numbers: np.ndarray, is_fraud: np.ndarray, fraction: float
) -> tuple[float, float]:
    """Return the range with `fraction` of the legitimate numbers that has the lowest fraud rate."""
    legitimate, frauds = np.sort(numbers[~is_fraud]), np.sort(numbers[is_fraud])
    width = int(fraction * (len(legitimate) - 1))
    starts = np.linspace(0, len(legitimate) - 1 - width, _RANGE_CANDIDATE_COUNT).astype(int)
    lows, highs = legitimate[starts], legitimate[starts + width]
    legitimate_counts, fraud_counts = (
        np.searchsorted(sample, highs, "right") - np.searchsorted(sample, lows)
        for sample in (legitimate, frauds)
    )
    best = np.argmin(fraud_counts / legitimate_counts)
    return float(lows[best]), float(highs[best])


def _find_lowest_risk_buckets(
    buckets: np.ndarray, is_fraud: np.ndarray, fraction: float
) -> np.ndarray:
    """Return the lowest-risk buckets that together hold `fraction` of the legitimate rows."""
    distinct, indices = np.unique(buckets, return_inverse=True)
    legitimate_counts = np.bincount(indices, ~is_fraud)
    order = np.argsort((np.bincount(indices, is_fraud) + 1) / (legitimate_counts + 1))
    cumulative_counts = np.cumsum(legitimate_counts[order])
    count = np.searchsorted(cumulative_counts, fraction * cumulative_counts[-1]) + 1
    return distinct[order[:count]]
