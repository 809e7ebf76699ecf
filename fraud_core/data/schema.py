"""The schema: each column's type and format, fixed in training and applied to any later rows."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Self

import numpy as np
import polars as pl
from pydantic import BaseModel, Field, model_validator

from fraud_core.config.dataset import DatasetConfig
from fraud_core.data import column_names
from fraud_core.data.column_format import (
    DEFAULT_FORMAT,
    MIXED,
    ColumnFormat,
    DateOrder,
    compute_word_digest,
)
from fraud_core.data.column_types import KNOWN_AT, LABEL, ROW, TIME, WEIGHT, ColumnType
from fraud_core.data.duplicates import drop_duplicate_columns
from fraud_core.data.enrichment.computed import (
    ComputedColumn,
    find_dependencies,
    find_outcome_inputs,
)
from fraud_core.data.enrichment.evaluation import (
    evaluate_derived_column,
    find_lookup_rows,
    join_lookup_column,
)
from fraud_core.data.enrichment.lookup_index import NO_LOOKUPS, LookupIndexes
from fraud_core.data.labels import to_flags, to_labels
from fraud_core.data.parsing.identifiers import find_grouping_evidence, resolve_grouping, to_text
from fraud_core.data.parsing.numbers import to_numbers
from fraud_core.data.parsing.text_times import parse_hours_of_day
from fraud_core.data.parsing.time_columns import parse_time_columns
from fraud_core.data.parsing.times import parse_times
from fraud_core.data.parsing.values import (
    ParseError,
    map_columns,
    normalize_missing_values,
    raise_on_invalid,
)
from fraud_core.errors import InputError

MAX_VALUE_BYTES = 1_000_000


class MissingColumnsError(InputError):
    """The rows lack columns that the model needs."""


class Schema(BaseModel, frozen=True, validate_by_name=True, serialize_by_alias=True):
    """Column types and formats. It is saved with models, so it holds no raw values."""

    column_types: Annotated[dict[str, ColumnType], Field(alias="kinds")]
    formats: dict[str, ColumnFormat]
    # The date, time of day and zone columns that form the one typed column `dataset.time`.
    time_columns: tuple[str, ...] = ()
    # The columns of `column_types` that raw rows do not have, each after its inputs.
    computed: dict[str, ComputedColumn] = {}

    @model_validator(mode="before")
    @classmethod
    def _migrate_format_1(cls, saved: Any) -> Any:
        """Format 1 has one decimal separator and date order per table, and lists of columns."""
        if not isinstance(saved, dict) or "formats" in saved:
            return saved
        formats = {
            name: ColumnFormat(
                decimal=saved.get("decimal"),
                date_order=saved.get("date_order"),
                is_flag=name in saved.get("flags", ()),
                is_time_of_day=name in saved.get("clocks", ()),
                unit=saved.get("units", {}).get(name),
                placeholders=saved.get("placeholders", {}).get(name, ()),
                group_separator=",. ",
                is_legacy=True,
            )
            for name in saved["kinds"]
        }
        return {"kinds": saved["kinds"], "formats": formats}

    @property
    def raw_column_types(self) -> dict[str, ColumnType]:
        """The columns that are read from raw rows."""
        if not self.computed:
            return self.column_types
        return {name: t for name, t in self.column_types.items() if name not in self.computed}

    @property
    def boolean_columns(self) -> list[str]:
        """Numeric columns that may be written as true and false."""
        return [name for name, column_format in self.formats.items() if column_format.is_flag]

    @property
    def date_order(self) -> DateOrder | None:
        """The order of day and month, if the date columns agree on one."""
        orders = {
            self.get_format(name).date_order for name in self.get_columns(ColumnType.DATE)
        } - {None}
        order = orders.pop() if len(orders) == 1 else None
        return None if order == MIXED else order

    def get_format(self, name: str) -> ColumnFormat:
        return self.formats.get(name, DEFAULT_FORMAT)

    def get_columns(self, *column_types: ColumnType) -> list[str]:
        return [
            name for name, column_type in self.column_types.items() if column_type in column_types
        ]

    def select(self, columns: Iterable[str]) -> Self:
        """Return the schema of these columns and their inputs. Unknown names are ignored."""
        selected = find_dependencies(columns, self.computed)
        column_types = {
            name: column_type for name, column_type in self.column_types.items() if name in selected
        }
        formats = {name: value for name, value in self.formats.items() if name in selected}
        computed = {name: value for name, value in self.computed.items() if name in selected}
        changes = {"column_types": column_types, "formats": formats, "computed": computed}
        return self.model_copy(update=changes)

    def add_columns(self, other: "Schema") -> Self:
        fields = ("column_types", "formats", "computed")
        return self.model_copy(update={f: getattr(self, f) | getattr(other, f) for f in fields})

    def replace_formats(self, formats: Mapping[str, ColumnFormat]) -> Self:
        return self.model_copy(update={"formats": {**self.formats, **formats}}) if formats else self


def normalize_identifiers(values: pl.Series, schema: Schema, column: str) -> pl.Series:
    """Return another table's whole id column as text that matches the typed `column`."""
    column_format = resolve_grouping(schema.get_format(column), find_grouping_evidence(values))
    return to_text(values, column_format, is_key=True)


