"""Building the aggregates and specs of one entity column."""

import re
from dataclasses import dataclass, replace
from typing import Any

from fraud_core.config.times import MICROSECONDS, parse_duration_us
from fraud_core.data.column_types import TIME
from fraud_core.features.expression import (
    NO_WINDOW,
    ONE,
    Aggregate,
    Column,
    Expression,
    Key,
    Operand,
)
from fraud_core.features.spec import Family, FeatureSpec

EVENT_TIME = Column(TIME)
MAX_AGE_DAYS = 30  # An unbounded age grows with the history, and so can be a proxy for time.


@dataclass(frozen=True)
class Entity:
    """The earlier events that share this event's values of `by`."""

    name: str
    by: tuple[Key, ...]

    @classmethod
    def from_column(cls, column: str) -> "Entity":
        return cls(column, (Key(column),))

    def split_by_currency(self, currency: str | None) -> "Entity":
        """Return the entity with one history for each currency, for aggregates of amounts."""
        return replace(self, by=(*self.by, Key(currency, "folded"))) if currency else self

    def aggregate(
        self, aggregator: str, output: str, value: Expression = ONE, **options: Any
    ) -> Aggregate:
        return Aggregate(aggregator, output, self.by, value, **options)

    def count_events(
        self, window: str | int | None = None, value: Expression = ONE, **options: Any
    ) -> Expression:
        """Count events with a non-null `value`. An integer `window` is in microseconds."""
        return self._build_total("count", value, window, options)

    def sum_values(
        self, value: Expression, window: str | None = None, **options: Any
    ) -> Expression:
        return self._build_total("sum", value, window, options)

    def average_values(
        self, value: Expression, window: str | None = None, **options: Any
    ) -> Expression:
        total = self.sum_values(value, window, **options)
        return total / self.count_events(window, value, **options)

    def average_recent_values(self, value: Expression, half_life: int) -> Expression:
        """Return the mean in which an event's weight halves every `half_life` events."""
        total = self.aggregate("decay", "sum", value, parameter=0.5 ** (1 / half_life))
        return total / replace(total, output="count")

    def get_lagged_value(self, value: Expression, lag: int = 1, **options: Any) -> Expression:
        return self.aggregate("lag", f"lag_{lag}", value, **options)

    def count_distinct(self, item: Key, window: str | None = None, **options: Any) -> Expression:
        if window is None:
            return self.aggregate("value_count", "distinct_count", item=(item,), **options)
        length = float(parse_duration_us(window))
        return self.aggregate("distinct", "count", item=(item,), parameter=length, **options)

    def find_maximum(self, value: Expression, window: str | None, **options: Any) -> Expression:
        length = float(parse_duration_us(window)) if window else NO_WINDOW
        return self.aggregate("maximum", "maximum", value, parameter=length, **options)

    def compute_age(self) -> Expression:
        """Return the days since the first event, which are 0 for that event."""
        first_time = self.get_lagged_value(EVENT_TIME, where=self.count_events().apply("equal", 0))
        return compute_days_since(first_time).apply("minimum", MAX_AGE_DAYS).apply("coalesce", 0)

    def compute_fraud_rate(self, window: str, delay_us: int, **options: Any) -> Expression:
        """A fraud counts from its report on, and any labelled event is mature after `delay_us`.

        Mature events include frauds that are reported later still. They looked legitimate at the
        time, so omitting them would leak their label.
        """
        delay_us = max(delay_us, 1)
        fraud_count = self.count_events(window, source="report", **options)
        labelled_count, immature_count = (
            self.count_events(length, source="label", **options)
            for length in (delay_us + parse_duration_us(window), delay_us)
        )
        return fraud_count / (labelled_count - immature_count).apply("maximum", fraud_count)

    def create_spec(
        self,
        identifier: str,
        name: str,
        description: str,
        expression: Expression,
        subject: str | None = None,
        family: Family = Family.CUSTOM,
    ) -> FeatureSpec:
        return FeatureSpec(
            id=f"{to_slug(self.name)}__{to_slug(identifier)}",
            name=f"{self.name}: {name}",
            expression=expression,
            description=description,
            subject=subject,
            family=family,
        )

    def _build_total(
        self, output: str, value: Expression, window: str | int | None, options: dict[str, Any]
    ) -> Expression:
        if window is None:
            return self.aggregate("decay", output, value, parameter=1.0, **options)
        length = parse_duration_us(window) if isinstance(window, str) else window
        return self.aggregate("window", output, value, parameter=float(length), **options)


def compute_days_since(time: Operand) -> Expression:
    """Return the days from `time` to the event. A late event gets 0, never a negative age."""
    return (EVENT_TIME - time).apply("maximum", 0) / MICROSECONDS["d"]


def to_slug(text: str) -> str:
    return re.sub(r"\W+", "_", text).strip("_").lower()
