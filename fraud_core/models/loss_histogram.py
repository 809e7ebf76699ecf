"""The joint distribution of expected loss and fraud probability, for refitting a policy."""

from typing import Self

import numpy as np
import polars as pl
from pydantic import BaseModel

# Bin widths in natural logarithms. They are part of the stored format.
LOSS_BIN_WIDTH = 0.04
PROBABILITY_BIN_WIDTH = 0.1
MIN_RELATIVE_LOSS = 1e-6
MIN_LEGITIMATE_PROBABILITY = 1e-4


class LossHistogram(BaseModel, frozen=True):
    """A sparse two-dimensional histogram of the training rows. It holds no row and no amount."""

    # Weight fraction, by the bin of 1 - probability and then by the bin of the expected loss.
    fractions: dict[int, dict[int, float]]

    @classmethod
    def from_rows(
        cls, probabilities: np.ndarray, relative_exposures: np.ndarray, weights: np.ndarray
    ) -> Self:
        """All arrays are (n_rows,). `relative_exposures` are in units of the mean fraud."""
        losses = np.clip(probabilities * relative_exposures, MIN_RELATIVE_LOSS, 1e12)
        legitimate = np.maximum(1 - probabilities, MIN_LEGITIMATE_PROBABILITY)
        bins = pl.DataFrame(
            {
                "probability": np.rint(np.log(legitimate) / PROBABILITY_BIN_WIDTH).astype(int),
                "loss": np.rint(np.log(losses) / LOSS_BIN_WIDTH).astype(int),
                "fraction": weights / weights.sum(),
            }
        )
        totals = bins.group_by("probability", "loss").sum().sort("probability", "loss")
        fractions: dict[int, dict[int, float]] = {}
        for probability_bin, loss_bin, fraction in totals.iter_rows():
            fractions.setdefault(probability_bin, {})[loss_bin] = float(f"{fraction:.4g}")
        return cls(fractions=fractions)

    def get_bins(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each bin's relative expected loss, 1 - probability, and weight fraction."""
        loss_bins, probability_bins, fractions = np.transpose(
            [
                (loss_bin, probability_bin, fraction)
                for probability_bin, by_loss in self.fractions.items()
                for loss_bin, fraction in by_loss.items()
            ]
        )
        return (
            np.exp(loss_bins * LOSS_BIN_WIDTH),
            np.exp(probability_bins * PROBABILITY_BIN_WIDTH),
            fractions,
        )
