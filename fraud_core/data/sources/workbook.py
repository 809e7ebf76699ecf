"""One sheet of an Excel or OpenDocument workbook to raw rows."""

import itertools
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import polars as pl

from fraud_core.config.dataset import DatasetConfig
from fraud_core.data.column_names import format_list
from fraud_core.data.parsing import footer
from fraud_core.data.parsing.layout import (
    SAMPLE_ROW_COUNT,
    HeaderSample,
    LayoutOptions,
    Row,
    accept_stated_header,
    build_column_names,
    drop_rows,
    find_filler_rows,
    find_header,
    is_empty_row,
)
from fraud_core.data.sources.location import SourceFile
from fraud_core.errors import InputError

# A time of day is stored as a time on day zero of the 1900 or the 1904 date system.
_DAY_ZERO = r"^(?:1899-12-3[01]|1904-01-01) "
_NUMBER = r"^-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?$"


def read_workbook(file: SourceFile, dataset: DatasetConfig) -> Iterator[pl.DataFrame]:
    """Yield the sheet's rows as one chunk, or nothing if it is empty. Error cells are null."""
    import fastexcel

    try:
        with file.open() as stream:
            book = fastexcel.read_excel(stream.read())
        sheet_name = _select_sheet(book, file, dataset)
        load = partial(book.load_sheet, sheet_name, header_row=None, schema_sample_rows=None)
        yield from _read_sheet(load, file, dataset)
    except fastexcel.FastExcelError as error:
        if match := re.search(r"Unsupported cell error value '(#[A-Z_]+[!?]?)'", str(error)):
            raise InputError(
                f"{file.name} has a cell with the error {match[1]}, which cannot be read: "
                "clear the cell, or save the sheet as CSV"
            ) from None
        raise ValueError from error


def _select_sheet(book: Any, file: SourceFile, dataset: DatasetConfig) -> str:
    """Return the stated sheet, else the only one that is more than a cover or a summary."""
    choices = book.sheet_names
    if dataset.sheet is not None:
        choices = [name for name in choices if name.casefold() == dataset.sheet.casefold()]
    if len(choices) > 1:
        # With a header row, fastexcel's height of an empty sheet underflows.
        load = partial(book.load_sheet, header_row=None, n_rows=1, dtypes="string")
        tops = {name: load(name) for name in choices}
        longest = max(tops.values(), key=lambda sheet: sheet.total_height)
        choices = [name for name, sheet in tops.items() if _is_data_sheet(sheet, longest)]
    if len(choices) != 1:
        sheets = format_list(book.sheet_names)
        raise InputError(f"{file.name} has the sheets {sheets}: name one of them with `sheet`")
    return choices[0]


def _is_data_sheet(sheet: Any, longest: Any) -> bool:
    """A short sheet with the first row of the longest continues its table."""
    if 10 * (sheet.total_height - 1) >= longest.total_height - 1:
        return True
    return sheet.total_height > 1 and sheet.to_polars().equals(longest.to_polars())


def _read_sheet(
    load: Callable[..., Any], file: SourceFile, dataset: DatasetConfig
) -> Iterator[pl.DataFrame]:
    options = LayoutOptions.from_dataset(dataset, file, "sheet row")
    batch, errors = load(skip_rows=0, dtypes="string").to_arrow_with_errors()
    text = pl.DataFrame(batch)
    if (located := _locate_header(text, options)) is None:
        return
    start, head = located
    body = text.slice(start, _count_body_rows(text.slice(start), start, head, options))
    columns = build_column_names(head.header, file.name)
    if body.is_empty():
        yield pl.DataFrame(schema=dict.fromkeys(columns, pl.String))
        return

    load = partial(load, skip_rows=start, n_rows=len(body))
    # fastexcel cannot infer the type of a column that is empty or has an error cell.
    untyped = [column.name for column in body if not column.count()]
    untyped += [text.columns[error.offset_position[1]] for error in errors.errors] if errors else []
    frame = load(dtypes=dict.fromkeys(untyped, "string")).to_polars()
    frame = _restore_mixed_columns(frame, body, load, dataset.decimal or ".")
    frame = drop_rows(frame, find_filler_rows(body, head.header, file.name))
    frame = pl.DataFrame([_convert_times_of_day(column) for column in frame])
    frame.columns = columns
    yield frame


