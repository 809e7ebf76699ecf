"""A typed lookup table, indexed so that a join costs O(log n) per transaction."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType

import numpy as np
import polars as pl

from fraud_core.errors import InputError


class LookupIndex:
    """Rows of `values`, found by `keys` and, with `times`, as of a time.

    `times` are Int64 microseconds. Rows with a null key match nothing. Raises InputError if a key
    repeats, or with `times`, if a key has different values at one time.
    """

    def __init__(
        self, keys: Sequence[pl.Series], values: pl.DataFrame, times: pl.Series | None = None
    ) -> None:
        key_frame = _build_key_frame(keys)
        self._key_columns = key_frame.get_columns()
        self._columns = {column.name: column.rechunk() for column in values}
        has_key = key_frame.select(pl.all_horizontal(pl.all().is_not_null())).to_series()
        row_indices = has_key.arg_true().to_numpy()
        hashes = key_frame.hash_rows().to_numpy()[row_indices]
        self._hashes, codes = np.unique(hashes, return_inverse=True)
        self._times = None
        if times is not None:
            # One sorted integer orders the rows by key and then by time.
            self._times, ranks = np.unique(times.to_numpy()[row_indices], return_inverse=True)
            codes = codes * len(self._times) + ranks
        order = np.argsort(codes, kind="stable")
        self._codes, self._row_indices = codes[order], row_indices[order]
        self._validate_unique_keys(values)

    def find_rows(self, keys: Sequence[pl.Series], times: pl.Series | None = None) -> pl.Series:
        """Return each transaction's row index, or null: its key's last row at or before `times`."""
        frame = _build_key_frame(keys)
        row_indices, is_match = self._probe_keys(frame, None if times is None else times.to_numpy())
        for expected, given in zip(self._key_columns, frame, strict=True):
            is_match &= expected.gather(row_indices).eq_missing(given).to_numpy()
        return pl.Series(row_indices, dtype=pl.UInt32).scatter(np.flatnonzero(~is_match), None)

    def find_row(self, keys: Sequence[pl.Series], time: int | None = None) -> int | None:
        """Return what `find_rows` does for one transaction, without its fixed cost."""
        times = None if time is None else np.array([time])
        row_indices, is_match = self._probe_keys(_build_key_frame(keys), times)
        pairs = zip(self._key_columns, keys, strict=True)
        row_index = int(row_indices[0])
        is_equal = is_match[0] and all(expected[row_index] == given[0] for expected, given in pairs)
        return row_index if is_equal else None

    def get_column(self, name: str) -> pl.Series:
        return self._columns[name]

    def _probe_keys(
        self, keys: pl.DataFrame, times: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each key's only possible row, and a mask of those that `times` allows."""
        if not len(self._hashes):
            return np.zeros(len(keys), np.uint32), np.zeros(len(keys), bool)
        indices = np.searchsorted(self._hashes, keys.hash_rows().to_numpy())
        indices = np.minimum(indices, len(self._hashes) - 1)
        if self._times is None:
            return self._row_indices[indices], np.ones(len(keys), bool)
        assert times is not None
        first_codes = indices * len(self._times)
        ends = first_codes + np.searchsorted(self._times, times, side="right")
        indices = np.searchsorted(self._codes, ends) - 1
        return self._row_indices[indices], (indices >= 0) & (self._codes[indices] >= first_codes)

    def _validate_unique_keys(self, values: pl.DataFrame) -> None:
        repeats = np.flatnonzero(np.diff(self._codes) == 0)
        earlier, later = self._row_indices[repeats], self._row_indices[repeats + 1]
        if self._times is not None and len(repeats):
            differs = (values[earlier].hash_rows() != values[later].hash_rows()).to_numpy()
            earlier, later = earlier[differs], later[differs]
        if not len(later):
            return
        rows = f"rows {earlier[later.argmin()] + 1:,} and {later.min() + 1:,}"
        if self._times is None:
            raise InputError(
                f"{rows} have the same key, and {len(later):,} rows repeat one in all: keep one "
                "row per key, or name the column that dates each version with `time`"
            )
        raise InputError(f"{rows} have the same key and `time` but other values: keep one of them")


LookupIndexes = Mapping[int, LookupIndex]  # By index in `DatasetConfig.lookups`.
NO_LOOKUPS: LookupIndexes = MappingProxyType({})


def _build_key_frame(keys: Sequence[pl.Series]) -> pl.DataFrame:
    return pl.DataFrame({str(index): key.rechunk() for index, key in enumerate(keys)})
