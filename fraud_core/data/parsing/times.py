"""Columns of any dtype to timestamps in UTC."""

import re
from collections.abc import Callable
from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

import polars as pl

from fraud_core.config.dataset import DatasetConfig
from fraud_core.config.file_format import EXAMPLE_TIME
from fraud_core.config.times import Timestamp
from fraud_core.data.column_format import DEFAULT_FORMAT, MIXED, ColumnFormat, DateOrder
from fraud_core.data.column_names import quote_text
from fraud_core.data.parsing.numbers import to_numbers
from fraud_core.data.parsing.numeric_times import (
    SERIAL_RANGE,
    is_placeholder_number,
    parse_numeric_times,
)
from fraud_core.data.parsing.text_times import (
    convert_to_utc,
    describe_invalid_time,
    find_date_orders,
    parse_text_times,
    parse_uniform_times,
)
from fraud_core.data.parsing.values import (
    ParseError,
    cast_to_text,
    has_match,
    normalize_missing_values,
    normalize_text,
    raise_on_invalid,
)
from fraud_core.errors import InputError

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
# Databases write 0001-01-01, 1753-01-01, 1900-01-01, 2999-12-31 or 9999-12-31 for "no date".
_REAL_DATE_RANGE_US = tuple(
    (datetime(*day, tzinfo=UTC) - _EPOCH) // timedelta(microseconds=1)
    for day in ((1900, 1, 3), (2999, 12, 30))
)
_SHORT_DATE = r"^([0-9]{2})[./-][0-9]{2}[./-]([0-9]{2})\b"
_MIN_LAYOUT_EVIDENCE = 12  # Distinct values. Fewer may fit a layout by chance.


def to_epoch_us(timestamp: Timestamp, dataset: DatasetConfig) -> int:
    """Return an option such as `train_from` in microseconds since 1970, like the rows' times."""
    if not isinstance(timestamp, date):
        is_serial_date = SERIAL_RANGE[0] <= timestamp < SERIAL_RANGE[1]
        numbers = pl.Series([float(timestamp)])
        times = parse_numeric_times(numbers, dataset, True, is_serial_date)
        if times.has_nulls():
            raise InputError(
                f"{timestamp:g} is not a valid timestamp: write a date, or set `time_unit`"
            )
        return int(times.to_physical().item())
    if not isinstance(timestamp, datetime):
        timestamp = datetime(timestamp.year, timestamp.month, timestamp.day)
    if timestamp.tzinfo is None:
        timestamp = timestamp.replace(tzinfo=ZoneInfo(dataset.time_zone))
    return (timestamp - _EPOCH) // timedelta(microseconds=1)


def infer_time_format(
    values: pl.Series, dataset: DatasetConfig, order: DateOrder | None = None
) -> ColumnFormat:
    """Return the format of a whole column of times. `order` applies if it proves none itself."""
    orders = find_time_orders(values, dataset.time_format)
    proven = MIXED if len(orders) > 1 else next(iter(orders), order)
    return DEFAULT_FORMAT.replace(date_order=proven, decimal=dataset.decimal)


def to_times(values: pl.Series, dataset: DatasetConfig) -> pl.Series:
    """Parse a whole column of event times that has no saved format."""
    return parse_times(values, infer_time_format(values, dataset), dataset, is_event_time=True)


def parse_times(
    values: pl.Series,
    column_format: ColumnFormat,
    dataset: DatasetConfig,
    is_event_time: bool = False,
) -> pl.Series:
    """Return Datetime in UTC. Nulls and placeholder dates are null; other text is an error.

    `dataset.time_unit` applies to the event time only. `dataset.time_format` is tried first for
    the event time, and last for other dates.
    """
    if values.dtype == pl.Time and column_format.is_legacy:
        # Format 1 read a workbook's times of day as times on this date.
        values = ("1899-12-31 " + values.dt.to_string("%T%.f")).alias(values.name)
    if values.dtype in (pl.Date, pl.Datetime):
        times = convert_to_utc(values, dataset.time_zone)
    elif values.dtype.is_numeric() and not (is_event_time and dataset.time_format):
        times = _parse_numbers(values, column_format, dataset, is_event_time)
    else:
        text = cast_to_text(values)
        if values.dtype.is_numeric():  # 01022026 has lost its leading zero.
            text = text.str.zfill(len(EXAMPLE_TIME.strftime(dataset.time_format or "")))
        times = _parse_text(text, column_format, dataset, is_event_time)
    if column_format.is_legacy or times.null_count() == len(times):
        return times
    microseconds, (first, last) = times.to_physical(), _REAL_DATE_RANGE_US
    if first <= microseconds.min() and microseconds.max() < last:  # type: ignore[operator]
        return times
    return times.set(~microseconds.is_between(first, last, closed="left").fill_null(True), None)


