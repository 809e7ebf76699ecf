"""Stateless columns derived from an input column, such as an email's domain or a text's length.

Each definition takes a Polars expression, for a frame, or a `ScalarExpression`, for one record.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from fraud_core.config.times import MICROSECONDS
from fraud_core.data.column_types import TIME, ColumnType
from fraud_core.features.encoders.scalar_expression import ScalarExpression, is_supported_text
from fraud_core.features.hashing import hash_values
from fraud_core.features.model_input import FrameOrRecord

TEXT_LIKE_TYPES = (ColumnType.TEXT, ColumnType.URL, ColumnType.EMAIL)
MAX_DATES_TO_PAIR = 8
_PRIVATE_IP = r"^(10\.|127\.|192\.168\.|172\.(1[6-9]|2\d|3[01])\.|169\.254\.|f[cde]|::1$)"

Expression = Any  # pl.Expr or ScalarExpression.
ColumnFactory = Callable[[str], Expression]  # pl.col or ScalarExpression.from_column.


@dataclass(frozen=True)
class DerivedColumn:
    source: str  # The input column.
    expression: Expression


@dataclass(frozen=True)
class ColumnReader:
    """Reads the input `columns`, then the `derived` ones, from a frame or from one record."""

    columns: Sequence[str]
    derived: Sequence[str]
    derive: Callable[[ColumnFactory], dict[str, DerivedColumn]]

    def read_numbers(self, rows: FrameOrRecord) -> np.ndarray:
        """Return (column_count, row_count) float64, NaN where null."""
        if not isinstance(rows, pl.DataFrame):
            return np.array(self._read_record(rows), np.float64)[:, None]
        numbers = np.empty((len(self.columns) + len(self.derived), rows.height))
        for index, column in enumerate(self._read_frame(rows)):
            numbers[index] = column.cast(pl.Float64).to_numpy()
        return numbers

    def read_hashes(self, rows: FrameOrRecord) -> np.ndarray:
        """Return (column_count, row_count) `hash_values` of string columns."""
        if not isinstance(rows, pl.DataFrame):
            return hash_values(self._read_record(rows))[:, None]
        hashes = np.empty((len(self.columns) + len(self.derived), rows.height), np.uint32)
        for index, column in enumerate(self._read_frame(rows)):
            hashes[index] = hash_values(column)
        return hashes

    def can_read_record(self, record: Mapping[str, Any]) -> bool:
        """Return whether `record` gives the same values as a frame of it."""
        values = map(record.__getitem__, self._sources)
        return all(is_supported_text(value) for value in values if isinstance(value, str))

    def _read_frame(self, frame: pl.DataFrame) -> list[pl.Series]:
        derived = frame.select(self._expressions).get_columns() if self.derived else []
        return [*map(frame.get_column, self.columns), *derived]

    def _read_record(self, record: Mapping[str, Any]) -> list[Any]:
        return [*map(record.__getitem__, self.columns), *(f(record) for f in self._functions)]

    @cached_property
    def _sources(self) -> set[str]:
        definitions = self.derive(pl.col)
        return {definitions[name].source for name in self.derived}

    @cached_property
    def _expressions(self) -> list[pl.Expr]:
        definitions = self.derive(pl.col)
        return [definitions[name].expression.alias(name) for name in self.derived]

    @cached_property
    def _functions(self) -> list[Callable[[Mapping[str, Any]], Any]]:
        definitions = self.derive(ScalarExpression.from_column)
        return [definitions[name].expression.evaluate for name in self.derived]

    def __getstate__(self) -> dict[str, Any]:
        """Omit the closures, which pickle cannot serialize."""
        return {name: value for name, value in vars(self).items() if name != "_functions"}


def derive_numeric_columns(
    inputs: Mapping[str, ColumnType], has_time: bool, get_column: ColumnFactory = pl.col
) -> dict[str, DerivedColumn]:
    """Return numeric columns by name, such as a text's length or the time between two dates."""
    time = get_column(TIME) if has_time else None
    derived = {
        f"{column}: {name}": DerivedColumn(column, expression)
        for column, column_type in inputs.items()
        for name, expression in _derive_numbers(get_column(column), column_type, time).items()
    }
    dates = [column for column, column_type in inputs.items() if column_type == ColumnType.DATE]
    for first, second in itertools.combinations(dates[:MAX_DATES_TO_PAIR], 2):
        interval = get_column(second).dt.epoch("us") - get_column(first).dt.epoch("us")
        derived[f"{second}: time since {first}"] = DerivedColumn(second, _to_log_seconds(interval))
    return derived


