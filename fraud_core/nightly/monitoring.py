"""A model's reference profile, and its metrics and drift on the current table."""

from collections.abc import Sequence
from datetime import date
from typing import Self

import numpy as np
import polars as pl
from pydantic import BaseModel

from fraud_core.data.column_types import ROW, ColumnType
from fraud_core.evaluation.estimate import Estimate
from fraud_core.evaluation.evaluation_set import EvaluationSet
from fraud_core.features.build import build_model_input, sort_canonically
from fraud_core.models.bundle import ModelBundle
from fraud_core.models.policy import APPROVE
from fraud_core.nightly.daily_statistics import DAY, DailyStatistics
from fraud_core.nightly.drift import Histogram
from fraud_core.nightly.gate import compute_gate_metrics
from fraud_core.prepare import Prepared

SAMPLE_ROWS = 20_000
_DTYPES = {ColumnType.NUMBER: pl.Float64(), ColumnType.DATE: pl.Datetime("us", "UTC")}


class ModelEvaluator:
    """A table with one model's features. Rows are addressed by ROW, since sort orders differ."""

    def __init__(self, bundle: ModelBundle, table: Prepared | pl.DataFrame) -> None:
        self.bundle = bundle
        if isinstance(table, Prepared) and table.plan == bundle.plan:
            self.frame, self._model_input = table.frame, table.rows
        else:
            frame = table.frame if isinstance(table, Prepared) else table
            self.frame = sort_canonically(_cast_to_model_columns(frame, bundle), bundle.plan)
            self._model_input = build_model_input(self.frame, bundle.plan)

    def compute_metrics(self, evaluation_set: EvaluationSet) -> dict[str, Estimate]:
        row_indices = self._get_row_indices(evaluation_set.frame[ROW])
        probabilities = self.bundle.predict_probabilities(self._model_input, row_indices)
        actions = self.bundle.policy.choose_actions(
            probabilities, self.frame[row_indices], validate_signs=False
        )
        return compute_gate_metrics(evaluation_set, probabilities, actions != APPROVE)

    def score_rows(self, row_ids: pl.Series) -> tuple[pl.DataFrame, np.ndarray, np.ndarray]:
        """Return the rows `row_ids`, their (n_rows, n_features) features and their scores."""
        indices, inverse = np.unique(self._get_row_indices(row_ids), return_inverse=True)
        probabilities = self.bundle.predict_probabilities(self._model_input, indices)[inverse]
        indices = indices[inverse]
        return self.frame[indices], self._model_input.features[indices], probabilities

    def sample_inputs(self, row_ids: pl.Series) -> tuple[pl.Series, dict[str, pl.Series]]:
        """Return the scores of a sample of the rows, and its columns and features by name."""
        rows, features, probabilities = self.score_rows(
            row_ids.sample(min(len(row_ids), SAMPLE_ROWS), seed=0)
        )
        plan = self.bundle.plan
        # Dates always increase, so their drift is uninformative.
        inputs = [
            name for name, column_type in plan.inputs.items() if column_type != ColumnType.DATE
        ]
        columns = {name: rows[name] for name in inputs}
        columns |= {name: pl.Series(features[:, i]) for i, name in enumerate(plan.features)}
        return pl.Series(probabilities), columns

    def _get_row_indices(self, row_ids: pl.Series) -> np.ndarray:
        frame_row_ids = self.frame[ROW].to_numpy()
        index_by_row_id = np.full(frame_row_ids.max() + 1, -1)
        index_by_row_id[frame_row_ids] = np.arange(len(frame_row_ids))
        return index_by_row_id[row_ids.to_numpy()]


class ReferenceProfile(BaseModel, frozen=True):
    """Statistics of a model's training data, written once when the model is registered."""

    days: list[DailyStatistics]  # The days that were valid then, immature ones included.
    last_training_day: date
    scores: Histogram
    columns: dict[str, Histogram]

    @classmethod
    def from_evaluator(
        cls, evaluator: ModelEvaluator, training: pl.DataFrame, days: Sequence[DailyStatistics]
    ) -> Self:
        scores, columns = evaluator.sample_inputs(training[ROW])
        return cls(
            days=list(days),
            last_training_day=training.select(pl.max(DAY)).item(),
            scores=Histogram.from_values(scores),
            columns={name: Histogram.from_values(values) for name, values in columns.items()},
        )

    def compute_drift(
        self, evaluator: ModelEvaluator, row_ids: pl.Series
    ) -> tuple[float | None, dict[str, float]]:
        """Return the drift of the scores, and that of each column and feature, largest first."""
        scores, columns = evaluator.sample_inputs(row_ids)
        drifts = {
            name: self.columns[name].compute_psi(values) or 0.0 for name, values in columns.items()
        }
        return self.scores.compute_psi(scores), dict(
            sorted(drifts.items(), key=lambda item: -item[1])
        )


def _cast_to_model_columns(frame: pl.DataFrame, bundle: ModelBundle) -> pl.DataFrame:
    """Return `frame` with the model's columns. A missing or uncastable column becomes null."""
    column_types = (
        dict.fromkeys(bundle.plan.entities, ColumnType.HIGH_CARDINALITY) | bundle.plan.inputs
    )
    return frame.with_columns(
        frame[name].cast(_DTYPES.get(column_type, pl.String), strict=False)
        if name in frame
        else pl.lit(None, _DTYPES.get(column_type, pl.String)).alias(name)
        for name, column_type in column_types.items()
    )
