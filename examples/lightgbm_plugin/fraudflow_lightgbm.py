"""A fraudflow plug-in. Install this directory, then run `--models lightgbm,xgboost`."""

from pathlib import Path
from typing import ClassVar, Self

import lightgbm
import numpy as np
from pydantic import Field

from fraud_core.data.split import Split
from fraud_core.features.encoders.encoder import EncodedFeatures, Encoder
from fraud_core.features.model_input import ModelInput
from fraud_core.models.base import FitContext, Model, ModelSettings


class LightGBMSettings(ModelSettings, frozen=True):
    num_iterations: int = Field(default=200, ge=1)
    num_leaves: int = Field(default=15, ge=2)
    learning_rate: float = Field(default=0.03, gt=0)
    lambda_l2: float = Field(default=10, ge=0)


class LightGBM(Model[LightGBMSettings]):
    presets: ClassVar = {"default": LightGBMSettings()}

    def fit(self, rows: ModelInput, split: Split, context: FitContext) -> np.ndarray:
        self.encoder = Encoder.fit(rows, split, context.seed)
        # `transform_training` encodes each row without its label.
        train_matrix = build_matrix(self.encoder.transform_training(rows, split.fit))
        validation_matrix = build_matrix(self.encoder.transform_training(rows, split.held))
        parameters = self.settings.model_dump(exclude={"calibration"})
        parameters |= {"objective": "binary", "seed": context.seed, "num_threads": context.threads}
        parameters |= {"deterministic": True, "force_col_wise": True, "verbose": -1}
        labels, weights = split.labels[split.fit], split.weights[split.fit]
        dataset = lightgbm.Dataset(train_matrix, labels, weight=weights)
        self.booster = lightgbm.train(parameters, dataset)
        log_odds = np.full(len(rows), np.nan)
        log_odds[split.held] = self.booster.predict(validation_matrix, raw_score=True)
        return log_odds

    def score(self, rows: ModelInput, row_indices: np.ndarray) -> np.ndarray:
        matrix = build_matrix(self.encoder.transform(rows, row_indices))
        return self.booster.predict(matrix, raw_score=True)

    def save(self, directory: Path) -> None:
        self.encoder.save(directory)
        self.booster.save_model(directory / "booster.txt")

    @classmethod
    def load(cls, directory: Path, settings: LightGBMSettings) -> Self:
        model = cls(settings)
        model.encoder = Encoder.load(directory)
        model.booster = lightgbm.Booster(model_file=directory / "booster.txt")
        return model


def build_matrix(encoded: EncodedFeatures) -> np.ndarray:
    return np.hstack([encoded.numbers, encoded.categories])
