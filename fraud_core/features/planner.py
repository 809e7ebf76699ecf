"""Choosing a dataset's features from its roles and its training rows."""

from dataclasses import replace

import numpy as np
import polars as pl

from fraud_core.config.dataset import DatasetConfig
from fraud_core.config.times import MICROSECONDS
from fraud_core.data.amount_signs import compute_negative_fraction
from fraud_core.data.column_types import TIME, ColumnType
from fraud_core.data.schema import Schema
from fraud_core.data.split import Split
from fraud_core.features.catalog.calendar import HOUR, WEEKDAY
from fraud_core.features.catalog.core import CoreOptions, build_core_specs, list_required_features
from fraud_core.features.masks import ColumnMask
from fraud_core.features.plan import FeaturePlan
from fraud_core.features.roles import RoleResolver
from fraud_core.features.selection.column_candidates import generate_column_specs
from fraud_core.features.selection.history_candidates import HistoryRoles, generate_history_specs
from fraud_core.features.selection.sample import MIN_HISTORY_ROWS
from fraud_core.features.selection.selector import select_features
from fraud_core.features.spec import FeatureSpec

MAX_NUMERIC_BASELINES = 4
MAX_CATEGORICAL_BASELINES = 6
_SAMPLE_ROWS = 50_000
_HEAVY_SKEW = 2
_IDENTIFIER_TYPES = (ColumnType.HIGH_CARDINALITY, ColumnType.IP, ColumnType.EMAIL)


