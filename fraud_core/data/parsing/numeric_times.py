"""Times written as numbers: since 1970, as the digits of a date, or as Excel serial dates."""

from datetime import date

import polars as pl

from fraud_core.config.dataset import DatasetConfig
from fraud_core.config.times import MICROSECONDS
from fraud_core.data.parsing.text_times import UTC_TIME, convert_to_utc

EXCEL_EPOCH_DAYS = (date(1899, 12, 30) - date(1970, 1, 1)).days
SERIAL_RANGE = (32_874, 53_328)  # 1990 to 2045. Other numbers in an event time may be counters.
_SERIAL_RANGE_OF_DATES = (3_654, 73_051)  # 1910 to 2099, for columns such as a birth date.
_LAST_US = 253_402_300_799 * 10**6  # The end of the year 9999.
_PLAUSIBLE_SECONDS = (631_152_000, 4_102_444_800)  # 1990 to 2100.
# The ranges of all encodings are disjoint, so a number's magnitude alone decides its encoding.
_EPOCH_RANGES = {
    scale: (_PLAUSIBLE_SECONDS[0] * 1e6 / scale, _PLAUSIBLE_SECONDS[1] * 1e6 / scale)
    for scale in (1e6, 1e3, 1.0, 1e-3)  # Microseconds per unit of s, ms, us and ns.
}
_DIGIT_RANGES = {
    "%Y%m%d": (19_000_101, 21_000_101),
    "%Y%m%d%H%M%S": (19_000_101 * 10**6, 21_000_101 * 10**6),
}
_PLACEHOLDER_DAYS = (0, 10_101, 17_530_101, 18_991_230, 29_991_231, 99_991_231, 99_999_999)
_LAST_SERIAL_DATE = 2_958_465  # 9999-12-31.


def parse_numeric_times(
    numbers: pl.Series, dataset: DatasetConfig, is_event_time: bool, is_serial_date: bool = False
) -> pl.Series:
    """Return Float64 `numbers` as times in UTC, and null where no encoding applies."""
    if is_event_time and (unit := dataset.time_unit):
        if unit == "d" and is_serial_date:
            return _parse_serial_dates(numbers, dataset.time_zone)
        microseconds = numbers * MICROSECONDS[unit]
        return _from_microseconds(_mask_outside_range(microseconds, (-_LAST_US, _LAST_US)))

    times = pl.Series(numbers.name, dtype=UTC_TIME).clear(len(numbers))
    if not (extent := _get_extent(numbers)):
        return times

    def has_overlap(bounds: tuple[float, float]) -> bool:
        return extent[0] < bounds[1] and extent[1] >= bounds[0]

    for scale, bounds in _EPOCH_RANGES.items():
        if has_overlap(bounds):
            times = times.fill_null(
                _from_microseconds(_mask_outside_range(numbers, bounds) * scale)
            )
    for pattern, bounds in _DIGIT_RANGES.items():
        if has_overlap(bounds):
            digits = _mask_outside_range(numbers, bounds).cast(pl.Int64).cast(pl.String)
            local = digits.str.to_datetime(pattern, time_unit="us", strict=False)
            times = times.fill_null(convert_to_utc(local, dataset.time_zone))
    if has_overlap(bounds := SERIAL_RANGE if is_event_time else _SERIAL_RANGE_OF_DATES):
        serials = _mask_outside_range(numbers.set(is_placeholder_number(numbers), None), bounds)
        times = times.fill_null(_parse_serial_dates(serials, dataset.time_zone))
    return times


def is_numeric_time_column(numbers: pl.Series, dataset: DatasetConfig, is_named_date: bool) -> bool:
    """Return whether all numbers but placeholders are valid times in one encoding.

    Serial dates outside SERIAL_RANGE count only if `is_named_date`: a "time" may be a duration.
    """
    numbers = numbers.filter(~is_placeholder_number(numbers)).drop_nulls()
    if not (extent := _get_extent(numbers)):
        return False
    serial_range = _SERIAL_RANGE_OF_DATES if is_named_date else SERIAL_RANGE
    ranges = (*_EPOCH_RANGES.values(), *_DIGIT_RANGES.values(), serial_range)
    if not any(low <= extent[0] and extent[1] < high for low, high in ranges):
        return False
    return not parse_numeric_times(numbers, dataset, is_event_time=False).has_nulls()


def is_placeholder_number(numbers: pl.Series) -> pl.Series:
    """Return which numbers stand for no date, as 00000000 and 99991231 do."""
    days = [float(day) for day in _PLACEHOLDER_DAYS]
    with_times = [day * 10**6 + time_of_day for day in days for time_of_day in (0, 235_959) if day]
    return numbers.is_in([*days, *with_times, float(_LAST_SERIAL_DATE)]).fill_null(False)


def _parse_serial_dates(numbers: pl.Series, time_zone: str) -> pl.Series:
    # Excel keeps milliseconds. Further digits are the float's rounding error.
    milliseconds = (
        (_mask_outside_range(numbers, (0, 10**7)) + EXCEL_EPOCH_DAYS) * 86_400_000
    ).round()
    return convert_to_utc(milliseconds.cast(pl.Int64).cast(pl.Datetime("ms")), time_zone)


def _from_microseconds(microseconds: pl.Series) -> pl.Series:
    return microseconds.round().cast(pl.Int64).cast(UTC_TIME)


def _mask_outside_range(numbers: pl.Series, bounds: tuple[float, float]) -> pl.Series:
    extent = _get_extent(numbers)
    if not extent or (bounds[0] <= extent[0] and extent[1] < bounds[1]):
        return numbers
    is_outside = (numbers < float(bounds[0])) | (numbers >= float(bounds[1]))
    return numbers.set(is_outside.fill_null(False), None)


def _get_extent(numbers: pl.Series) -> tuple[float, float] | None:
    values = numbers.drop_nulls().to_numpy()
    return (float(values.min()), float(values.max())) if len(values) else None
