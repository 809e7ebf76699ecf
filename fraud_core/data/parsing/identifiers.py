"""Identifiers and categories as canonical text: equal values match, and distinct ones differ."""

import functools
import itertools
import json
import re
from collections.abc import Callable, Sequence
from typing import Any

import polars as pl

from fraud_core.data.column_format import ColumnFormat
from fraud_core.data.parsing.values import (
    MISSING_VALUE_PATTERN,
    SPREADSHEET_ERRORS,
    UNNORMALIZED_PATTERN,
    build_exact_pattern,
    cast_to_text,
    find_matches,
    get_exact_limit,
    has_match,
    normalize_missing_values,
    normalize_text,
    raise_on_invalid,
)

# Category values here, which `pandas.read_csv` turns into NaN.
PANDAS_NA_VALUES = (
    *("NA", "None", "#NA", "#N/A N/A", "-NaN", "-nan"),
    *("1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN"),
)
UNGROUPED = "ungrouped"
_GROUPED_PATTERNS = {
    **{
        separator_character: rf"^[1-9][0-9]{{0,2}}(?:{separator_character}[0-9]{{3}})+$"
        for separator_character in ", '"
    },
    # Four groups with points are an IP address.
    ".": r"^[1-9][0-9]{0,2}(?:(?:\.[0-9]{3}){1,2}|(?:\.[0-9]{3}){4,})$",
}
_ANY_GROUPING = r"^[1-9][0-9]{0,2}(?:[,. '\xa0" + "\N{NARROW NO-BREAK SPACE}][0-9]{3})+$"
# A long number, or a word or code. Not NA or NULL, which a column of numbers may hold.
_UNGROUPED_PATTERN = r"^[0-9]{4,}$|[0-9][A-Za-z]|[A-Za-z][_-]?[0-9]|[A-Za-z]{8}"
# Another character, a null token such as NULL or nan, or a printed card number.
_NOT_A_PLAIN_ID = r"[^0-9A-Za-z_-]|^(?:N[Ua]|n[ua]|$)|-[0-9]{4}-[0-9]{4}$"
_HEAD_ROWS = 16
_MAX_NORMALIZED_VALUES = 10_000
_ZERO_FRACTION = r"^(-?[0-9]+)[.,]0+$"
_ROUNDED = r"^[0-9](?:[.,][0-9]+)?[Ee]\+[0-9]+$"
_UUID_GROUP_LENGTHS = (8, 4, 4, 4, 12)
_UUID = r"^\{?" + "-?".join(f"([0-9a-fA-F]{{{n}}})" for n in _UUID_GROUP_LENGTHS) + r"\}?$"


def to_text(
    values: pl.Series, column_format: ColumnFormat, is_key: bool = False, is_entity: bool = False
) -> pl.Series:
    """Return canonical text. `is_key` marks the id and the entities, which must be exact."""
    if values.dtype.is_numeric():
        _validate_numeric_dtype(values, column_format, is_key)
    if values.dtype == pl.Binary and column_format.is_legacy:  # Format 1 hashed "b'US'".
        return pl.Series(values.name, [v if v is None else str(v) for v in values], pl.String)
    text = cast_to_text(values)
    if values.dtype.is_decimal() and not column_format.is_legacy:
        text = text.str.replace(r"(\.[0-9]*[1-9])0+$", "$1")
    if values.dtype.is_integer() and (column_format.width or 1) == 1:
        indices: Any = []
    elif column_format.uuid_style:
        indices = (~text.str.contains(_build_canonical_uuid_pattern(column_format))).arg_true()
    else:
        indices = find_matches(text, _build_candidate_pattern(column_format, is_entity))
    if len(indices):
        candidates = (normalize_missing_values if is_entity else normalize_text)(
            text.gather(indices)
        )
        normalized = _normalize_text(candidates, column_format, values.dtype.is_numeric())
        text = text.clone().scatter(indices, normalized)
        if is_key and has_match(normalized, _ROUNDED):
            problem = "a spreadsheet has rounded this long number: export the column as text"
            raise_on_invalid(values.name, text.str.contains(_ROUNDED), problem)
    if column_format.is_nested:
        distinct = text.unique().drop_nulls()
        text = text.replace(distinct, pl.Series(map(_normalize_json, distinct), dtype=pl.String))
    na_values = column_format.na_values or ()
    return text.fill_null(na_values[0]) if len(na_values) == 1 and na_values[0] else text


def compile_canonical_check(column_format: ColumnFormat, is_entity: bool) -> Callable[[str], bool]:
    """Return a predicate that is true only for text that `to_text` leaves unchanged."""
    if column_format.is_nested:
        return lambda text: False
    if column_format.uuid_style:
        canonical = re.compile(_build_canonical_uuid_pattern(column_format))
        return lambda text: canonical.fullmatch(text) is not None
    candidate = re.compile(_build_candidate_pattern(column_format, is_entity))
    return lambda text: candidate.search(text) is None


