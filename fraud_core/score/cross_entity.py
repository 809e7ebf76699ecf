"""Stateless computation of the features that read beyond one entity's own rows."""

import threading
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from fraud_core.data.column_types import TIME
from fraud_core.features.build import build_model_input
from fraud_core.features.expression import EVENT_KEY
from fraud_core.features.online import OnlineFeatures
from fraud_core.features.plan import FeaturePlan

if TYPE_CHECKING:
    from fraud_core.score.history import History

MAX_PREVIEW_ROWS = 100_000  # For more new rows, a batch replay is faster than the online state.
_ROWS_PER_BATCH = 100_000


class CrossEntityFeatures:
    """Two-hop and counterparty features, and those keyed by a column that is no entity.

    They depend on the whole history, so the two common cases, rows that the history holds and rows
    that follow it, each replay it only once.
    """

    def __init__(self, history: "History", plan: FeaturePlan) -> None:
        self.feature_indices = [
            index
            for index, spec in enumerate(plan.specs)
            if spec.aggregates and spec.partition_column not in plan.entities
        ]
        specs = tuple(plan.specs[index] for index in self.feature_indices)
        self._history, self._plan = history, plan.model_copy(update={"specs": specs})
        self._lock = threading.Lock()

    def compute_features(self, rows: pl.DataFrame) -> np.ndarray:
        """Return (len(rows), len(feature_indices)) values. Rows are history for one another."""
        history = self._history
        rows = rows[history.frame.columns]
        indices = history.find_rows(rows)
        contents = history.hash_contents(rows)
        if (indices >= 0).all() and contents.equals(history.hash_contents(history.frame[indices])):
            return self._history_features[indices]
        is_new = (indices < 0).all() and rows[TIME].to_numpy().min() > history.end_time
        if is_new and len(rows) <= MAX_PREVIEW_ROWS and contents.n_unique() == len(rows):
            with self._lock:
                return self._final_state.preview_frame(add_event_keys(rows, len(history) + 1))
        merged, row_indices = history.merge_rows(rows, np.arange(len(history)))
        return build_model_input(merged, self._plan).features[row_indices]

    @cached_property
    def _history_features(self) -> np.ndarray:
        return build_model_input(self._history.frame, self._plan).features

    @cached_property
    def _final_state(self) -> OnlineFeatures:
        state = OnlineFeatures(self._plan)
        for batch in self._history.get_keyed_rows().iter_slices(_ROWS_PER_BATCH):
            state.add_frame(batch)
        return state


def add_event_keys(frame: pl.DataFrame, first_key: int) -> pl.DataFrame:
    keys = np.arange(first_key, first_key + len(frame), dtype=np.uint64)
    return frame.hstack([pl.Series(EVENT_KEY, keys)])
