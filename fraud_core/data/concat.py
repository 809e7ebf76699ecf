"""Lossless concatenation of raw frames whose columns or dtypes differ."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import polars as pl

from fraud_core.data.parsing.values import MAX_EXACT_FLOAT, cast_to_text


class CommonLayout:
    """The columns of all frames added, each with a dtype that holds all of their values."""

    def __init__(self, frames: Iterable[pl.DataFrame] = ()) -> None:
        self._dtypes: dict[str, set[pl.DataType]] = defaultdict(set)
        self._exceeds_float: set[str] = set()
        for frame in frames:
            self.add(frame)

    def add(self, frame: pl.DataFrame) -> None:
        for values in frame:
            self._dtypes[values.name].add(values.dtype)
            if values.dtype.is_integer() or values.dtype.is_decimal():
                extremes: tuple[Any, Any] = (values.min() or 0, values.max() or 0)
                if max(map(abs, extremes)) >= MAX_EXACT_FLOAT:
                    self._exceeds_float.add(values.name)

    def convert(self, frame: pl.DataFrame) -> pl.DataFrame:
        columns = []
        present = {values.name: values for values in frame}
        for name in self._dtypes:
            dtype = self._choose_dtype(name)
            if (values := present.get(name)) is None:
                values = pl.Series(name, dtype=dtype).clear(len(frame))
            columns.append(cast_to_text(values) if dtype == pl.String else values.cast(dtype))
        return pl.DataFrame(columns)

    def _choose_dtype(self, name: str) -> pl.DataType:
        dtypes = self._dtypes[name] - {pl.Null()} or self._dtypes[name]
        if len(dtypes) == 1:
            return next(iter(dtypes))
        if all(dtype.is_numeric() for dtype in dtypes) and name not in self._exceeds_float:
            return pl.Int64() if all(dtype.is_integer() for dtype in dtypes) else pl.Float64()
        if all(dtype == pl.Datetime for dtype in dtypes):
            has_zone = {bool(getattr(dtype, "time_zone", None)) for dtype in dtypes}
            if len(has_zone) == 1:
                return pl.Datetime("us", "UTC" if True in has_zone else None)
        return pl.String()  # As text, a naive time stays naive beside one with an offset.


def concatenate_raw(frames: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """Concatenate frames. A column that a frame lacks is null in its rows."""
    if all(frame.schema == frames[0].schema for frame in frames[1:]):
        return pl.concat(frames)
    return pl.concat(map(CommonLayout(frames).convert, frames))