def parse_rows(
    raw: pl.DataFrame,
    schema: Schema,
    dataset: DatasetConfig,
    first_row: int = 0,
    lookups: LookupIndexes = NO_LOOKUPS,
) -> pl.DataFrame:
    """Return the schema's columns, typed, and the reserved columns.

    A row's values depend on that row and the arguments alone. Other columns, their order and the
    case of names do not matter. The label, the id and the columns that only training reads may be
    absent, and are then null. `lookups` must hold each lookup that the schema's columns come from.
    """
    try:
        typed = _parse_columns(raw, schema, dataset, first_row)
        if schema.computed:
            add_computed_columns(typed, schema, dataset, lookups)
        return build_typed_frame(typed, schema, dataset, first_row, raw.height)
    except ParseError as error:
        raise ParseError(error.column, error.row_index + first_row, error.problem) from None


def find_raw_time_columns(present: list[str], schema: Schema) -> list[str]:
    """Return the raw columns of a time in several columns, or none unless all are present."""
    found = [column_names.find_column(name, present) for name in schema.time_columns]
    return [name for name in found if name] if all(found) else []


def mask_declined_labels(labels: pl.Series, declined: pl.Series) -> pl.Series:
    """Set the labels of declined payments to null, because they cannot be charged back."""
    return labels.set(declined.fill_null(0) == 1, None)


def _parse_columns(
    raw: pl.DataFrame, schema: Schema, dataset: DatasetConfig, first_row: int
) -> dict[str, pl.Series]:
    """Return the raw columns, typed. An optional column that is absent is omitted."""
    optional = find_optional_columns(schema, dataset)
    feed_reserved = (dataset.time, dataset.label, dataset.declined, dataset.weight)
    column_types = {
        name: ColumnType.NUMBER for name in feed_reserved if name and name not in schema.computed
    }
    column_types |= schema.raw_column_types
    present = raw.columns
    if time_columns := find_raw_time_columns(present, schema):
        column_types.pop(dataset.time or "", None)
    found = {name: column_names.find_column(name, present) for name in column_types}
    drop_duplicate_columns(raw, {*found.values(), *time_columns}.__contains__, first_row)

    absent = {
        name: column_types[name] for name in schema.column_types if found.get(name, "") is None
    }
    if missing := [
        n
        for n, column_type in absent.items()
        if n not in optional and column_type != ColumnType.EMPTY
    ]:
        if schema.time_columns and dataset.time in missing:
            missing.remove(dataset.time)
            missing += [
                name for name in schema.time_columns if not column_names.find_column(name, present)
            ]
        raise MissingColumnsError(
            f"The rows have no column {column_names.format_list(missing)}, from row "
            f"{first_row + 1:,} on: add the columns that the model was trained with"
        )
    given = [raw[column].alias(name) for name, column in found.items() if column is not None]
    typed = map_columns(
        lambda values: parse_column(
            values, column_types[values.name], schema.get_format(values.name), dataset
        ),
        given,
    )
    if time_columns and dataset.time:
        parts = [raw[name] for name in time_columns]
        typed[dataset.time] = parse_time_columns(parts, schema.get_format(dataset.time), dataset)
    for name in absent.keys() - optional:
        typed[name] = _create_nulls(raw.height, pl.String())
    return typed


def find_optional_columns(schema: Schema, dataset: DatasetConfig) -> set[str | None]:
    """Return the columns that a row to score may lack."""
    optional = {dataset.id, dataset.weight, dataset.baseline_score, dataset.train_column}
    outcomes = {dataset.label, dataset.declined}
    if schema.computed:
        outcomes |= find_outcome_inputs(schema.computed, dataset).keys()
        required = schema.computed.keys() - optional - outcomes
        optional -= find_dependencies(required, schema.computed)
    return optional | outcomes


def add_computed_columns(
    typed: dict[str, pl.Series], schema: Schema, dataset: DatasetConfig, lookups: LookupIndexes
) -> None:
    """Add each computed column to `typed`, unless one of its inputs is absent."""
    row_indices: dict[int, pl.Series] = {}
    for name, column in schema.computed.items():
        if not all(each in typed for each in column.inputs):
            continue
        if column.lookup is None:
            values = evaluate_derived_column(name, typed, schema, dataset)
            column_type, column_format = schema.column_types[name], schema.get_format(name)
            typed[name] = parse_column(values, column_type, column_format, dataset)
            continue
        table = lookups[column.lookup]
        if column.lookup not in row_indices:
            row_indices[column.lookup] = find_lookup_rows(table, column, typed, dataset)
        typed[name] = join_lookup_column(table, name, row_indices[column.lookup], dataset)


