"""Reading a lookup table, and typing it to match the transactions."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import polars as pl

from fraud_core.config.dataset import DatasetConfig
from fraud_core.config.enrichment import LookupConfig
from fraud_core.data.column_format import MIXED
from fraud_core.data.column_names import escape_name, find_column, quote_text, require_column
from fraud_core.data.column_types import ColumnType
from fraud_core.data.concat import concatenate_raw
from fraud_core.data.duplicates import drop_duplicate_columns, find_duplicate_columns
from fraud_core.data.enrichment.lookup_index import LookupIndex
from fraud_core.data.files import read_files
from fraud_core.data.format_resolution import parse_files
from fraud_core.data.fraud_reports import parse_report_times
from fraud_core.data.parsing.numbers import find_decimal_separators, to_numbers
from fraud_core.data.parsing.time_columns import find_time_columns
from fraud_core.data.parsing.times import infer_time_format, parse_times
from fraud_core.data.parsing.values import raise_on_invalid
from fraud_core.data.schema import Schema, normalize_identifiers
from fraud_core.data.sources.factory import open_lookup_source
from fraud_core.errors import InputError


@contextlib.contextmanager
def locate_lookup_errors(index: int) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"In `lookups[{index}]`: {error}") from None


@dataclass(frozen=True)
class RawLookup:
    """The raw rows of a lookup table."""

    config: LookupConfig
    files: list[pl.DataFrame]
    columns: list[str]
    key_columns: list[str]
    time_columns: tuple[str, ...]

    def list_outputs(self, taken_names: list[str]) -> dict[str, str]:
        """Return the table's column for each name that the join adds to `taken_names`."""
        config = self.config
        if config.columns is None:
            selected = [
                name
                for name in self.columns
                if name not in self.key_columns and not re.fullmatch(r"unnamed_\d+", name)
            ]
        else:
            selected = [require_column(name, self.columns, "columns") for name in config.columns]
        outputs = {}
        for column in selected:
            name = escape_name(config.prefix + column)
            if not (taken := find_column(name, taken_names)):
                outputs[name] = column
            elif config.columns or column not in self.time_columns:
                raise InputError(
                    f"the table already has a column {quote_text(taken)}: set `prefix`, or list "
                    "the others in `columns`"
                )
        if not outputs:
            raise InputError("the lookup has no column besides its key: check its `source`")
        return outputs

    def select_files(self, outputs: Mapping[str, str]) -> list[pl.DataFrame]:
        """Return each file's columns under their names in `outputs`, null where it lacks one."""
        found = {name: require_column(c, self.columns, "columns") for name, c in outputs.items()}
        return [
            pl.DataFrame(
                {
                    name: file[column] if column in file.columns else pl.Series().clear(len(file))
                    for name, column in found.items()
                }
            )
            for file in self.files
        ]

    def build_index(self, index: int, schema: Schema, dataset: DatasetConfig) -> LookupIndex:
        """Type and index the columns that `schema` takes from `dataset.lookups[index]`."""
        joined = {name: c for name, c in schema.computed.items() if c.lookup == index}
        value_schema = Schema(
            column_types={name: schema.column_types[name] for name in joined},
            formats={name: schema.get_format(name) for name in joined},
        )
        files = self.select_files({name: str(c.lookup_column) for name, c in joined.items()})
        typed = parse_files(files, value_schema, dataset)
        raw = concatenate_raw(self.files)
        inputs = next(iter(joined.values())).inputs
        keys = [
            _parse_key(raw[column], name, schema, dataset)
            for column, name in zip(self.key_columns, inputs, strict=False)
        ]
        times = None
        if self.time_columns:
            parts = [raw[column] for column in self.time_columns]
            options = dataset.model_copy(update={"report_time": self.config.time})
            times = parse_report_times(parts, options, schema).to_physical()
            raise_on_invalid(parts[0].name, times.is_null(), "`time` is missing: fill it in")
        return LookupIndex(keys, pl.DataFrame([typed[name] for name in joined]), times)


def read_lookup(config: LookupConfig, dataset: DatasetConfig) -> RawLookup:
    files = read_files(open_lookup_source(config, dataset))
    if not sum(map(len, files)):
        raise InputError("the lookup has no rows: export it again")
    present = list(dict.fromkeys(name for file in files for name in file.columns))
    duplicates = find_duplicate_columns(present)
    columns = [name for name in present if name not in duplicates]
    keys = [require_column(name, columns, "key") for name in config.key or config.on]
    time_columns = find_time_columns(config.time, columns) if config.time else ()

    def is_used(name: str) -> bool:
        is_joined = config.columns is None or find_column(name, config.columns) is not None
        return is_joined or name in (*keys, *time_columns)

    files = [drop_duplicate_columns(file, is_used) for file in files]
    return RawLookup(config, files, columns, keys, time_columns)


def _parse_key(values: pl.Series, name: str, schema: Schema, dataset: DatasetConfig) -> pl.Series:
    """Type a lookup's key column like the transactions' column `name`."""
    column_type = schema.column_types[name]
    if column_type == ColumnType.DATE:
        column_format = infer_time_format(values, dataset, schema.date_order)
        return parse_times(values, column_format, dataset, is_event_time=name == dataset.time)
    if column_type == ColumnType.NUMBER:
        column_format = schema.get_format(name)
        if values.dtype == pl.String and (separators := find_decimal_separators(values)):
            decimal = dataset.decimal or (MIXED if len(separators) > 1 else min(separators))
            column_format = column_format.replace(decimal=decimal)
        return to_numbers(values, column_format)[0]  # Other text can match no number.
    text = normalize_identifiers(values, schema, name)
    return text.str.to_lowercase() if column_type == ColumnType.EMAIL else text
