"""Label features: an entity's frauds, as they were known when each event arrived."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from fraud_core.features.catalog.entity import EVENT_TIME, Entity, compute_days_since
from fraud_core.features.expression import EVENT_KEY, Expression, Key
from fraud_core.features.spec import Family, FeatureSpec
from fraud_core.features.units import format_window

LABEL_WINDOWS = ("1d", "7d", "30d")


def build_label_specs(entity: Entity, delay_us: int) -> Iterator[FeatureSpec]:
    name, delay_us = entity.name, max(delay_us, 1)
    immature_count = entity.count_events(delay_us, source="label")
    for window in LABEL_WINDOWS:
        yield entity.create_spec(
            f"fraud_rate_{window}",
            f"fraud rate in {window}",
            f"{{%}} of this {name}'s labels from the last {format_window(window)} were fraud",
            entity.compute_fraud_rate(window, delay_us),
            family=Family.LABEL,
        )
    yield _create_fraud_count_spec(entity, window)

    rank = entity.aggregate(
        "fraud_run", "rank", EVENT_TIME, item=(Key(EVENT_KEY),), source="report"
    )
    mature_count = entity.count_events(source="label") - immature_count
    legitimate_count = (mature_count - rank).apply("maximum", 0)
    is_unbroken = legitimate_count.apply("equal", 0)
    yield entity.create_spec(
        "time_since_fraud",
        "days since last known fraud",
        f"this {name}'s last known fraud was {{duration}} before",
        compute_days_since(entity.get_lagged_value(EVENT_TIME, source="report")),
        family=Family.LABEL,
    )
    yield entity.create_spec(
        "legitimate_count_since_fraud",
        "clean rows since last known fraud",
        f"this {name} had {{}} legitimate rows since its last known fraud",
        legitimate_count,
        family=Family.LABEL,
    )
    yield entity.create_spec(
        "fraud_run_length",
        "frauds in a row",
        f"this {name}'s last {{}} known labels were all fraud",
        replace(rank, output="length").keep_where(is_unbroken, 0),
        family=Family.LABEL,
    )
    yield entity.create_spec(
        "fraud_run_age",
        "days since its run of frauds began",
        f"this {name}'s unbroken run of frauds began {{duration}} before",
        compute_days_since(replace(rank, output="first_value")).keep_where(is_unbroken),
        family=Family.LABEL,
    )


def build_fraud_amount_spec(entity: Entity, amount: Expression) -> FeatureSpec:
    return entity.create_spec(
        "last_fraud_amount",
        "amount of last known fraud",
        f"this {entity.name}'s last known fraud was for {{money}}",
        entity.get_lagged_value(amount, source="report"),
        family=Family.LABEL,
    )


def build_fraud_rate_specs(
    entity: Entity, windows: Sequence[str], delay_us: int
) -> Iterator[FeatureSpec]:
    for window in windows:
        period = f"in the last {format_window(window)}"
        yield _create_fraud_count_spec(entity, window)
        yield entity.create_spec(
            f"fraud_rate_{window}",
            f"fraud rate in {window}",
            f"this {entity.name} had a known fraud rate of {{%}} {period}",
            entity.compute_fraud_rate(window, delay_us),
            family=Family.LABEL,
        )


def _create_fraud_count_spec(entity: Entity, window: str) -> FeatureSpec:
    return entity.create_spec(
        f"fraud_count_{window}",
        f"frauds in {window}",
        f"this {entity.name} had {{}} frauds reported in the last {format_window(window)}",
        entity.count_events(window, source="report"),
        family=Family.LABEL,
    )
