"""Dates and times of day in text, with day and month in either order and in any time zone."""

import calendar
import re
from datetime import date, timedelta
from zoneinfo import ZoneInfo

import polars as pl

from fraud_core.data.column_format import MIXED
from fraud_core.data.parsing.values import cast_to_text, has_match

UTC_TIME = pl.Datetime("us", "UTC")
EXCEL_ZERO_DAY = "(?:1899-12-3[01]|1900-01-01)"  # The date that readers give a time of day.
_DATE_ORDERS = ("dmy", "mdy")
_YEAR_1000_US = (date(1000, 1, 1) - date(1970, 1, 1)) // timedelta(microseconds=1)
_LAST_SHORT_YEAR = 45  # 45 is 2045 and 46 is 1946: birth dates are commoner than far futures.
_ISO_FORMATS = {
    r"\d{4}-\d\d-\d\d": "%Y-%m-%d",
    r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d": "%Y-%m-%d %H:%M:%S",
    r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d": "%Y-%m-%dT%H:%M:%S",
    r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d+": "%Y-%m-%d %H:%M:%S%.f",
    r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d+": "%Y-%m-%dT%H:%M:%S%.f",
    r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:?\d\d)": "%Y-%m-%d %H:%M:%S%.f%#z",
    r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:?\d\d)": "%Y-%m-%dT%H:%M:%S%.f%#z",
}
_TIME_OF_DAY = (
    r"(?P<hour>[0-9]{1,2}):(?P<minute>[0-5][0-9])(?::(?P<second>(?:[0-5][0-9]|60)(?:[.,][0-9]+)?))?"
    r" *(?:(?P<half>[ap])\.?m\b\.?)? *"
)
_PARTS = rf"(?i)^(?P<day>.{{6,40}}?)(?:(?:T|:|,? +(?:at +)?){_TIME_OF_DAY}(?P<zone>.*))?$"
_HOUR = pl.col("hour").cast(pl.Int64)
_IS_AFTERNOON = pl.col("half").str.to_lowercase() == "p"
_SECONDS_OF_DAY = (
    pl.coalesce(_HOUR % 12 + 12 * _IS_AFTERNOON, pl.when(_HOUR <= 24).then(_HOUR)) * 3600
    + pl.col("minute").cast(pl.Int64) * 60
    + pl.col("second").str.head(9).str.replace(",", ".").cast(pl.Float64).fill_null(0)
)
_MONTHS = (
    *("january", "february", "march", "april", "may", "june", "july", "august"),
    *("september", "october", "november", "december"),
)
# IST and the like are left out: they name several zones.
_ZONE_HOURS = {
    **{"Z": 0, "UTC": 0, "GMT": 0, "WET": 0, "WEST": 1, "BST": 1, "CET": 1, "CEST": 2, "EET": 2},
    **{"EEST": 3, "MSK": 3, "SGT": 8, "HKT": 8, "JST": 9, "KST": 9, "AEST": 10, "AEDT": 11},
    **{"EST": -5, "EDT": -4, "CST": -6, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7},
}


def parse_uniform_times(text: pl.Series, time_zone: str, order: str | None = None) -> pl.Series:
    """Parse the values in the first value's layout, and return null for the others.

    The layout must be ISO or, given `order`, like 31/01/2026 14:30. The values equal those of
    `parse_text_times`, which is many times slower.
    """
    first = (text.drop_nulls() if text.has_nulls() else text).first()
    if not (pattern := _find_layout(str(first), order)):
        return pl.Series(text.name, dtype=UTC_TIME).clear(len(text))
    times = text.str.to_datetime(pattern, time_unit="us", strict=False)
    microseconds = times.to_physical()
    if (microseconds.min() or 0) < _YEAR_1000_US:  # type: ignore[operator]
        # %Y has read 26 as the year 26.
        times = times.set((microseconds < _YEAR_1000_US).fill_null(False), None)
    return convert_to_utc(times, time_zone)


