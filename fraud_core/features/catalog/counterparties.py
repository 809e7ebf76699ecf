"""Features of two entity columns that share one set of accounts, such as sender and payee."""

from collections.abc import Iterator, Sequence

from fraud_core.features.catalog.entity import EVENT_TIME, Entity, compute_days_since
from fraud_core.features.expression import Expression, Key
from fraud_core.features.spec import Family, FeatureSpec
from fraud_core.features.units import format_window

SHORT_WINDOWS = ("1h", "1d")


def build_counterparty_specs(
    party: Entity,
    other: Entity,
    amount: Expression | None,
    currency: str | None,
    label_delay_us: int | None,
    long_windows: Sequence[str],
) -> Iterator[FeatureSpec]:
    """Yield the history that this event's `party` has in the role of `other`."""
    role, lookup = f"as {other.name}", party.by
    paying, receiving = party.split_by_currency(currency), other.split_by_currency(currency)

    def create_spec(name: str, description: str, expression: Expression) -> FeatureSpec:
        description = f"this {party.name} {description}"
        return party.create_spec(name, name, description, expression, family=Family.COUNTERPARTY)

    yield create_spec(
        f"days since last row {role}",
        f"was last seen {role} {{duration}} before",
        compute_days_since(other.get_lagged_value(EVENT_TIME, lookup=lookup)),
    )
    for window in (*SHORT_WINDOWS, *long_windows):
        suffix, period = f"in {window}", f"in the last {format_window(window)}"
        count = other.count_events(window, lookup=lookup)
        yield create_spec(f"rows {role} {suffix}", f"had {{}} rows {role} {period}", count)
        if window in ("1d", "30d"):
            yield create_spec(
                f"distinct counterparties {role} {suffix}",
                f"had {{}} different counterparties {role} {period}",
                other.count_distinct(party.by[0], window, lookup=lookup),
            )
        if window in long_windows:
            yield create_spec(
                f"fraction of rows {role} {suffix}",
                f"had {{%}} of its rows {role} {period}",
                count / (count + party.count_events(window)),
            )
        if amount is not None:
            total = receiving.sum_values(amount, window, lookup=paying.by)
            yield create_spec(f"amount {role} {suffix}", f"moved {{money}} {role} {period}", total)
            yield create_spec(
                f"amount {role} over amount as {party.name} {suffix}",
                f"moved {{}} times as much {role} as it did as {party.name} {period}",
                total / (paying.sum_values(amount, window) + amount),
            )
        if label_delay_us is not None and window in long_windows:
            yield create_spec(
                f"frauds {role} {suffix}",
                f"had {{}} frauds reported {role} {period}",
                other.count_events(window, source="report", lookup=lookup),
            )
            yield create_spec(
                f"fraud rate {role} {suffix}",
                f"had a known fraud rate of {{%}} {role} {period}",
                other.compute_fraud_rate(window, label_delay_us, lookup=lookup),
            )
    if amount is not None:
        yield create_spec(
            f"amount over last amount {role}",
            f"now moves {{}} times its last amount {role}",
            amount / receiving.get_lagged_value(amount, lookup=paying.by),
        )
    if label_delay_us is not None:
        yield create_spec(
            f"days since last known fraud {role}",
            f"had its last known fraud {role} {{duration}} before",
            compute_days_since(other.get_lagged_value(EVENT_TIME, source="report", lookup=lookup)),
        )


def build_reciprocity_specs(first: str, second: str, has_labels: bool) -> Iterator[FeatureSpec]:
    """Yield the history of the same two accounts in the opposite direction."""
    pair = Entity(f"{first} and {second}", (Key(first), Key(second)))
    reverse, rows = pair.by[::-1], f"this {first} and {second} with their roles reversed"
    features = {
        "reverse rows": (f"there were {{}} rows of {rows}", pair.count_events(lookup=reverse)),
        "days since reverse row": (
            f"the last row of {rows} was {{duration}} before",
            compute_days_since(pair.get_lagged_value(EVENT_TIME, lookup=reverse)),
        ),
    }
    if has_labels:
        features["reverse frauds"] = (
            f"there were {{}} known frauds of {rows}",
            pair.count_events(source="report", lookup=reverse),
        )
    for name, (description, expression) in features.items():
        yield pair.create_spec(name, name, description, expression, family=Family.COUNTERPARTY)
