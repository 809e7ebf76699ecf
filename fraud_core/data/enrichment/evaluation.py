"""Computing one derived or looked-up column from typed columns, in training and in scoring."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import polars as pl

from fraud_core.config.dataset import DatasetConfig
from fraud_core.data.enrichment.computed import ComputedColumn, locate_expression_error
from fraud_core.data.enrichment.expressions import ValueType, compile_expression
from fraud_core.data.enrichment.lookup_index import LookupIndex
from fraud_core.errors import InputError

if TYPE_CHECKING:
    from fraud_core.data.schema import Schema


def evaluate_derived_column(
    name: str, typed: Mapping[str, pl.Series], schema: "Schema", dataset: DatasetConfig
) -> pl.Series:
    """Return the untyped result of the expression of the computed column `name`."""
    column = schema.computed[name]
    types = tuple((each, _get_value_type(typed[each], schema)) for each in column.inputs)
    try:
        expression = compile_expression(str(column.expression), types)
        return expression.evaluate_rows(typed, column.time_zone).alias(name)
    except InputError as error:
        raise locate_expression_error(error, name, dataset) from None


def _get_value_type(values: pl.Series, schema: "Schema") -> ValueType:
    if values.dtype == pl.String:
        return ValueType.TEXT
    if values.dtype == pl.Datetime:
        return ValueType.TIME
    return ValueType.FLAG if schema.get_format(values.name).is_flag else ValueType.NUMBER


def find_lookup_rows(
    table: LookupIndex,
    column: ComputedColumn,
    typed: Mapping[str, pl.Series],
    dataset: DatasetConfig,
) -> pl.Series:
    """Return the row of `table` for each transaction, or null."""
    inputs = [typed[name] for name in column.inputs]
    if not dataset.lookups[column.lookup or 0].time:
        return table.find_rows(inputs)
    return table.find_rows(inputs[:-1], inputs[-1].to_physical().fill_null(0))


def join_lookup_column(
    table: LookupIndex, name: str, row_indices: pl.Series, dataset: DatasetConfig
) -> pl.Series:
    values = table.get_column(name).gather(row_indices)
    is_filled = name == dataset.label and dataset.missing_label == "legitimate"
    return values.set(row_indices.is_null(), 0) if is_filled else values
