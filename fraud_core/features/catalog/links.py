"""Links between two entities: distinct counts, the history of a pair, and fraud two hops away."""

from collections.abc import Iterator

from fraud_core.features.catalog.entity import MAX_AGE_DAYS, Entity
from fraud_core.features.spec import Family, FeatureSpec
from fraud_core.features.units import format_window

DISTINCT_WINDOWS = ("1h", "1d", "30d")
TWO_HOP_WINDOW = "30d"
MAX_HUB_ACCOUNTS = 25  # A device or address with more accounts is public, and links none of them.


def build_distinct_specs(entity: Entity, other: Entity) -> Iterator[FeatureSpec]:
    for window in DISTINCT_WINDOWS:
        yield entity.create_spec(
            f"distinct_{other.name}_{window}",
            f"distinct {other.name} in {window}",
            f"this {entity.name} had {{}} different {other.name} values in the last "
            + format_window(window),
            entity.count_distinct(other.by[0], window),
            family=Family.LINK,
        )


def build_pair_specs(entity: Entity, other: Entity) -> Iterator[FeatureSpec]:
    pair = Entity(f"{entity.name} and {other.name}", (*entity.by, *other.by))
    yield pair.create_spec(
        "age",
        "days since first row",
        f"this {entity.name} has used this {other.name} for {{duration}}, counting up to "
        f"{MAX_AGE_DAYS} days",
        pair.compute_age(),
        family=Family.LINK,
    )
    yield pair.create_spec(
        "count_1d",
        "rows in 1d",
        f"this {entity.name} had {{}} other rows with this {other.name} in the last day",
        pair.count_events("1d"),
        family=Family.LINK,
    )


def build_two_hop_specs(account: Entity, hub: Entity) -> Iterator[FeatureSpec]:
    """An event passes on the frauds that were known at its time, from one entity to the other."""
    window, words = TWO_HOP_WINDOW, format_window(TWO_HOP_WINDOW)
    is_private = MAX_HUB_ACCOUNTS + 1 - hub.count_distinct(account.by[0], window) > 0
    account_frauds, hub_frauds = (e.count_events(window, source="report") for e in (account, hub))
    yield hub.create_spec(
        f"{account.name}_with_fraud_{window}",
        f"distinct {account.name} with known fraud in {window}",
        f"{{}} {account.name} values with a known fraud used this {hub.name} in the last {words}",
        hub.count_distinct(account.by[0], window, where=account_frauds).keep_where(is_private, 0),
        family=Family.TWO_HOP,
    )
    yield account.create_spec(
        f"{hub.name}_with_fraud_{window}",
        f"distinct {hub.name} with known fraud in {window}",
        f"this {account.name} used {{}} {hub.name} values with a known fraud in the last {words}",
        account.count_distinct(hub.by[0], window, where=hub_frauds * is_private),
        family=Family.TWO_HOP,
    )