def _iterate_rows(text: pl.DataFrame) -> Iterator[Row]:
    return ([cell or "" for cell in row] for row in text.iter_rows())


def _locate_header(text: pl.DataFrame, options: LayoutOptions) -> tuple[int, HeaderSample] | None:
    """Return the header's sheet row number with the head, or None if the sheet is empty."""

    def sample_rows(offset: int) -> tuple[list[int], list[Row]]:
        numbered = enumerate(_iterate_rows(text.slice(offset)), offset + 1)
        filled = (pair for pair in numbered if not is_empty_row(pair[1]))
        sample = dict(itertools.islice(filled, SAMPLE_ROW_COUNT))
        return list(sample), list(sample.values())

    if options.skip_rows is not None:
        numbers, rows = sample_rows(options.skip_rows)
        if rows and accept_stated_header(rows, numbers[0], options):
            return numbers[0], HeaderSample(rows[0], rows[1:])
    numbers, rows = sample_rows(0)
    if not rows:
        return None
    if options.skip_rows is not None and options.is_source:
        raise options.build_skip_rows_error()
    index = find_header(rows, numbers, options)
    return numbers[index], HeaderSample(rows[index], rows[index + 1 :])


def _count_body_rows(
    text: pl.DataFrame, start: int, head: HeaderSample, options: LayoutOptions
) -> int:
    """Return how many rows of `text`, which follows sheet row `start`, are above the footer."""
    is_filled = text.select(pl.any_horizontal(pl.all() != "")).to_series()
    empty_count = is_filled.reverse().arg_max() or 0
    tail_count = SAMPLE_ROW_COUNT + empty_count + (options.skip_footer or 0)
    tail = list(_iterate_rows(text.tail(tail_count)))
    footer_count = footer.count_stated_footer(tail, head, options)
    if not footer.is_footer_detected(options):
        return len(text) - footer_count
    footer_count += footer.count_detected_footer(tail[: len(tail) - footer_count], head)
    if not (row_count := len(text) - footer_count):
        return 0
    body = text.head(row_count)
    last_row = next(_iterate_rows(body.tail(1)))
    result = footer.classify_last_row(last_row, head, options, lambda: [body])
    if result == footer.LastRow.AMBIGUOUS:
        raise footer.build_ambiguous_totals_error(options, start + row_count, footer_count)
    return row_count - (result == footer.LastRow.TOTALS)


def _restore_mixed_columns(
    frame: pl.DataFrame, text: pl.DataFrame, load: Callable[..., Any], decimal_separator: str
) -> pl.DataFrame:
    """Undo fastexcel's losses: numbers among text have 9 decimals, and "NA" alone is null."""
    frame = frame.with_columns(text[column.name] for column in frame if column.dtype == pl.Null)
    mixed = [c for c in frame if c.dtype == pl.String and c.str.contains(_NUMBER).any()]
    if not mixed:
        return frame
    # Text such as "007" also loads as a float, but only a number cell loads as a boolean.
    numbers, flags = (load(dtypes=dtype).to_polars() for dtype in ("float", "boolean"))
    restored = []
    for column in mixed:
        is_number = flags[column.name].is_not_null() & column.str.contains(_NUMBER)
        if is_number.sum() == column.count():
            restored.append(numbers[column.name])
        else:
            # The exponent of a number too long for a float shows that it was rounded.
            digits = numbers[column.name].cast(pl.String).str.strip_suffix(".0").str.to_uppercase()
            digits = digits.str.replace(".", decimal_separator, literal=True)
            restored.append(digits.zip_with(is_number.fill_null(False), column))
    return frame.with_columns(restored)


def _convert_times_of_day(column: pl.Series) -> pl.Series:
    """Return times of day as Time, or as clock text in a column that holds other values too."""
    if column.dtype == pl.String:
        return column.str.replace(_DAY_ZERO + r"(\d\d:)", "$1")
    if column.dtype != pl.Datetime or not (column.dt.year() <= 1904).any():
        return column
    text = column.dt.to_string("%Y-%m-%d %H:%M:%S%.f")
    if (is_time := text.str.contains(_DAY_ZERO)).all():
        return column.dt.time()
    # Among dates, a zero is a placeholder.
    column = column.set(text.str.contains(_DAY_ZERO + "00:00:00$").fill_null(False), None)
    if not (is_time & column.is_not_null()).any():
        return column
    return text.set(column.is_null(), None).str.replace(_DAY_ZERO, "")
