"""Inferring a table's schema from its columns' inferred types and formats."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import polars as pl

from fraud_core.config.dataset import DatasetConfig
from fraud_core.data.column_format import MIXED, ColumnFormat
from fraud_core.data.column_inference import ColumnInference, infer_column
from fraud_core.data.column_names import quote_text
from fraud_core.data.column_types import ColumnType
from fraud_core.data.concat import concatenate_raw
from fraud_core.data.enrichment.computed import is_referenced
from fraud_core.data.format_resolution import FormatEvidence, resolve_formats
from fraud_core.data.parsing import times
from fraud_core.data.parsing.identifiers import infer_text_format, is_json
from fraud_core.data.parsing.time_columns import infer_time_of_day_width
from fraud_core.data.parsing.values import has_match, map_columns
from fraud_core.data.schema import Schema
from fraud_core.diagnostics import Diagnostic

_AMBIGUOUS_POINT = r"^[-+]?[1-9][0-9]{0,2}\.[0-9]{3}$"
_FREE_TEXT_FORMAT = ColumnFormat(na_values=("",))  # NA and None are no text, URL or address.


@dataclass(frozen=True)
class SchemaInference:
    schema: Schema
    diagnostics: list[Diagnostic]
    files: list[pl.DataFrame]  # The raw files, with the columns that inference has already parsed.


def infer_schema(
    files: Sequence[pl.DataFrame], dataset: DatasetConfig, time_columns: tuple[str, ...] = ()
) -> SchemaInference:
    """Return the schema of a source's raw files, with diagnostics on how they are read."""
    raw = concatenate_raw(files)
    offsets = list(itertools.accumulate(map(len, files), initial=0))

    def infer_type_and_format(values: pl.Series) -> ColumnInference:
        inference = infer_column(values, dataset)
        if inference.column_type in (ColumnType.NUMBER, ColumnType.DATE):
            return inference
        if values.dtype.is_nested() or (
            inference.distinct is not None and is_json(inference.distinct)
        ):
            return replace(inference, column_format=_FREE_TEXT_FORMAT.replace(is_nested=True))
        if inference.column_type not in (ColumnType.CATEGORY, ColumnType.HIGH_CARDINALITY):
            return replace(inference, column_format=_FREE_TEXT_FORMAT)
        if values.name == dataset.id:
            distinct = values
        else:
            distinct = values.unique() if inference.distinct is None else inference.distinct
        column_format = infer_text_format(values, offsets, distinct)
        if values.name in (dataset.id, *dataset.entities):
            column_format = column_format.replace(na_values=("",))
        return replace(inference, column_format=column_format)

    audited = {*dataset.segments, *dataset.protected, *dataset.keep}
    audited |= {name for name in time_columns if is_referenced(name, dataset)}
    columns = [values for values in raw if values.name not in set(time_columns) - audited]
    inferences = map_columns(infer_type_and_format, columns)
    if time_columns and dataset.time:
        dates, times_of_day = raw[time_columns[0]], raw[time_columns[1]]
        times.validate_time_layout(dates, dataset)
        orders = times.find_time_orders(dates, None)
        time_format = ColumnFormat(width=infer_time_of_day_width(times_of_day))
        inferences = {
            dataset.time: ColumnInference(ColumnType.DATE, time_format, {"date_order": orders}),
            **inferences,
        }

    schema = Schema(
        column_types={name: inference.column_type for name, inference in inferences.items()},
        formats={name: inference.column_format for name, inference in inferences.items()},
        time_columns=time_columns,
    )
    evidence: FormatEvidence = {
        (aspect, name): proofs
        for name, inference in inferences.items()
        for aspect, proofs in inference.evidence.items()
    }
    schema = mark_grouping_points(resolve_formats(schema, dataset, evidence), raw)
    diagnostics = [
        inference.diagnostic for inference in inferences.values() if inference.diagnostic
    ]
    diagnostics += _describe_contradicted_key(evidence, raw, dataset)
    parsed = {
        name: inference.parsed
        for name, inference in inferences.items()
        if inference.parsed is not None and schema.get_format(name).decimal not in (",", MIXED)
    }
    parsed_files = [
        pl.DataFrame(
            parsed[values.name].slice(offset, len(file))
            if values.name in parsed and values.dtype == pl.String
            else values
            for values in file
        )
        for file, offset in zip(files, offsets, strict=False)
    ]
    return SchemaInference(schema, diagnostics, parsed_files)


def mark_grouping_points(schema: Schema, raw: pl.DataFrame) -> Schema:
    """Mark the columns in which 1.234 is an integer, which pandas would read as a fraction."""
    return schema.replace_formats(
        {
            name: column_format.replace(lossy_type="float")
            for name in schema.get_columns(ColumnType.NUMBER)
            if (column_format := schema.get_format(name)).decimal == ","
            and raw.schema.get(name) == pl.String
            and has_match(raw[name], _AMBIGUOUS_POINT)
        }
    )


def _describe_contradicted_key(
    evidence: FormatEvidence, raw: pl.DataFrame, dataset: DatasetConfig
) -> list[Diagnostic]:
    """Warn where `decimal` decides values such as 1.234 against the rest of their column."""
    pattern = r"(?:^|[^0-9.,])[1-9][0-9]{0,2}[.,][0-9]{3}(?:$|[^0-9.,])"
    return [
        Diagnostic(
            f"Column {quote_text(name)} has another decimal separator than `decimal` = "
            f'"{dataset.decimal}", '
            "which still applies to values like 1.234: remove the key if that is wrong.",
            is_warning=True,
        )
        for (aspect, name), separators in evidence.items()
        if aspect == "decimal"
        and dataset.decimal
        and separators
        and dataset.decimal not in separators
        if raw[name].dtype == pl.String and has_match(raw[name], pattern)
    ]
