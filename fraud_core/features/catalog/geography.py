"""Distance and speed between the locations of an entity's events."""

import math
from collections.abc import Iterator, Sequence

from fraud_core.features.catalog.entity import EVENT_TIME, Entity, compute_days_since
from fraud_core.features.expression import Column, Expression
from fraud_core.features.spec import Family, FeatureSpec

EARTH_RADIUS_KM = 6371.0
MIN_TRAVEL_HOURS = 1 / 60  # Keeps the speed finite where times are rounded.


def build_geography_specs(entity: Entity, latitude: str, longitude: str) -> Iterator[FeatureSpec]:
    """Events without valid coordinates are skipped. Unit vectors avoid a cut at longitude 180."""
    north: Expression = Column(latitude)
    east: Expression = Column(longitude)
    is_valid = (90.001 - north.apply("abs") > 0) * (360.001 - east.apply("abs") > 0)
    north, east = (north * (math.pi / 180)).keep_where(is_valid), east * (math.pi / 180)
    vector = [
        _compute_cosine(north) * _compute_cosine(east),
        _compute_cosine(north) * east.apply("sin"),
        north.apply("sin"),
    ]
    previous, second, third = (
        _compute_distance(vector, [entity.get_lagged_value(x, lag, where=is_valid) for x in vector])
        for lag in (1, 2, 3)
    )
    nearest = previous
    for distance in (second, third):
        nearest = nearest.apply("minimum", distance.apply("coalesce", previous))
    hours = compute_days_since(entity.get_lagged_value(EVENT_TIME, where=is_valid)) * 24
    total = [entity.sum_values(x) for x in vector]
    center = [x / _compute_norm(total) for x in total]

    owner = f"this {entity.name}'s"
    for identifier, name, description, expression in (
        ("distance", "km from last row", f"it is {{}} km from {owner} last location", previous),
        (
            "speed",
            "km/h since last row",
            f"reaching here from {owner} last location takes {{}} km/h",
            previous / hours.apply("maximum", MIN_TRAVEL_HOURS),
        ),
        (
            "distance_from_recent",
            "km from last three rows",
            f"it is {{}} km from the nearest of {owner} last three locations",
            nearest,
        ),
        (
            "distance_from_mean",
            "km from mean location",
            f"it is {{}} km from {owner} mean location",
            _compute_distance(vector, center),
        ),
    ):
        yield entity.create_spec(identifier, name, description, expression, family=Family.GEOGRAPHY)


def _compute_cosine(angle: Expression) -> Expression:
    return (angle + math.pi / 2).apply("sin")


def _compute_norm(vector: Sequence[Expression]) -> Expression:
    x, y, z = vector
    return (x * x + y * y + z * z).apply("sqrt")


def _compute_distance(first: Sequence[Expression], second: Sequence[Expression]) -> Expression:
    """Return the great-circle distance in km between two unit vectors."""
    chord = _compute_norm([a - b for a, b in zip(first, second, strict=True)])
    return (chord / 2).apply("minimum", 1).apply("arcsin") * (2 * EARTH_RADIUS_KM)
