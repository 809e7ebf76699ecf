"""Matching column names by normalized spelling, and quoting user text in messages."""

import difflib
import re
import unicodedata
from collections.abc import Sequence

from fraud_core.data.column_types import RESERVED_COLUMNS
from fraud_core.errors import InputError
from fraud_core.utils.redaction import redact_card_numbers

_MAX_LISTED = 12


def normalize_name(name: str) -> str:
    """Return a name without case, spaces or punctuation: `Date.of.Birth` is `dateofbirth`."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold()) or name


def escape_name(name: str) -> str:
    """Return a name that is neither reserved nor a Polars selector pattern."""
    is_pattern = name == "*" or (name.startswith("^") and name.endswith("$"))
    return f"{name}_" if name in RESERVED_COLUMNS or is_pattern else name


def find_column(name: str, columns: Sequence[str]) -> str | None:
    """Return the column that matches `name`, or None."""
    if name in columns:
        return name
    for normalize in (escape_name, str.casefold, normalize_name):
        expected = normalize(name)
        matches = [column for column in columns if normalize(column) == expected]
        if len(matches) > 1:
            raise InputError(
                f"{quote_text(name)} matches {format_list(matches)}: spell it as in the file"
            )
        if matches:
            return matches[0]
    return None


def require_column(name: str, columns: Sequence[str], option: str) -> str:
    """Return the column that matches `name`. `option` is quoted in the error."""
    if (column := find_column(name, columns)) is not None:
        return column
    by_normalized_name = {normalize_name(column): column for column in columns}
    close = difflib.get_close_matches(normalize_name(name), by_normalized_name, n=1)
    fix = (
        f"did you mean {quote_text(by_normalized_name[close[0]])}?"
        if close
        else f"use one of {format_list(columns)}"
    )
    raise InputError(f"The table has no column {quote_text(name)}, which `{option}` names: {fix}")


def quote_text(text: str) -> str:
    """Quote text for a one-line message, truncated and with card numbers redacted."""
    text = redact_card_numbers(text, "...")
    return repr(text if len(text) <= 60 else f"{text[:57]}...")


def format_list(texts: Sequence[str]) -> str:
    """Quote the first few texts for a message."""
    rest = f" and {len(texts) - _MAX_LISTED} more" if len(texts) > _MAX_LISTED else ""
    return ", ".join(map(quote_text, texts[:_MAX_LISTED])) + rest
