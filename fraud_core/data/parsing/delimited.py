"""CSV and other delimited text, read in chunks with every field as text."""

import csv
import io
import itertools
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import IO, Any

import polars as pl

from fraud_core.config.dataset import DatasetConfig
from fraud_core.data.parsing import footer
from fraud_core.data.parsing.layout import (
    SAMPLE_ROW_COUNT,
    HeaderSample,
    LayoutOptions,
    accept_stated_header,
    build_column_names,
    drop_rows,
    find_filler_rows,
    find_header,
    get_table_width,
    is_empty_row,
    is_same_header,
)
from fraud_core.data.parsing.records import (
    MAX_ROW_BYTES,
    Dialect,
    Record,
    build_long_row_error,
    build_quote_error,
    check_records,
    has_closed_quotes,
    iterate_records,
)
from fraud_core.data.sources.location import SourceFile

_SEPARATORS = ",;\t|"
_SAMPLE_CHARACTERS = 2**20  # Searched for the header at the start, and for the footer at the end.


@dataclass(frozen=True)
class _Sample:
    """A file's first non-empty records, split at the separator that fits them best."""

    separator: str
    records: list[Record]
    has_quotes: bool

    @property
    def rows(self) -> list[list[str]]:
        return [record.fields for record in self.records]

    @property
    def line_numbers(self) -> list[int]:
        return [record.line_number for record in self.records]


@dataclass(frozen=True)
class _Layout:
    dialect: Dialect
    head: HeaderSample
    top_line_count: int  # Down to the header's last line.


def read_delimited(file: SourceFile, dataset: DatasetConfig) -> Iterator[pl.DataFrame]:
    """Yield a file's rows in chunks. A line that is neither a row nor a footer is an error."""
    reader = _Reader(file, dataset)
    if (layout := reader.detect_layout()) is None:
        return
    last = None
    for chunk in filter(len, reader.read_chunks(layout)):
        if last is not None:
            yield last
        last = chunk
    if last is None:
        yield pl.DataFrame(schema=dict.fromkeys(reader.get_columns(layout), pl.String))
    else:
        yield last.head(-1) if reader.has_totals_row(layout, last) else last


