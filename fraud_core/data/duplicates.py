"""Columns that share a name, as in the export of a join."""

import re
from collections.abc import Callable, Sequence

import polars as pl

from fraud_core.data.column_names import quote_text
from fraud_core.errors import InputError

_DUPLICATE_NAME = re.compile(r"(.+) \(duplicate \d+\)")


def rename_duplicate_columns(names: Sequence[str]) -> list[str]:
    """Return distinct names: the second column named `X` becomes `X (duplicate 2)`."""
    taken = set(names)
    counts: dict[str, int] = {}
    renamed = []
    for name in names:
        counts[name] = counts.get(name, 0) + 1
        if counts[name] == 1:
            renamed.append(name)
            continue
        while (candidate := f"{name} (duplicate {counts[name]})") in taken:
            counts[name] += 1
        renamed.append(candidate)
    return renamed


def find_duplicate_columns(columns: Sequence[str]) -> dict[str, str]:
    """Map each name that `rename_duplicate_columns` generated to the first column's name."""
    matches = (_DUPLICATE_NAME.fullmatch(name) for name in columns if name.endswith(")"))
    return {match[0]: match[1] for match in matches if match and match[1] in columns}


def drop_duplicate_columns(
    raw: pl.DataFrame, is_used: Callable[[str], bool], first_row: int = 0
) -> pl.DataFrame:
    """Keep the first column of each name. Raise if a duplicate of a used column differs from it."""
    duplicates = find_duplicate_columns(raw.columns)
    for duplicate, name in duplicates.items():
        if is_used(name) and (differs := _compare_values(raw[name], raw[duplicate])).any():
            raise InputError(
                f"Several columns are named {quote_text(name)}, and they differ in row "
                f"{first_row + differs.arg_true()[0] + 1:,}: rename one, or add it to `ignore`"
            )
    return raw.select(pl.nth(_get_indices(raw, duplicates))) if duplicates else raw


def _get_indices(raw: pl.DataFrame, excluded: dict[str, str]) -> list[int]:
    # By index, because Polars reads a name such as "^a$" as a pattern.
    return [index for index, name in enumerate(raw.columns) if name not in excluded]


def _compare_values(first: pl.Series, second: pl.Series) -> pl.Series:
    """Return a mask of the rows in which two columns differ, ignoring surrounding spaces."""
    if first.dtype.is_nested() or second.dtype.is_nested():
        return pl.Series([a != b for a, b in zip(first.to_list(), second.to_list(), strict=True)])
    if first.dtype == second.dtype != pl.String:
        return first.ne_missing(second)
    if first.dtype.is_numeric() and second.dtype.is_numeric():
        return first.ne_missing(second)
    first, second = (c.cast(pl.String).str.strip_chars().fill_null("") for c in (first, second))
    return first != second
