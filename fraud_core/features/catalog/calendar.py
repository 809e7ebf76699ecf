"""Features of the event's local time."""

from fraud_core.config.times import MICROSECONDS
from fraud_core.features.expression import LOCAL_TIME, Column, Expression
from fraud_core.features.spec import Family, FeatureSpec


def _count_periods(unit: str) -> Expression:
    return (Column(LOCAL_TIME) / MICROSECONDS[unit]).apply("floor")


HOUR = FeatureSpec(
    id="time__hour",
    name="time: hour",
    expression=_count_periods("h").apply("modulo", 24),
    description="the hour of the day is {}",
    family=Family.CALENDAR,
)
WEEKDAY = FeatureSpec(
    id="time__weekday",
    name="time: weekday",
    expression=(_count_periods("d") + 3).apply("modulo", 7) + 1,  # 1970-01-01 was a Thursday.
    description="it is day {} of the week, from Monday",
    family=Family.CALENDAR,
)
