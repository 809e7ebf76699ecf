"""Candidate features that read earlier rows. No label decides which are proposed."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from fraud_core.config.times import MICROSECONDS, parse_duration_us
from fraud_core.data.column_types import TIME
from fraud_core.features.catalog import labels, links, velocity
from fraud_core.features.catalog.baselines import CategoricalBaseline
from fraud_core.features.catalog.core import CoreOptions
from fraud_core.features.catalog.counterparties import (
    build_counterparty_specs,
    build_reciprocity_specs,
)
from fraud_core.features.catalog.entity import Entity
from fraud_core.features.catalog.geography import build_geography_specs
from fraud_core.features.expression import Key
from fraud_core.features.hashing import MISSING, KeyPart, hash_keys
from fraud_core.features.spec import FeatureSpec

LONGEST_WINDOW = "365d"
MAX_DERIVED_ENTITIES = 6
MAX_LINKED_ENTITIES = 5  # The number of pairs is quadratic in it.
_PART_PATTERNS: dict[KeyPart, str] = {
    "domain": r"^[^@\s]+@[^@\s]+$",
    "network": r"^(\d{1,3}\.){3}\d{1,3}$|^([0-9a-fA-F]*:){3}",
    "prefix_6": r"^\d{6}[\d*xX]{6,13}$",  # A card number, masked or not.
}
_PART_NAMES = {"domain": "domain", "network": "network", "prefix_6": "prefix"}
# Links are proposed if there are more additional pairs than the lower of these.
_MIN_EXTRA_PAIRS, _MIN_EXTRA_PAIR_FRACTION = 100, 0.01
_MIN_OVERLAP = 0.1  # Of the distinct values of the column that has fewer.
_MIN_INTEGER_OVERLAP = 0.6  # Of each column's distinct values.
_MIN_ACTIVITY_CORRELATION = 0.2


@dataclass(frozen=True)
class HistoryRoles:
    """Columns whose roles add candidates to the core features."""

    code_columns: tuple[str, ...]  # Identifiers that are model inputs, but no entities.
    prefix_columns: tuple[str, ...]  # Columns of which only the prefix may be read.
    declined: str | None
    coordinates: tuple[str, ...]
    counterparties: tuple[str, ...]


def generate_history_specs(
    sample: pl.DataFrame, options: CoreOptions, roles: HistoryRoles
) -> Iterator[FeatureSpec]:
    """Yield candidates besides the core features, for the training rows in `sample`."""
    entities = [Entity.from_column(column) for column in options.entities]
    derived = list(_derive_entities(sample, options.entities, roles))[:MAX_DERIVED_ENTITIES]
    # Scoring needs a history as long as the longest window, so a year is only for long tables.
    has_years = np.ptp(sample[TIME].to_numpy()) > parse_duration_us(LONGEST_WINDOW)
    long_windows = ("30d", LONGEST_WINDOW) if has_years else ("30d",)
    for index, entity in enumerate(entities):
        yield from _generate_entity_specs(entity, options, roles)
        if entity.name in options.labelled_entities:
            windows = ["1h"] * (options.label_delay_us < MICROSECONDS["h"]) + [*long_windows[1:]]
            yield from labels.build_fraud_rate_specs(entity, windows, options.label_delay_us)
        if roles.coordinates and index < 2:
            yield from build_geography_specs(entity, *roles.coordinates)
    for entity in derived:
        yield from _generate_derived_specs(entity, options, roles)
    yield from _generate_link_specs(sample, entities[:MAX_LINKED_ENTITIES], derived, options)

    if pair := roles.counterparties or detect_counterparties(sample, options.entities):
        has_labels = set(pair) <= set(options.labelled_entities)
        amount = options.read_column(options.amount) if options.amount else None
        delay_us = options.label_delay_us if has_labels else None
        for party, other in itertools.permutations(map(Entity.from_column, pair)):
            yield from build_counterparty_specs(
                party, other, amount, options.currency, delay_us, long_windows
            )
        yield from build_reciprocity_specs(pair[0], pair[1], has_labels)


def detect_counterparties(sample: pl.DataFrame, entities: Sequence[str]) -> tuple[str, ...]:
    """Return the first two `entities` that share one set of accounts, or an empty tuple."""
    for pair in itertools.combinations(entities, 2):
        first, second = (sample[name].drop_nulls().alias("id").value_counts() for name in pair)
        shared = first.join(second, on="id")
        if len(shared) < max(2, _MIN_OVERLAP * min(len(first), len(second))):
            continue
        # Two serial numberings overlap too, but their ids' row counts are unrelated.
        if (
            not shared["id"].str.contains(r"^\d{1,7}$").all()
            or len(shared) >= _MIN_INTEGER_OVERLAP * max(len(first), len(second))
            or shared.select(pl.corr("count", "count_right", method="spearman").fill_nan(0)).item()
            >= _MIN_ACTIVITY_CORRELATION
        ):
            return pair
    return ()


def _derive_entities(
    sample: pl.DataFrame, entities: Sequence[str], roles: HistoryRoles
) -> Iterator[Entity]:
    """Yield the prefixes, domains and networks of identifiers, then the other identifiers."""
    for column in (*entities, *roles.code_columns, *roles.prefix_columns):
        values = sample[column].drop_nulls().head(1000)
        for part, pattern in _PART_PATTERNS.items():
            name = f"{column} {_PART_NAMES[part]}"
            if name not in sample and values.str.contains(pattern).sum() > len(values) / 2:
                yield Entity(name, (Key(column, part=part),))
    for column in roles.code_columns:
        if sample[column].n_unique() < 0.9 * sample[column].count():
            yield Entity(column, (Key(column, part="whole"),))


def _generate_entity_specs(
    entity: Entity, options: CoreOptions, roles: HistoryRoles
) -> Iterator[FeatureSpec]:
    yield from velocity.build_window_count_specs(entity, ("1m", "10m"))
    yield from velocity.build_age_specs(entity)
    if amount := options.amount:
        yield from velocity.build_recent_amount_specs(
            entity.split_by_currency(options.currency), amount, options.read_column(amount)
        )
    if roles.declined:
        yield from velocity.build_decline_specs(entity, roles.declined)


def _generate_derived_specs(
    entity: Entity, options: CoreOptions, roles: HistoryRoles
) -> Iterator[FeatureSpec]:
    yield from velocity.build_window_count_specs(entity, ("10m",))
    yield from velocity.build_count_specs(entity)
    if amount := options.amount:
        in_currency = entity.split_by_currency(options.currency)
        *_, mean, ratio = velocity.build_amount_specs(
            in_currency, amount, options.read_column(amount)
        )
        yield from (mean, ratio)
    if roles.declined:
        yield from velocity.build_decline_specs(entity, roles.declined)
    if options.labelled_entities:
        yield from labels.build_fraud_rate_specs(entity, ("30d",), options.label_delay_us)


def _generate_link_specs(
    sample: pl.DataFrame, entities: list[Entity], derived: list[Entity], options: CoreOptions
) -> Iterator[FeatureSpec]:
    account, *others = entities
    hashes = pl.DataFrame(
        {e.name: hash_keys(sample[e.by[0].column], e.by[0].part) for e in (*entities, *derived)}
    )

    def has_several(entity: Entity, other: Entity) -> bool:
        """Return whether at least a few values of `entity` occur with several of `other`."""
        pairs = hashes[[entity.name, other.name]].unique()
        pairs = pairs.filter(pairs[entity.name] != MISSING, pairs[other.name] != MISSING)
        value_count = pairs[entity.name].n_unique()
        # Not a fraction alone: sharing is most informative where it is rare.
        minimum = min(_MIN_EXTRA_PAIRS, _MIN_EXTRA_PAIR_FRACTION * value_count)
        return len(pairs) - value_count > minimum

    pairs = [*itertools.combinations(entities, 2), *((account, other) for other in derived)]
    for first, second in pairs:
        for entity, other in ((first, second), (second, first)):
            if has_several(entity, other):
                yield from links.build_distinct_specs(entity, other)
        if has_several(first, second):
            yield from links.build_pair_specs(first, second)
    for other in derived:
        if other.by[0].part == "whole" and has_several(account, other):
            partners = CategoricalBaseline(account, Key(other.name, "folded"))
            yield partners.build_frequency_spec()
    if options.labelled_entities:
        for hub in (*others, *derived):
            if has_several(hub, account):
                yield from links.build_two_hop_specs(account, hub)
