"""Resolving and validating the columns that `latitude`, `counterparties` and `aggregates` name."""

import polars as pl

from fraud_core.config.aggregates import AggregateConfig
from fraud_core.config.dataset import DatasetConfig
from fraud_core.data.column_names import quote_text, require_column
from fraud_core.data.column_types import TIME
from fraud_core.data.enrichment.computed import find_dependencies
from fraud_core.data.enrichment.inference import find_restricted_columns
from fraud_core.data.schema import Schema
from fraud_core.data.split import Split
from fraud_core.errors import InputError
from fraud_core.features.catalog.custom import NUMERIC_FUNCTIONS, build_custom_spec
from fraud_core.features.leakage.screening import screen_inputs
from fraud_core.features.spec import FeatureSpec

_BARRED_ROLES = ("label", "train_column", "weight", "baseline_score")


class RoleResolver:
    """Features read raw columns, so it refuses those that models must not read."""

    def __init__(
        self,
        frame: pl.DataFrame,
        schema: Schema,
        dataset: DatasetConfig,
        split: Split,
        screened: set[str],
    ) -> None:
        """`screened` are the columns that have passed the leakage screen whole."""
        self._frame, self._schema, self._dataset, self._split = frame, schema, dataset, split
        roles = (dataset.time, dataset.id, dataset.declined, *dataset.entities, *dataset.keep)
        self._trusted = screened | set(filter(None, roles))

    def resolve_coordinates(self) -> tuple[str, ...]:
        dataset = self._dataset
        if not (dataset.latitude and dataset.longitude):
            return ()
        columns = []
        for option, limit in (("latitude", 90), ("longitude", 360)):
            columns.append(column := self._resolve_column(getattr(dataset, option), option))
            values = self._frame[column]
            if values.dtype != pl.Float64 or (values.abs() > limit).sum() > values.count() / 20:
                raise InputError(
                    f"`{option}` names {quote_text(column)}, which does not hold numbers from "
                    f"-{limit} to {limit}: name a column of degrees"
                )
        return tuple(columns)

    def resolve_counterparties(self) -> tuple[str, ...]:
        names = self._dataset.counterparties
        columns = tuple(self._resolve_column(name, "counterparties") for name in names)
        if missing := [name for name in columns if name not in self._dataset.entities]:
            raise InputError(
                f"{quote_text(missing[0])} is in `counterparties`: add it to `entities` too"
            )
        return columns

    def build_custom_specs(self) -> list[FeatureSpec]:
        if self._dataset.aggregates and TIME not in self._frame:
            raise InputError("`aggregates` need the time of each row: name its column with `time`")
        return [self._build_custom_spec(config) for config in self._dataset.aggregates]

    def _build_custom_spec(self, config: AggregateConfig) -> FeatureSpec:
        frame, dataset, name = self._frame, self._dataset, quote_text(config.name)
        if config.name in frame:
            raise InputError(f"The aggregate {name} has the name of a column: rename it")
        by = dict.fromkeys(self._resolve_column(column, "aggregates") for column in config.by)
        if any(dataset.declined in find_dependencies([key], self._schema.computed) for key in by):
            raise InputError(
                f"The `by` of the aggregate {name} reads `declined`, which is unknown when a row "
                "is scored: put that condition in `where`"
            )
        column = config.column and self._resolve_column(config.column, "aggregates")
        if hidden := config.filter_column:
            for source in sorted(find_dependencies([hidden], self._schema.computed) - {hidden}):
                self._resolve_column(source, "aggregates")
        is_numeric = bool(column) and frame[column or ""].dtype == pl.Float64
        if config.function in NUMERIC_FUNCTIONS and not is_numeric:
            raise InputError(
                f"The aggregate {name} takes the {config.function} of {quote_text(column or '')}, "
                "which is not numeric: use count, count_distinct or last, or another `column`"
            )
        # The engine partitions events by the first key, and scoring indexes the entities.
        ordered = tuple(sorted(by, key=lambda key: key not in dataset.entities))
        config = config.model_copy(update={"by": ordered, "column": column})
        return build_custom_spec(
            config, is_numeric, column is not None and column == dataset.amount
        )

    def _resolve_column(self, name: str, option: str) -> str:
        dataset, schema = self._dataset, self._schema
        column = require_column(name, list(schema.column_types), option)
        role = next((key for key in _BARRED_ROLES if column == getattr(dataset, key)), None)
        role = "protected" if column in dataset.protected else role
        role = role or find_restricted_columns(schema, dataset).get(column, "declined")
        # Aggregates read earlier rows, whose declines are known.
        if role != "declined":
            fix = "`label_delay` gives features of known frauds" if role == "label" else "remove it"
            raise InputError(
                f"`{option}` reads {quote_text(column)}, which reveals `{role}`: {fix}"
            )
        self._require_no_leak(column, option)
        return column

    def _require_no_leak(self, column: str, option: str) -> None:
        if column in self._trusted:
            return
        column_types = {column: self._schema.column_types[column]}
        if screen_inputs(self._frame, column_types, self._dataset, self._split).leaking:
            raise InputError(
                f"`{option}` reads {quote_text(column)}, which may give the label away. If it is "
                "known at payment time, add it to `keep`"
            )
        self._trusted.add(column)