def infer_text_format(
    values: pl.Series, offsets: Sequence[int], distinct: pl.Series | None = None
) -> ColumnFormat:
    """Return the format of a training column. `offsets` are its files' first and end indices.

    Two forms of a number (007 and 7, or 12,345 and 12345) are distinct values if one file has
    both. Across files they are one value, saved in two ways. `distinct` only saves time.
    """
    files = [values[start:end] for start, end in itertools.pairwise(offsets)]
    distinct = values if distinct is None else distinct
    if values.dtype.is_integer():
        return ColumnFormat(width=1, na_values=("",) * values.has_nulls())

    # One scan shows that a long column of ids has no separator and needs no normalizing.
    is_long_text = distinct.dtype == pl.String and len(distinct) > _MAX_NORMALIZED_VALUES
    is_normalized = is_long_text and not has_match(distinct, _NOT_A_PLAIN_ID)
    separator = None if is_normalized else "".join(sorted(_find_group_separators(distinct))) or None
    if separator and any(map(_has_literal_separators, files)):
        separator = ""
    column_format = ColumnFormat(group_separator=separator)
    text = distinct if is_normalized else to_text(distinct, column_format)
    present = set(text.filter(text.is_in(PANDAS_NA_VALUES)).unique())
    numeric = text.filter(text.cast(pl.Float64, strict=False).is_not_null())
    width = _infer_width(numeric)
    if width > 1 and numeric.str.len_bytes().n_unique() > 1:
        files = [to_text(file.unique(), column_format) for file in files]
        width = 0 if any(map(_has_padding_collision, files)) else width
    return column_format.replace(
        na_values=tuple(sorted(present | ({""} if text.has_nulls() else set()))),
        width=width or None,
        lossy_type=_infer_lossy_type(numeric, separator) if width else "number",
        **_infer_uuid_style(text),
    )


def find_grouping_evidence(values: pl.Series) -> set[str]:
    """Return a batch's thousands separators, or UNGROUPED if it proves that the file has none."""
    if values.dtype != pl.String:
        return set()
    # The first values usually decide it, which saves two scans of the column.
    head = values if len(values) <= _HEAD_ROWS else values.head(_HEAD_ROWS)
    if has_match(head, _UNGROUPED_PATTERN):
        return {UNGROUPED}
    if head is not values and (values.str.len_bytes() < len("1000")).all():
        return set()
    return {UNGROUPED} if has_match(values, _UNGROUPED_PATTERN) else _find_group_separators(values)


def _find_group_separators(values: pl.Series) -> set[str]:
    if values.dtype != pl.String or not len(indices := find_matches(values, _ANY_GROUPING)):
        return set()
    text = normalize_text(values.gather(indices))
    # 12.000 alone may be an integer with three decimal places.
    text = text.filter(~text.str.contains(_ZERO_FRACTION))
    return {
        separator_character
        for separator_character, pattern in _GROUPED_PATTERNS.items()
        if has_match(text, pattern)
    }


def _has_literal_separators(values: pl.Series) -> bool:
    """Return whether a file has 12,345 beside 12345 or 12.345, so that the forms may differ."""
    separators = _find_group_separators(values)
    return len(separators) > 1 or (bool(separators) and has_match(values, _UNGROUPED_PATTERN))


def resolve_grouping(column_format: ColumnFormat, separators: set[str]) -> ColumnFormat:
    """Return the format for a file that writes every long number with one separator."""
    if len(separators) != 1 or UNGROUPED in separators or column_format.group_separator == "":
        return column_format
    return column_format.replace(group_separator=next(iter(separators)))


def is_json(distinct: pl.Series) -> bool:
    """Return whether every value has the brackets of a JSON array or object."""
    if distinct.dtype != pl.String or not has_match(distinct.head(16), r"^[\[{]"):
        return False
    return distinct.str.contains(r"^\[.*\]$|^\{(?:.*:.*)?\}$").all()


def _normalize_json(text: str) -> str:
    """Return JSON text as `cast_to_text` writes the same value from a nested dtype."""
    try:
        return str(json.loads(text))
    except (ValueError, RecursionError):
        return text.replace("' '", "', '")  # pandas writes a list as NumPy prints it.


def _infer_uuid_style(text: pl.Series) -> dict[str, Any]:
    """Return the most frequent UUID spelling, so that training values stay as they are."""
    long_text = text.filter(text.str.len_bytes().is_between(32, 38))
    uuids = long_text.filter(long_text.str.contains(_UUID))
    if not has_match(uuids, "[a-fA-F]"):
        return {}
    is_dashed = 2 * (uuids.str.len_bytes() >= 36).sum() >= len(uuids)
    return {
        "uuid_style": "dashed" if is_dashed else "compact",
        "is_uppercase": 2 * uuids.str.contains("[A-F]").sum() > len(uuids),
    }


