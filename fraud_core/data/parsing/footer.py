"""Distinguishing a table's last data rows from its footer and its row of totals.

A row is dropped only on evidence that it is not data. Otherwise it is kept, or the file is refused.
"""

import math
import re
import string
from collections.abc import Callable, Iterable, Sequence
from enum import Enum, auto

import polars as pl

from fraud_core.data import column_names
from fraud_core.data.parsing.layout import (
    FieldClass,
    HeaderSample,
    LayoutOptions,
    Row,
    classify_field,
    count_nonempty_fields,
    is_empty_row,
)
from fraud_core.errors import InputError

_FOOTER_WORDS = re.compile(
    r"(?i)\d\W+(?:rows?|records?|lines?|entries)\b|^\W*(?:rows|records|count|page)\W+\d|^\W*eof\W*$"
    r"|^\W*(?:end\W*$|end of|exported|generated|printed|created|confidential|copyright|©|source:)"
)
_MAX_REMARK_CHARACTERS = 2000
_TOTAL_WORD = re.compile(r"(?i)\W*(?:grand |sub-? ?)?(?:totals?|totale|totaal|sum|summe|gesamt)\b")


class LastRow(Enum):
    DATA = auto()
    TOTALS = auto()
    AMBIGUOUS = auto()


def count_stated_footer(tail: Sequence[Row], head: HeaderSample, options: LayoutOptions) -> int:
    """Return how many of the file's last lines, given as `tail`, `skip_footer` skips."""
    if not (stated_count := options.skip_footer):
        return 0
    # Blank lines at the end of a file are invisible, so the user may not have counted them.
    empty_count = next((i for i, row in enumerate(reversed(tail)) if "".join(row).strip()), 0)
    classes = head.classify_columns()
    for count in (stated_count + empty_count, stated_count):
        if count <= len(tail) and not any(_is_data(row, head, classes) for row in tail[-count:]):
            return count
    if not options.is_source:
        return 0
    if stated_count > len(tail):
        raise InputError(
            f"`skip_footer = {stated_count}` is more than the {len(tail):,} lines that can be "
            f"skipped at the end of {options.file_name}: lower it"
        )
    return stated_count


def is_footer_detected(options: LayoutOptions) -> bool:
    """Return whether the footer is detected, which a `skip_footer` meant for this file stops."""
    return options.skip_footer is None or (options.skip_footer > 0 and not options.is_source)


def can_be_footer(row: Row) -> bool:
    return count_nonempty_fields(row) <= 2 or is_empty_row(row)


def count_detected_footer(tail: Sequence[Row], head: HeaderSample) -> int:
    """Return how many of the last lines are blank or remarks, such as "(120 rows affected)"."""
    start = len(tail)
    while start and can_be_footer(tail[start - 1]):
        start -= 1
    if start == len(tail) or len(head.header) == 1:
        return 0
    classes, follows_empty_line = head.classify_columns(), False
    for index in range(start, len(tail)):
        if is_empty_row(tail[index]):
            follows_empty_line = True
        elif not _is_remark(tail[index], head, classes, follows_empty_line):
            start, follows_empty_line = index + 1, False
    return len(tail) - start


def _is_remark(
    row: Row, head: HeaderSample, classes: list[FieldClass], follows_empty_line: bool
) -> bool:
    """Return whether a line of one or two fields cannot be a row, whole or truncated."""
    width = len(head.header)
    first_column = next(index for index, name in enumerate(head.header) if name.strip())
    text = row[first_column if len(row) == width else 0].strip()
    is_text_column = classes[first_column] == FieldClass.TEXT
    if not 0 < len(text) <= _MAX_REMARK_CHARACTERS:
        return False
    if 2 * max(map(text.count, ",;\t|")) >= max(width - 1, 2):
        return False  # It may be a row that was written with another separator.
    if len(row) == width and width < 4 and (is_text_column or count_nonempty_fields(row) > 1):
        return False
    if count_nonempty_fields(row) > 1:
        return not is_text_column and bool(_FOOTER_WORDS.search(" ".join(row)))
    if _FOOTER_WORDS.search(text) or not re.search(r"\w", text):
        return True
    if is_text_column:
        return follows_empty_line and len(row) != width
    rows = (
        other for other in head.rows if len(other) == width and count_nonempty_fields(other) > 1
    )
    first_words = {word for other in rows for word in other[first_column].split()[:1]}
    word = text.split()[0]
    if len(row) != width and not set(word) <= {*"".join(first_words), *string.digits}:
        return bool(first_words)  # No value of the first column can be truncated to it.
    return bool(re.match(r"\W*[^\W\d]{2,}\W*\s+\S", text)) and word not in first_words


def _is_data(row: Row, head: HeaderSample, classes: list[FieldClass]) -> bool:
    """Return whether a line could be a row of the table."""
    if len(row) != len(head.header) or is_empty_row(row):
        return False
    pairs = list(zip(map(classify_field, row), classes, strict=True))
    word_count = pairs.count((FieldClass.TEXT, FieldClass.VALUE))
    value_count = pairs.count((FieldClass.VALUE, FieldClass.VALUE))
    min_nonempty_count = min(map(count_nonempty_fields, head.rows[:20]), default=0)
    return word_count <= value_count // 2 and 2 * count_nonempty_fields(row) > min_nonempty_count