def parse_text_times(
    text: pl.Series, time_zone: str, order: str | None, is_order_required: bool = False
) -> pl.Series:
    """Return times in UTC, and null for a value that is not a date or is ambiguous under `order`.

    A date that only the other order can read, such as 03/25/2026, is read in that order unless
    `is_order_required`.
    """
    parts = _split_parts(text)
    days = parts["day"].drop_nulls().unique().to_list()
    dates = [
        _parse_day(day, order) if order and is_order_required else _resolve_day(day, order)
        for day in days
    ]
    seconds = pl.when(_HOUR.is_null()).then(0).otherwise(_SECONDS_OF_DAY)
    midnight = pl.col("day").replace_strict(
        pl.Series(days, dtype=pl.String), pl.Series(dates, dtype=pl.Date), default=None
    )
    local_time = midnight.cast(pl.Datetime("us")) + pl.duration(
        microseconds=(seconds * 1e6).round()
    )
    return apply_zones(
        parts.select(local_time.alias(text.name)).to_series(), parts["zone"], time_zone
    )


def describe_invalid_time(value: str, order: str | None) -> str:
    """Return why `parse_text_times` gives null for a value, and the fix."""
    parts = _split_parts(pl.Series([value])).row(0, named=True)
    readings = {_parse_day(parts["day"] or "", option) for option in _DATE_ORDERS}
    if len(readings) == 2 and None in readings and order in _DATE_ORDERS:
        if _parse_day(parts["day"], str(order)) is None:
            return f'the date is invalid with `date_order` = "{order}": correct either'
    elif len(readings) == 2 and _resolve_day(parts["day"], order) is None:
        return 'the order of day and month is ambiguous: set `date_order` to "dmy" or "mdy"'
    if readings != {None} and parts["zone"]:
        return (
            "the time zone after the time is unknown or ambiguous: write an offset such as "
            "+05:30, or set `time_format`"
        )
    if parse_hours_of_day(pl.Series([value])).count():
        return (
            'this is a time of day with no date: name both columns, as in time = ["Date", "Time"]'
        )
    return "cannot parse the date: write it like 2026-01-31 14:30, or set `time_format`"


def is_time_text(text: pl.Series) -> pl.Series:
    """Return whether each value is a written date under either order of day and month."""
    parts = _split_parts(text)
    days = parts["day"].drop_nulls().unique()
    valid = [day for day in days if _parse_day(day, "dmy") or _parse_day(day, "mdy")]
    is_remark = parts["zone"].str.contains(r"^[^\s+-]+\s+\p{L}|^\p{Ll}{2}|^:").fill_null(False)
    return (parts["day"].is_in(valid) & ~is_remark).fill_null(False)


def parse_hours_of_day(values: pl.Series) -> pl.Series:
    """Return times of day such as 14:30 or 2:30 PM in hours, and null for anything else."""
    pattern = rf"(?i)^\s*(?:{EXCEL_ZERO_DAY}[ T])?{_TIME_OF_DAY}$"
    parts = cast_to_text(values).str.extract_groups(pattern).struct.unnest()
    return parts.select((_SECONDS_OF_DAY / 3600).alias(values.name)).to_series()


def find_date_orders(text: pl.Series) -> set[str]:
    """Return each order of day and month that some value proves, by being invalid in the other."""
    if not has_match(text, r"^\W*(?:[A-Za-z]+\W+)?[0-9]{1,2}\W"):
        return set()
    dates = text.str.replace(r"[ T]+[0-9]+:.*", "").str.strip_chars().unique()
    orders: set[str] = set()
    for day in _split_parts(dates)["day"].drop_nulls().unique():
        valid = [order for order in _DATE_ORDERS if _parse_day(day, order)]
        orders.update(valid if len(valid) == 1 else ())
    return orders


def apply_zones(local: pl.Series, zones: pl.Series, default_zone: str) -> pl.Series:
    """Return naive times in UTC, each from its own zone. An unknown zone gives null."""
    times = convert_to_utc(local, default_zone)
    for zone in filter(None, zones.unique().to_list()):
        indices = (zones == zone).arg_true()
        times = times.scatter(indices, _convert_from_zone(local.gather(indices), zone))
    return times


