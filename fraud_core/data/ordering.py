"""Ordering and grouping rows by value, so that results do not depend on the file's row order."""

from collections.abc import Iterable

import numpy as np
import polars as pl

from fraud_core.data.column_types import LABEL, TIME, WEIGHT


def compute_canonical_order(frame: pl.DataFrame, columns: Iterable[str]) -> np.ndarray:
    """Return the indices that sort rows by time, then by their values in `columns`."""
    # The label comes last, so it only orders rows that are identical to every model.
    keys = [name for name in dict.fromkeys([TIME, *columns, WEIGHT, LABEL]) if name in frame]
    if not keys:
        return np.arange(frame.height)
    # Columns are renamed to numbers, because Polars would read a name such as "^a.*$" as a pattern.
    numbered = pl.DataFrame({str(number): frame[name] for number, name in enumerate(keys)})
    order = numbered.select(pl.arg_sort_by(numbered.columns, maintain_order=True))
    return order.to_series().to_numpy().astype(np.int64)


def find_first_occurrences(values: pl.Series) -> np.ndarray:
    """Return for each row the index of the first row with its value. Nulls match nothing."""
    position = pl.int_range(pl.len(), dtype=pl.Int64)
    rows = values.to_frame("value").lazy().with_columns(position=position)
    earliest = pl.col("position").min().over("value")
    first = pl.when(pl.col("value").is_null()).then("position").otherwise(earliest)
    return rows.select(first).collect().to_series().to_numpy()
