"""Which features a dataset gets. The plan is saved with a model, and holds no data."""

from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, Self

import polars as pl
from pydantic import BaseModel, Field, model_validator

from fraud_core.data.column_types import TIME, ColumnType
from fraud_core.features.aggregators import AGGREGATORS
from fraud_core.features.batch import FeatureGroup, group_features
from fraud_core.features.expression import EVENT_KEY, LOCAL_TIME, NO_WINDOW, Aggregate, list_columns
from fraud_core.features.masks import ColumnMask
from fraud_core.features.migration import migrate_plan
from fraud_core.features.spec import Family, FeatureSpec


class FeaturePlan(
    BaseModel, frozen=True, extra="forbid", validate_by_name=True, serialize_by_alias=True
):
    inputs: dict[str, ColumnType]  # The raw columns that models may read.
    masks: dict[str, ColumnMask] = {}  # For the inputs that models may read only in part.
    entities: tuple[str, ...] = ()  # The account first. Empty where there is no time.
    amount: str | None = None
    negates_amount: bool = False  # Payments are negative, as debits are in a bank export.
    currency: str | None = None
    has_time: Annotated[bool, Field(alias="timed")] = False
    time_zone: str = "UTC"
    label_delay_us: int = 0
    baseline_columns: tuple[str, ...] = ()  # Numeric columns with a baseline for each account.
    specs: tuple[FeatureSpec, ...] = ()

    @model_validator(mode="before")
    @classmethod
    def _migrate_format_1(cls, stored: Any) -> Any:
        is_format_1 = isinstance(stored, dict) and "wordings" in stored
        return migrate_plan(stored) if is_format_1 else stored

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Return a changed copy. pydantic's own copy would keep stale cached properties."""
        fields = {name: getattr(self, name) for name in type(self).model_fields}
        return type(self)(**{**fields, **(update or {})})

    @cached_property
    def features(self) -> list[str]:
        """The names of the columns of the feature matrix."""
        return [spec.name for spec in self.specs]

    @cached_property
    def key_feature_indices(self) -> list[int]:
        """The columns of the feature matrix that hold hash buckets, and not quantities."""
        return [index for index, spec in enumerate(self.specs) if spec.family == Family.KEY]

    @cached_property
    def uses_history(self) -> bool:
        return bool(self._aggregates)

    @cached_property
    def uses_labels(self) -> bool:
        return any(aggregate.source != "transaction" for aggregate in self._aggregates)

    @cached_property
    def columns(self) -> list[str]:
        """The raw columns that inputs and features read, besides the time."""
        names = [*self.entities, *self.inputs, *filter(None, [self.currency])]
        names += [name for spec in self.specs for name in list_columns(spec.expression)]
        return [name for name in dict.fromkeys(names) if name not in (TIME, LOCAL_TIME, EVENT_KEY)]

    @cached_property
    def groups(self) -> list[FeatureGroup]:
        return group_features(self.specs)

    @cached_property
    def specs_by_name(self) -> dict[str, FeatureSpec]:
        return {spec.name: spec for spec in self.specs}

    @cached_property
    def lookback_us(self) -> float:
        """The longest time window of any feature."""
        windows = {a.parameter for a in self._aggregates if AGGREGATORS[a.aggregator].has_window}
        return max(windows - {NO_WINDOW}, default=0)

    def transform_inputs(self, table: pl.DataFrame) -> pl.DataFrame:
        """Return `table` as models read it: suspect values hidden, and payments positive."""
        changed = [mask.apply(table[name]) for name, mask in self.masks.items()]
        if self.amount and self.negates_amount:
            changed.append(-table[self.amount])
        return table.with_columns(changed) if changed else table

    @property
    def _aggregates(self) -> list[Aggregate]:
        return [aggregate for spec in self.specs for aggregate in spec.aggregates]
