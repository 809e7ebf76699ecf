"""Writers of scored rows as CSV or Parquet."""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

import polars as pl

from fraud_core.data.parsing.values import cast_to_text
from fraud_core.data.sources.readers import PARQUET_SUFFIXES
from fraud_core.errors import InputError

Writer = Callable[[Iterator[pl.DataFrame], IO[bytes]], None]

_FORMULA = r"^(?:[\t\r]|\s*[=+\-@])"
_SIGNED_NUMBER = r"^\s*[+-][0-9.,]+(?:[eE][+-]?[0-9]+)?\s*$"


def select_writer(output_path: Path) -> Writer:
    suffix = output_path.suffix.lower()
    if output_path.is_dir() or suffix not in (".csv", *PARQUET_SUFFIXES):
        raise InputError(f"Scores cannot be written to {output_path}: name a .csv or .parquet file")
    return _write_csv if suffix == ".csv" else _write_parquet


def append_scores(raw: pl.DataFrame, scores: pl.DataFrame) -> pl.DataFrame:
    """Join the columns. An input column with a result column's name is kept as input_NAME."""
    used_names = {*raw.columns, *scores.columns}

    def get_free_name(name: str) -> str:
        return get_free_name(f"input_{name}") if name in used_names else name

    collisions = [name for name in scores.columns if name in raw.columns]
    return raw.rename({name: get_free_name(name) for name in collisions}).hstack(scores)


def _write_csv(batches: Iterator[pl.DataFrame], stream: IO[bytes]) -> None:
    for index, batch in enumerate(batches):
        escaped = pl.DataFrame([_to_csv_cells(column) for column in batch])
        escaped.columns = _to_csv_cells(pl.Series(batch.columns)).to_list()
        escaped.write_csv(stream, include_header=index == 0)


def _to_csv_cells(values: pl.Series) -> pl.Series:
    """Put an apostrophe before text that a spreadsheet would run; a signed number is escaped."""
    if values.dtype.is_nested() or values.dtype in (pl.Binary, pl.Duration):
        values = cast_to_text(values)
    if values.dtype not in (pl.String, pl.Categorical, pl.Enum):
        return values
    values = values.cast(pl.String)
    if not (is_signed := values.str.contains(_FORMULA)).any():
        return values
    is_formula = (is_signed & ~values.str.contains(_SIGNED_NUMBER)).fill_null(False)
    return values.zip_with(~is_formula, "'" + values)


def _write_parquet(batches: Iterator[pl.DataFrame], stream: IO[bytes]) -> None:
    import pyarrow.parquet

    tables = (batch.to_arrow() for batch in batches)
    first = next(tables)
    with pyarrow.parquet.ParquetWriter(stream, first.schema) as writer:
        for table in itertools.chain([first], tables):
            writer.write_table(table)
