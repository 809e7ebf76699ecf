"""The features that follow from a dataset's roles.

Format 1 models are migrated through `build_core_specs`, so a change to what it yields for the same
options changes their scores. Add new features beside it.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from fraud_core.features.catalog.baselines import (
    CategoricalBaseline,
    NumericBaseline,
    build_change_point_specs,
)
from fraud_core.features.catalog.entity import Entity
from fraud_core.features.catalog.labels import build_fraud_amount_spec, build_label_specs
from fraud_core.features.catalog.velocity import build_amount_specs, build_count_specs
from fraud_core.features.expression import Column, Expression, Key
from fraud_core.features.spec import FeatureSpec


@dataclass(frozen=True)
class CoreOptions:
    entities: tuple[str, ...]  # The account first.
    amount: str | None = None
    negates_amount: bool = False
    currency: str | None = None
    numeric_columns: tuple[str, ...] = ()  # Columns with a baseline; `amount` must be among them.
    log_scaled_columns: tuple[str, ...] = ()
    categorical_columns: tuple[str, ...] = ()
    labelled_entities: tuple[str, ...] = ()
    label_delay_us: int = 0
    scores_constant_history: bool = True

    def read_column(self, name: str) -> Expression:
        return Column(name) * -1 if name == self.amount and self.negates_amount else Column(name)


def build_core_specs(options: CoreOptions) -> list[FeatureSpec]:
    return [spec for column in options.entities for spec in _build_entity_specs(column, options)]


def list_required_features(options: CoreOptions) -> set[str]:
    """Return the names of the account's basic features, which selection never removes."""
    account = Entity.from_column(options.entities[0])
    event_count, time_since_last, *_, longest_count = build_count_specs(account)
    specs = [event_count, time_since_last, longest_count]
    if amount := options.amount:
        *_, ratio_to_mean = build_amount_specs(account, amount, Column(amount))
        specs.append(ratio_to_mean)
    return {spec.name for spec in specs}


def _build_entity_specs(column: str, options: CoreOptions) -> Iterator[FeatureSpec]:
    """The account gets every baseline. Other entities get those of the amount and the account."""
    entity, amount = Entity.from_column(column), options.amount
    entity_in_currency = entity.split_by_currency(options.currency)
    account, *other_entities = options.entities
    is_account = column == account
    numeric_baselines = {
        name: NumericBaseline(
            entity_in_currency if name == amount else entity,
            name,
            options.read_column(name),
            name in options.log_scaled_columns,
        )
        for name in options.numeric_columns
        if is_account or name == amount
    }
    categorical_baselines = [
        CategoricalBaseline(entity, Key(name, "folded"))
        for name in (options.categorical_columns if is_account else ())
    ]

    yield from build_count_specs(entity)
    if amount:
        yield from build_amount_specs(entity_in_currency, amount, options.read_column(amount))
    for numeric in numeric_baselines.values():
        yield numeric.build_z_score_spec(options.scores_constant_history)
        if is_account:
            yield from numeric.build_trend_specs()
    for categorical in categorical_baselines:
        yield categorical.build_frequency_spec()
        yield from categorical.build_trend_specs()
    if amount and is_account:
        yield from build_change_point_specs(
            entity, amount, numeric_baselines[amount], categorical_baselines
        )
    for name in other_entities if is_account else [account]:
        partners = CategoricalBaseline(entity, Key(name, "nullable"))
        yield partners.build_frequency_spec()
        yield partners.build_new_value_spec()
    if column in options.labelled_entities:
        yield from build_label_specs(entity, options.label_delay_us)
        if amount:
            yield build_fraud_amount_spec(entity_in_currency, options.read_column(amount))
