"""Locating the header of a text file or a sheet, and dropping the rows that hold no data."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Self

import polars as pl

from fraud_core.config.dataset import COLUMN_OPTIONS, DatasetConfig
from fraud_core.data import column_names
from fraud_core.data.duplicates import rename_duplicate_columns
from fraud_core.data.parsing.values import MISSING_VALUE_TOKENS, NULL_TOKENS
from fraud_core.data.sources.location import SourceFile
from fraud_core.errors import InputError

MAX_COLUMNS = 10_000
SAMPLE_ROW_COUNT = 200  # Non-empty rows that are searched for the header.
_PROFILE_ROW_COUNT = 20  # Rows from which the columns' classes are inferred.
_MISSING = {word.casefold() for word in (*NULL_TOKENS, *MISSING_VALUE_TOKENS)}
_RULE = r"^[-=+|\s]*$"  # With "--" or "==" in it, a horizontal line as sqlcmd and SAP print.
_KEY_VALUE_PAIR = re.compile(r":(?![^\W\d])")  # "Account: 0808", and not "geo:country".
_PADDING = " \t\r\n\N{BYTE ORDER MARK}"

Row = Sequence[str]


class FieldClass(Enum):
    MISSING = auto()
    VALUE = auto()  # A number, date or time: digits and no letters.
    CODE = auto()  # Digits and letters.
    TEXT = auto()


@dataclass(frozen=True)
class LayoutOptions:
    """The dataset options that affect one file's layout."""

    file_name: str
    unit: str  # What messages count: "line" or "sheet row".
    skip_rows: int | None
    skip_footer: int | None
    is_source: bool  # If False, the options describe another file, and apply only if they fit.
    role_columns: frozenset[str]  # Normalised with `column_names.normalize_name`.

    @classmethod
    def from_dataset(cls, dataset: DatasetConfig, file: SourceFile, unit: str) -> Self:
        roles = list(dataset.entities)
        for value in filter(None, (getattr(dataset, key) for key in COLUMN_OPTIONS)):
            roles += [value] if isinstance(value, str) else value
        columns = frozenset(map(column_names.normalize_name, roles))
        return cls(file.name, unit, dataset.skip_rows, dataset.skip_footer, file.is_source, columns)

    def describe_line(self, number: int) -> str:
        return f"{self.file_name}, {self.unit} {number:,},"

    def build_skip_rows_error(self) -> InputError:
        return InputError(
            f"{self.file_name} has no header after `skip_rows = {self.skip_rows}`: lower it"
        )

    def count_role_columns(self, row: Row) -> int:
        return (
            len(self.role_columns & set(map(column_names.normalize_name, row)))
            if self.role_columns
            else 0
        )


@dataclass(frozen=True)
class HeaderSample:
    """The header, and a sample of the rows below it."""

    header: Row
    rows: Sequence[Row]

    def classify_columns(self) -> list[FieldClass]:
        """Return the class that 80% of each column's values have, else TEXT."""
        rows = [row for row in self.rows if row != self.header and len(row) > 1]
        rows = rows[:_PROFILE_ROW_COUNT]
        classes = []
        for index in range(len(self.header)):
            counts = Counter(classify_field(row[index]) for row in rows if index < len(row))
            del counts[FieldClass.MISSING]
            threshold = max(0.8 * counts.total(), 1)
            if counts[FieldClass.VALUE] >= threshold:
                classes.append(FieldClass.VALUE)
            elif counts[FieldClass.VALUE] + counts[FieldClass.CODE] >= threshold:
                classes.append(FieldClass.CODE)
            else:
                classes.append(FieldClass.TEXT)
        return classes


def classify_field(field: str) -> FieldClass:
    if field.strip().casefold() in _MISSING:
        return FieldClass.MISSING
    if not re.search(r"\d", field):
        return FieldClass.TEXT
    has_letters = re.search(r"[^\W\d]", re.sub(r"(?<=\d)(?:[TEe](?=[-+\d])|Z$)", "", field))
    return FieldClass.CODE if has_letters else FieldClass.VALUE