def build_typed_frame(
    typed: Mapping[str, pl.Series],
    schema: Schema,
    dataset: DatasetConfig,
    first_row: int,
    row_count: int,
) -> pl.DataFrame:
    """Return the schema's columns, null where `typed` lacks one, and the reserved columns."""
    if dataset.time and dataset.time in typed and typed[dataset.time].has_nulls():
        problem = "the time is missing or a placeholder: fill it in, or remove the row"
        raise_on_invalid(dataset.time, typed[dataset.time].is_null(), problem)
    columns = {
        name: typed[name]
        if name in typed
        else _create_nulls(row_count, _get_absent_dtype(name, column_type, dataset))
        for name, column_type in schema.column_types.items()
    }
    return pl.DataFrame(
        columns | _build_reserved_columns({**typed, **columns}, dataset, first_row, row_count)
    )


def parse_column(
    values: pl.Series, column_type: ColumnType, column_format: ColumnFormat, dataset: DatasetConfig
) -> pl.Series:
    name = values.name
    if name == dataset.label:
        return to_labels(values, column_format, dataset).cast(pl.Float64)
    if name == dataset.train_column:
        return to_flags(values, "train_column")
    if name == dataset.declined:
        return to_flags(values, "declined").cast(pl.Float64)
    if name == dataset.time:
        return parse_times(values, column_format, dataset, is_event_time=True)
    if column_type == ColumnType.NUMBER:
        return _parse_numbers(_mask_placeholders(values, column_format), column_format)
    if column_type == ColumnType.DATE:
        return parse_times(_mask_placeholders(values, column_format), column_format, dataset)
    if values.dtype == pl.String and values.estimated_size() > MAX_VALUE_BYTES:
        problem = f"the value exceeds {MAX_VALUE_BYTES:,} bytes: shorten it, or remove the column"
        raise_on_invalid(name, values.str.len_bytes() > MAX_VALUE_BYTES, problem)
    is_entity = name in dataset.entities
    text = to_text(values, column_format, is_entity or name == dataset.id, is_entity)
    return text.str.to_lowercase() if column_type == ColumnType.EMAIL else text


def _parse_numbers(values: pl.Series, column_format: ColumnFormat) -> pl.Series:
    if column_format.is_time_of_day and not values.dtype.is_numeric():
        numbers = parse_hours_of_day(values)
        invalid = (numbers.is_null() & normalize_missing_values(values).is_not_null()).arg_true()
    else:
        numbers, invalid = to_numbers(values, column_format)
    if len(invalid):
        decimal = column_format.decimal if column_format.decimal in (".", ",") else "."
        problem = f'text cannot be parsed as a number with `decimal` = "{decimal}": correct it'
        raise ParseError(values.name, invalid[0], problem)
    return numbers


def _mask_placeholders(values: pl.Series, column_format: ColumnFormat) -> pl.Series:
    if values.dtype != pl.String or not (digests := column_format.placeholders):
        return values
    words = values.filter(values.cast(pl.Float64, strict=False).is_null()).drop_nulls().unique()
    return values.replace([word for word in words if compute_word_digest(word) in digests], None)


def _build_reserved_columns(
    typed: dict[str, pl.Series], dataset: DatasetConfig, first_row: int, row_count: int
) -> dict[str, pl.Series]:
    columns = {ROW: pl.Series(np.arange(first_row, first_row + row_count, dtype=np.int64))}
    if dataset.time in typed:
        columns[TIME] = typed[dataset.time].to_physical()
    labels = typed[dataset.label] if dataset.label in typed else _create_nulls(row_count, pl.Int8())
    columns[LABEL] = labels.cast(pl.Int8)
    if dataset.declined in typed:
        columns[LABEL] = mask_declined_labels(columns[LABEL], typed[dataset.declined])
    if TIME in columns and dataset.label_delay_us is not None:
        columns[KNOWN_AT] = columns[TIME] + dataset.label_delay_us
    if dataset.weight in typed:
        columns[WEIGHT] = typed[dataset.weight]
    return columns


def _get_absent_dtype(name: str, column_type: ColumnType, dataset: DatasetConfig) -> pl.DataType:
    if name == dataset.train_column:
        return pl.Boolean()
    if column_type == ColumnType.DATE:
        return pl.Datetime("us", "UTC")
    return pl.Float64() if column_type == ColumnType.NUMBER else pl.String()


def _create_nulls(row_count: int, dtype: pl.DataType) -> pl.Series:
    return pl.Series(dtype=dtype).clear(row_count)
