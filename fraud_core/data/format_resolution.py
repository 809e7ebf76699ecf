"""Resolving a file's formats from all of its rows, where they may differ from the saved formats.

`parse_rows` applies the result. Only values that can be read in two ways depend on it.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

import polars as pl

from fraud_core.config.dataset import DatasetConfig
from fraud_core.data import column_names
from fraud_core.data.column_format import MIXED, ColumnFormat
from fraud_core.data.column_types import ColumnType
from fraud_core.data.duplicates import find_duplicate_columns
from fraud_core.data.enrichment.lookup_index import NO_LOOKUPS, LookupIndexes
from fraud_core.data.parsing.affixes import get_currency_codes
from fraud_core.data.parsing.identifiers import find_grouping_evidence, resolve_grouping
from fraud_core.data.parsing.numbers import (
    MIXED_CURRENCY_FIX,
    find_affixes,
    find_decimal_separators,
)
from fraud_core.data.parsing.text_times import parse_uniform_times
from fraud_core.data.parsing.times import find_time_orders
from fraud_core.data.parsing.values import ParseError, map_columns
from fraud_core.data.schema import Schema, find_raw_time_columns, parse_rows
from fraud_core.errors import InputError

# By aspect ("decimal", "date_order", "grouping", "currency") and column: what some value proves.
# The evidence of batches merges by union, so the decision does not depend on the batch size.
FormatEvidence = dict[tuple[str, str], set[str]]
# The rows that the option `decimal` describes.
OptionScope = Literal["these_rows", "training_rows"]

_TYPES_BY_ASPECT = {
    "decimal": (ColumnType.NUMBER, ColumnType.DATE),
    "date_order": (ColumnType.DATE,),
}


def collect_evidence(
    raw: pl.DataFrame, schema: Schema, dataset: DatasetConfig, is_file: bool = True
) -> FormatEvidence:
    """Return what the text columns of one batch prove about their formats.

    Only a file decides the digit grouping of identifiers.
    """
    present = raw.columns
    time_columns = find_raw_time_columns(present, schema)
    columns = []
    for name in schema.get_columns(
        ColumnType.NUMBER,
        ColumnType.DATE,
        *(ColumnType.HIGH_CARDINALITY, ColumnType.CATEGORY) * is_file,
    ):
        if name in schema.computed:
            continue
        is_split = name == dataset.time and time_columns
        column = time_columns[0] if is_split else column_names.find_column(name, present)
        if column is not None and (values := raw[column]).dtype == pl.String:
            columns.append(values.alias(name))

    def collect_column_evidence(values: pl.Series) -> dict[str, set[str]]:
        name, column_type = values.name, schema.column_types[values.name]
        if column_type == ColumnType.DATE:
            time_format = dataset.time_format if name == dataset.time else None
            found = {"date_order": find_time_orders(values, time_format)}
            if name == dataset.time and dataset.time_unit and not time_columns:
                found["decimal"] = find_decimal_separators(values)
            return found
        if column_type != ColumnType.NUMBER:
            return {"grouping": find_grouping_evidence(values)}
        column_format = schema.get_format(name)
        if column_format.is_flag or column_format.is_time_of_day:
            return {}
        found = {"decimal": find_decimal_separators(values, column_format.unit)}
        if name == dataset.amount and not dataset.currency:
            found["currency"] = find_affixes(values, "currency")
        return found

    return {
        (aspect, name): proofs
        for name, found in map_columns(collect_column_evidence, columns).items()
        for aspect, proofs in found.items()
        if proofs
    }


def merge_evidence(batches: Iterable[FormatEvidence]) -> FormatEvidence:
    merged: FormatEvidence = defaultdict(set)
    for evidence in batches:
        for key, proofs in evidence.items():
            merged[key] |= proofs
    return dict(merged)


def resolve_formats(
    schema: Schema,
    dataset: DatasetConfig,
    evidence: FormatEvidence,
    option_scope: OptionScope = "these_rows",
) -> Schema:
    """Return `schema` with the formats of the file that gave `evidence`.

    In order of precedence: the dataset's option, what the column proves, what other columns prove
    to have changed since training, the saved format, and what other columns prove.
    """
    formats: dict[str, ColumnFormat] = {}
    for aspect, column_types in _TYPES_BY_ASPECT.items():
        key = getattr(dataset, aspect)
        saved = {
            name: getattr(schema.get_format(name), aspect)
            for name in schema.get_columns(*column_types)
        }
        proofs = {name: evidence.get((aspect, name), set()) for name in saved}
        proven = {name: min(found) for name, found in proofs.items() if len(found) == 1}
        changes = {value for name, value in proven.items() if value != saved[name]}
        changed = changes.pop() if len(changes) == 1 else None
        default = _combine_proofs(set(proven.values())) or _get_default(aspect, dataset)
        for name, found in proofs.items():
            column_format = formats.get(name) or schema.get_format(name)
            if key is None:
                value = _combine_proofs(found) or changed or saved[name] or default
            elif option_scope == "training_rows" and proven.get(name, key) != key:
                # The option and the file conflict. Format 1 followed the file.
                value = proven[name] if column_format.is_legacy else MIXED
            else:
                value = key
            if value != saved[name]:
                formats[name] = column_format.replace(**{aspect: value})
    for (aspect, name), found in evidence.items():
        if aspect == "grouping":
            formats[name] = resolve_grouping(schema.get_format(name), found)
        elif aspect == "currency" and len({get_currency_codes(s)[0] for s in found}) > 1:
            raise InputError(
                f"The amounts in {column_names.quote_text(name)} are in several currencies: "
                f"{MIXED_CURRENCY_FIX}"
            )
    return schema.replace_formats(formats)


def resolve_file_formats(
    schema: Schema,
    dataset: DatasetConfig,
    files: Sequence[FormatEvidence],
    option_scope: OptionScope = "these_rows",
) -> list[Schema]:
    """Return a schema for each file of a source. One that proves nothing follows the others."""
    shared = resolve_formats(schema, dataset, merge_evidence(files), option_scope)
    if len(files) == 1:
        return [shared]
    return [resolve_formats(shared, dataset, evidence, option_scope) for evidence in files]


def try_saved_formats(
    raw: pl.DataFrame,
    schema: Schema,
    dataset: DatasetConfig,
    first_row: int = 0,
    is_file: bool = True,
    lookups: LookupIndexes = NO_LOOKUPS,
) -> pl.DataFrame | None:
    """Type a batch that agrees with the saved formats; return None if it may not, or is invalid.

    If every batch of a file agrees, `resolve_formats` would change no value. This is the fast path.
    """
    raw = _parse_plain_columns(raw, schema, dataset)
    for (aspect, name), found in collect_evidence(raw, schema, dataset, is_file).items():
        saved = schema.get_format(name)
        if aspect == "grouping":
            agrees = resolve_grouping(saved, found) == saved
        elif aspect == "currency":
            agrees = bool(saved.currencies) and len(found) == 1
        else:
            agrees = found == {getattr(saved, aspect)}
        if not agrees:
            return None
    try:
        return parse_rows(raw, schema, dataset, first_row, lookups)
    except ParseError:
        return None


def parse_batch(
    raw: pl.DataFrame, schema: Schema, dataset: DatasetConfig, lookups: LookupIndexes = NO_LOOKUPS
) -> pl.DataFrame:
    """Type rows that are not a whole file, and so may decide no format.

    Where they contradict a saved format, ambiguous values are refused. No value changes.
    """
    if (
        typed := try_saved_formats(raw, schema, dataset, is_file=False, lookups=lookups)
    ) is not None:
        return typed
    evidence = collect_evidence(raw, schema, dataset, is_file=False)
    resolved = resolve_formats(schema, dataset, evidence)
    formats = {}
    for name, column_format in resolved.formats.items():
        saved = schema.get_format(name)
        conflicts = {
            aspect: MIXED
            for aspect, default in (("decimal", "."), ("date_order", "dmy"))
            if (getattr(column_format, aspect) or default) != (getattr(saved, aspect) or default)
        }
        if conflicts:
            formats[name] = saved.replace(**conflicts)
    return parse_rows(raw, schema.replace_formats(formats), dataset, lookups=lookups)


def parse_files(
    files: Sequence[pl.DataFrame],
    schema: Schema,
    dataset: DatasetConfig,
    option_scope: OptionScope = "these_rows",
    is_resolved: bool = False,
    lookups: LookupIndexes = NO_LOOKUPS,
) -> pl.DataFrame:
    """Type the files of a source, each in its own formats and dtypes, as one table.

    A column that only some files have is null in the others. With `is_resolved`, `schema` was
    inferred from these files and suits them all.
    """
    schemas = [schema] * len(files)
    if not is_resolved:
        attempts = [
            try_saved_formats(raw, schema, dataset, first_row, lookups=lookups)
            for raw, _, first_row in _group_files(files, schemas, dataset)
        ]
        typed = [frame for frame in attempts if frame is not None]
        if len(typed) == len(attempts):
            return pl.concat(typed)
        evidence = [collect_evidence(raw, schema, dataset) for raw in files]
        schemas = resolve_file_formats(schema, dataset, evidence, option_scope)
    return pl.concat(
        parse_rows(raw, file_schema, dataset, first_row, lookups)
        for raw, file_schema, first_row in _group_files(files, schemas, dataset)
    )


def _group_files(
    files: Sequence[pl.DataFrame], schemas: Sequence[Schema], dataset: DatasetConfig
) -> Iterator[tuple[pl.DataFrame, Schema, int]]:
    """Yield each run of files with equal formats and dtypes as one frame, with its first row."""
    columns = list(dict.fromkeys(name for raw in files for name in raw.columns))
    # An absent label must not count as null, which may mean legitimate.
    label = dataset.label and column_names.find_column(dataset.label, columns)
    first_row = 0
    for (schema, dtypes), group in itertools.groupby(
        zip(schemas, files, strict=True), lambda pair: (pair[0], pair[1].schema)
    ):
        raw = pl.concat([raw for _, raw in group], rechunk=False)
        absent = [name for name in columns if name not in dtypes and name != label]
        nulls = [pl.Series(name, dtype=pl.String).clear(len(raw)) for name in absent]
        yield raw.hstack(nulls) if nulls else raw, schema, first_row
        first_row += len(raw)


def _parse_plain_columns(raw: pl.DataFrame, schema: Schema, dataset: DatasetConfig) -> pl.DataFrame:
    """Parse the columns of plain numbers and ISO times, which then need no search for evidence."""
    present = raw.columns
    has_commas = any(value.decimal in (",", MIXED) for value in schema.formats.values())
    is_word_valued = (dataset.label, dataset.declined, dataset.train_column)
    duplicated = set(find_duplicate_columns(present).values())  # They are compared as written.
    column_types = {
        column: column_type
        for name, column_type in schema.raw_column_types.items()
        if (column_type == ColumnType.NUMBER and not has_commas)
        or (column_type == ColumnType.DATE and not dataset.time_format)
        if name not in is_word_valued and not schema.get_format(name).is_time_of_day
        if (column := column_names.find_column(name, present)) and column not in duplicated
    }

    def parse_column(text: pl.Series) -> pl.Series:
        if column_types[text.name] == ColumnType.DATE:
            parsed = parse_uniform_times(text, dataset.time_zone)
        else:
            parsed = text.cast(pl.Float64, strict=False)
        return parsed if parsed.null_count() == text.null_count() else text

    columns = raw.get_columns()
    parsed = map_columns(
        parse_column, [c for c in columns if c.name in column_types and c.dtype == pl.String]
    )
    return pl.DataFrame([parsed.get(values.name, values) for values in columns]) if parsed else raw


def _combine_proofs(proofs: set[str]) -> str | None:
    return MIXED if len(proofs) > 1 else min(proofs, default=None)


def _get_default(aspect: str, dataset: DatasetConfig) -> str | None:
    """Return the order of day and month in `time_format`, for the table's other dates."""
    match = aspect == "date_order" and re.match(r"%([dm])\W%[dm]", dataset.time_format or "")
    return None if not match else "dmy" if match[1] == "d" else "mdy"
