"""Formatting the values in reasons in natural units."""

import math

import numpy as np

from fraud_core.config.times import MICROSECONDS, parse_duration_us

_TIME_UNITS = {"day": "d", "hour": "h", "minute": "m", "second": "s"}


def format_number(value: float) -> str:
    """Return two significant digits, or all integer digits. There is never an exponent."""
    if abs(value) >= 10:
        return f"{value:,.0f}"
    return np.format_float_positional(value + 0.0, 2, fractional=False, trim="-")


def format_money(value: float) -> str:
    return f"{value:,.2f}".removesuffix(".00")


def format_duration(days: float) -> str:
    """Return a duration in the largest unit of which it has at least two, as in "36 hours"."""
    for word, unit in _TIME_UNITS.items():
        count = math.floor(days * MICROSECONDS["d"] / MICROSECONDS[unit] + 0.5)
        if days * MICROSECONDS["d"] >= 2 * MICROSECONDS[unit]:
            return f"{count:,} {word}s"
    return "1 second" if count == 1 else f"{count} seconds"


def format_window(window: str) -> str:
    """Return a window such as "1h" or "30d" as it follows "in the last": "hour", "30 days"."""
    length = parse_duration_us(window)
    for word, unit in _TIME_UNITS.items():
        count, remainder = divmod(length, MICROSECONDS[unit])
        if not remainder:
            return word if count == 1 else f"{count} {word}s"
    return window
