"""A caller's rows as a Polars frame, whichever library or container holds them."""

from collections.abc import Mapping, Sequence
from typing import Any

import polars as pl

from fraud_core.data import column_names
from fraud_core.data.column_types import ColumnType
from fraud_core.data.duplicates import find_duplicate_columns, rename_duplicate_columns
from fraud_core.data.frames import (
    convert_column,
    extract_scalar,
    is_frame,
    is_instance,
    list_columns,
)
from fraud_core.data.frames import is_pandas as is_pandas
from fraud_core.data.parsing.identifiers import PANDAS_NA_VALUES
from fraud_core.data.parsing.values import raise_on_invalid
from fraud_core.data.schema import Schema
from fraud_core.errors import InputError

READ_AS_TEXT_FIX = (
    "read a CSV file with pd.read_csv(..., dtype=str, keep_default_na=False); over HTTP, send "
    'JSON strings, with "" for a missing value'
)


def to_frame(rows: Any, schema: Schema) -> pl.DataFrame:
    """Return `rows` as a frame. Only the columns that `schema` reads are converted.

    Accepts a Polars or pandas frame, a LazyFrame, an Arrow table, a dict (one row, or columns),
    a list of dicts, and a Series (one row).
    """
    if isinstance(rows, pl.LazyFrame):
        rows = rows.collect()
    elif isinstance(rows, pl.Series):
        rows = rows.struct.unnest() if rows.dtype == pl.Struct else rows.to_frame()
    if isinstance(rows, pl.DataFrame) and not any(dtype.is_extension() for dtype in rows.dtypes):
        return rows
    if is_frame(rows) or is_pandas(rows) or is_instance(rows, "pyarrow", "RecordBatch"):
        columns = list_columns(rows)
    elif isinstance(rows, Mapping):
        columns = _get_dict_columns(rows, schema)
    elif isinstance(rows, list | tuple) and all(isinstance(row, Mapping) for row in rows):
        columns = _get_record_columns(rows, schema)
    else:
        raise InputError(
            f"Rows cannot be read from a {type(rows).__name__}: pass a pandas or Polars frame, an "
            "Arrow table, a dict or a list of dicts"
        )
    present = rename_duplicate_columns([str(name) for name, _ in columns])
    column_types = _find_used_columns(present, schema)
    column_types |= {
        new: column_types[old]
        for new, old in find_duplicate_columns(present).items()
        if old in column_types
    }
    converted = [
        convert_column(values, column_types[name]).alias(name)
        for name, (_, values) in zip(present, columns, strict=True)
        if name in column_types
    ]
    if len({len(values) for values in converted}) > 1:
        raise InputError(
            "The columns of the dict differ in length: give each a value for every row"
        )
    return pl.DataFrame(converted)


def validate_pandas_values(frame: pl.DataFrame, schema: Schema) -> None:
    """Refuse values that `pandas.read_csv` may have changed in a way that cannot be undone."""
    for name, column_format in schema.formats.items():
        has_na_values = len(column_format.na_values or ()) > 1
        has_grouping_points = (
            column_format.lossy_type and schema.column_types[name] == ColumnType.NUMBER
        )
        if name in schema.computed or not (has_na_values or has_grouping_points):
            continue
        if (column := column_names.find_column(name, frame.columns)) is None:
            continue
        values = frame[column]
        if has_na_values and may_hide_na_values(values):
            problem = "it is NaN, which may be a blank or the category NA or None"
            raise_on_invalid(name, values.is_null(), f"{problem}: {READ_AS_TEXT_FIX}")
        if has_grouping_points and values.dtype.is_float():
            problem = "it is a float, and the training rows write thousands as 1.234"
            is_suspect = (values.abs() < 1000) & (values != values.round())
            raise_on_invalid(name, is_suspect, f"{problem}: {READ_AS_TEXT_FIX}")


def may_hide_na_values(values: pl.Series) -> bool:
    """Return whether pandas may have turned NA into null. It has not if NA or "" survives."""
    if not values.has_nulls():
        return False
    return values.dtype != pl.String or not values.is_in(["", *PANDAS_NA_VALUES]).any()


def _find_used_columns(present: list[str], schema: Schema) -> dict[str, ColumnType]:
    column_types = (
        dict.fromkeys(schema.time_columns, ColumnType.HIGH_CARDINALITY) | schema.raw_column_types
    )
    return {
        column: column_type
        for name, column_type in column_types.items()
        if (column := column_names.find_column(name, present))
    }


def _get_dict_columns(rows: Mapping[Any, Any], schema: Schema) -> list[tuple[Any, Any]]:
    """A dict holds columns if every field that the model reads is a sequence; else one row."""
    fields = {str(name): extract_scalar(value) for name, value in rows.items()}
    used = [fields[name] for name in _find_used_columns(list(fields), schema)]
    if used and all(isinstance(value, Mapping) for value in used):  # As from DataFrame.to_dict().
        mappings = {name: value for name, value in fields.items() if isinstance(value, Mapping)}
        return [(name, [value.get(key) for key in used[0]]) for name, value in mappings.items()]
    if all(hasattr(value, "__len__") and not isinstance(value, str | bytes) for value in used):
        return list(fields.items())
    return [(name, [value]) for name, value in fields.items()]


def _get_record_columns(rows: Sequence[Mapping], schema: Schema) -> list[tuple[Any, Any]]:
    if not rows:
        return [(name, []) for name in schema.raw_column_types]
    keys = dict.fromkeys(key for row in rows for key in row)
    used = _find_used_columns(list(map(str, keys)), schema)
    return [(key, [row.get(key) for row in rows]) for key in keys if str(key) in used]
