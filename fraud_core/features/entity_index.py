"""A table's rows, entity by entity in time order."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np
import polars as pl

from fraud_core.data.column_types import TIME
from fraud_core.data.ordering import find_first_occurrences


@dataclass(frozen=True)
class EntityIndex:
    """Rows grouped by entity. Rows with equal times are not in one another's history.

    A row with a null entity forms a separate group.
    """

    order: np.ndarray  # (n_rows,) indices into the table.
    offsets: np.ndarray  # (n_entities + 1,) where each entity begins in `order`.
    earlier_counts: np.ndarray  # (n_rows,) along `order`: the entity's strictly earlier rows.

    @classmethod
    def from_frame(cls, table: pl.DataFrame, entity: str) -> Self:
        """Index `table`, which must be in time order, by the column `entity`."""
        entity_ids = find_first_occurrences(table[entity])
        indices = np.arange(len(entity_ids))
        # One sort of distinct numbers is several times quicker than a stable argsort.
        entity_ids, order = np.divmod(
            np.sort(entity_ids * len(entity_ids) + indices), max(len(entity_ids), 1)
        )
        is_first = np.diff(entity_ids, prepend=-1) != 0
        is_new_instant = is_first | (np.diff(table[TIME].to_numpy()[order], prepend=0) != 0)
        earlier_counts = np.maximum.accumulate(indices * is_new_instant)
        earlier_counts -= np.maximum.accumulate(indices * is_first)
        return cls(order, np.append(np.flatnonzero(is_first), len(order)), earlier_counts)

    def iter_blocks(self, row_count: int) -> Iterator["EntityIndex"]:
        """Yield blocks of whole entities, of about `row_count` rows where entities allow."""
        boundaries = np.searchsorted(self.offsets, np.arange(0, len(self.order), row_count))
        for first, last in pairwise(np.unique([*boundaries, len(self.offsets) - 1])):
            span = slice(self.offsets[first], self.offsets[last])
            starts = self.offsets[first : last + 1] - span.start
            yield EntityIndex(self.order[span], starts, self.earlier_counts[span])