def convert_to_utc(times: pl.Series, zone: str) -> pl.Series:
    """Return times in UTC, taking those that state no zone to be in `zone`."""
    if zone == "UTC" or getattr(times.dtype, "time_zone", None):
        return times.cast(UTC_TIME)

    def set_zone(local: pl.Series) -> pl.Series:
        return local.dt.replace_time_zone(zone, ambiguous="earliest", non_existent="null")

    local = times.cast(pl.Datetime("us"))
    # A local time inside a daylight saving gap is moved one hour forward.
    return set_zone(local).fill_null(set_zone(local + timedelta(hours=1))).cast(UTC_TIME)


def _find_layout(value: str, order: str | None) -> str | None:
    match = re.fullmatch(r"\d\d([./-])\d\d\1\d{4}( \d\d:\d\d)?(:\d\d)?", value)
    if match and order in _DATE_ORDERS:
        day = match[1].join(("%d", "%m", "%Y") if order == "dmy" else ("%m", "%d", "%Y"))
        return day + " %H:%M" * bool(match[2]) + ":%S" * bool(match[2] and match[3])
    return next((iso for regex, iso in _ISO_FORMATS.items() if re.fullmatch(regex, value)), None)


def _split_parts(text: pl.Series) -> pl.DataFrame:
    normalized = (
        text.str.replace_all(r"\s+", " ")
        .str.replace(r"^(\S{8,} [0-9]{1,2})\.([0-9]{2})\.([0-9]{2})", "$1:$2:$3")  # Oracle
        .str.replace(r"^([0-9]{8})T([0-9]{2})([0-9]{2})([0-9]{2})", "$1 $2:$3:$4")
        .str.replace(r"^(.*) ([0-9]{2}:[0-9:]{5}(?: [A-Z]+)?) ([0-9]{4})$", "$1 $3 $2")  # ctime
    )
    return normalized.str.extract_groups(_PARTS).struct.unnest()


def _resolve_day(text: str, order: str | None) -> date | None:
    day_first, month_first = _parse_day(text, "dmy"), _parse_day(text, "mdy")
    if not (day_first and month_first) or day_first == month_first:
        return day_first or month_first
    if order == MIXED or (order is None and "." not in text):
        return None
    return month_first if order == "mdy" else day_first


def _parse_day(text: str, order: str) -> date | None:
    """Return a date written with numbers or an English month's name, or None."""
    text = re.sub(
        r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? |(?<=\d)(st|nd|rd|th)\b", "", text.lower()
    )
    fields = re.findall(r"[0-9]+|[^\W\d_]+", re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3", text))
    words = [field for field in fields if not field.isdecimal()]
    if len(fields) != 3 or len(words) > 1 or re.search(r"[^\w ,./-]", text):
        return None
    if words:
        months = [n for n, name in enumerate(_MONTHS, 1) if name.startswith(words[0])]
        if len(words[0]) < 3 or not months:
            return None
        day, year = (field for field in fields if field.isdecimal())
        day, year = (year, day) if len(day) == 4 else (day, year)
        month = str(months[0])
    elif len(fields[0]) == 4:
        year, month, day = fields
    else:
        day, month, year = fields if order == "dmy" else (fields[1], fields[0], fields[2])
    if len(year) not in (2, 4) or len(day) > 2 or len(month) > 2:
        return None
    century = 0 if len(year) == 4 else 2000 if int(year) <= _LAST_SHORT_YEAR else 1900
    y, m, d = int(year) + century, int(month), int(day)
    return date(y, m, d) if y and 1 <= m <= 12 and 1 <= d <= calendar.monthrange(y, m)[1] else None


def _convert_from_zone(local: pl.Series, zone: str) -> pl.Series | None:
    if offset := re.match(r"(?i)(?:UTC|GMT)? ?([+-])(\d{1,2}):?(\d\d)?(?!\d)", zone):
        hours = float(f"{offset[1]}1") * (int(offset[2]) + int(offset[3] or 0) / 60)
    elif zone.upper() in _ZONE_HOURS:
        hours = _ZONE_HOURS[zone.upper()]
    else:
        try:
            return convert_to_utc(local, ZoneInfo(zone.strip("[]()")).key)
        except (KeyError, ValueError, OSError):
            return None
    return (local - timedelta(hours=hours)).cast(UTC_TIME)
