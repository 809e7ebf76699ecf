"""Text normalization of raw values, null and Boolean tokens, and `ParseError`."""

import re
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import polars as pl

from fraud_core.data.column_names import quote_text
from fraud_core.errors import InputError

SPREADSHEET_ERRORS = (
    *("#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NAME?", "#NULL!", "#SPILL!", "#CALC!"),
)
# What programs write for a missing value. "NA" and "none" can be real categories.
NULL_TOKENS = ("", "NULL", "null", "NaN", "nan", "NaT", "N/A", "n/a", "#N/A", "<NA>", "\\N")
# What is missing too, in lower case, where a number, a date, a label or an account belongs.
MISSING_VALUE_TOKENS = (
    *("na", "n.a.", "n/a", "nan", "null", "(null)", "none", "nil", "missing", "unknown"),
    *("?", "-", "--", ".", "\N{EN DASH}", "\N{EM DASH}"),
    *map(str.lower, SPREADSHEET_ERRORS),
)
BOOLEAN_TOKENS = {
    **dict.fromkeys(("1", "true", "t", "yes", "y", "wahr", "vrai"), 1),
    **dict.fromkeys(("0", "false", "f", "no", "n", "falsch", "faux"), 0),
}
_MAX_PYTHON_VALUES = 16  # Up to here, as when one row is scored, Python is faster than a query.
_MIN_PARALLEL_VALUES = 50_000
MAX_EXACT_FLOAT = 2**53  # Above this, a float has lost digits.

T = TypeVar("T")


class ParseError(InputError):
    """A value cannot be read. Rows count from 1, below the header."""

    def __init__(self, column: str, row_index: int, problem: str) -> None:
        super().__init__(f"Column {quote_text(column)}, row {row_index + 1:,}: {problem}")
        self.column, self.row_index, self.problem = column, row_index, problem

    def __reduce__(self) -> tuple[type, tuple[str, int, str]]:
        return type(self), (self.column, self.row_index, self.problem)


def raise_on_invalid(column: str, is_invalid: pl.Series, problem: str) -> None:
    """Raise for the first row at which `is_invalid` is true."""
    if is_invalid.any():
        raise ParseError(column, is_invalid.arg_true()[0], problem)


def map_columns(function: Callable[[pl.Series], T], columns: Sequence[pl.Series]) -> dict[str, T]:
    """Return `function` of each column by name. Long columns use Polars' thread count."""
    if not columns or len(columns[0]) < _MIN_PARALLEL_VALUES:
        return {values.name: function(values) for values in columns}
    with ThreadPoolExecutor(pl.thread_pool_size()) as pool:
        return dict(
            zip((values.name for values in columns), pool.map(function, columns), strict=True)
        )


def get_exact_limit(floats: pl.Series) -> int:
    """Return the magnitude from which the column's dtype cannot hold every integer."""
    return 2**24 if floats.dtype == pl.Float32 else MAX_EXACT_FLOAT


def cast_to_text(values: pl.Series) -> pl.Series:
    """Return a column of any dtype as String, untrimmed. The float 7000.0 is "7000"."""
    if values.dtype.is_float():
        whole = values.cast(pl.Int64, strict=False)
        fractional = values.fill_nan(None).cast(pl.String)
        return whole.cast(pl.String).zip_with(whole == values, fractional)
    if values.dtype.is_nested() or values.dtype in (pl.Binary, pl.Object, pl.Duration):
        texts = [None if value is None else format_value(value) for value in values.to_list()]
        return pl.Series(values.name, texts, pl.String)
    return values if values.dtype == pl.String else values.cast(pl.String)


def format_value(value: object) -> str:
    """Return a Python value as text. Bytes that are not printable UTF-8 become hexadecimal."""
    if not isinstance(value, bytes):
        return str(value)
    text = value.decode(errors="surrogateescape")
    return text if text.isprintable() else value.hex()


def normalize_text(values: pl.Series) -> pl.Series:
    """Return values as trimmed text with nulls as null. 7000, 7000.0 and " 7000" are "7000"."""
    text = cast_to_text(values)
    if values.dtype.is_integer() or not len(
        unnormalized := find_matches(text, UNNORMALIZED_PATTERN)
    ):
        return text
    return text.clone().scatter(
        unnormalized, text.gather(unnormalized).to_frame().select(_NORMALIZED).to_series()
    )


def normalize_missing_values(values: pl.Series) -> pl.Series:
    """Return values as text, with `MISSING_VALUE_TOKENS` as null."""
    text = normalize_text(values)
    if values.dtype.is_numeric() or not len(missing := find_matches(text, MISSING_VALUE_PATTERN)):
        return text
    return text.clone().scatter(missing, None)


def map_tokens(values: pl.Series, meanings: Mapping[Any, int | None]) -> pl.Series:
    """Return each value's meaning as Int8, or null if it has none."""
    if len(values) <= _MAX_PYTHON_VALUES or not meanings:
        return pl.Series(values.name, [meanings.get(value) for value in values.to_list()], pl.Int8)
    old, new = pl.Series(list(meanings), dtype=values.dtype), list(meanings.values())
    return values.replace_strict(old, new, default=None, return_dtype=pl.Int8)


def has_match(text: pl.Series, pattern: str) -> bool:
    """Return whether any value matches."""
    return len(find_matches(text, pattern)) > 0


def find_matches(text: pl.Series, pattern: str) -> pl.Series | list[int]:
    """Return the indices of the values that match. `pattern` must be valid in Python and Rust."""
    if len(text) > _MAX_PYTHON_VALUES:
        return text.str.contains(pattern).arg_true()
    values = enumerate(text.to_list())
    return [index for index, value in values if value is not None and re.search(pattern, value)]


def build_exact_pattern(words: tuple[str, ...]) -> str:
    return f"^(?:{'|'.join(map(pl.escape_regex, words))})$"


_PRINTED_CARD = r"^[0-9]{4}(?:[ -][0-9]{4}){3}$"
_POINT_ZERO = r"^(-?[0-9]+)[.,]00?$"
MISSING_VALUE_PATTERN = f"(?i:{build_exact_pattern(MISSING_VALUE_TOKENS)})"
# Finding the few values that need normalization is many times faster than normalizing all.
UNNORMALIZED_PATTERN = "|".join(
    [r"^ | $|[^ -~]", _PRINTED_CARD, _POINT_ZERO, build_exact_pattern(NULL_TOKENS)]
)
_TRIMMED = pl.first().str.normalize("NFKC").str.strip_chars(" \t\r\n\0\N{BYTE ORDER MARK}")
_NORMALIZED = (
    pl.when(_TRIMMED.str.contains(_PRINTED_CARD))
    .then(_TRIMMED.str.replace_all("[ -]", ""))
    .otherwise(_TRIMMED.str.replace(_POINT_ZERO, "$1").replace(NULL_TOKENS, None))
)