def plan_features(
    frame: pl.DataFrame,
    inputs: dict[str, ColumnType],
    dataset: DatasetConfig,
    split: Split,
    masks: dict[str, ColumnMask],
    schema: Schema,
) -> FeaturePlan:
    """Return the plan for a table in canonical order, of which models may read `inputs`."""
    amount = dataset.amount if dataset.amount in inputs else None
    amounts = frame[amount].gather(split.train).to_numpy() if amount else None
    plan = FeaturePlan(
        inputs=inputs,
        masks=masks,
        amount=amount,
        negates_amount=amounts is not None and compute_negative_fraction(amounts) > 0.5,
        time_zone=dataset.time_zone,
        label_delay_us=dataset.label_delay_us or 0,
    )
    # Features read raw columns, so they would reveal what a mask hides.
    unmasked = {name: type_ for name, type_ in inputs.items() if name not in plan.masks}
    resolver = RoleResolver(frame, schema, dataset, split, set(unmasked))
    custom_specs = resolver.build_custom_specs()
    coordinates, counterparties = resolver.resolve_coordinates(), resolver.resolve_counterparties()
    if TIME in frame:
        # Scoring reads a history only for a plan with entities.
        first_keys = tuple(spec.aggregates[0].by[0].column for spec in custom_specs[:1])
        plan = plan.model_copy(
            update={"has_time": True, "entities": dataset.entities or first_keys}
        )
    if dataset.hindsight:  # Such a table is for reproducing a result, with its own columns.
        return plan.model_copy(update={"specs": custom_specs})

    sample = split.fit[:: len(split.fit) // _SAMPLE_ROWS + 1]
    numeric_columns = _rank_numeric_columns(frame, unmasked, amount, split, sample)
    calendar_specs = _build_calendar_specs(frame, split)
    core_specs: list[FeatureSpec] = []
    candidates: list[FeatureSpec] = []
    required = {spec.name for spec in (*calendar_specs, *custom_specs)}
    currency = (dataset.currency or None) if amount else None
    if plan.has_time and dataset.entities:
        options = _choose_core_options(frame, plan, dataset, split, numeric_columns, sample)
        core_specs = build_core_specs(options)
        required |= list_required_features(options)
        plan = plan.model_copy(
            update={"baseline_columns": options.numeric_columns, "currency": currency}
        )
        roles = HistoryRoles(
            code_columns=tuple(
                name
                for name, type_ in unmasked.items()
                if type_ in _IDENTIFIER_TYPES and name not in dataset.entities
            ),
            prefix_columns=tuple(
                name for name, mask in plan.masks.items() if mask == ColumnMask(prefix_length=6)
            ),
            declined=dataset.declined,
            coordinates=coordinates,
            counterparties=counterparties,
        )
        if split.strategy != "time":
            # Training rows would see labels of their own account, and validation rows would not.
            options = replace(options, labelled_entities=())
        # Consecutive rows too: in a thin sample of a large table, few identifiers recur.
        rows = np.union1d(sample, split.fit[-MIN_HISTORY_ROWS:])
        names = dict.fromkeys([TIME, *dataset.entities, *roles.code_columns, *roles.prefix_columns])
        candidates += generate_history_specs(frame[list(names)][rows], options, roles)
    plan = plan.model_copy(update={"specs": [*calendar_specs, *core_specs, *custom_specs]})
    if dataset.core_features_only:
        return plan

    magnitudes = [name for name in numeric_columns if name not in coordinates]
    candidates += generate_column_specs(frame, split, plan, magnitudes, currency)
    specs = select_features(frame, split, plan, required, candidates)
    return plan.model_copy(update={"specs": specs})


def _build_calendar_specs(frame: pl.DataFrame, split: Split) -> list[FeatureSpec]:
    if TIME not in frame:
        return []
    # With under a week of training rows, the weekday would be a proxy for the date.
    days = np.ptp(frame[TIME].to_numpy()[split.train]) / MICROSECONDS["d"]
    return [HOUR, WEEKDAY] if days > 6.5 else [HOUR]


def _choose_core_options(
    frame: pl.DataFrame,
    plan: FeaturePlan,
    dataset: DatasetConfig,
    split: Split,
    numeric_columns: list[str],
    sample: np.ndarray,
) -> CoreOptions:
    numbers = tuple(numeric_columns[:MAX_NUMERIC_BASELINES])
    categories = [
        name
        for name, column_type in plan.inputs.items()
        if column_type in (ColumnType.CATEGORY, *_IDENTIFIER_TYPES)
        and name not in (*dataset.entities, *plan.masks)
    ]
    # Under an entity split, a test account has no training labels in its history.
    labelled_entities = dataset.entities[1:] if split.strategy == "entity" else dataset.entities
    return CoreOptions(
        entities=dataset.entities,
        amount=plan.amount,
        negates_amount=plan.negates_amount,
        currency=(dataset.currency or None) if plan.amount else None,
        numeric_columns=numbers,
        log_scaled_columns=tuple(
            name
            for name in numbers
            if name == plan.amount or abs(frame[name].gather(sample).skew() or 0) > _HEAVY_SKEW
        ),
        categorical_columns=tuple(categories[:MAX_CATEGORICAL_BASELINES]),
        labelled_entities=() if dataset.label_delay_us is None else labelled_entities,
        label_delay_us=dataset.label_delay_us or 0,
    )


def _rank_numeric_columns(
    frame: pl.DataFrame,
    inputs: dict[str, ColumnType],
    amount: str | None,
    split: Split,
    sample: np.ndarray,
) -> list[str]:
    """Return the amount, then the numbers that differ most between frauds and other rows."""
    frauds = split.fit[split.labels[split.fit] == 1][:_SAMPLE_ROWS]

    def compute_separation(name: str) -> float:
        sampled = np.sort(frame[name].gather(sample).drop_nulls().to_numpy())
        fraud = frame[name].gather(frauds).drop_nulls().to_numpy()
        if not len(sampled) or not len(fraud):
            return 0.0
        ranks = np.searchsorted(sampled, fraud) + np.searchsorted(sampled, fraud, "right")
        return abs(ranks.mean() / len(sampled) - 1)

    others = [
        name
        for name, column_type in inputs.items()
        if column_type == ColumnType.NUMBER and name != amount
    ]
    ranked = sorted(others, key=compute_separation, reverse=True)
    return [amount, *ranked] if amount else ranked
