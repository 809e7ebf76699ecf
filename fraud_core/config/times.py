"""Durations, timestamps and time columns, as a dataset file writes them."""

import csv
import io
import re
from collections.abc import Sequence
from datetime import date, datetime
from typing import Annotated

from pydantic import AfterValidator

MICROSECONDS = {"us": 1, "ms": 10**3, "s": 10**6, "m": 6 * 10**7, "h": 36 * 10**8, "d": 864 * 10**8}


def parse_duration_us(text: str) -> int:
    """Return a duration such as "7d" or "36h" in microseconds."""
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) *([smhd])", text.strip().lower())):
        raise ValueError(f"{text!r} is not a duration: write a number and s, m, h or d, as in 7d")
    return round(float(match[1]) * MICROSECONDS[match[2]])


def _validate_duration(text: str) -> str:
    parse_duration_us(text)
    return text


Duration = Annotated[str, AfterValidator(_validate_duration)]
Timestamp = float | datetime | date  # A number is in `time_unit`.


def parse_timestamp(value: object) -> object:
    """Parse text as a `Timestamp`. Other values are returned unchanged, for pydantic to check."""
    if not isinstance(value, str):
        return value
    if re.fullmatch(r"-?\d+(\.\d*)?", text := value.strip()):
        return float(text)
    try:
        return date.fromisoformat(text) if len(text) <= 10 else datetime.fromisoformat(text)
    except ValueError:
        raise ValueError(f"{value!r} is not a timestamp: write it like 2026-01-31T14:30") from None


def join_time_columns(columns: Sequence[str]) -> str:
    """Return the key `time` for a list of columns. It also names their one typed column."""
    if len(columns) == 1:
        return columns[0]
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow(columns)
    return line.getvalue()


def parse_time_columns_option(value: object) -> object:
    """Join a list of column names. Other values are returned unchanged, for pydantic to check."""
    if isinstance(value, list | tuple) and all(isinstance(name, str) for name in value):
        return join_time_columns(value)
    return value
