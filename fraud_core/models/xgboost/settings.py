"""The bag's settings and presets."""

from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from fraud_core.models.base import ModelSettings

Fraction = Annotated[float, Field(gt=0, le=1)]


@dataclass(frozen=True)
class TreeParameters:
    """The settings that can be selected from the data. The defaults are where a search starts."""

    # Seeds take these in turn. The deepest come first, so that threads finish a step together.
    depths: tuple[int, ...] = (8, 5, 3)
    learning_rate: float = 0.1
    n_bins: int = 64
    row_share: float = 1.0
    column_share: float = 0.5
    min_leaf_weight: float = 0.5
    l2: float = 4.0
    recency_half_life: float = 0.0
    max_sample_rows: int = 0


class XGBoostSettings(ModelSettings, frozen=True, allow_inf_nan=False):
    n_seeds: int = Field(default=3, ge=1)
    n_folds: int = Field(default=5, ge=1, le=127)
    held_is_a_fold: bool = True
    min_trees: int = Field(default=10, ge=1)
    max_trees: int = Field(default=1000, ge=1)
    patience: int = Field(default=20, ge=1)  # Early-stopping rounds.
    legitimate_per_fraud: float | None = Field(default=8, gt=0)  # None trains on every row.
    fraud_weight: NonNegativeFloat | Literal["balanced"] = 2.0  # Clipped to [1, balanced].
    # Above this fraud count, `min_leaf_weight` and `l2` grow in proportion to it.
    frauds_per_unit: NonNegativeInt | None = 500
    # XGBoost's `max_delta_step`: where fraud is rare, a Newton step overshoots. 0 is no limit.
    max_leaf_step: float = Field(default=2.0, ge=0)

    search: bool = True  # If false, None below means the default of `TreeParameters`.
    tuning_seconds: float = Field(default=0, ge=0)  # Optuna's time budget, after the search.
    tuning_trials: int = Field(default=200, ge=1)

    # `TreeParameters`. None is selected from the data, and a value is never changed.
    depths: tuple[PositiveInt, ...] | None = Field(default=None, min_length=1)
    learning_rate: PositiveFloat | None = None
    n_bins: int | None = Field(default=None, ge=2)
    row_share: Fraction | None = None
    column_share: Fraction | None = None
    min_leaf_weight: float | None = Field(default=None, ge=0)
    l2: float | None = Field(default=None, ge=0)
    # As a fraction of the training rows. 0 weights all periods equally.
    recency_half_life: NonNegativeFloat | None = None
    max_sample_rows: NonNegativeInt | None = None  # 0 is no limit.

    @model_validator(mode="after")
    def _require_training_rows(self) -> Self:
        if self.n_folds == 1 and not self.held_is_a_fold:
            raise ValueError("`n_folds` must be at least 2 unless `held_is_a_fold` is true")
        for name, minimum in (("recency_half_life", 0.01), ("max_sample_rows", 1000)):
            if (value := getattr(self, name)) and value < minimum:
                raise ValueError(f"`{name}` must be 0 or at least {minimum}: it is {value}")
        return self

    def get_fixed_parameters(self) -> dict[str, Any]:
        """Return the `TreeParameters` that are set, by name."""
        names = {field.name for field in fields(TreeParameters)}
        return self.model_dump(include=names, exclude_none=True)


_PUBLISHED: dict[str, Any] = {
    "search": False,
    "legitimate_per_fraud": None,
    "row_share": 0.8,  # The card states neither fraction, so both are the article's.
    "column_share": 0.8,
    "min_leaf_weight": 1,
    "l2": 1,
    "frauds_per_unit": None,
    "max_leaf_step": 0,
    "n_bins": 256,
}

PRESETS = {
    "default": XGBoostSettings(),
    "tuned": XGBoostSettings(tuning_seconds=120, max_trees=2000, patience=50),
    "card": XGBoostSettings(
        **_PUBLISHED,
        held_is_a_fold=False,
        depths=(5,),
        learning_rate=0.03,
        fraud_weight=10.0,
        min_trees=1200,
        max_trees=1300,
        patience=100,
        calibration="isotonic",
    ),
    "article": XGBoostSettings(
        **_PUBLISHED,
        n_seeds=1,
        n_folds=1,
        depths=(6,),
        learning_rate=0.05,
        fraud_weight="balanced",
        max_trees=500,
        patience=30,
        calibration="platt",
    ),
}
