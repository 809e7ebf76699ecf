"""Accounts' unscaled rows, and the fixed-size summary from which a sequence can be continued.

A summary is the account's latest rows and the state filter's state before them. Running the filter
over those rows again costs a constant time, and lets a reason occlude an input in all of them.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from fraud_core.features.entity_index import EntityIndex

# Arrays with one row per summary: "lengths", the "numbers", "categories" and "is_tied" of that
# many rows, and the filter's "frequencies" and "beliefs" before them.
Summaries = Mapping[str, np.ndarray]


class SequenceLayout(NamedTuple):
    """How the compiled loops traverse the rows."""

    offsets: np.ndarray  # (account_count + 1,)
    is_tied: np.ndarray  # (row_count,) whether the row has the time of its account's previous row.
    initial_indices: np.ndarray  # (account_count,) into the initial filter states.
    # (row_count,) where to return the filter's state before the row, or -1.
    snapshot_indices: np.ndarray


@dataclass(frozen=True)
class Sequences:
    """Rows grouped by account, in time order."""

    numbers: np.ndarray  # (row_count, number_count) float64.
    categories: np.ndarray  # (row_count, category_count) int32 ordinal codes.
    earlier_counts: np.ndarray  # (row_count,) the account's strictly earlier rows in here.
    layout: SequenceLayout
    summaries: Summaries | None = None  # The initial filter states; None for the prior.
    is_occluded: np.ndarray | None = None  # (row_count, category_count + number_count)

    @classmethod
    def from_index(cls, numbers: np.ndarray, categories: np.ndarray, index: EntityIndex) -> Self:
        """Return whole accounts, whose `numbers` and `categories` follow `index.order`."""
        offsets, row_count = index.offsets, len(numbers)
        is_tied = index.earlier_counts < np.arange(row_count) - get_account_starts(offsets)
        initial_indices = np.zeros(len(offsets) - 1, np.int64)
        layout = SequenceLayout(offsets, is_tied, initial_indices, np.full(row_count, -1))
        return cls(numbers, categories, index.earlier_counts, layout)

    def prepend_summaries(
        self, summaries: Summaries, summary_indices: np.ndarray
    ) -> tuple["Sequences", np.ndarray]:
        """Continue each account from its summary. Also return the new indices of the rows."""
        lengths = summaries["lengths"][summary_indices]
        sizes = np.diff(self.layout.offsets)
        cumulative_lengths = np.concatenate([[0], lengths.cumsum()])
        offsets = self.layout.offsets + cumulative_lengths
        row_indices = np.arange(len(self.numbers)) + cumulative_lengths[1:].repeat(sizes)
        accounts, slots = np.nonzero(np.arange(summaries["is_tied"].shape[1]) < lengths[:, None])
        prefix_indices, sources = offsets[accounts] + slots, (summary_indices[accounts], slots)

        def merge_rows(values: np.ndarray, prefix_values: np.ndarray) -> np.ndarray:
            merged = np.empty((offsets[-1], *values.shape[1:]), values.dtype)
            merged[row_indices], merged[prefix_indices] = values, prefix_values
            return merged

        is_tied = merge_rows(self.layout.is_tied, summaries["is_tied"][sources])
        return Sequences(
            merge_rows(self.numbers, summaries["numbers"][sources]),
            merge_rows(self.categories, summaries["categories"][sources]),
            merge_rows(self.earlier_counts + lengths.repeat(sizes), slots),
            SequenceLayout(offsets, is_tied, summary_indices, np.full(offsets[-1], -1)),
            summaries,
        ), row_indices

    def gather_rows(self, starts: np.ndarray, ends: np.ndarray, capacity: int) -> Summaries:
        """Return the row arrays of summaries for ranges of at most `capacity` rows."""
        indices = np.minimum(starts[:, None] + np.arange(capacity), len(self.numbers) - 1)
        is_used = np.arange(capacity) < (ends - starts)[:, None]
        return {
            "lengths": ends - starts,
            "numbers": np.where(is_used[..., None], self.numbers[indices], 0),
            "categories": (is_used[..., None] * self.categories[indices]).astype(np.int8),
            "is_tied": is_used & self.layout.is_tied[indices],
        }


def get_account_starts(offsets: np.ndarray) -> np.ndarray:
    """Return for each row the index of its account's first row."""
    return offsets[:-1].repeat(np.diff(offsets))