def _infer_width(numeric: pl.Series) -> int:
    """Return the length of the shortest zero-padded number, or 1 if none is padded."""
    padded = numeric.filter(numeric.str.starts_with("0"))
    return min(
        padded.filter(padded.str.contains("^[0-9]{2,}$")).str.len_bytes().unique(), default=1
    )


def _has_padding_collision(text: pl.Series) -> bool:
    digits = text.filter(text.str.contains("^[0-9]+$")).unique()
    return digits.str.strip_chars_start("0").n_unique() < len(digits)


def _infer_lossy_type(numeric: pl.Series, separator: str | None) -> str | None:
    """Return the dtype that changes some value, as an integer changes +49 and a float 1.10."""
    others = numeric.filter(numeric.str.contains("[^0-9]"))
    altered = others.filter(cast_to_text(others.cast(pl.Float64)).ne_missing(others))
    if has_match(altered, "^[-+][0-9]+$"):
        return "number"
    return "float" if len(altered) or "." in (separator or "") else None


def _validate_numeric_dtype(values: pl.Series, column_format: ColumnFormat, is_key: bool) -> None:
    is_float, lossy_type = values.dtype.is_float(), column_format.lossy_type
    if lossy_type == "number" or (lossy_type == "float" and is_float):
        problem = (
            "it is a number, which cannot tell apart training values such as 007 and 7, or 1.10 "
            "and 1.1: pass the column as text (dtype=str in pandas, strings in JSON)"
        )
        raise_on_invalid(
            values.name, values.is_finite() if is_float else values.is_not_null(), problem
        )
    # `width` is set for categories and codes, and not for free text.
    if is_float and (is_key or column_format.width):
        problem = "a long number was stored as a float and lost digits: export it as text"
        raise_on_invalid(
            values.name, values.is_finite() & (values.abs() >= get_exact_limit(values)), problem
        )


def _get_null_words(column_format: ColumnFormat) -> tuple[str, ...]:
    """Null, NA and None are one value unless training has two, so pandas cannot change a score."""
    if column_format.is_legacy:
        return ()
    is_merged = column_format.na_values is not None and len(column_format.na_values) <= 1
    return (*SPREADSHEET_ERRORS, *PANDAS_NA_VALUES * is_merged)


@functools.lru_cache(maxsize=256)
def _build_candidate_pattern(column_format: ColumnFormat, is_entity: bool) -> str:
    """Return a pattern for every value that may change, so that one scan finds them all."""
    patterns = [UNNORMALIZED_PATTERN, _ZERO_FRACTION, _ROUNDED]
    patterns += [
        _GROUPED_PATTERNS[separator_character]
        for separator_character in column_format.group_separator or ""
    ]
    if width := column_format.width:
        patterns += [f"^0[0-9]{{{width},}}$", *[f"^[0-9]{{1,{width - 1}}}$"] * (width > 1)]
    if null_words := _get_null_words(column_format):
        patterns.append(build_exact_pattern(null_words))
    return "|".join([*patterns, MISSING_VALUE_PATTERN] if is_entity else patterns)


def _build_canonical_uuid_pattern(column_format: ColumnFormat) -> str:
    digit = "[0-9A-F]" if column_format.is_uppercase else "[0-9a-f]"
    separator = "-" if column_format.uuid_style == "dashed" else ""
    return f"^{separator.join(f'{digit}{{{length}}}' for length in _UUID_GROUP_LENGTHS)}$"


def _normalize_text(text: pl.Series, column_format: ColumnFormat, is_numeric: bool) -> pl.Series:
    separator = column_format.group_separator
    if separator and not is_numeric:
        is_grouped = text.str.contains(
            "|".join(_GROUPED_PATTERNS[separator_character] for separator_character in separator)
        )
        text = text.str.replace_all("[^0-9]", "").zip_with(is_grouped, text)
    if not column_format.is_legacy and (is_numeric or separator != ""):
        text = text.str.replace(_ZERO_FRACTION, "$1")
    if column_format.width:
        padded = text.str.strip_chars_start("0").str.pad_start(column_format.width, "0")
        text = padded.zip_with(text.str.contains("^[0-9]{1,31}$"), text)
    if column_format.uuid_style:
        joiner = "-" if column_format.uuid_style == "dashed" else ""
        uuids = text.str.replace(_UUID, joiner.join(f"${{{group}}}" for group in range(1, 6)))
        uuids = uuids.str.to_uppercase() if column_format.is_uppercase else uuids.str.to_lowercase()
        text = uuids.zip_with(text.str.contains(_UUID), text)
    return text.set(text.is_in(_get_null_words(column_format)).fill_null(False), None)