def derive_categorical_columns(
    inputs: Mapping[str, ColumnType], get_column: ColumnFactory = pl.col
) -> dict[str, DerivedColumn]:
    """Return string columns by name, such as a domain. For each input, the finest is first."""
    return {
        f"{column}: {name}": DerivedColumn(column, expression)
        for column, column_type in inputs.items()
        for name, expression in _derive_keys(get_column(column), column_type).items()
    }


def _derive_numbers(
    value: Expression, column_type: ColumnType, time: Expression | None
) -> dict[str, Expression]:
    match column_type:
        case ColumnType.DATE:
            calendar = {"weekday": value.dt.weekday(), "hour": value.dt.hour()}
            if time is not None:  # The absolute date would leave the training range.
                return {"age": _to_log_seconds(time - value.dt.epoch("us")), **calendar}
            day = value.dt.epoch("us") / MICROSECONDS["d"]
            return {"day": day, "month": value.dt.month(), **calendar}
        case ColumnType.TEXT:
            return _count_patterns(
                value, words=r"\S+", capitals=r"\p{Lu}", marks=r"[^\w\s]", alarms="[!$£€]"
            )
        case ColumnType.URL:
            host = _extract_host(value)
            return {
                **_count_patterns(value, dots=r"\.", slashes="/", dashes="-", parameters="[?&=%@]"),
                "host length": host.str.len_chars(),
                "host dots": host.str.count_matches(".", literal=True),
                "host digits": host.str.count_matches(r"\d"),
            }
        case ColumnType.EMAIL:
            local_part = value.str.extract(r"^([^@]*)")
            return _count_patterns(local_part, dots=r"[._-]", tags=r"\+", vowels="(?i)[aeiou]")
        case ColumnType.IP:
            octets = [_extract_number(value, rf"^(?:\d+\.){{{n}}}(\d+)\.") for n in range(3)]
            return {
                "network": octets[0] * 65536 + octets[1] * 256 + octets[2],
                "is private": value.str.to_lowercase().str.contains(_PRIVATE_IP),
            }
        case ColumnType.HIGH_CARDINALITY:
            # At most 6 digits, as in a postcode or "3yrs 4mon": never a part of a card number.
            number = _extract_number(value, r"^\D*(\d{1,6})(?:\D+\d{1,6})?\D*$")
            return {"length": value.str.len_chars(), "first number": number}
    return {}


def _derive_keys(value: Expression, column_type: ColumnType) -> dict[str, Expression]:
    lowercase = value.str.to_lowercase()
    match column_type:
        case ColumnType.CATEGORY | ColumnType.TEXT:
            return {"value": value}
        case ColumnType.HIGH_CARDINALITY:
            shape = value.str.replace_all(r"\d", "9").str.replace_all(r"\p{L}+", "a")
            prefixes = {f"first {n}": value.str.slice(0, n) for n in (6, 4, 3, 2)}
            return {"value": value, **prefixes, "shape": shape}
        case ColumnType.URL:
            host = _extract_host(value)
            scheme = lowercase.str.extract(r"^((?:[a-z]+://)?(?:www\.)?)")
            return {"host": host, **_derive_domain_keys(host), "scheme": scheme}
        case ColumnType.EMAIL:
            # Addresses that differ only by dots or a +tag reach the same mailbox.
            mailbox = lowercase.str.replace(r"\+[^@]*@", "@").str.replace_all(".", "", literal=True)
            return {"mailbox": mailbox, **_derive_domain_keys(lowercase.str.extract("@(.*)$"))}
        case ColumnType.IP:
            networks = {
                f"first {n}": lowercase.str.extract(rf"^((?:\w*[.:]){{{n}}})") for n in (3, 2, 1)
            }
            return {"value": lowercase, **networks}
    return {}


def _derive_domain_keys(host: Expression) -> dict[str, Expression]:
    domain = host.str.extract(r"([^.]+\.(?:(?:com?|org|net|gov|edu|ac)\.)?[^.]+)$")
    return {"domain": domain, "ending": host.str.extract(r"\.([^.]+)$")}


def _extract_host(url: Expression) -> Expression:
    return url.str.to_lowercase().str.extract(r"^(?:[a-z]+://)?(?:[^/?#@]*@)?([^/?#:]*)")


def _count_patterns(text: Expression, **patterns: str) -> dict[str, Expression]:
    counts = {name: text.str.count_matches(pattern) for name, pattern in patterns.items()}
    return {"length": text.str.len_chars(), "digits": text.str.count_matches(r"\d"), **counts}


def _extract_number(text: Expression, pattern: str) -> Expression:
    return text.str.extract(pattern).cast(pl.Float64, strict=False)


def _to_log_seconds(microseconds: Expression) -> Expression:
    """Return signed log1p seconds, on which a linear model can separate a minute from a day."""
    seconds = microseconds / MICROSECONDS["s"]
    return seconds.sign() * seconds.abs().log1p()
