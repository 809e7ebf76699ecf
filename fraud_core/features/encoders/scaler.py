"""Robust scaling of numeric inputs for linear models and networks."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

_FILE = "scaler.safetensors"
_MAX_FIT_ROWS = 100_000
_BOUND = 10.0
_MAX_ARCSINH = 100.0  # Beyond the arcsinh of any finite float32.


@dataclass(frozen=True)
class Scaler:
    """Linear near a column's median, logarithmic in its tails, then standardised and bounded.

    Unlike a rank transform, it preserves the magnitude of outliers, which often indicates fraud.
    Every field is (column_count,).
    """

    median: np.ndarray
    spread: np.ndarray
    mean: np.ndarray
    deviation: np.ndarray
    has_missing: np.ndarray  # Whether the column had missing values, for models that flag them.

    @classmethod
    def fit(cls, numbers: np.ndarray) -> "Scaler":
        """Fit on (row_count, column_count) numbers, NaN where missing."""
        sample = numbers[:: -(-len(numbers) // _MAX_FIT_ROWS)]
        statistics = np.array(
            [_compute_statistics(column) for column in sample.T], dtype=np.float32
        )
        median, spread, mean, deviation = statistics.reshape(-1, 4).T.copy()
        return cls(median, spread, mean, deviation, np.isnan(numbers).any(axis=0))

    def transform(self, numbers: np.ndarray) -> np.ndarray:
        """Return float32 of the same shape, within ±10; a missing value becomes the mean, 0."""
        scaled = np.subtract(numbers, self.median, dtype=np.float32)
        with np.errstate(over="ignore"):  # Infinities are clipped below.
            scaled /= self.spread
        np.arcsinh(scaled, out=scaled)
        np.clip(scaled, -_MAX_ARCSINH, _MAX_ARCSINH, out=scaled)
        scaled -= self.mean
        scaled /= self.deviation
        np.clip(scaled, -_BOUND, _BOUND, out=scaled)
        scaled[np.isnan(scaled)] = 0
        return scaled

    def save(self, directory: Path) -> None:
        arrays = {
            "median": self.median,
            "spread": self.spread,
            "mean": self.mean,
            "deviation": self.deviation,
            "has_gaps": self.has_missing,
        }
        save_file(arrays, directory / _FILE)

    @classmethod
    def load(cls, directory: Path) -> "Scaler":
        arrays = load_file(directory / _FILE)
        return cls(
            median=arrays["median"],
            spread=arrays["spread"],
            mean=arrays["mean"],
            deviation=arrays["deviation"],
            has_missing=arrays["has_gaps"],
        )


def _compute_statistics(column: np.ndarray) -> tuple[float, float, float, float]:
    values = column[np.isfinite(column)].astype(np.float64)
    if not len(values):
        return 0, 1, 0, np.inf
    median = float(np.median(values))
    distances = np.abs(values - median)
    if not distances.any():
        return median, 1, 0, 1
    # Exclude values at the median, or a mostly constant column would have zero spread.
    spread = max(2 * float(np.median(distances[distances > 0])), 1e-30)
    compressed = np.arcsinh((values - median) / spread)
    return median, spread, compressed.mean(), max(compressed.std(), 1e-6)
