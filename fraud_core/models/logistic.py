"""Logistic regression: the mean of one fit per fold, which is itself one linear model."""

from pathlib import Path
from typing import ClassVar, Self

import numpy as np
from pydantic import Field
from safetensors.numpy import load_file, save_file

from fraud_core.data.folds import Fold, iter_validation_first_folds
from fraud_core.data.split import Split
from fraud_core.features.encoders.encoder import EncodedFeatures, Encoder
from fraud_core.features.encoders.scaler import Scaler
from fraud_core.features.model_input import ModelInput
from fraud_core.models import bagging
from fraud_core.models.base import FitContext, Model, ModelSettings

_FILE = "coefficients.safetensors"
_MAX_FRAUDS, _MAX_LEGITIMATE = 20_000, 60_000
_MAX_NEWTON_COLUMNS = 300  # A Newton step is quadratic in the number of columns.


class LogisticSettings(ModelSettings, frozen=True):
    n_folds: int = Field(default=5, ge=1)
    inverse_penalties: tuple[float, ...] = (0.003, 0.03, 0.3)  # scikit-learn's C; cross-validated.
    fraud_weight: float = Field(default=10, ge=1)  # Capped at balanced class weights.


class Logistic(Model[LogisticSettings]):
    presets: ClassVar = {
        "default": LogisticSettings(),
        "article": LogisticSettings(
            n_folds=1, inverse_penalties=(1,), fraud_weight=1e9, calibration="platt"
        ),
    }
    coefficients: np.ndarray  # (column_count + 1,) with the intercept last.

    def fit(self, rows: ModelInput, split: Split, context: FitContext) -> np.ndarray:
        self.encoder = Encoder.fit(rows, split, context.seed)
        labels, weights = split.labels[split.train], split.weights[split.train]
        sampler = bagging.WeightedSampler.from_class_counts(
            labels, weights, _MAX_FRAUDS, _MAX_LEGITIMATE
        )
        sample_indices, weights = sampler.sample(np.ones(len(labels), bool), [context.seed])
        encoded = self.encoder.transform_training(rows, split.train[sample_indices])
        self.scaler = Scaler.fit(encoded.numbers)
        folds = list(iter_validation_first_folds(split, self.settings.n_folds, context.seed))
        sample_folds = [
            Fold(fold.train_mask[sample_indices], fold.validation_mask[sample_indices])
            for fold in folds
        ]
        members = self._fit_folds(
            self._build_design(encoded), labels[sample_indices], weights, sample_folds, context
        )
        self.coefficients = members.mean(axis=0)

        log_odds = np.full(len(rows), np.nan)
        for batch in bagging.split_into_batches(np.arange(len(labels))):
            design = self._build_design(self.encoder.transform_training(rows, split.train[batch]))
            validation_indices = [np.flatnonzero(fold.validation_mask[batch]) for fold in folds]
            parts = [
                (indices, _predict_log_odds(member, design[indices]))
                for member, indices in zip(members, validation_indices, strict=True)
            ]
            log_odds[split.train[batch]] = bagging.average_out_of_fold(len(batch), parts)
        return log_odds

    def _fit_folds(
        self,
        design: np.ndarray,
        labels: np.ndarray,
        weights: np.ndarray,
        folds: list[Fold],
        context: FitContext,
    ) -> np.ndarray:
        """Return (n_folds, column_count + 1) for the penalty with the least out-of-fold loss."""
        from sklearn.linear_model import LogisticRegression  # Slow to import; scoring needs none.

        is_fraud = labels == 1
        odds = weights[is_fraud].sum() / weights[~is_fraud].sum()
        fraud_weight = max(1.0, min(self.settings.fraud_weight, 1 / odds))
        weights = weights / weights[is_fraud].mean() / np.where(is_fraud, 1, fraud_weight)
        # One warm-started solver: each fit starts at the previous optimum.
        solver = LogisticRegression(max_iter=300, tol=1e-5, warm_start=True)
        if design.shape[1] <= _MAX_NEWTON_COLUMNS:
            solver, design = solver.set_params(solver="newton-cholesky"), design.astype(np.float64)
        best_loss, best = np.inf, np.empty(0)
        for index, inverse_penalty in enumerate(self.settings.inverse_penalties):
            context.progress(index / len(self.settings.inverse_penalties), f"C = {inverse_penalty}")
            solver.set_params(C=inverse_penalty)
            members, margins = [], np.full(len(labels), np.nan)
            for fold in folds:
                solver.fit(
                    design[fold.train_mask], labels[fold.train_mask], weights[fold.train_mask]
                )
                members.append(np.append(solver.coef_[0], solver.intercept_).astype(np.float64))
                margins[fold.validation_mask] = _predict_log_odds(
                    members[-1], design[fold.validation_mask]
                )
            is_scored = ~np.isnan(margins)
            loss = bagging.compute_logistic_loss(
                margins[is_scored], labels[is_scored], weights[is_scored]
            )
            if loss >= best_loss:
                break
            best_loss, best, self.inverse_penalty = loss, np.array(members), inverse_penalty
        best[:, -1] -= np.log(fraud_weight)
        return best

    def score(self, rows: ModelInput, row_indices: np.ndarray) -> np.ndarray:
        designs = (
            self._build_design(self.encoder.transform(rows, b))
            for b in bagging.split_into_batches(row_indices)
        )
        return np.concatenate([_predict_log_odds(self.coefficients, design) for design in designs])

    def compute_contributions(
        self, rows: ModelInput, row_indices: np.ndarray
    ) -> dict[str, np.ndarray]:
        encoder = self.encoder
        numbers = np.array(encoder.number_sources, dtype=object)
        categories = np.repeat(np.array(encoder.category_names, object), encoder.category_sizes)
        sources = [*numbers, *numbers[self.scaler.has_missing], *categories]
        contributions = (
            self._build_design(encoder.transform(rows, row_indices)) * self.coefficients[:-1]
        )
        return bagging.sum_by_source(sources, contributions)

    def get_fitted_params(self) -> dict[str, str | float]:
        return {"C": self.inverse_penalty, "coefficients": len(self.coefficients)}

    def save(self, directory: Path) -> None:
        self.encoder.save(directory)
        self.scaler.save(directory)
        state = {"coefficients": self.coefficients, "C": np.array([self.inverse_penalty], float)}
        save_file(state, directory / _FILE)

    @classmethod
    def load(cls, directory: Path, settings: LogisticSettings) -> Self:
        model = cls(settings)
        model.encoder, model.scaler = Encoder.load(directory), Scaler.load(directory)
        state = load_file(directory / _FILE)
        model.coefficients, model.inverse_penalty = state["coefficients"], state["C"].item()
        return model

    def _build_design(self, encoded: EncodedFeatures) -> np.ndarray:
        """Return scaled numbers, flags for missing ones, and one-hot categories."""
        is_missing = np.isnan(encoded.numbers[:, self.scaler.has_missing])
        sizes = zip(encoded.categories.T, self.encoder.category_sizes, strict=True)
        one_hot = [codes[:, None] == np.arange(size) for codes, size in sizes]
        return np.hstack(
            [self.scaler.transform(encoded.numbers), is_missing, *one_hot], dtype=np.float32
        )


def _predict_log_odds(coefficients: np.ndarray, design: np.ndarray) -> np.ndarray:
    return np.einsum("rc,c->r", design, coefficients[:-1]) + coefficients[-1]
