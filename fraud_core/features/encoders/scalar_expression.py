"""The Polars expression methods that derived columns use, evaluated on one record in Python.

A Polars query has a fixed cost of about a millisecond, which would dominate the latency of a
single event. Results equal Polars' for strings that pass `is_supported_text`.
"""

import math
import operator
import re
from collections.abc import Callable, Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

MAX_TEXT_LENGTH = 256  # `re` backtracks, so its time can be quadratic in the length.
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)


def is_supported_text(text: str) -> bool:
    """Return whether `text` is short printable ASCII, on which both regex engines agree."""
    return len(text) <= MAX_TEXT_LENGTH and text.isascii() and text.isprintable()


def _compile_pattern(pattern: str, literal: bool = False) -> re.Pattern[str]:
    if literal:
        return re.compile(re.escape(pattern))
    return re.compile(pattern.replace(r"\p{Lu}", "[A-Z]").replace(r"\p{L}", "[A-Za-z]"))


class ScalarExpression:
    """A function of a record. As in Polars, a null operand gives a null result."""

    def __init__(self, evaluate: Callable[[Mapping[str, Any]], Any]) -> None:
        self.evaluate = evaluate
        self.str = self.dt = self  # Polars' namespaces.

    @classmethod
    def from_column(cls, name: str) -> "ScalarExpression":
        return cls(operator.itemgetter(name))

    def to_lowercase(self) -> "ScalarExpression":
        return self._map_value(str.lower)

    def len_chars(self) -> "ScalarExpression":
        return self._map_value(len)

    def slice(self, offset: int, length: int) -> "ScalarExpression":
        return self._map_value(lambda text: text[offset : offset + length])

    def contains(self, pattern: str) -> "ScalarExpression":
        search = _compile_pattern(pattern).search
        return self._map_value(lambda text: search(text) is not None)

    def extract(self, pattern: str) -> "ScalarExpression":
        search = _compile_pattern(pattern).search
        return self._map_value(lambda text: match[1] if (match := search(text)) else None)

    def extract_all(self, pattern: str) -> "ScalarExpression":
        """Return a list of the matches of `pattern`, which must have no capture group."""
        return self._map_value(_compile_pattern(pattern).findall)

    def count_matches(self, pattern: str, *, literal: bool = False) -> "ScalarExpression":
        find_all = _compile_pattern(pattern, literal).findall
        return self._map_value(lambda text: len(find_all(text)))

    def replace(self, pattern: str, value: str) -> "ScalarExpression":
        substitute = _compile_pattern(pattern).sub
        return self._map_value(lambda text: substitute(value, text, 1))

    def replace_all(self, pattern: str, value: str, *, literal: bool = False) -> "ScalarExpression":
        substitute = _compile_pattern(pattern, literal).sub
        return self._map_value(lambda text: substitute(value, text))

    def cast(self, dtype: object, *, strict: bool) -> "ScalarExpression":
        """Convert a string of digits to a float. No other cast is supported."""
        return self._map_value(float)

    def epoch(self, unit: str) -> "ScalarExpression":
        assert unit == "us"
        return self._map_value(lambda value: (value - _EPOCH) // _MICROSECOND)

    def month(self) -> "ScalarExpression":
        return self._map_value(operator.attrgetter("month"))

    def weekday(self) -> "ScalarExpression":
        return self._map_value(datetime.isoweekday)

    def hour(self) -> "ScalarExpression":
        return self._map_value(operator.attrgetter("hour"))

    def sign(self) -> "ScalarExpression":
        return self._map_value(lambda value: (value > 0) - (value < 0))

    def abs(self) -> "ScalarExpression":
        return self._map_value(abs)

    def log1p(self) -> "ScalarExpression":
        return self._map_value(math.log1p)

    def __add__(self, other: Any) -> "ScalarExpression":
        return self._combine_values(operator.add, other)

    def __radd__(self, other: Any) -> "ScalarExpression":
        return self._map_value(lambda value: other + value)

    def __sub__(self, other: Any) -> "ScalarExpression":
        return self._combine_values(operator.sub, other)

    def __mul__(self, other: Any) -> "ScalarExpression":
        return self._combine_values(operator.mul, other)

    def __truediv__(self, other: Any) -> "ScalarExpression":
        return self._combine_values(operator.truediv, other)

    def _map_value(self, function: Callable[[Any], Any]) -> "ScalarExpression":
        evaluate = self.evaluate
        return ScalarExpression(
            lambda record: None if (value := evaluate(record)) is None else function(value)
        )

    def _combine_values(self, function: Callable[..., Any], other: Any) -> "ScalarExpression":
        if not isinstance(other, ScalarExpression):
            return self._map_value(lambda value: function(value, other))

        def evaluate_both(record: Mapping[str, Any]) -> Any:
            left, right = self.evaluate(record), other.evaluate(record)
            return None if left is None or right is None else function(left, right)

        return ScalarExpression(evaluate_both)
