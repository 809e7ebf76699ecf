"""A logistic blend of other models' calibrated log-odds."""

from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar, Self

import numpy as np
from pydantic import BaseModel, Field
from scipy.optimize import minimize
from scipy.special import expit

from fraud_core.data.folds import iter_folds
from fraud_core.data.split import Split
from fraud_core.errors import DoesNotApply
from fraud_core.features.model_input import ModelInput
from fraud_core.models.base import FitContext, Model, ModelSettings


class EnsembleSettings(ModelSettings, frozen=True):
    n_folds: int = Field(default=5, ge=2)
    # Standard deviation of the prior around the plain average. It dominates with few frauds.
    prior_spread: float = Field(default=0.3, gt=0)


class StackingWeights(BaseModel, frozen=True):
    intercept: float
    weights: dict[str, float]  # By parent.

    def predict_log_odds(
        self, parent_scores: Mapping[str, np.ndarray], row_indices: np.ndarray
    ) -> np.ndarray:
        total = np.full(len(row_indices), self.intercept)
        for parent, weight in self.weights.items():
            total += weight * parent_scores[parent][row_indices].astype(np.float64)
        return total


def fit_stacking_weights(
    rows: ModelInput, split: Split, row_indices: np.ndarray, prior_spread: float
) -> StackingWeights:
    """Return the maximum a posteriori non-negative weights, with a prior at the average.

    The parents are calibrated, so their average is a valid forecast. The prior keeps the
    weights finite if `row_indices` has no fraud, or if a parent separates the classes.
    """
    parents = list(rows.parent_scores)
    scores = np.column_stack([rows.parent_scores[parent][row_indices] for parent in parents])
    design = np.column_stack([np.ones(len(row_indices)), scores])
    labels, weights = split.labels[row_indices], split.weights[row_indices].astype(np.float64)
    if labels.any():
        weights = weights / weights[labels == 1].mean()  # A fraud counts as one observation.
    average = np.array([0.0] + [1 / len(parents)] * len(parents))

    def compute_loss_and_gradient(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        log_odds = design @ coefficients
        z_scores = (coefficients - average) / prior_spread
        loss = weights @ (np.logaddexp(0, log_odds) - labels * log_odds) + z_scores @ z_scores / 2
        return loss, design.T @ (weights * (expit(log_odds) - labels)) + z_scores / prior_spread

    bounds = [(None, None)] + [(0, None)] * len(parents)
    intercept, *slopes = minimize(
        compute_loss_and_gradient, average, jac=True, bounds=bounds
    ).x.tolist()
    return StackingWeights(intercept=intercept, weights=dict(zip(parents, slopes, strict=True)))


class Ensemble(Model[EnsembleSettings]):
    """Blends every model in `rows.parent_scores`, with weights fitted on `split.held`."""

    presets: ClassVar = {"default": EnsembleSettings()}
    stacking_weights: StackingWeights

    def fit(self, rows: ModelInput, split: Split, context: FitContext) -> np.ndarray:
        if len(rows.parent_scores) < 2:
            raise DoesNotApply("A blend needs two finished models: name more in `models`")
        validation_indices, prior_spread = split.held, self.settings.prior_spread
        self.stacking_weights = fit_stacking_weights(rows, split, validation_indices, prior_spread)

        # Model selection uses the same validation rows, so their scores are cross-fitted.
        out_of_fold_logits = np.full(len(rows), np.nan)
        for fold in iter_folds(
            split.assign_folds(self.settings.n_folds, context.seed)[validation_indices]
        ):
            fold_indices = validation_indices[fold.validation_mask]
            blend = fit_stacking_weights(
                rows, split, validation_indices[fold.train_mask], prior_spread
            )
            out_of_fold_logits[fold_indices] = blend.predict_log_odds(
                rows.parent_scores, fold_indices
            )
        return out_of_fold_logits

    def score(self, rows: ModelInput, row_indices: np.ndarray) -> np.ndarray:
        return self.stacking_weights.predict_log_odds(rows.parent_scores, row_indices)

    def save(self, directory: Path) -> None:
        (directory / "blend.json").write_text(
            self.stacking_weights.model_dump_json(), encoding="utf-8"
        )

    @classmethod
    def load(cls, directory: Path, settings: EnsembleSettings) -> Self:
        model = cls(settings)
        model.stacking_weights = StackingWeights.model_validate_json(
            (directory / "blend.json").read_bytes()
        )
        return model

    def get_fitted_params(self) -> dict[str, str | float]:
        return {
            f"weight_of_{parent}": weight
            for parent, weight in self.stacking_weights.weights.items()
        }
