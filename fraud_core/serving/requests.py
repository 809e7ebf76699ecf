"""Validation and parsing of the events and labels that the service receives."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import polars as pl
from pydantic_core import from_json

from fraud_core.data.column_names import find_column, normalize_name, quote_text
from fraud_core.data.column_types import ColumnType
from fraud_core.data.fraud_reports import parse_report_times
from fraud_core.data.labels import to_labels
from fraud_core.data.parsing.values import ParseError, normalize_text
from fraud_core.data.schema import MissingColumnsError, normalize_identifiers
from fraud_core.errors import InputError
from fraud_core.features.engine.events import Record
from fraud_core.score.parser import RowParser
from fraud_core.score.record_parser import RecordParser

DEFAULT_ID_FIELD = "id"
MAX_ID_LENGTH = 256
MAX_FIELD_COUNT = 10_000
# A larger amount would cost the entity's running sums their precision for good.
MAX_AMOUNT = 1e13
MAX_NUMBER = 1e30  # Features are float32.


class FieldError(InputError):
    """A request has an invalid field. `index` is that of its object in an array."""

    def __init__(self, field: str, problem: str, index: int | None = None) -> None:
        location = "" if index is None else f" of item {index}"
        super().__init__(f"Field {quote_text(field)}{location}: {problem}")
        self.field, self.problem = field, problem


class PostedLabel(NamedTuple):
    event_id: str
    label: int
    time: int | None


class RequestParser:
    """Parses JSON values by one model's saved schema."""

    def __init__(self, parser: RowParser) -> None:
        self._parser, self._records = parser, RecordParser(parser)
        schema = parser.schema
        self._id_column = parser.dataset.id
        self._limits = dict.fromkeys(schema.get_columns(ColumnType.NUMBER), MAX_NUMBER)
        self._limits.pop(parser.dataset.time or "", None)
        if parser.dataset.amount in self._limits:
            self._limits[parser.dataset.amount] = MAX_AMOUNT
        # Where the model reads `id`, as an input or a lookup's key, it does not identify an event.
        has_default_id = not find_column(DEFAULT_ID_FIELD, list(schema.raw_column_types))
        self.id_field = self._id_column or (DEFAULT_ID_FIELD if has_default_id else None)
        names = [*schema.raw_column_types, *schema.time_columns, *filter(None, [self.id_field])]
        self._scalar_names = {
            normalize_name(n) for n in names if not schema.get_format(n).is_nested
        }

    def parse_event(
        self, fields: Mapping[str, Any], index: int | None = None
    ) -> tuple[str | None, Record]:
        """Return the event's normalized id, or None if it has none, and its typed record."""
        try:
            return self._parse_event(fields)
        except (ParseError, FieldError) as error:
            field = error.column if isinstance(error, ParseError) else error.field
            raise FieldError(field, error.problem, index) from None
        except MissingColumnsError:
            if missing := self._find_missing_columns(fields):
                raise FieldError(missing[0], "it is missing: send null if unknown", index) from None
            raise

    def parse_logged_event(self, payload: bytes) -> Record | None:
        """Parse an event that another model may have accepted. What this one refuses is null.

        Returns None for an event with no valid time.
        """
        fields = from_json(payload)
        for _ in range(len(self._parser.schema.column_types) + 1):
            try:
                return self.parse_event(fields)[1]
            except FieldError as error:
                if error.field == self._parser.dataset.time:
                    return None
                fields[find_column(error.field, list(fields)) or error.field] = None
            except InputError:
                return None
        return None

    def parse_labels(self, items: Sequence[Mapping[str, Any]]) -> list[PostedLabel]:
        """Parse objects with `id`, `label` and, for a dataset with times, `time`."""
        dataset, schema = self._parser.bundle.dataset, self._parser.bundle.schema
        names = ["id", "label", *["time"] * bool(dataset.time)]
        for index, item in enumerate(items):
            for name in names:
                if not isinstance(item.get(name), str | int | float):
                    raise FieldError(name, "it is missing, or is no string or number", index)
            _validate_id_length(str(item["id"]), "id", index)
        ids, labels, *times = (
            pl.Series(name, [str(item[name]) for item in items], pl.String) for name in names
        )
        try:
            columns = [self._normalize_ids(ids), self._parse_label_values(labels)]
            columns += [parse_report_times(times, dataset, schema).to_physical()] if times else []
        except ParseError as error:
            field = "id" if error.column == self._id_column else error.column
            raise FieldError(field, error.problem, error.row_index) from None
        for name, values in zip(names, columns, strict=True):
            if values.has_nulls():
                raise FieldError(name, "it is blank", values.is_null().arg_true()[0])
        rows = zip(*columns, *[[None] * len(items)] * (not times), strict=True)
        return list(map(PostedLabel._make, rows))

    def _parse_event(self, fields: Mapping[str, Any]) -> tuple[str | None, Record]:
        if len(fields) > MAX_FIELD_COUNT:
            raise InputError(f"An event may have {MAX_FIELD_COUNT:,} fields: omit unused ones")
        for name, value in fields.items():
            if type(value) in (list, dict):
                self._validate_nested_field(name)
        record = self._records.parse_record(fields)
        for name, limit in self._limits.items():
            if abs(record.get(name) or 0) > limit:
                raise FieldError(name, f"its magnitude exceeds {limit:g}")
        if self._id_column:
            event_id = record[self._id_column]
        elif (event_id := fields.get(self.id_field or "")) is not None:
            event_id = normalize_text(pl.Series([str(event_id)])).item()
        _validate_id_length(event_id or "", str(self.id_field))
        return event_id, record

    def _validate_nested_field(self, name: str) -> None:
        if normalize_name(name) in self._scalar_names:
            raise FieldError(name, "it is an array or an object: send a string, a number or null")

    def _find_missing_columns(self, fields: Mapping[str, Any]) -> list[str]:
        return [n for n in self._parser.required_columns if not find_column(n, list(fields))]

    def _normalize_ids(self, ids: pl.Series) -> pl.Series:
        if not self._id_column:
            return normalize_text(ids)
        return normalize_identifiers(ids, self._parser.schema, self._id_column)

    def _parse_label_values(self, values: pl.Series) -> pl.Series:
        """Accept 0 and 1 and their synonyms, or else the values of the dataset's label column."""
        dataset, schema = self._parser.bundle.dataset, self._parser.bundle.schema
        binary = {"positive": None, "negative": None, "missing_label": "unknown"}
        with contextlib.suppress(ParseError):
            return to_labels(values, schema.get_format(""), dataset.model_copy(update=binary))
        return to_labels(values, schema.get_format(dataset.label or ""), dataset)


def _validate_id_length(event_id: str, field: str, index: int | None = None) -> None:
    if len(event_id) > MAX_ID_LENGTH:
        raise FieldError(field, f"it is longer than {MAX_ID_LENGTH} characters", index)
