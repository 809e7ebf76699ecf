"""Conversion of one JSON object to a typed record, without the fixed cost of a frame."""

import functools
import math
import re
from collections.abc import Callable, Mapping
from datetime import UTC, datetime, timedelta
from typing import Any
from zoneinfo import ZoneInfo

from fraud_core.config.times import MICROSECONDS
from fraud_core.data.column_format import MIXED
from fraud_core.data.column_types import KNOWN_AT, LABEL, TIME, ColumnType
from fraud_core.data.format_resolution import parse_batch
from fraud_core.data.parsing.identifiers import compile_canonical_check
from fraud_core.data.schema import find_optional_columns
from fraud_core.features.engine.events import Record
from fraud_core.score.frames import to_frame
from fraud_core.score.parser import RowParser
from fraud_core.score.record_enricher import RecordEnricher

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_ISO_TIME = re.compile(
    r"(19[1-9]|2[0-8]\d)\d-\d\d-\d\d([T ]([01]\d|2[0-3]):\d\d:\d\d(\.\d{1,6})?(Z|[+-]\d\d:\d\d)?)?",
    re.ASCII,
)
_NUMERIC_DATE = re.compile(r"\d{1,4}[./-]\d\d?[./-]\d{1,4}", re.ASCII)
_TIME_OF_DAY = re.compile(r"([01]\d|2[0-3]):[0-5]\d(?P<seconds>:[0-5]\d)?", re.ASCII)
# 1991 to 2096. In seconds, milliseconds or microseconds, such a number is no other encoding.
_UNIX_TIME_RANGE_US = (680 * 10**12, 4000 * 10**12)
_PLAIN_NUMBER = re.compile(r"-?\d{1,18}(\.\d{1,18})?", re.ASCII)
_MAX_CACHED_LENGTH = 256
_CACHED_VALUE_COUNT = 4096  # For each column.


class _NeedsFrameError(Exception):
    """The value's meaning may depend on the other fields, so the whole row is parsed as a frame."""


