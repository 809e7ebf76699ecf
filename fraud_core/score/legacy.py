"""Text formats for models of format 1, which saved none: they are inferred from the rows again."""

import itertools
from collections.abc import Collection, Sequence

import polars as pl

from fraud_core.data import column_names
from fraud_core.data.column_types import ColumnType
from fraud_core.data.concat import concatenate_raw
from fraud_core.data.parsing.identifiers import infer_text_format, to_text
from fraud_core.data.schema import Schema
from fraud_core.data.schema_inference import mark_grouping_points
from fraud_core.errors import InputError
from fraud_core.score.frames import may_hide_na_values


def get_legacy_columns(schema: Schema) -> list[str]:
    columns = schema.get_columns(ColumnType.CATEGORY, ColumnType.HIGH_CARDINALITY)
    return [name for name in columns if schema.get_format(name).is_legacy]


def find_altered_columns(
    frame: pl.DataFrame, columns: Collection[str], is_pandas: bool
) -> list[str]:
    """Return the text `columns` whose cells may have lost leading zeros, or the value NA."""
    present = frame.columns
    found = {
        name: frame[column]
        for name in columns
        if (column := column_names.find_column(name, present))
    }
    return [
        name
        for name, values in found.items()
        if ((values.dtype.is_numeric() or values.dtype == pl.Binary) and values.count())
        or (is_pandas and may_hide_na_values(values))
    ]


def infer_legacy_formats(
    schema: Schema, files: Sequence[pl.DataFrame], inputs: Collection[str]
) -> Schema:
    """Return `schema` with the text formats of `files`, wherever that keeps the model's scores.

    The model has hashed the training text of its `inputs`, so their text must not change.
    """
    raw = concatenate_raw(files)
    found = {name: column_names.find_column(name, raw.columns) for name in schema.column_types}
    raw = pl.DataFrame([raw[column].alias(name) for name, column in found.items() if column])
    offsets = list(itertools.accumulate(map(len, files), initial=0))
    formats = {}
    for name in filter(raw.__contains__, get_legacy_columns(schema)):
        distinct, saved = raw[name].unique(), schema.get_format(name)
        inferred = infer_text_format(raw[name], offsets, distinct)
        # Format 1 keeps null, NA and None apart. Two `na_values` or None say so.
        words = tuple(filter(None, inferred.na_values or ()))
        inferred = inferred.replace(na_values=("", *words) if words and name in inputs else None)
        try:
            is_safe = name not in inputs or (
                to_text(distinct, inferred).equals(to_text(distinct, saved))
            )
        except InputError:  # Long floats, which format 1 accepted as codes.
            continue
        if is_safe:
            formats[name] = inferred
        else:
            lossy_type = None if raw[name].dtype.is_numeric() else "number"
            formats[name] = saved.replace(na_values=inferred.na_values, lossy_type=lossy_type)
    return mark_grouping_points(schema.replace_formats(formats), raw)
