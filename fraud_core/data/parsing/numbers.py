"""Parsing formatted numbers: 1,234.50, 1.234,50 €, (12.00), 61.03 DR, 15%."""

import numpy as np
import polars as pl

from fraud_core.data.column_format import DEFAULT_FORMAT, MIXED, ColumnFormat
from fraud_core.data.parsing.affixes import get_currency_codes, has_ambiguous_affix, split_affixes
from fraud_core.data.parsing.values import (
    BOOLEAN_TOKENS,
    has_match,
    map_tokens,
    normalize_missing_values,
    raise_on_invalid,
)

MIXED_CURRENCY_FIX = (
    "convert the amounts to one currency, or put the currency in a column of its own and name it "
    "with `currency`"
)
NOT_PLAIN_PATTERN = r"[^0-9.eE+-]|\..*\.|[0-9]-"  # Matches no plain number such as -1.5e3.
DURATION_PATTERN = r"^-?[0-9]+ days?(?:,? \+?[0-9]+:[0-9]{2}:[0-9.]+)?$"
# A point in a plain number is a decimal separator unless the number looks like 1.234.
_DECIMAL_POINT = r"\.(?:[0-9]{0,2}|[0-9]{4,})$|^[-+]?0*\.|[0-9]{4}\."
_HEAD_ROWS = 16
_NO_INDICES = pl.Series([], dtype=pl.UInt32)


def _build_number_pattern(decimal: str, group: str) -> str:
    group = f"[{group} '\N{RIGHT SINGLE QUOTATION MARK}]"
    whole = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:{group}[0-9]{{2,3}})*{group}[0-9]{{3}})"
    return rf"^[-+]?(?:{whole}(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)(?:[eE][-+]?[0-9]+)?%?$"


_PATTERNS = {".": _build_number_pattern(".", ","), ",": _build_number_pattern(",", ".")}


def to_numbers(
    values: pl.Series, column_format: ColumnFormat = DEFAULT_FORMAT
) -> tuple[pl.Series, pl.Series]:
    """Return the values as Float64, and the indices of those that are not numbers.

    `column_format.decimal` decides only values such as 1,234, which either separator can parse.
    """
    if values.dtype == pl.Duration:
        values = values.dt.total_microseconds() / 1e6
    if values.dtype.is_numeric() or values.dtype in (pl.Boolean, pl.Null):
        return _drop_infinities(values.cast(pl.Float64)), _NO_INDICES
    text = values if values.dtype == pl.String else normalize_missing_values(values)
    numbers = text.cast(pl.Float64, strict=False)
    may_group_with_points = column_format.decimal in (",", MIXED) and has_match(text, r"\.")
    if numbers.null_count() == text.null_count() and not may_group_with_points:
        return _drop_infinities(numbers), _NO_INDICES
    if column_format.is_flag:
        booleans = map_tokens(text.str.to_lowercase(), BOOLEAN_TOKENS)
        if booleans.null_count() == text.null_count():
            return booleans.cast(pl.Float64), _NO_INDICES

    distinct = (text if may_group_with_points else text.filter(numbers.is_null())).unique()
    distinct = distinct.filter(normalize_missing_values(distinct).is_not_null())
    parsed = _parse_distinct(distinct, text, column_format)
    invalid = text.is_in(distinct.filter(parsed.is_null()).implode()).arg_true()
    written = text.replace_strict(distinct, parsed, default=None, return_dtype=pl.Float64)
    return _drop_infinities(written.fill_null(numbers)), invalid


def find_decimal_separators(text: pl.Series, unit: str | None = None) -> set[str]:
    """Return each decimal separator that some value proves, by being invalid with the other."""
    separators = set()
    if has_match(text, NOT_PLAIN_PATTERN):
        is_plain = text.cast(pl.Float64, strict=False).is_not_null()
        written = _split_values(text.filter(~is_plain).unique(), unit)["number"]
        fits_point, fits_comma = (written.str.contains(pattern) for pattern in _PATTERNS.values())
        proofs = {".": fits_point & ~fits_comma, ",": fits_comma & ~fits_point}
        separators = {separator for separator, is_proof in proofs.items() if is_proof.any()}
        text = text.filter(is_plain)
    return separators | {"."} if has_decimal_point(text) else separators


def has_decimal_point(plain_numbers: pl.Series) -> bool:
    """Return whether a column of plain numbers proves that the point is its decimal separator."""
    if len(plain_numbers) > _HEAD_ROWS and has_decimal_point(plain_numbers.head(_HEAD_ROWS)):
        return True
    return has_match(plain_numbers, _DECIMAL_POINT)


