"""Velocity: an entity's event counts and amounts in time windows."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from fraud_core.features.catalog.entity import EVENT_TIME, MAX_AGE_DAYS, Entity, compute_days_since
from fraud_core.features.expression import Column, Expression, Key
from fraud_core.features.spec import Family, FeatureSpec
from fraud_core.features.units import format_window

COUNT_WINDOWS = ("1h", "1d", "7d", "30d")
AMOUNT_WINDOWS = ("1d", "7d", "30d")
DECLINE_WINDOWS = ("10m", "1d", "30d")
MAX_EVENT_COUNT = 30  # An unbounded count would be a proxy for time, and age the model.


def build_count_specs(entity: Entity) -> Iterator[FeatureSpec]:
    name = entity.name
    yield entity.create_spec(
        "event_count",
        "earlier rows",
        f"this {name} has {{}} earlier rows, counting up to {MAX_EVENT_COUNT}",
        entity.count_events().apply("minimum", MAX_EVENT_COUNT),
        family=Family.VELOCITY,
    )
    yield entity.create_spec(
        "time_since_last",
        "days since last row",
        f"this {name}'s last row was {{duration}} before",
        compute_days_since(entity.get_lagged_value(EVENT_TIME)),
        family=Family.VELOCITY,
    )
    yield from build_window_count_specs(entity, COUNT_WINDOWS)


def build_amount_specs(entity: Entity, column: str, amount: Expression) -> Iterator[FeatureSpec]:
    name = entity.name
    for window in AMOUNT_WINDOWS:
        yield entity.create_spec(
            f"{column}_sum_{window}",
            f"sum of {column} in {window}",
            f"this {name}'s {column} summed to {{money}} in the last {format_window(window)}",
            entity.sum_values(amount, window),
            column,
            family=Family.AMOUNT,
        )
        yield entity.create_spec(
            f"{column}_mean_{window}",
            f"mean {column} in {window}",
            f"this {name}'s mean {column} was {{money}} in the last {format_window(window)}",
            entity.average_values(amount, window),
            column,
            family=Family.AMOUNT,
        )
    yield entity.create_spec(
        f"{column}_over_mean_{window}",
        f"{column} over its {window} mean",
        f"{column} is {{}} times this {name}'s mean of the last {format_window(window)}",
        amount / entity.average_values(amount, window),
        column,
        family=Family.AMOUNT,
    )


def build_window_count_specs(entity: Entity, windows: Sequence[str]) -> Iterator[FeatureSpec]:
    for window in windows:
        yield entity.create_spec(
            f"count_{window}",
            f"rows in {window}",
            f"this {entity.name} had {{}} other rows in the last {format_window(window)}",
            entity.count_events(window),
            family=Family.VELOCITY,
        )


def build_age_specs(entity: Entity) -> Iterator[FeatureSpec]:
    yield entity.create_spec(
        "age",
        "days since first row",
        f"this {entity.name} has been seen for {{duration}}, counting up to {MAX_AGE_DAYS} days",
        entity.compute_age(),
        family=Family.AGE,
    )
    yield entity.create_spec(
        "time_since_third_last",
        "days since third last row",
        f"this {entity.name}'s last three rows were within {{duration}}",
        compute_days_since(entity.get_lagged_value(EVENT_TIME, 3)),
        family=Family.AGE,
    )


def build_recent_amount_specs(
    entity: Entity, column: str, amount: Expression
) -> Iterator[FeatureSpec]:
    name = entity.name
    same_amount = replace(entity, by=(*entity.by, Key(column)))
    for identifier, display_name, description, expression in (
        (
            "sum_1h",
            f"sum of {column} in 1h",
            f"this {name}'s {column} summed to {{money}} in the last hour",
            entity.sum_values(amount, "1h"),
        ),
        (
            "over_max_30d",
            f"{column} over its 30d maximum",
            f"{column} is {{}} times this {name}'s maximum of the last 30 days",
            amount / entity.find_maximum(amount, "30d"),
        ),
        (
            "over_last",
            f"{column} over the last",
            f"{column} is {{}} times that of this {name}'s last row",
            amount / entity.get_lagged_value(amount),
        ),
        (
            "repeat_count_30d",
            f"rows with the same {column} in 30d",
            f"this {name} had {{}} other rows with the same {column} in the last 30 days",
            same_amount.count_events("30d"),
        ),
    ):
        yield entity.create_spec(
            f"{column}_{identifier}", display_name, description, expression, column, Family.AMOUNT
        )


def build_decline_specs(entity: Entity, declined: str) -> Iterator[FeatureSpec]:
    """Only earlier events are read: an event's own outcome is not known when it is scored."""
    is_declined = Column(declined).apply("coalesce", 0)
    for window in DECLINE_WINDOWS:
        yield entity.create_spec(
            f"decline_count_{window}",
            f"declines in {window}",
            f"this {entity.name} had {{}} declines in the last {format_window(window)}",
            entity.count_events(window, where=is_declined),
            family=Family.DECLINE,
        )
    yield entity.create_spec(
        f"decline_rate_{window}",
        f"decline rate in {window}",
        f"{{%}} of this {entity.name}'s rows in the last {format_window(window)} were declined",
        entity.count_events(window, where=is_declined) / entity.count_events(window),
        family=Family.DECLINE,
    )
