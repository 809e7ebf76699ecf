"""Converting pandas, Arrow and Python columns to Polars, and storing a frame as a source."""

import io
import sys
from collections.abc import Mapping
from datetime import timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from fraud_core.data.column_types import ColumnType
from fraud_core.data.duplicates import rename_duplicate_columns
from fraud_core.data.parsing.values import MAX_EXACT_FLOAT, format_value
from fraud_core.settings import get_settings
from fraud_core.utils.atomic import write_atomically
from fraud_core.utils.manifest import compute_sha256
from fraud_core.utils.permissions import create_private_directory


def is_pandas(rows: Any) -> bool:
    return is_instance(rows, "pandas", "DataFrame", "Series")


def is_frame(value: Any) -> bool:
    return (
        isinstance(value, pl.DataFrame | pl.LazyFrame)
        or is_instance(value, "pandas", "DataFrame")
        or is_instance(value, "pyarrow", "Table")
    )


def is_instance(value: Any, module_name: str, *class_names: str) -> bool:
    """`isinstance` without importing the library: its objects exist only once it is imported."""
    module = sys.modules.get(module_name)
    return isinstance(value, tuple(getattr(module, name, ()) for name in class_names))


def list_columns(frame: Any) -> list[tuple[Any, Any]]:
    """Return the name and values of each column of a Polars, pandas or Arrow table."""
    if is_pandas(frame):
        return _get_pandas_columns(frame)
    if isinstance(frame, pl.DataFrame | pl.LazyFrame):
        return [(values.name, values) for values in frame.lazy().collect()]
    return list(zip(frame.column_names, frame.columns, strict=True))


def save_frame(frame: Any) -> Path:
    """Write `frame` to a private Parquet file in the home, named by its content.

    Training processes and a saved model's history both read the rows later, so they need a file.
    """
    columns = list_columns(frame)
    names = rename_duplicate_columns([str(name) for name, _ in columns])
    series = (convert_column(values) for _, values in columns)
    rows = pl.DataFrame(dict(zip(names, series, strict=True)))
    rows.rechunk().write_parquet(buffer := io.BytesIO(), compression="lz4", statistics=False)
    create_private_directory(directory := get_settings().home / "frames")
    path = directory / f"{compute_sha256(buffer.getvalue())[:32]}.parquet"
    if not path.exists():
        with write_atomically(path, 0o600) as temporary_path:
            temporary_path.write_bytes(buffer.getbuffer())
    return path


def _get_pandas_columns(rows: Any) -> list[tuple[Any, Any]]:
    if rows.ndim == 1:
        is_column = rows.index.inferred_type != "string"
        return [(rows.name, rows)] if is_column else [(name, [v]) for name, v in rows.items()]
    levels = [name for name in rows.index.names if name is not None and name not in rows.columns]
    return [
        *rows.items(),
        *((name, rows.index.get_level_values(name).to_series()) for name in levels),
    ]


def convert_column(values: Any, column_type: ColumnType = ColumnType.TEXT) -> pl.Series:
    """Return a pandas, Arrow, NumPy or Python column as a series, without losing a digit."""
    if isinstance(values, pl.Series):
        if not values.dtype.is_extension():
            return values
        values = values.to_arrow()
    if is_instance(values, "pyarrow", "Array", "ChunkedArray"):
        from fraud_core.data.sources.parquet import convert_arrow_array  # Importing Arrow is slow.

        return convert_arrow_array(values)
    dtype = getattr(values, "dtype", None)
    if isinstance(dtype, np.dtype) and dtype.kind in "biuf":
        return pl.Series(np.asarray(values), nan_to_null=True)
    if is_pandas(values) and str(dtype) not in ("object", "category"):
        try:
            series = pl.Series(values)
            return (
                _convert_objects(values.tolist(), column_type)
                if series.dtype.is_extension()
                else series
            )
        except (pl.exceptions.PolarsError, TypeError, ValueError):  # Such as a fixed UTC offset.
            pass
    return _convert_objects(list(values), column_type)


def _convert_objects(objects: list[Any], column_type: ColumnType) -> pl.Series:
    """Return Python values in their common dtype, or else as text like a CSV file's."""
    objects = list(map(extract_scalar, objects))
    values = [None if _is_missing(value) else _to_builtin(value) for value in objects]
    types = set(map(type, values)) - {type(None)}
    if types in ({bool}, {bytes}, {float}, {timedelta}):
        return pl.Series(values)
    if types and types <= {int, float}:
        limit = MAX_EXACT_FLOAT if float in types else 2**63
        if all(abs(value) < limit for value in values if type(value) is int):
            return pl.Series(values, dtype=pl.Float64 if float in types else pl.Int64)
    # None is an explicitly missing value, unlike NaN: see `may_hide_na_values`.
    null_text = "" if column_type in (ColumnType.CATEGORY, ColumnType.HIGH_CARDINALITY) else None
    texts = [
        _format_object(value, column_type)
        if value is not None
        else null_text
        if given is None
        else None
        for value, given in zip(values, objects, strict=True)
    ]
    return pl.Series(texts, dtype=pl.String)


def extract_scalar(value: Any) -> Any:
    """MLflow's server wraps each JSON scalar of `inputs` in a zero-dimensional array."""
    return value[()] if isinstance(value, np.ndarray) and value.ndim == 0 else value


def _is_missing(value: Any) -> bool:
    if isinstance(value, float | np.floating | np.datetime64 | np.timedelta64):
        return bool(value != value)
    return value is None or type(value).__name__ in ("NAType", "NaTType")


def _to_builtin(value: Any) -> Any:
    """Return a value as Polars gives it for a Parquet file, so that both have the same text."""
    if type(value) is str:
        return value
    if isinstance(value, np.datetime64 | np.timedelta64):
        return value.astype(f"{value.dtype.kind}8[us]").item()
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, list | tuple | np.ndarray):
        return [None if _is_missing(item) else _to_builtin(item) for item in value]
    if isinstance(value, Mapping):
        return {key: None if _is_missing(v) else _to_builtin(v) for key, v in value.items()}
    return value.to_pytimedelta() if hasattr(value, "to_pytimedelta") else value


def _format_object(value: Any, column_type: ColumnType) -> str:
    text = f"{value:f}" if isinstance(value, Decimal) else format_value(value)
    # As text, the number 1.234 would be 1234 in a column with decimal commas.
    is_number = isinstance(value, float | Decimal) and column_type in (
        ColumnType.NUMBER,
        ColumnType.DATE,
    )
    return f"{text}0" if is_number and text[-4:-3] == "." and "e" not in text else text
