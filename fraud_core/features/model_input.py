"""The input of a model, in training and in scoring alike. It holds no label."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from fraud_core.features.entity_index import EntityIndex
from fraud_core.features.plan import FeaturePlan

FrameOrRecord = pl.DataFrame | Mapping[str, Any]


@dataclass(frozen=True)
class ModelInput:
    """Rows in time order, among which a model selects by `row_indices`.

    A model's score of a row may depend on that row alone: online scoring passes no other. The
    exception is a `SequenceModel`, which may also read the columns and calendar features of the
    account's earlier rows.

    Args:
        frame: The columns of `plan.columns`, and TIME if the plan has time.
        features: (row_count, len(plan.features)) float32; NaN where there is no history.
        plan: The names and types of the columns and features.
        parent_scores: (row_count,) calibrated log-odds by parent model. They are out of fold for
            training rows, and NaN where the parent has none.
        account_states: By `SequenceModel`, its summary of the rows that precede `frame`.

    Example:
        >>> plan = FeaturePlan(inputs={"amount": "number"})
        >>> rows = ModelInput(pl.DataFrame({"amount": [5.0, 9.0]}), np.empty((2, 0), "f4"), plan)
        >>> rows.select_rows(np.array([1])).frame["amount"].to_list()
        [9.0]
    """

    frame: pl.DataFrame
    features: np.ndarray
    plan: FeaturePlan
    parent_scores: Mapping[str, np.ndarray] = field(default_factory=dict)
    account_states: Mapping[object, Any] = field(default_factory=dict)
    # The only row of `frame`, if it was built by `from_record`. `replace` does not copy it.
    record: Mapping[str, Any] | None = field(default=None, init=False, repr=False)

    @classmethod
    def from_record(
        cls,
        record: Mapping[str, Any],
        schema: Mapping[str, pl.DataType],
        features: np.ndarray,
        plan: FeaturePlan,
        account_states: Mapping[object, Any],
    ) -> "ModelInput":
        """Return the input for one row. `frame` is built on first use, which encoders avoid."""
        rows = object.__new__(cls)
        vars(rows).update(
            record={name: record[name] for name in schema},
            _schema=schema,
            features=features,
            plan=plan,
            parent_scores={},
            account_states=account_states,
        )
        return rows

    if not TYPE_CHECKING:  # Otherwise mypy would accept any attribute name.

        def __getattr__(self, name: str) -> pl.DataFrame:
            if name != "frame" or self.record is None:
                raise AttributeError(name)
            vars(self)["frame"] = pl.DataFrame([self.record], self._schema)
            return self.frame

    def __len__(self) -> int:
        return len(self.features)

    def select_rows(self, row_indices: np.ndarray) -> "ModelInput":
        """Return a copy of the rows at `row_indices`, without their history."""
        parent_scores = {name: scores[row_indices] for name, scores in self.parent_scores.items()}
        frame = self.frame[row_indices] if self.frame.width else self.frame
        return ModelInput(frame, self.features[row_indices], self.plan, parent_scores)

    def build_account_index(self) -> EntityIndex:
        """Return the rows grouped by account, which is the first of `plan.entities`."""
        return EntityIndex.from_frame(self.frame, self.plan.entities[0])
