"""Labelled rows on which models are evaluated, with the resamples that all of them share."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from fraud_core.data.column_types import LABEL, TIME, WEIGHT
from fraud_core.evaluation.estimate import Estimate
from fraud_core.evaluation.metrics import compute_daily_card_precision
from fraud_core.evaluation.resamples import Resamples


@dataclass(frozen=True)
class EvaluationSet:
    frame: pl.DataFrame
    labels: np.ndarray  # (n_rows,) bool.
    weights: np.ndarray
    resamples: Resamples

    @classmethod
    def from_frame(cls, frame: pl.DataFrame, groups: np.ndarray) -> Self:
        """Take the labels and weights of typed rows, and resample the (row_count,) `groups`."""
        weights = frame[WEIGHT].fill_null(1).to_numpy() if WEIGHT in frame else np.ones(len(frame))
        return cls(frame, frame[LABEL].to_numpy() == 1, weights, Resamples.draw(groups))

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def fraud_count(self) -> int:
        return int(self.labels.sum())

    def select_rows(self, rows: slice) -> "EvaluationSet":
        """Return a subset whose estimates are paired with those of the whole set."""
        resamples = self.resamples.select_rows(rows)
        return EvaluationSet(self.frame[rows], self.labels[rows], self.weights[rows], resamples)

    def estimate_total(self, values: np.ndarray | float) -> Estimate:
        """Return the weighted sum of `values`, a scalar or (row_count,)."""
        return self.resamples.estimate_total(self.weights * values)

    def get_days(self, time_zone: str) -> np.ndarray:
        """Return each row's calendar day, as days since 1970."""
        times = self.frame[TIME].cast(pl.Datetime("us", "UTC")).dt.convert_time_zone(time_zone)
        return times.dt.date().to_physical().to_numpy()

    def compute_card_precision(
        self, scores: list[np.ndarray], account: str, time_zone: str, k: int
    ) -> list[Estimate]:
        """Return the mean daily card precision at k of each set of scores, resampling days.

        The result is empty if the median day has at most `k` accounts: all would be selected.
        """
        # A row with a null account counts as a separate card.
        rows, row = self.frame[account].to_frame("account").with_row_index(), pl.col("index")
        account_index = (
            pl.when(pl.col("account").is_null()).then(row).otherwise(row.min().over("account"))
        )
        accounts = rows.select(account_index).to_series().to_numpy()
        days = self.get_days(time_zone)
        active = pl.DataFrame({"day": days, "account": accounts}).group_by("day").n_unique()
        if np.median(active["account"].to_numpy()) <= k:
            return []
        daily = compute_daily_card_precision(self.labels, np.array(scores), accounts, days, k)
        day_resamples = Resamples.draw(np.arange(len(daily[0])))
        return [day_resamples.estimate_total(values / len(values)) for values in daily]
