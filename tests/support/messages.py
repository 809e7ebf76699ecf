"""A table with a text column, and tree scores for System One to correct."""

import numpy as np
import polars as pl
from scipy.special import expit

from fraud_core.data.column_types import LABEL, ColumnType
from fraud_core.data.splitter import build_split_from_indices
from fraud_core.features.expression import Column
from fraud_core.features.model_input import ModelInput
from fraud_core.features.plan import FeaturePlan
from fraud_core.features.spec import FeatureSpec


def generate_messages(is_text_informative, row_count=900):
    """Return rows, a split and all labels. The tree's log-odds depend only on the amount."""
    rng = np.random.default_rng(0)
    amount = rng.normal(size=row_count)
    tree = 2 * amount - 2
    labels = (rng.random(row_count) < expit(tree)).astype(np.int8)
    has_prize_word = labels if is_text_informative else rng.integers(0, 2, row_count)
    table = pl.DataFrame(
        {
            "hour": rng.integers(0, 24, row_count).astype(float),
            "amount": amount,
            "message": [("prize " if prize else "lunch ") * 6 for prize in has_prize_word],
        }
    )
    plan = FeaturePlan(
        inputs={"hour": ColumnType.NUMBER, "amount": ColumnType.NUMBER, "message": ColumnType.TEXT},
        specs=[
            FeatureSpec(id=name, name=name, expression=Column("amount"), description="{}")
            for name in ("noise", "amount_twice")
        ],
    )
    features = np.column_stack([rng.normal(size=row_count), 2 * amount]).astype(np.float32)
    indices = np.arange(row_count)
    split = build_split_from_indices(
        pl.DataFrame({LABEL: labels}), "random", indices[:-200], indices[-200:], indices
    )
    return ModelInput(table, features, plan, {"xgboost": tree}), split, labels