def find_time_orders(values: pl.Series, time_format: str | None) -> set[str]:
    """Return the orders of day and month proven by values that `time_format` does not describe."""
    if values.dtype != pl.String:
        return set()
    return find_date_orders(
        values.filter(~_has_layout(values, time_format)) if time_format else values
    )


def validate_time_layout(values: pl.Series, dataset: DatasetConfig) -> None:
    """Refuse an event time that parses by default, but more plausibly has another layout."""
    if dataset.time_format or dataset.time_unit:
        return
    head = cast_to_text(values.head(1))
    if has_match(head, "^[0-9]{10}$"):
        text = cast_to_text(values.unique()).drop_nulls()
        for layout in ("%Y%m%d%H", "%y%m%d%H%M") if len(text) > _MIN_LAYOUT_EVIDENCE else ():
            if all(
                parse_with_format(part, layout, "UTC").count() == len(part)
                for part in (text.head(_MIN_LAYOUT_EVIDENCE), text)
            ):
                raise InputError(
                    f"Column {quote_text(values.name)} may hold seconds since 1970 or the digits "
                    f'of a date: set `time_unit` to s, or `time_format` to "{layout}"'
                )
    elif has_match(head, _SHORT_DATE) and not dataset.date_order:
        fields = cast_to_text(values).str.extract_groups(_SHORT_DATE).struct.unnest()
        first_count, last_count = (field.n_unique() for field in fields)
        if last_count > max(first_count, _MIN_LAYOUT_EVIDENCE):
            raise InputError(
                f"The dates in {quote_text(values.name)} may start with a two-digit year: set "
                "`time_format` (%y is the year), or `date_order` if they end with the year"
            )


def has_serial_dates(values: pl.Series) -> bool:
    """Return whether a column's numbers are all Excel serial dates of recent years."""
    if not (values.dtype.is_numeric() or values.dtype == pl.String):
        return False
    numbers = values.str.replace(",", ".") if values.dtype == pl.String else values
    numbers = numbers.cast(pl.Float64, strict=False).drop_nulls()
    return len(numbers) > 0 and numbers.is_between(*SERIAL_RANGE, closed="left").all()


def is_placeholder_text(text: pl.Series) -> pl.Series:
    """Return which values are no valid date and stand for none, such as 0000-00-00."""
    numbers = text.cast(pl.Float64, strict=False)
    return text.str.contains(r"^0[0 :./T-]*$") | is_placeholder_number(numbers)


def parse_with_format(text: pl.Series, time_format: str, time_zone: str) -> pl.Series:
    """Return times in UTC, and null where `time_format` does not match."""
    # Not Polars: its %f counts nanoseconds, where Python's is a decimal fraction.
    import pandas as pd

    has_zone = bool(re.search("%[zZ]", time_format))
    values = text.str.strip_chars().replace(["now", "today"], None).to_numpy()
    parsed = pd.to_datetime(values, format=time_format, errors="coerce", utc=True)
    times = pl.Series(text.name, parsed.tz_localize(None).as_unit("us").to_numpy())
    return convert_to_utc(times, "UTC" if has_zone else time_zone)


