"""Building a `ModelInput` from typed rows."""

import numpy as np
import polars as pl

from fraud_core.data.column_types import TIME
from fraud_core.data.ordering import compute_canonical_order
from fraud_core.features.batch import compute_features
from fraud_core.features.model_input import ModelInput
from fraud_core.features.plan import FeaturePlan


def sort_canonically(frame: pl.DataFrame, plan: FeaturePlan) -> pl.DataFrame:
    """Sort by time, and rows at one instant by their values."""
    return frame[compute_canonical_order(frame, plan.columns)]


def build_model_input(frame: pl.DataFrame, plan: FeaturePlan) -> ModelInput:
    """Return the features of a frame in the order of `sort_canonically`."""
    features = compute_features(frame, plan.groups, plan.time_zone, len(plan.specs))
    return assemble_model_input(frame, features, plan)


def assemble_model_input(
    frame: pl.DataFrame, features: np.ndarray, plan: FeaturePlan
) -> ModelInput:
    """Pair features with the columns that models may read, which exclude the labels."""
    columns = [*plan.columns, TIME] if plan.has_time else plan.columns
    return ModelInput(
        plan.transform_inputs(pl.DataFrame([frame[n] for n in columns])), features, plan
    )
