"""The rows that feature selection may read: no test row, and only the labels of `split.fit`."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from fraud_core.data.column_types import LABEL
from fraud_core.data.split import Split

MAX_FRAUDS = 3_000
MIN_LEGITIMATE, MAX_LEGITIMATE = 8_000, 12_000
LEGITIMATE_PER_FRAUD = 8
MAX_KEY_ROWS = 100_000
# Candidates are computed over the latest rows: this many, or this fraction if that is more.
MIN_HISTORY_ROWS, MIN_HISTORY_FRACTION = 400_000, 0.2


def find_visible_rows(split: Split) -> np.ndarray:
    """Return the `fit` rows and those that are only history, up to the end of a time split's."""
    is_visible = np.ones(len(split.labels), bool)
    is_visible[split.held] = is_visible[split.test] = False
    if split.strategy == "time":
        is_visible[split.fit[-1] + 1 :] = False
    return np.flatnonzero(is_visible)


@dataclass(frozen=True)
class SelectionSample:
    """A class-balanced sample of the `fit` rows, with their history."""

    history: pl.DataFrame  # In canonical order.
    row_indices: np.ndarray  # The sampled rows of `history`, sorted.
    split: Split  # Over the sampled rows, all of which are `fit` rows.
    # Likewise for target encodings, which need more rows for values to recur.
    key_rows: pl.DataFrame
    key_row_indices: np.ndarray
    key_split: Split

    @classmethod
    def from_split(cls, frame: pl.DataFrame, split: Split, needs_history: bool) -> Self:
        visible, eligible = find_visible_rows(split), split.fit
        row_count = max(MIN_HISTORY_ROWS, int(MIN_HISTORY_FRACTION * len(visible)))
        if needs_history and len(visible) > row_count:
            visible = visible[-row_count:]
            # The first quarter only fills the windows.
            eligible = eligible[eligible >= visible[row_count // 4]]

        rng, is_fraud = np.random.default_rng(0), split.labels[eligible] == 1
        frauds = rng.permutation(eligible[is_fraud])[:MAX_FRAUDS]
        count = np.clip(LEGITIMATE_PER_FRAUD * len(frauds), MIN_LEGITIMATE, MAX_LEGITIMATE)
        rows = np.sort(np.append(frauds, rng.permutation(eligible[~is_fraud])[:count]))

        visible = visible if needs_history else rows
        history = frame[visible]
        if split.strategy != "time":  # As in `prepare`, only time may reveal another row's label.
            is_fit = pl.Series(np.isin(visible, split.fit, kind="table"))
            history = history.with_columns(history[LABEL].set(~is_fit, None))
        key_rows = np.union1d(rows, eligible[-MAX_KEY_ROWS:])
        return cls(
            history=history,
            row_indices=np.searchsorted(visible, rows),
            split=_slice_split(split, rows),
            key_rows=frame[key_rows],
            key_row_indices=np.searchsorted(key_rows, rows),
            key_split=_slice_split(split, key_rows),
        )


def _slice_split(split: Split, rows: np.ndarray) -> Split:
    return Split(
        strategy=split.strategy,
        fit=np.arange(len(rows)),
        held=np.empty(0, np.int64),
        test=np.empty(0, np.int64),
        labels=split.labels[rows],
        weights=np.ones(len(rows)),
        groups=np.unique(split.groups[rows], return_inverse=True)[1],
    )