def classify_last_row(
    row: Row,
    head: HeaderSample,
    options: LayoutOptions,
    read_rows: Callable[[], Iterable[pl.DataFrame]],
) -> LastRow:
    """Distinguish a row of totals from data, such as a payment to a merchant named TOTAL.

    `read_rows` yields the whole table as text, `row` included. It is called only if `row` has a
    word such as "Total", or lacks every text value that the other rows have.
    """
    row = [field.strip() for field in row]
    filled = [index for index, field in enumerate(row) if field]
    label_index = filled[0] if filled and _TOTAL_WORD.match(row[filled[0]]) else None
    if label_index is None and row[0]:
        return LastRow.DATA
    rows = [[field.strip() for field in other] for other in head.rows if len(other) == len(row)]
    rows = [other for other in rows if other != row and count_nonempty_fields(other) > 1]
    if not rows:
        return LastRow.DATA
    columns = list(zip(*rows, strict=True))
    classes = HeaderSample(head.header, rows).classify_columns()
    number_indices = [i for i in filled if i != label_index and _is_number(row[i])]
    # A row of totals may repeat a constant, such as the currency, but has no date or id of its own.
    has_distinct_values = any(
        classify_field(row[index]) != FieldClass.MISSING and set(columns[index]) != {row[index]}
        for index in set(filled) - {label_index, *number_indices}
    )
    # The classes of the columns of text, codes and dates that only this row leaves blank.
    lacked = [
        classes[index]
        for index, (name, column) in enumerate(zip(head.header, columns, strict=True))
        if not row[index] and all(column) and not all(map(_is_number, column))
        if len(set(column)) > 2 or column_names.normalize_name(name) not in options.role_columns
    ]
    lacks_values = bool(lacked)
    if label_index is None and (has_distinct_values or not lacks_values):
        return LastRow.DATA
    # These need no matching sums: a total may be rounded, filtered or an uncomputed formula.
    if (
        label_index is not None
        and not has_distinct_values
        and (len(lacked) > 1 or FieldClass.VALUE in (classes[label_index], *lacked))
    ):
        return LastRow.TOTALS

    term_counts = _match_sums(row, number_indices, read_rows())
    has_sum = max(term_counts, default=0) > 1  # A sum of one term is a common coincidence.
    if has_sum and all(term_counts):
        return LastRow.AMBIGUOUS if has_distinct_values else LastRow.TOTALS
    if label_index is None or has_distinct_values:
        return LastRow.DATA
    if has_sum and lacks_values:
        return LastRow.TOTALS  # Its other numbers are counts or averages.
    repeats_row = len(rows) == 1 and any(term_counts) and all(term_counts)
    return LastRow.AMBIGUOUS if has_sum or lacks_values or repeats_row else LastRow.DATA


def build_ambiguous_totals_error(
    options: LayoutOptions, line_number: int, footer_count: int
) -> InputError:
    """`footer_count` is the number of lines below the row."""
    return InputError(
        f"{options.describe_line(line_number)} may be a row of totals or a data row: set "
        f"`skip_footer = {footer_count + 1}` to skip it, or `skip_footer = {footer_count}` "
        "to read it"
    )


def _is_number(field: str) -> bool:
    unit = r"(?:[A-Z]{3} | [A-Z]{3}|[^\w.,])*"
    number = r"(?:\d{1,3}(?:[^\w:/-]\d{2,3})*?[^\w:/-]\d{3}|\d+)(?:[.,]\d+)?"
    return len(field) < 40 and bool(re.fullmatch(unit + number + unit, field))


def _match_sums(row: Row, indices: list[int], chunks: Iterable[pl.DataFrame]) -> list[int]:
    """For each of `indices`, return the number of non-zero terms that add up to the field, or 0.

    A field of zero in a column of zeros counts as one term.
    """
    keys = [(index, separator) for index in indices for separator in ".,"]
    sums, counts = dict.fromkeys(keys, 0.0), dict.fromkeys(keys, 0)
    for chunk in chunks:
        for index, separator in keys:
            numbers = _parse_numbers(chunk.to_series(index), separator)
            sums[index, separator] += float(numbers.sum())
            counts[index, separator] += int((numbers != 0).sum())
    term_counts = dict.fromkeys(indices, 0)
    for index, separator in keys:
        total = _parse_numbers(pl.Series([row[index]]), separator)[0]
        if total is not None and math.isclose(
            sums[index, separator] - total, total, rel_tol=1e-5, abs_tol=0.011
        ):
            term_counts[index] = max(term_counts[index], counts[index, separator] - 1, 1)
    return list(term_counts.values())


def _parse_numbers(text: pl.Series, decimal_separator: str) -> pl.Series:
    """Parse leniently: the result is evidence about one row, and never a value of the table."""
    digits = text.str.replace_all(f"[^0-9{decimal_separator}]", "").str.replace(
        ",", ".", literal=True
    )
    signs = 1 - 2 * text.str.contains("[-(\N{MINUS SIGN}]").cast(pl.Int8)
    return digits.cast(pl.Float64, strict=False) * signs
