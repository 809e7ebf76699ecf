"""Features of a single row: ratios, peer-group comparisons and codes. They need no time."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from fraud_core.features.catalog.entity import to_slug
from fraud_core.features.expression import CodeOrder, Constant, Expression, Key, KeyHash
from fraud_core.features.spec import Family, FeatureSpec

KEY_BUCKET_COUNT = 2**24  # float32 holds every bucket exactly.
_KEY_MULTIPLIER = 1_000_003


@dataclass(frozen=True)
class Quantity:
    """A numeric column, or a ratio of two."""

    name: str
    expression: Expression
    subject: str

    def divide_by(self, other: "Quantity") -> "Quantity":
        expression = self.expression / other.expression
        return Quantity(f"{self.name} per {other.name}", expression, self.subject)


def build_ratio_spec(ratio: Quantity) -> FeatureSpec:
    description = f"{ratio.name} is {{}}"
    return _create_spec(ratio.name, description, ratio.expression, ratio.subject, Family.RATIO)


def build_difference_spec(first: Quantity, second: Quantity) -> FeatureSpec:
    name, difference = f"{first.name} minus {second.name}", first.expression - second.expression
    return _create_spec(name, f"{name} is {{money}}", difference, first.subject, Family.RATIO)


def build_peer_specs(
    quantity: Quantity, group: str, log_level: Expression, log_deviation: Expression
) -> Iterator[FeatureSpec]:
    """`log_level` and `log_deviation` are the peer group's statistics of log(`quantity`)."""
    name, usual = quantity.name, f"the usual for this {group}"
    residual = quantity.expression.apply("log") - log_level
    z_score = residual / log_deviation
    for suffix, description, expression in (
        ("over usual", f"{name} is {{}} times {usual}", residual.apply("exp")),
        ("z-score", f"{name} is {{}} standard deviations from {usual}", z_score),
        (
            "factor from usual",
            f"{name} differs by a factor of {{}} from {usual}",
            residual.apply("abs").apply("exp"),
        ),
        (
            "absolute z-score",
            f"{name} is {{}} standard deviations away from {usual}",
            z_score.apply("abs"),
        ),
        ("usual", f"this {group}'s usual {name} is {{}}", log_level.apply("exp")),
    ):
        full_name = f"{name} by {group}: {suffix}"
        yield _create_spec(full_name, description, expression, quantity.subject, Family.PEER_GROUP)


def build_code_order_spec(column: str, radix: int) -> FeatureSpec:
    description = f"{column} is in a range of codes with a higher fraud rate"
    order = CodeOrder(column, radix)
    return _create_spec(f"{column}: order", description, order, column, Family.CODE)


def build_equality_spec(first: str, second: str) -> FeatureSpec:
    is_equal = KeyHash(Key(first, "folded")).compare_to(KeyHash(Key(second, "folded")))
    description = f"{first} is {{not}}the same as {second}"
    return _create_spec(f"{first} equals {second}", description, is_equal, first, Family.CODE)


def build_key_spec(columns: Sequence[str], inputs: Collection[str]) -> FeatureSpec:
    """Return the hash bucket of the exact values of `columns`, for target encoding."""
    bucket: Expression = Constant(0.0)
    for column in columns:
        key = Key(column, part="whole")
        bucket = (bucket * _KEY_MULTIPLIER + KeyHash(key)).apply("modulo", KEY_BUCKET_COUNT)
    name = " and ".join(columns)
    description = f"this exact {name} is new, or had more fraud than usual"
    subject = next((column for column in columns if column in inputs), None)
    return _create_spec(f"{name}: exact value", description, bucket, subject, Family.KEY)


def _create_spec(
    name: str, description: str, expression: Expression, subject: str | None, family: Family
) -> FeatureSpec:
    return FeatureSpec(
        id=to_slug(name),
        name=name,
        expression=expression,
        description=description,
        subject=subject,
        family=family,
    )
