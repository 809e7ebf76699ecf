"""A Parquet file to raw rows, with each logical type as a dtype that Polars can work with."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

import polars as pl
import pyarrow as pa
import pyarrow.parquet

from fraud_core.data.parsing.layout import build_column_names
from fraud_core.data.parsing.values import format_value
from fraud_core.data.sources.location import SourceFile

_PLAIN_TYPE = re.compile(r"bool|u?int|float|double|(?:large_)?string|date32|timestamp|decimal128")
_MAX_DECIMAL_DIGITS = 38  # Of Polars.


def read_parquet(file: SourceFile, row_count: int | None) -> Iterator[pl.DataFrame]:
    """Yield the file whole, or in chunks of `row_count` rows."""
    with file.open() as stream:
        # Parquet is read from its end, and a compressed stream cannot seek there cheaply.
        source = pa.BufferReader(stream.read()) if file.compression else stream
        # In nanoseconds, an INT96 time after the year 2262 wraps around.
        parquet = pyarrow.parquet.ParquetFile(source, coerce_int96_timestamp_unit="us")
        columns = build_column_names(parquet.schema_arrow.names, file.name)
        if row_count is None and not file.compression and _is_plain(parquet):
            frame = pl.read_parquet(file.path, glob=False, hive_partitioning=False)
            frame.columns = columns
            yield frame.with_columns(pl.col(pl.Categorical, pl.Enum).cast(pl.String))
            return
        if row_count is None:
            tables = map(parquet.read_row_group, range(parquet.num_row_groups))
        else:
            tables = parquet.iter_batches(row_count)
        for table in itertools.chain([parquet.read_row_groups([])], tables):
            arrays = zip(columns, table.columns, strict=True)
            yield pl.DataFrame({name: convert_arrow_array(array) for name, array in arrays})


def _is_plain(parquet: Any) -> bool:
    """Return whether Polars' own reader, which is faster than Arrow's, gives the same values."""
    schema = parquet.schema_arrow
    dtypes = [t.value_type if pa.types.is_dictionary(t) else t for t in schema.types]
    return (
        len(set(schema.names)) == len(schema)
        and all(column.physical_type != "INT96" for column in parquet.schema)
        and all(_PLAIN_TYPE.match(str(t)) and not _has_fixed_offset(t) for t in dtypes)
    )


def convert_arrow_array(array: Any) -> pl.Series:
    """Return an Arrow array of any type as a series that Polars can work with."""
    dtype = array.type
    if isinstance(dtype, pa.UuidType):
        digits = pl.Series(array.cast(dtype.storage_type)).bin.encode("hex")
        return digits.str.replace(r"(.{8})(.{4})(.{4})(.{4})", "$1-$2-$3-$4-")
    if isinstance(dtype, pa.Bool8Type):
        return pl.Series(array.cast(dtype.storage_type)) != 0
    if isinstance(dtype, pa.BaseExtensionType):
        return convert_arrow_array(array.cast(dtype.storage_type))
    if pa.types.is_dictionary(dtype):
        return convert_arrow_array(array.cast(dtype.value_type))
    if pa.types.is_float16(dtype):
        return pl.Series(array.cast(pa.float32()))
    if _has_fixed_offset(dtype):
        return pl.Series(array.cast(pa.timestamp(dtype.unit, "UTC")))
    if pa.types.is_decimal(dtype):
        if dtype.precision <= _MAX_DECIMAL_DIGITS:
            return pl.Series(array.cast(pa.decimal128(dtype.precision, dtype.scale)))
        return pl.Series([v if v is None else f"{v:f}" for v in array.to_pylist()], dtype=pl.String)
    if _has_unsupported_child(dtype):
        return pl.Series([_format_json(value) for value in array.to_pylist()], dtype=pl.String)
    return pl.Series(array)


def _has_fixed_offset(dtype: Any) -> bool:
    """Return whether a timestamp's zone is no IANA name, such as +05:30 or GMT+02:00."""
    return pa.types.is_timestamp(dtype) and bool(re.search(r"^[-+]|:|^UTC.|^Z$", dtype.tz or ""))


def _has_unsupported_child(dtype: Any) -> bool:
    children = (dtype.field(index).type for index in range(dtype.num_fields))
    return any(
        isinstance(child, pa.BaseExtensionType)
        or pa.types.is_decimal256(child)
        or _has_fixed_offset(child)
        or _has_unsupported_child(child)
        for child in children
    )


def _format_json(value: object) -> str | None:
    if value is None:
        return None
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=format_value)