def find_affixes(text: pl.Series, affix: str) -> set[str]:
    """Return the distinct values of the `affix` "currency" or "marker" among the numbers."""
    if text.dtype != pl.String or not has_match(text, r"[^0-9., -]"):
        return set()
    # Values that differ only in their digits have the same affixes.
    parts = _split_values(text.str.replace_all("[0-9]+", "0").unique(), None)
    return set(parts.filter(pl.col("number").str.contains(r"^[^\p{L}]+$"))[affix].drop_nulls())


def is_numeric_text(text: pl.Series, unit: str | None = None) -> pl.Series:
    """Return whether each value is a number under either decimal separator."""
    is_written = _split_values(text, unit)["number"].str.contains("|".join(_PATTERNS.values()))
    is_plain = text.cast(pl.Float64, strict=False).is_not_null()
    return is_plain | (is_written if unit else is_written & ~has_ambiguous_affix(text))


def _split_values(text: pl.Series, unit: str | None) -> pl.DataFrame:
    text = text.str.strip_chars()
    if unit:
        escaped = pl.escape_regex(unit)
        text = text.str.replace(rf"^([-+(]?){escaped}\s*|\s*{escaped}s?$", "$1")
    return split_affixes(text)


def _parse_distinct(
    distinct: pl.Series, column: pl.Series, column_format: ColumnFormat
) -> pl.Series:
    """Return each value of `distinct` as a number, or null. `column` locates errors."""

    def raise_on_any(is_invalid: pl.Series, problem: str) -> None:
        if is_invalid.any():
            raise_on_invalid(
                column.name, column.is_in(distinct.filter(is_invalid).implode()), problem
            )

    number, currency, marker = _split_values(distinct, column_format.unit)
    separator = column_format.decimal
    fits_point, fits_comma = (number.str.contains(pattern) for pattern in _PATTERNS.values())
    if separator is None or separator == MIXED:
        raise_on_any(
            fits_point & fits_comma & number.str.contains("[.,]" if separator else ","),
            'the separator may mark thousands or decimals: set `decimal` to "." or ","',
        )
    if column_format.currencies:
        allowed = set(column_format.currencies)
        symbols = currency.drop_nulls().unique()
        foreign = [symbol for symbol in symbols if allowed.isdisjoint(get_currency_codes(symbol))]
        problem = f"the currency differs from that of the training rows: {MIXED_CURRENCY_FIX}"
        raise_on_any(currency.is_in(foreign), problem)

    uses_comma = fits_comma if separator == "," else fits_comma & ~fits_point
    with_point = number.str.replace_all(r"[^0-9eE+\-.]", "")
    with_comma = number.str.replace_all(r"[^0-9eE+\-,]", "").str.replace(",", ".", literal=True)
    digits = with_comma.zip_with(uses_comma, with_point)
    # A value that fits neither pattern may still be a float, such as "inf".
    parsed = digits.zip_with(fits_point | fits_comma, number).cast(pl.Float64, strict=False)
    parsed /= number.str.ends_with("%").cast(pl.Int64) * 99 + 1
    if marker.count():
        parsed = _apply_markers(parsed, marker, column_format.negative_marker)
    if column_format.is_flag:
        parsed = parsed.fill_null(
            map_tokens(normalize_missing_values(distinct).str.to_lowercase(), BOOLEAN_TOKENS)
        )
    if column_format.is_duration:
        parsed = parsed.fill_null(_parse_durations(distinct))
    return parsed


def _apply_markers(numbers: pl.Series, markers: pl.Series, negative: str | None) -> pl.Series:
    """Turn DR and CR into signs. A marker with no known sign, or beside a minus, gives null."""
    signs = {} if negative is None else {"DR": 1.0, "CR": 1.0, negative: -1.0}
    factors = pl.Series([signs.get(marker) for marker in markers.to_list()], dtype=pl.Float64)
    signed = (numbers * factors).set((numbers < 0).fill_null(False), None)
    return numbers.zip_with(markers.is_null(), signed)


def _parse_durations(text: pl.Series) -> pl.Series:
    import pandas as pd

    durations = pd.to_timedelta(text.to_numpy(), errors="coerce")
    return pl.Series(durations.total_seconds().to_numpy(), nan_to_null=True)


def _drop_infinities(numbers: pl.Series) -> pl.Series:
    values = numbers.to_numpy()
    if len(values) - np.count_nonzero(np.isfinite(values)) == numbers.null_count():
        return numbers
    return numbers.set(~numbers.is_finite(), None)