class RecordParser:
    """Gives the same values as `RowParser` does for a frame of one row.

    A value that is already in canonical form is taken as it is. Any other goes through the frame
    parser, so the parsing rules exist once.
    """

    def __init__(self, parser: RowParser) -> None:
        self._parser, dataset = parser, parser.dataset
        self._columns = parser.history_columns
        self._optional = find_optional_columns(parser.schema, dataset)
        self._parsers = {
            name: self._compile_column(name) for name in parser.schema.raw_column_types
        }
        self._enricher = RecordEnricher(parser) if parser.schema.computed else None
        self._parse_date = functools.lru_cache(_CACHED_VALUE_COUNT)(self._parse_date_column)
        self._field_names: set[str] = set()  # Of the last object that omitted optional columns.

    def parse_record(self, fields: Mapping[str, Any]) -> Record:
        """Return at least `RowParser.history_columns`. Raises InputError for an invalid field."""
        try:
            return self._parse_fields(fields)
        except (_NeedsFrameError, ValueError):
            typed = self._parser.parse_frame(to_frame([fields], self._parser.schema))
            return {name: typed[name].item() for name in self._columns}

    def _parse_fields(self, fields: Mapping[str, Any]) -> Record:
        dataset, record = self._parser.dataset, {}
        if dataset.time and self._parser.schema.time_columns:
            fields = {**fields, dataset.time: self._join_time_columns(fields)}
        for name, parse_value in self._parsers.items():
            if name in fields:
                record[name] = parse_value(fields[name])
            else:
                self._require_absent(fields)
                record[name] = None
        if self._enricher:
            self._enricher.add_columns(record, self._parsers.keys() - fields.keys())
        label = record.get(dataset.label or "")
        is_unlabelled = label is None or record.get(dataset.declined or "") == 1
        record[LABEL] = None if is_unlabelled else int(record[dataset.label or ""])
        if dataset.time:
            if record[dataset.time] is None:
                raise _NeedsFrameError
            record[TIME] = (record[dataset.time] - _EPOCH) // timedelta(microseconds=1)
            if (delay := dataset.label_delay_us) is not None:
                record[KNOWN_AT] = record[TIME] + delay
        return record

    def _require_absent(self, fields: Mapping[str, Any]) -> None:
        """Pass only if every omitted column is optional, and not there in another spelling."""
        if fields.keys() != self._field_names:
            omitted = self._parsers.keys() - fields.keys()
            schema = self._parser.schema
            found = to_frame([dict.fromkeys(fields)], schema).columns
            if omitted - self._optional or set(found) - {*self._parsers, *schema.time_columns}:
                raise _NeedsFrameError
            self._field_names = set(fields)

    def _join_time_columns(self, fields: Mapping[str, Any]) -> str:
        """Return the event time in ISO 8601, from a date column and a time of day column."""
        schema = self._parser.schema
        date, time_of_day, *zone = (str(fields.get(name)) for name in schema.time_columns)
        match = _TIME_OF_DAY.fullmatch(time_of_day)
        if (
            zone
            or self._parser.dataset.time_format
            or not (match and _NUMERIC_DATE.fullmatch(date))
        ):
            raise _NeedsFrameError
        if not _ISO_TIME.fullmatch(date):
            if len(schema.get_columns(ColumnType.DATE)) > 1:
                raise _NeedsFrameError  # Another date may contradict the order of its fields.
            date = self._parse_date(date)
        return f"{date} {time_of_day}{'' if match['seconds'] else ':00'}"

    def _parse_date_column(self, date: str) -> str:
        dataset = self._parser.dataset
        schema = self._parser.schema.select([str(dataset.time)])
        noon = dict(zip(schema.time_columns, (date, "12:00:00"), strict=True))
        time = parse_batch(to_frame([noon], schema), schema, dataset)[str(dataset.time)].item()
        return time.astimezone(ZoneInfo(dataset.time_zone)).date().isoformat()

    def _compile_column(self, name: str) -> Callable[[Any], Any]:
        dataset, schema = self._parser.dataset, self._parser.schema
        column_type, column_format = schema.column_types[name], schema.get_format(name)
        column_schema = schema.select([name]).model_copy(update={"time_columns": ()})

        def parse_alone(value: Any) -> Any:
            frame = to_frame([{name: value}], column_schema)
            return parse_batch(frame, column_schema, dataset)[name].item()

        parse_cached = functools.lru_cache(_CACHED_VALUE_COUNT, typed=True)(parse_alone)

        def parse_word(value: Any) -> Any:
            if isinstance(value, list | dict) or len(str(value)) > _MAX_CACHED_LENGTH:
                raise _NeedsFrameError
            return parse_cached(value)

        if name in (dataset.label, dataset.declined):
            return parse_word
        if name == dataset.time and not (dataset.time_format or column_format.is_serial_date):
            return self._compile_unix_time(self._compile_time(parse_word))
        if name == dataset.time or column_type == ColumnType.DATE:
            return self._compile_time(parse_word)
        if column_type == ColumnType.NUMBER:
            reads_points = column_format.decimal not in (",", MIXED)
            is_plain = reads_points and not column_format.is_time_of_day

            def parse_number(value: Any) -> float | None:
                if type(value) is float or (type(value) is int and abs(value) < 2**63):
                    return float(value) if math.isfinite(value) else None
                if type(value) is str and any(map(str.isdigit, value)):
                    if is_plain and _PLAIN_NUMBER.fullmatch(value):
                        return float(value)
                    raise _NeedsFrameError
                return parse_word(value)

            return parse_number

        is_canonical = compile_canonical_check(column_format, name in dataset.entities)
        takes_integers = not column_format.lossy_type and (column_format.width or 1) == 1
        is_email = column_type == ColumnType.EMAIL

        def parse_text(value: Any) -> str | None:
            if type(value) is str and len(value) <= _MAX_CACHED_LENGTH and is_canonical(value):
                return value.lower() if is_email else value
            if type(value) is int and takes_integers and 0 <= value < 2**63:
                return str(value)
            return parse_word(value)

        return parse_text

    def _compile_unix_time(self, parse_time: Callable[[Any], Any]) -> Callable[[Any], Any]:
        unit = self._parser.dataset.time_unit
        scales = [MICROSECONDS[unit]] if unit else [10**6, 10**3, 1]
        start, end = 0 if unit else _UNIX_TIME_RANGE_US[0], _UNIX_TIME_RANGE_US[1]

        def parse_unix_time(value: Any) -> datetime | None:
            if type(value) in (int, float):
                for scale in scales:
                    if start <= value * scale < end:
                        return _EPOCH + timedelta(microseconds=round(value * scale))
            return parse_time(value)

        return parse_unix_time

    def _compile_time(self, parse_word: Callable[[Any], Any]) -> Callable[[Any], Any]:
        dataset = self._parser.dataset
        zone = ZoneInfo(dataset.time_zone)

        def parse_time(value: Any) -> datetime | None:
            if type(value) is not str or not value:
                return parse_word(value)
            if dataset.time_format or not _ISO_TIME.fullmatch(value):
                if len(self._parser.schema.get_columns(ColumnType.DATE)) > 1:
                    raise _NeedsFrameError  # Another date may contradict the order of its fields.
                return parse_word(value)
            time = datetime.fromisoformat(value)
            if time.tzinfo is None:
                time = time.replace(tzinfo=zone)
                if time.utcoffset() != time.replace(fold=1).utcoffset():  # The clocks change.
                    return parse_word(value)
            return time.astimezone(UTC)

        return parse_time
