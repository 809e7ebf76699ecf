"""JSON Lines, or one JSON array of objects, to raw rows.

Python's parser is used because those of Arrow and Polars round long integers, or refuse or drop
a value whose type differs from the first rows'.
"""

import collections
import itertools
import json
import tempfile
from collections.abc import Iterator
from functools import partial
from typing import IO, Any

import polars as pl

from fraud_core.config.dataset import DatasetConfig
from fraud_core.data.duplicates import rename_duplicate_columns
from fraud_core.data.parsing.layout import LayoutOptions, build_column_names, check_column_count
from fraud_core.data.parsing.records import MAX_ROW_BYTES
from fraud_core.data.parsing.values import MAX_EXACT_FLOAT
from fraud_core.data.sources.location import SourceFile
from fraud_core.errors import InputError

JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
_VALUES_PER_CHUNK = 500_000
_MAX_SPOOL_MEMORY_BYTES = 64 * 2**20
_EXPECTED = "export JSON Lines, with one object for each row on a line of its own"
_format_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode

Record = dict[str, Any]


class _LongInteger:
    """Marks integers that Int64 holds and Float64 does not."""


def read_json_lines(file: SourceFile, dataset: DatasetConfig) -> Iterator[pl.DataFrame]:
    """Yield chunks that all have every key of the file, each with the dtype that fits it all."""
    options = LayoutOptions.from_dataset(dataset, file, "line")
    types: dict[str, set[type]] = {}
    chunks = []
    # A column's dtype is known only at the end of the file, so chunks are spooled as text.
    with (
        file.open_text(dataset.encoding) as stream,
        tempfile.SpooledTemporaryFile(_MAX_SPOOL_MEMORY_BYTES) as spool,
    ):
        for records in _split_chunks(_parse_records(stream, file, options), file.name):
            columns = {}
            for key in dict.fromkeys(itertools.chain.from_iterable(records)):
                values = [record.get(key) for record in records]
                columns[key] = _format_values(values, types.setdefault(key, set()))
            check_column_count(len(types), file.name)
            data = pl.DataFrame(list(columns.values())).write_ipc(None, compression="lz4")
            chunks.append((list(columns), len(records), spool.write(data.getbuffer())))
        if not types:
            return
        column_names = build_column_names(list(types), file.name)
        spool.seek(0)
        for keys, row_count, size in chunks:
            text = dict(zip(keys, pl.read_ipc(spool.read(size)), strict=True))
            nulls = pl.Series(dtype=pl.String).clear(row_count)
            typed = (_cast_text(text.get(key, nulls), types[key]) for key in types)
            yield pl.DataFrame(dict(zip(column_names, typed, strict=True)))


def _parse_records(stream: IO[str], file: SourceFile, options: LayoutOptions) -> Iterator[Record]:
    decode = json.JSONDecoder(object_pairs_hook=_build_object).decode
    lines: Iterator[tuple[int, str]]
    lines = enumerate(iter(partial(stream.readline, MAX_ROW_BYTES), ""), 1)
    if options.is_source:
        lines = itertools.islice(lines, options.skip_rows, None)
        lines = _drop_last(lines, options.skip_footer) if options.skip_footer else lines
    line_number, count, record = 0, 0, {}
    try:
        for line_number, line in lines:
            if not (line := line.removeprefix("\N{BYTE ORDER MARK}")) or line.isspace():
                continue
            if not count and line.lstrip().startswith("["):
                yield from _check_array(decode(line + stream.read()), file.name)
                return
            if len(line) == MAX_ROW_BYTES:
                raise InputError(
                    f"{options.describe_line(line_number)} is longer than "
                    f"{MAX_ROW_BYTES // 2**20} MB: {_EXPECTED}"
                )
            if not isinstance(record := decode(line), dict):
                raise ValueError
            count += 1
            yield record
    except (InputError, UnicodeError):
        raise
    except (ValueError, RecursionError) as error:
        if isinstance(error, json.JSONDecodeError) and error.doc.lstrip().startswith("["):
            line_number += error.lineno - 1
        raise InputError(
            f"{options.describe_line(line_number)} is not a complete JSON object: {_EXPECTED}, "
            "or skip other lines with `skip_rows` or `skip_footer`"
        ) from None
    # A document such as {"data": [...]} or {"amount": {"0": 12.5}} would pass for a single row.
    scalars = [key for key, value in record.items() if not isinstance(value, dict | list)]
    is_nested = count == 1 and len(scalars) < len(record)
    is_row = options.count_role_columns(scalars) or (scalars and file.suffix in JSON_LINES_SUFFIXES)
    if is_nested and not is_row:
        raise InputError(f"{file.name} is one nested JSON document: {_EXPECTED}")


def _check_array(document: list[Any], file_name: str) -> list[Record]:
    if not all(isinstance(item, dict) for item in document):
        raise InputError(f"{file_name} is a JSON array whose items are not objects: {_EXPECTED}")
    return document


def _build_object(pairs: list[tuple[str, Any]]) -> Record:
    if len(record := dict(pairs)) == len(pairs):
        return record
    keys, values = zip(*pairs, strict=True)
    return dict(zip(rename_duplicate_columns(keys), values, strict=True))


def _drop_last(lines: Iterator[tuple[int, str]], count: int) -> Iterator[tuple[int, str]]:
    pending = collections.deque(itertools.islice(lines, count))
    for line in lines:
        pending.append(line)
        yield pending.popleft()


def _split_chunks(records: Iterator[Record], file_name: str) -> Iterator[list[Record]]:
    chunk: list[Record] = []
    keys: set[str] = set()
    for record in records:
        chunk.append(record)
        keys.update(record)
        if len(chunk) * len(keys) >= _VALUES_PER_CHUNK:
            check_column_count(len(keys), file_name)
            yield chunk
            chunk, keys = [], set()
    if chunk:
        yield chunk


def _format_values(values: list[Any], column_types: set[type]) -> pl.Series:
    """Return values as text that loses no digit, and add their types to `column_types`."""
    types = set(map(type, values)) - {type(None)}
    column_types |= types
    if int in types:
        largest = max(abs(value) for value in values if type(value) is int)
        if largest > MAX_EXACT_FLOAT:
            column_types.add(_LongInteger if largest < 2**63 else str)
    if types <= {int, float}:
        values = [None if value is None else repr(value) for value in values]
    elif types != {str}:
        values = [v if v is None or isinstance(v, str) else _format_json(v) for v in values]
    return pl.Series(values, dtype=pl.String)


def _cast_text(text: pl.Series, types: set[type]) -> pl.Series:
    if types == {bool}:
        return text == "true"
    if types and types <= {int, _LongInteger}:
        return text.cast(pl.Int64)
    if types and types <= {int, float}:
        return text.cast(pl.Float64)
    return text
