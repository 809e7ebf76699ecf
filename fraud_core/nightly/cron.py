"""The cron expressions that Prefect, which starts runs, and `status` interpret identically.

Prefect uses its own copy of croniter, and the library may not import Prefect. So expressions are
evaluated with cronsim, and the syntax on which the two disagree is refused.
"""

import re
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

from fraud_core.errors import InputError

_MAX_CLOCK_CHANGE = timedelta(hours=2)
_NUMBERS = {
    name: str(number)
    for names, first in (
        ("SUN MON TUE WED THU FRI SAT", 0),
        ("JAN FEB MAR APR MAY JUN JUL AUG SEP OCT NOV DEC", 1),
    )
    for number, name in enumerate(names.split(), first)
}
_TERM = re.compile(r"(?:\*|(?P<low>\d+)(?:-(?P<high>\d+))?)(?P<step>/\d+)?")
_FIELD_MAXIMA = (59, 23, 31, 12, 6)
_DAY_FIELD, _WEEKDAY_FIELD = 2, 4


def get_due_times(schedule: str, time_zone: str, after: datetime) -> tuple[datetime, datetime]:
    """Return the next two times of `schedule`, in `time_zone`, or raise `InputError`."""
    zone = ZoneInfo(time_zone)
    # As in Prefect, a repeated wall-clock time runs once, and a skipped one runs an hour later.
    start = after.astimezone(zone).replace(tzinfo=None) - _MAX_CLOCK_CHANGE
    due_times: set[datetime] = set()
    try:
        wall_times = CronSim(schedule, start)
        while len(due_times) < 2:
            if (due := next(wall_times).replace(tzinfo=zone).astimezone(UTC)) > after:
                due_times.add(due)
    except (CronSimError, StopIteration) as error:
        raise InputError(
            f'{schedule!r} is no cron line: write `schedule` like "0 2 * * *"'
        ) from error
    if ambiguity := _find_ambiguity(schedule):
        raise InputError(f"Schedulers interpret `schedule` {schedule!r} differently: {ambiguity}")
    first, second = sorted(due_times)
    return first.astimezone(zone), second.astimezone(zone)


def _find_ambiguity(schedule: str) -> str | None:
    """Return how to rewrite an expression that cronsim accepts and Prefect reads differently."""
    fields = re.sub("[A-Z]{3}", lambda name: _NUMBERS[name[0]], schedule.upper()).split()
    if len(fields) != len(_FIELD_MAXIMA):
        return 'write five fields (minute, hour, day, month, weekday), like "0 2 * * *"'
    day, weekday = fields[_DAY_FIELD], fields[_WEEKDAY_FIELD]
    if "*" not in (day, weekday) and re.search("[*#]", day + weekday):
        return "write * for the day or for the weekday, or list the values of both"
    for index, field in enumerate(fields):
        if re.fullmatch(r"L|[0-6]#\d", field):  # The last day, or the nth weekday, of a month.
            continue
        for term in field.split(","):
            if not _is_portable_term(term, index):
                return f"replace {term} with a list of numbers"
    return None


def _is_portable_term(term: str, field_index: int) -> bool:
    if not (match := _TERM.fullmatch(term)):
        return False
    if match["low"] is None or not (match["high"] or match["step"]):
        return True
    # Prefect expands a range with equal bounds, such as 2-2, to the whole field.
    low, high = int(match["low"]), int(match["high"] or _FIELD_MAXIMA[field_index])
    if field_index != _WEEKDAY_FIELD:
        return low < high
    # Sunday is 0 and 7 to cronsim, and only 0 to Prefect, so steps that reach 7 differ.
    return low < high and not (match["step"] and (match["high"] is None or high == 7))