class _Reader:
    """One text file. Each method that reads it opens it again, so memory stays bounded."""

    def __init__(self, file: SourceFile, dataset: DatasetConfig) -> None:
        self._file, self._encoding = file, dataset.encoding
        self._options = LayoutOptions.from_dataset(dataset, file, "line")
        self._footer_line_count = 0  # Known once the body has been read to its end.

    def detect_layout(self) -> _Layout | None:
        """Return the file's layout, or None if it is empty."""
        options = self._options
        if options.skip_rows is not None:
            sample = self._read_sample(options.skip_rows)
            if sample.rows and accept_stated_header(sample.rows, sample.line_numbers[0], options):
                return self._build_layout(sample, 0)
        if not (sample := self._read_sample(0)).rows:
            return None
        if options.skip_rows is not None and options.is_source:
            raise options.build_skip_rows_error()
        return self._build_layout(sample, find_header(sample.rows, sample.line_numbers, options))

    def get_columns(self, layout: _Layout) -> list[str]:
        return build_column_names(layout.head.header, self._file.name)

    def read_chunks(self, layout: _Layout) -> Iterator[pl.DataFrame]:
        """Yield the rows between the header and the footer, a row of totals included."""
        import pyarrow
        import pyarrow.csv

        columns, header = self.get_columns(layout), layout.head.header

        def handle_invalid_row(row: Any) -> str:
            if _has_line_break(row.text.encode()):
                return "error"
            fields = next(layout.dialect.parse_lines([row.text]))
            return "skip" if is_empty_row(fields) or is_same_header(fields, header) else "error"

        blocks = self._read_body(layout)
        if layout.dialect.is_spaced:
            blocks = self._remove_initial_spaces(blocks, layout.dialect)
        needs_check = layout.dialect.is_spaced
        try:
            for batch in pyarrow.csv.open_csv(
                _BlockStream(blocks),
                pyarrow.csv.ReadOptions(
                    use_threads=False, block_size=MAX_ROW_BYTES, column_names=columns
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=layout.dialect.separator,
                    newlines_in_values=True,
                    invalid_row_handler=handle_invalid_row,
                ),
                pyarrow.csv.ConvertOptions(
                    check_utf8=False,  # The blocks were encoded here.
                    column_types=dict.fromkeys(columns, pyarrow.string()),
                    null_values=[""],
                    strings_can_be_null=True,
                ),
            ):
                needs_check = needs_check or any(
                    _has_line_break(bytes(column.buffers()[2] or b"")) for column in batch.columns
                )
                chunk = pl.DataFrame(batch)
                yield drop_rows(chunk, find_filler_rows(chunk, header, self._file.name))
        except (pyarrow.ArrowInvalid, csv.Error) as error:
            if "Empty CSV" in str(error):
                return
            self._check_body(layout)
            if "straddl" in str(error):
                raise build_long_row_error(self._file.name) from None
            raise
        if needs_check:
            self._check_body(layout)

    def has_totals_row(self, layout: _Layout, last_chunk: pl.DataFrame) -> bool:
        if not footer.is_footer_detected(self._options):
            return False
        row = [field or "" for field in last_chunk.row(-1)]
        read_rows = partial(self.read_chunks, layout)
        result = footer.classify_last_row(row, layout.head, self._options, read_rows)
        if result == footer.LastRow.AMBIGUOUS:
            raise footer.build_ambiguous_totals_error(
                self._options, self._find_last_line(layout), self._footer_line_count
            )
        return result == footer.LastRow.TOTALS

    def _open_stream(self, skipped_line_count: int) -> IO[str]:
        stream = self._file.open_text(self._encoding)
        for _ in itertools.islice(stream, skipped_line_count):
            pass
        return stream

    def _read_sample(self, skipped_line_count: int) -> _Sample:
        with self._open_stream(skipped_line_count) as stream:
            text = stream.read(_SAMPLE_CHARACTERS) + stream.readline(MAX_ROW_BYTES)
        if "\0" in text[:4]:
            raise UnicodeError
        lines = io.StringIO(text.removeprefix("\N{BYTE ORDER MARK}"), newline="")

        def parse_records(separator: str) -> list[Record]:
            lines.seek(0)
            dialect = Dialect(separator, is_spaced=True)
            records = iterate_records(lines, skipped_line_count + 1, dialect, self._options)
            filled = (record for record in records if not is_empty_row(record.fields))
            return list(itertools.islice(filled, SAMPLE_ROW_COUNT))

        samples = {s: parse_records(s) for s in [s for s in _SEPARATORS if s in text] or ","}
        separator = max(samples, key=lambda separator: _measure_fit(samples[separator]))
        return _Sample(separator, samples[separator], has_quotes='"' in text)

    def _build_layout(self, sample: _Sample, header_index: int) -> _Layout:
        header, *rows = sample.rows[header_index:]
        top = sample.records[: header_index + 1]
        dialect = Dialect(sample.separator, is_spaced=False)
        if sample.has_quotes and next(dialect.parse_lines(top[-1].lines)) != header:
            dialect = Dialect(sample.separator, is_spaced=True)
        for record in top:
            if record.spans_lines and not has_closed_quotes(record, dialect):
                line = self._options.describe_line(record.line_number)
                raise build_quote_error(line, "skip_rows")
        # Some programs end the rows with separators and not the header, or the other way round.
        width = get_table_width(rows) if any(len(row) > 1 for row in rows) else len(header)
        extra_fields = (
            field for row in (header, *rows) for field in row[min(width, len(header)) :]
        )
        if not "".join(extra_fields).strip():
            header = [*header, *[""] * width][:width]
        top_line_count = top[-1].line_number + len(top[-1].lines) - 1
        return _Layout(dialect, HeaderSample(header, rows), top_line_count)

    def _read_body(self, layout: _Layout) -> Iterator[str]:
        """Yield the text between the header and the footer, in blocks that end with a line end."""
        with self._open_stream(layout.top_line_count) as stream:
            tail = ""
            while block := stream.read(_SAMPLE_CHARACTERS):
                block += stream.readline(MAX_ROW_BYTES)
                if len(block) > _SAMPLE_CHARACTERS and tail:
                    yield tail
                    tail = ""
                tail += block
        body = tail[: len(tail) - self._measure_footer(tail[-_SAMPLE_CHARACTERS:], layout)]
        # The line end makes a quote that is open on the last line span lines, like any other.
        yield body + "\n"

    def _measure_footer(self, text: str, layout: _Layout) -> int:
        """Return the length of the footer that `text` ends with, and record its line count."""
        options, head = self._options, layout.head
        lines = io.StringIO(text, newline="").readlines()
        lines = lines[len(text) == _SAMPLE_CHARACTERS :]  # The first line may be partial.
        padding = f"{layout.dialect.separator} \r\n"
        empty_count = next((i for i, line in enumerate(reversed(lines)) if line.strip(padding)), 0)
        lines = lines[-SAMPLE_ROW_COUNT - empty_count - (options.skip_footer or 0) :]
        if not options.skip_footer and not footer.can_be_footer(
            next(layout.dialect.parse_lines(lines[-1:]), [])
        ):
            return 0  # Most files end with a row, and need no more lines parsed.
        rows = [next(layout.dialect.parse_lines([line])) for line in lines]
        end = len(lines) - footer.count_stated_footer(rows, head, options)
        if footer.is_footer_detected(options):
            # A line with an unpaired quote may be the end of a field.
            start = max((i + 1 for i in range(end) if lines[i].count('"') % 2), default=0)
            end -= footer.count_detected_footer(rows[start:end], head)
        self._footer_line_count = len(lines) - end
        return sum(map(len, lines[end:]))

    def _remove_initial_spaces(self, blocks: Iterator[str], dialect: Dialect) -> Iterator[str]:
        """Rewrite the blocks with Python's parser: Arrow takes a quote after a space for text."""
        rows = dialect.parse_lines(line for b in blocks for line in io.StringIO(b, newline=""))
        while chunk := list(itertools.islice(rows, 1000)):
            text = io.StringIO()
            csv.writer(text, delimiter=dialect.separator).writerows(chunk)
            yield text.getvalue()

    def _find_last_line(self, layout: _Layout) -> int:
        """Return the number of the last line before the footer."""
        for _ in self._read_body(layout):
            pass
        with self._open_stream(0) as stream:
            return sum(1 for _ in stream) - self._footer_line_count

    def _check_body(self, layout: _Layout) -> None:
        last_line = self._find_last_line(layout)
        with self._open_stream(layout.top_line_count) as stream:
            lines = iter(partial(stream.readline, MAX_ROW_BYTES + 1), "")
            first_line = layout.top_line_count + 1
            records = iterate_records(lines, first_line, layout.dialect, self._options)
            check_records(records, layout.head, layout.dialect, self._options, last_line)


class _BlockStream:
    """Blocks of text as the binary file that Arrow reads."""

    closed = False

    def __init__(self, blocks: Iterator[str]) -> None:
        self._blocks, self._pending = blocks, memoryview(b"")

    def read(self, size: int = sys.maxsize) -> bytes:
        parts = []
        while size:
            if not self._pending:
                if (block := next(self._blocks, None)) is None:
                    break
                self._pending = memoryview(block.encode())
            parts.append(self._pending[:size])
            self._pending, size = self._pending[size:], size - len(parts[-1])
        return b"".join(parts)

    def close(self) -> None:
        self.closed = True


def _has_line_break(data: bytes) -> bool:
    return b"\n" in data or b"\r" in data


def _measure_fit(records: list[Record]) -> tuple[int, int]:
    """Return the longest run of records with one field count above 1, and that count.

    A character that is in every row's text or numbers loses by one record: the header has none.
    """
    runs = itertools.groupby(len(record.fields) for record in records)
    return max(((len(list(run)), width) for width, run in runs if width > 1), default=(0, 0))
