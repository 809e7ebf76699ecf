"""A slow pass over delimited text that locates the invalid line.

Arrow accepts a quote that is never closed, and counts rows rather than lines. This pass runs only
when Arrow has failed, or has returned a field that spans lines.
"""

import csv
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from fraud_core.data.parsing.layout import (
    SAMPLE_ROW_COUNT,
    FieldClass,
    HeaderSample,
    LayoutOptions,
    classify_field,
    count_nonempty_fields,
    is_empty_row,
    is_same_header,
)
from fraud_core.errors import InputError

MAX_ROW_BYTES = 8 * 2**20


@dataclass(frozen=True)
class Dialect:
    separator: str
    is_spaced: bool  # A space follows each separator, even before a quote.

    def parse_lines(self, lines: Iterable[str], strict: bool = False) -> Iterator[list[str]]:
        if csv.field_size_limit() < MAX_ROW_BYTES:
            csv.field_size_limit(MAX_ROW_BYTES)
        return csv.reader(
            lines, delimiter=self.separator, skipinitialspace=self.is_spaced, strict=strict
        )


class Record(NamedTuple):
    line_number: int  # Of its first line, counted from 1.
    lines: list[str]
    fields: list[str]

    @property
    def spans_lines(self) -> bool:
        """True also for a quote that is still open at the end of the input."""
        return len(self.lines) > 1 or bool(self.fields and self.fields[-1].endswith(("\n", "\r")))


def iterate_records(
    lines: Iterable[str], first_line_number: int, dialect: Dialect, options: LayoutOptions
) -> Iterator[Record]:
    consumed: list[str] = []
    line_number, size = first_line_number, 0

    def track_lines() -> Iterator[str]:
        nonlocal size
        for line in lines:
            if (size := size + len(line)) > MAX_ROW_BYTES:
                raise build_long_row_error(options.describe_line(line_number))
            consumed.append(line)
            yield line if line.endswith(("\n", "\r")) else line + "\n"

    for fields in dialect.parse_lines(track_lines()):
        yield Record(line_number, consumed, fields)
        line_number, size, consumed = line_number + len(consumed), 0, []


def build_long_row_error(location: str) -> InputError:
    return InputError(
        f"{location} has a row of more than {MAX_ROW_BYTES // 2**20} MB, or a quote that is "
        "never closed: shorten the longest field, or close the quote"
    )


def check_records(
    records: Iterator[Record],
    head: HeaderSample,
    dialect: Dialect,
    options: LayoutOptions,
    end_line: int,
) -> None:
    """Raise for the first record below the header with a stray quote or a wrong field count.

    `end_line` is the number of the last line before the footer.
    """
    width, is_first = len(head.header), True
    classes = head.classify_columns()
    known_values = {(index, field) for row in head.rows for index, field in enumerate(row) if field}
    for record in records:
        if record.line_number > end_line:
            return
        line = options.describe_line(record.line_number)
        mismatch = f"has {len(record.fields)} fields where the header has {width}"
        if record.spans_lines and (
            not has_closed_quotes(record, dialect)
            or record.line_number + len(record.lines) - 1 > end_line
            or _has_enclosed_rows(record, dialect, classes, known_values)
        ):
            line = line if len(record.fields) == width else f"{line} {mismatch}, and"
            raise build_quote_error(line, "skip_footer")
        if len(record.fields) == width:
            is_first = False
        elif not (is_empty_row(record.fields) or is_same_header(record.fields, head.header)):
            raise InputError(
                f"{line} {mismatch}: correct the line, and put quotes around any field that "
                f"holds {dialect.separator!r}{_format_skip_hint(record, records, width, is_first)}"
            )


def has_closed_quotes(record: Record, dialect: Dialect) -> bool:
    """Return whether each quoted field of a record is closed, and at the field's end."""
    try:
        next(dialect.parse_lines(record.lines, strict=True))
    except csv.Error:
        return False
    return True


def build_quote_error(location: str, key: str) -> InputError:
    return InputError(
        f"{location} opens a quote that is never closed in that row: close or remove it, or set "
        f"`{key}` if the line is outside the table"
    )


def _has_enclosed_rows(
    record: Record, dialect: Dialect, classes: list[FieldClass], known_values: set[tuple[int, str]]
) -> bool:
    """Return whether two stray quotes enclose rows, which is valid CSV by accident.

    Without those quotes, most of the record's lines must be rows of the table.
    """
    if record.lines[-1].count(dialect.separator) < len(classes) - 1:
        return False
    first, *inner, last = record.lines
    before, _, after = first.rpartition('"')
    lines = [before + after, *filter(str.strip, inner[:20]), last.replace('"', "", 1)]
    rows = [next(dialect.parse_lines([line])) for line in lines]
    counts = [_count_matching_fields(row, classes, known_values) for row in rows]
    # One row's worth of matches is outside the quotes, and one more match can be a coincidence.
    return 2 * sum(map(bool, counts)) > len(counts) and sum(counts) - max(counts) >= 2


def _count_matching_fields(
    row: list[str], classes: list[FieldClass], known_values: set[tuple[int, str]]
) -> int:
    """Count the fields that resemble their column, or return 0 if `row` cannot be a row."""
    if len(row) != len(classes):
        return 0
    pairs = list(zip(map(classify_field, row), classes, strict=True))
    if (FieldClass.TEXT, FieldClass.VALUE) in pairs:
        return 0
    return sum(
        field_class == column_class != FieldClass.TEXT or (index, row[index]) in known_values
        for index, (field_class, column_class) in enumerate(pairs)
    )


def _format_skip_hint(record: Record, records: Iterator[Record], width: int, is_first: bool) -> str:
    """Return a clause with the option that skips `record`, if it may be outside the table."""
    following = list(itertools.islice(records, SAMPLE_ROW_COUNT))
    if is_first and following and len(following[0].fields) == len(record.fields):
        if not any(classify_field(field) == FieldClass.VALUE for field in record.fields):
            return f"; if it is the header, set `skip_rows = {record.line_number - 1}`"
        return "; if the header is another line, set `skip_rows` to the number of lines above it"
    has_rows = any(
        len(r.fields) == width and count_nonempty_fields(r.fields) > 1 for r in following
    )
    if has_rows or len(following) == SAMPLE_ROW_COUNT:
        return ""
    line_count = sum(len(r.lines) for r in (record, *following))
    return f"; if it starts a footer, set `skip_footer = {line_count}`"