def _parse_text(
    text: pl.Series, column_format: ColumnFormat, dataset: DatasetConfig, is_event_time: bool
) -> pl.Series:
    """Give each value the value from the first parser that can read it."""
    zone, time_format = dataset.time_zone, dataset.time_format
    order = dataset.date_order or column_format.date_order
    is_format_first = bool(time_format and is_event_time)
    if time_format and is_format_first:
        times = parse_with_format(text, time_format, zone)
    elif not time_format and (numbers := _cast_plain_numbers(text, column_format)) is not None:
        return _parse_numbers(numbers, column_format, dataset, is_event_time)
    else:
        times = parse_uniform_times(text, zone, order)
    if times.null_count() == text.null_count():
        return times

    indices = (times.is_null() & text.is_not_null()).arg_true()
    pending = pl.DataFrame({"index": indices, "text": text.gather(indices).str.strip_chars()})
    pending = pending.filter(normalize_missing_values(pending["text"]).is_not_null())
    if not (is_event_time and dataset.time_unit):
        pending = pending.filter(~is_placeholder_text(pending["text"]))

    def raise_on_first(rows: pl.DataFrame, describe: Callable[[str], str]) -> None:
        if len(rows):
            raise ParseError(text.name, rows["index"][0], describe(rows["text"][0]))

    def parse_pending(parse: Callable[[pl.Series], pl.Series]) -> None:
        nonlocal times, pending
        if len(pending):
            try:
                parsed = parse(pending["text"].alias(text.name))
            except ParseError as error:
                raise ParseError(
                    text.name, pending["index"][error.row_index], error.problem
                ) from None
            times = times.scatter(pending["index"], parsed)
            pending = pending.filter(parsed.is_null())

    def parse_numeric_values(values: pl.Series) -> pl.Series:
        is_number = values.str.contains(r"^[-+]?[0-9][0-9.,' ]*(?:[eE][-+]?[0-9]+)?$")
        numbers, _ = to_numbers(values.set(~is_number, None), column_format)
        return _parse_numbers(numbers, column_format, dataset, is_event_time)

    if is_format_first:
        # Another layout is a file saved another way. The same layout must not be reinterpreted.
        mismatches = pending.filter(_has_layout(pending["text"], time_format or ""))
        raise_on_first(mismatches, lambda _: "this does not match `time_format`: correct either")
    parse_pending(lambda values: parse_uniform_times(values, zone, order))
    parse_pending(parse_numeric_values)
    parse_pending(
        lambda values: parse_text_times(
            normalize_text(values), zone, order, bool(dataset.date_order)
        )
    )
    if time_format and not is_format_first:
        parse_pending(lambda values: parse_with_format(values, time_format, zone))
    raise_on_first(pending, lambda value: describe_invalid_time(value, order))
    return times


def _cast_plain_numbers(text: pl.Series, column_format: ColumnFormat) -> pl.Series | None:
    if column_format.decimal in (",", MIXED) or has_match(text.head(1), "[^0-9.]"):
        return None
    numbers = text.cast(pl.Float64, strict=False)
    return numbers if numbers.null_count() == text.null_count() else None


def _parse_numbers(
    values: pl.Series, column_format: ColumnFormat, dataset: DatasetConfig, is_event_time: bool
) -> pl.Series:
    numbers, _ = to_numbers(values)
    times = parse_numeric_times(numbers, dataset, is_event_time, column_format.is_serial_date)
    if times.null_count() == numbers.null_count():
        return times
    is_invalid = times.is_null() & numbers.is_not_null()
    if is_event_time and dataset.time_unit:
        raise_on_invalid(
            values.name, is_invalid, "the time exceeds the year 9999: check `time_unit`"
        )
    fix = ", or set `time_unit` to d, h, m, s, ms or us, or `time_format`" * is_event_time
    problem = f"the number is neither a Unix time nor an Excel date: write it as a date{fix}"
    raise_on_invalid(values.name, is_invalid & ~is_placeholder_number(numbers), problem)
    return times


def _has_layout(text: pl.Series, time_format: str) -> pl.Series:
    """Return which values have the digits, letters and separators that `time_format` writes."""
    tokens = re.findall(r"[0-9]+|[A-Za-z]+|\s+|.", EXAMPLE_TIME.strftime(time_format))

    def build_token_pattern(token: str) -> str:
        if token.isdecimal():
            return "[0-9]{4}" if len(token) == 4 else f"[0-9]{{1,{len(token)}}}"
        return "[A-Za-z]+" if token.isalpha() else " +" if token.isspace() else re.escape(token)

    return text.str.contains(rf"^\s*{''.join(map(build_token_pattern, tokens))}\s*$")