def count_nonempty_fields(row: Row) -> int:
    return len(list(filter(str.strip, row)))


def is_empty_row(row: Row) -> bool:
    """Return whether a row is blank or a horizontal line."""
    text = "".join(row).strip()
    return not text or (("--" in text or "==" in text) and bool(re.match(_RULE, text)))


def is_same_header(row: Row, header: Row) -> bool:
    return _normalize_header(row) == _normalize_header(header)


def _normalize_header(row: Row) -> str:
    return "\0".join(field.strip(_PADDING).lower() for field in row).rstrip("\0")


def find_header(rows: Sequence[Row], line_numbers: Sequence[int], options: LayoutOptions) -> int:
    """Return the header's index among a file's first non-empty `rows`."""
    width = get_table_width(rows)
    # A high quantile and not the maximum: a few rows may spill into columns that have no name.
    filled_counts = sorted(count_nonempty_fields(row) for row in rows if len(row) == width)
    full_count = filled_counts[len(filled_counts) * 9 // 10]
    first = best = next(
        index
        for index, row in enumerate(rows)
        if 2 * count_nonempty_fields(row) > full_count and 2 * len(row) > width
    )

    def rank_row(row: Row) -> tuple[int, bool, int]:
        labels = {field.strip() for field in row if not _KEY_VALUE_PAIR.search(field)} - {""}
        label_count = len(labels) + (not row[0].strip())  # An index column has no name.
        return options.count_role_columns(row), _has_table_width(row, width), label_count

    # Account details or group names can fill as much of a row as the header does.
    best_rank = rank_row(rows[best])
    for index in range(first + 1, len(rows)):
        if best_rank >= (len(options.role_columns), True, width):
            break
        if any(classify_field(field) == FieldClass.VALUE for field in rows[index]):
            continue
        if (rank := rank_row(rows[index])) > best_rank:
            head = HeaderSample(rows[index], rows[index + 1 :])
            # In a table of text alone, repeated names do not prove a row of group names.
            may_be_title = rank[:2] > best_rank[:2] or not all(map(str.strip, rows[best][1:]))
            if _is_header_row(head) or (
                index == best + 1 and may_be_title and not _count_recurring_fields(head)
            ):
                best, best_rank = index, rank

    line = options.describe_line(line_numbers[best])
    if _is_data_row(HeaderSample(rows[best], rows[best + 1 :]), options):
        raise InputError(
            f"{line} holds values, not column names, so the header is missing: add one, or set "
            "`skip_rows` to the number of lines above it"
        )
    for index in range(first, best):
        if len(rows[index]) == width and _is_data_row(
            HeaderSample(rows[index], rows[best + 1 :]), options
        ):
            raise InputError(
                f"{line} looks like the header, but there are data rows above it: move it to the "
                f"top, or set `skip_rows = {line_numbers[best] - 1}` to skip them"
            )
    return best


def accept_stated_header(rows: Sequence[Row], line_number: int, options: LayoutOptions) -> bool:
    """Return whether `rows[0]`, the first non-empty row after `skip_rows`, is to be the header."""
    head = HeaderSample(rows[0], rows[1:])
    values = [field for field in head.header if classify_field(field) == FieldClass.VALUE]
    if not options.is_source:
        is_named = options.count_role_columns(head.header) or (not values and _is_header_row(head))
        width = get_table_width(rows)
        return bool(is_named) and 2 * count_nonempty_fields(head.header) > width
    # Integers can name columns. A time or an amount cannot, and would be printed as a name.
    if not all(field.strip().isdigit() for field in values) and _is_data_row(head, options):
        raise InputError(
            f"{options.describe_line(line_number)} holds values, not column names, so the header "
            f"is missing after `skip_rows = {options.skip_rows}`: add one, or correct `skip_rows`"
        )
    return True


def get_table_width(rows: Sequence[Row]) -> int:
    """Return the row length that accounts for most fields. One-field titles do not count."""
    counts = Counter(map(len, rows))
    del counts[1]
    return max(counts, key=lambda width: (counts[width] * width, width), default=1)


def _has_table_width(row: Row, width: int) -> bool:
    return len(row) >= width - 1 and not "".join(row[width:]).strip()


def _is_header_row(head: HeaderSample) -> bool:
    """Return whether a word stands above a column of numbers, dates or codes."""
    fields = [classify_field(field) for field in head.header]
    pairs = set(zip(fields, head.classify_columns(), strict=True))
    if pairs & {(FieldClass.TEXT, FieldClass.VALUE), (FieldClass.CODE, FieldClass.VALUE)}:
        return True
    return (FieldClass.TEXT, FieldClass.CODE) in pairs and FieldClass.VALUE not in fields


def _count_recurring_fields(head: HeaderSample) -> int:
    """Count the header's fields that are also values of their own column."""
    rows = [row for row in head.rows if not is_same_header(row, head.header)]
    return sum(
        any(index < len(row) and row[index] == field for row in rows)
        for index, field in enumerate(head.header)
        if field.strip()
    )


def _is_data_row(head: HeaderSample, options: LayoutOptions) -> bool:
    """Return whether the supposed header is a data row."""
    if options.count_role_columns(head.header):
        return False
    fields = [classify_field(field) for field in head.header]
    if FieldClass.VALUE not in fields:
        pairs = list(zip(fields, head.classify_columns(), strict=True))
        sample = HeaderSample(head.header, head.rows[:_PROFILE_ROW_COUNT])
        if pairs.count((FieldClass.CODE, FieldClass.CODE)) + _count_recurring_fields(sample) < 2:
            return False
    return not _is_header_row(head)


def build_column_names(header: Row, file_name: str) -> list[str]:
    """Return a distinct, non-empty name for each field of the header."""
    check_column_count(len(header), file_name)
    columns = [" ".join(name.split()) or f"unnamed_{index}" for index, name in enumerate(header)]
    return rename_duplicate_columns(columns)


def check_column_count(column_count: int, file_name: str) -> None:
    if column_count > MAX_COLUMNS:
        raise InputError(
            f"{file_name} has more than the limit of {MAX_COLUMNS:,} columns: export fewer"
        )


def find_filler_rows(text: pl.DataFrame, header: Row, file_name: str) -> pl.Series:
    """Return the indices of empty rows, horizontal lines and repeats of the header."""
    labels = [name.strip(_PADDING) for name in header]
    key_index = next((index for index, label in enumerate(labels) if label), 0)
    key = pl.first().str.strip_chars(_PADDING).fill_null("")
    spellings = {form for name in labels for form in (name, name.lower(), name.upper())}
    is_candidate = key.is_in(["", *spellings]) | key.str.contains("^(?:--|==)")
    candidates = text[:, [key_index]].select(is_candidate.arg_true()).to_series()
    if candidates.is_empty():
        return candidates

    fields = [pl.nth(i).str.strip_chars(_PADDING).fill_null("") for i in range(len(header))]
    joined = pl.concat_str(fields)
    lowered = pl.concat_str(fields, separator="\0").str.to_lowercase()
    is_rule = joined.str.contains(_RULE) & joined.str.contains("--|==")
    labels = [label.lower() for label in labels]
    checks = text[candidates].select(
        is_filler=(joined == "") | is_rule | (lowered == "\0".join(labels)),
        has_names=lowered.str.split("\0").list.sort().list.join("\0") == "\0".join(sorted(labels)),
    )
    if (checks["has_names"] & ~checks["is_filler"]).any():
        raise InputError(
            f"{file_name} repeats its header with the columns in another order: "
            "save each part as its own file, in one directory"
        )
    return candidates.filter(checks["is_filler"])


def drop_rows(frame: pl.DataFrame, indices: pl.Series) -> pl.DataFrame:
    if indices.is_empty():
        return frame
    return frame.filter(pl.repeat(True, len(frame), eager=True).scatter(indices, False))
