"""An event time in several columns: a date, a time of day and optionally a time zone."""

import csv
import re
from collections.abc import Sequence

import polars as pl

from fraud_core.config.dataset import DatasetConfig
from fraud_core.config.file_format import EXAMPLE_TIME
from fraud_core.data import column_names
from fraud_core.data.column_format import ColumnFormat
from fraud_core.data.parsing.numeric_times import EXCEL_EPOCH_DAYS, SERIAL_RANGE
from fraud_core.data.parsing.text_times import EXCEL_ZERO_DAY, apply_zones
from fraud_core.data.parsing.times import parse_times
from fraud_core.data.parsing.values import normalize_missing_values, raise_on_invalid
from fraud_core.errors import InputError


def find_time_columns(time: str, columns: Sequence[str], key: str = "time") -> tuple[str, ...]:
    """Return the columns that `time`, the value of `key`, names. A name may hold a comma."""
    parts = [part.strip() for part in next(csv.reader([time], skipinitialspace=True), [])]
    if len(parts) < 2 or time in columns:
        return (column_names.require_column(time, columns, key),)
    # Names match without punctuation, so "Date,Time" would also match a column "DateTime".
    if not all(column_names.find_column(part, columns) for part in parts) and (
        name := column_names.find_column(time, columns)
    ):
        return (name,)
    found = tuple(column_names.require_column(part, columns, key) for part in parts)
    if len(found) > 3 or len(set(found)) < len(found):
        raise InputError(
            f"`{key}` names too many columns, or one twice: name a date, a time of day and "
            "optionally a time zone"
        )
    return found


def infer_time_of_day_width(times_of_day: pl.Series) -> int | None:
    """Return 2, 4 or 6 for a column of HH, HHMM or HHMMSS, with or without leading zeros."""
    text = normalize_missing_values(times_of_day.unique()).drop_nulls()
    if text.is_empty() or not text.str.contains("^[0-9]{1,6}$").all():
        return None
    length = max(text.str.len_bytes().unique())
    return length + length % 2


def parse_time_columns(
    columns: Sequence[pl.Series], column_format: ColumnFormat, dataset: DatasetConfig
) -> pl.Series:
    """Return the event times given by a date, a time of day and optionally a time zone column."""
    dates, times_of_day = columns[:2]
    zones = normalize_missing_values(columns[2]) if len(columns) > 2 else None
    time_text = _format_times_of_day(times_of_day, column_format.width, dataset.time_format)
    raise_on_invalid(
        times_of_day.name, time_text.is_null(), "the time is missing: fill it in, or remove the row"
    )
    text = (_format_dates(dates, dataset) + " " + time_text).alias(dataset.time or dates.name)
    if zones is None:
        return parse_times(text, column_format, dataset, is_event_time=True)

    time_format = dataset.time_format and re.sub(r" *%[zZ]$", "", dataset.time_format)
    as_written = dataset.model_copy(update={"time_zone": "UTC", "time_format": time_format})
    local = parse_times(text, column_format, as_written, is_event_time=True)
    times = apply_zones(local.dt.replace_time_zone(None), zones, dataset.time_zone)
    problem = (
        "the time zone is unknown or ambiguous: write an offset such as +05:30, or an IANA name"
    )
    raise_on_invalid(zones.name, times.is_null() & local.is_not_null(), problem)
    return times


def _format_dates(dates: pl.Series, dataset: DatasetConfig) -> pl.Series:
    """Return a date column as text, without the midnight that exports append."""
    if dates.dtype in (pl.Date, pl.Datetime):
        return dates.dt.to_string("%Y-%m-%d")
    text = normalize_missing_values(dates).str.replace(
        r"[ T](?:0?0:00|12:00(?::00)? AM)[0:.]*Z?$", ""
    )
    if dataset.time_format:
        day_format = re.sub(r" +[^ ]*%[HIXT].*", "", dataset.time_format)
        width = len(EXAMPLE_TIME.strftime(day_format))
        return text.str.zfill(width) if dates.dtype.is_numeric() else text
    serials = text.cast(pl.Int64, strict=False)
    is_serial = serials.is_between(*SERIAL_RANGE).fill_null(False)
    days = EXCEL_EPOCH_DAYS + serials.set(~is_serial, None)
    return days.cast(pl.Int32).cast(pl.Date).cast(pl.String).zip_with(is_serial, text)


def _format_times_of_day(
    times_of_day: pl.Series, width: int | None, time_format: str | None
) -> pl.Series:
    """Return times of day as text. `width` is the digit count of HH, HHMM or HHMMSS."""
    if times_of_day.dtype == pl.Duration:
        times_of_day = times_of_day.dt.total_nanoseconds().cast(pl.Time, strict=False)
    if times_of_day.dtype in (pl.Time, pl.Datetime):
        return times_of_day.dt.to_string("%H:%M:%S%.f")
    text = normalize_missing_values(times_of_day).str.replace(rf"^{EXCEL_ZERO_DAY}[ T]", "")
    if width:
        text = text.str.zfill(width).zip_with(text.str.contains("^[0-9]+$"), text)
    if time_format or text.str.contains(":", literal=True).all():
        return text
    fractions = text.str.replace(",", ".").cast(pl.Float64, strict=False)
    # Excel's serial times are fractions of a day, and midnight is 0.
    is_fraction = text.str.contains(r"^0$|^0?[.,][0-9]+$|^[0-9.,]+[eE]-0?[1-9]$").fill_null(False)
    milliseconds = (fractions.set(~is_fraction, None) * 86_400_000).round().clip(0, 86_399_999)
    serial_times = (milliseconds.cast(pl.Int64) * 10**6).cast(pl.Time).dt.to_string("%T%.f")
    text = text.str.replace(r"^([0-9]{2})$", "${1}00")
    text = text.str.replace(r"^([0-9]{2})([0-9]{2})$", "${1}${2}00") if width else text
    text = text.str.replace(r"^([0-9]{2})([0-9]{2})([0-9]{2})$", "$1:$2:$3")
    return serial_times.zip_with(is_fraction, text)
