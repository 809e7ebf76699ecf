"""The `xgboost` family: a bag of boosters, scored as one forest."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import ClassVar, Self

import numpy as np
import xgboost as xgb

from fraud_core.data.split import Split
from fraud_core.features.encoders.encoder import Encoder
from fraud_core.features.model_input import ModelInput
from fraud_core.models import bagging
from fraud_core.models.base import FitContext, Model
from fraud_core.models.xgboost.forest import Forest
from fraud_core.models.xgboost.member import build_matrix
from fraud_core.models.xgboost.settings import PRESETS, XGBoostSettings
from fraud_core.models.xgboost.training import BagTrainer
from fraud_core.utils.parallel import map_in_parallel


class BaggedXGBoost(Model[XGBoostSettings]):
    presets: ClassVar = PRESETS
    _selected_params: Mapping[str, str | float] = {}  # Only `fit` sets it.

    def fit(self, rows: ModelInput, split: Split, context: FitContext) -> np.ndarray:
        self.encoder = Encoder.fit(rows, split, context.seed)
        training = BagTrainer(rows, split, self.encoder, self.settings, context)
        log_odds = np.full(len(rows), np.nan)
        self.boosters, log_odds[split.train] = training.run()
        self._selected_params = training.get_fitted_params()
        return log_odds

    def score(self, rows: ModelInput, row_indices: np.ndarray) -> np.ndarray:
        if len(row_indices) <= bagging.BATCH_ROWS:
            return self._forest.predict_log_odds(self._build_matrix(rows, row_indices))
        matrices = (self._build_matrix(rows, b) for b in bagging.split_into_batches(row_indices))
        return np.concatenate(list(map_in_parallel(self._forest.predict_log_odds, matrices)))

    def compute_contributions(
        self, rows: ModelInput, row_indices: np.ndarray
    ) -> dict[str, np.ndarray]:
        sources, source_indices = self._sources
        contributions = self._forest.compute_contributions(
            self._build_matrix(rows, row_indices), self._node_means, source_indices
        )
        return dict(zip(sources, contributions, strict=True))

    def get_fitted_params(self) -> dict[str, str | float]:
        sizes = {"members": len(self.boosters), "trees": self.boosters[0].num_boosted_rounds()}
        return {**sizes, **self._selected_params}

    def save(self, directory: Path) -> None:
        self.encoder.save(directory)
        for index, booster in enumerate(self.boosters):
            (directory / f"member-{index:03}.ubj").write_bytes(booster.save_raw("ubj"))

    @classmethod
    def load(cls, directory: Path, settings: XGBoostSettings) -> Self:
        model = cls(settings)
        model.encoder = Encoder.load(directory)
        model.boosters = [
            xgb.Booster({"nthread": 1}, model_file=bytearray(path.read_bytes()))
            for path in sorted(directory.glob("member-*.ubj"))
        ]
        return model

    def _build_matrix(self, rows: ModelInput, row_indices: np.ndarray) -> np.ndarray:
        return build_matrix(self.encoder.transform(rows, row_indices))

    @cached_property
    def _forest(self) -> Forest:
        return Forest.from_boosters(self.boosters)

    @cached_property
    def _node_means(self) -> np.ndarray:
        return self._forest.compute_node_means()

    @cached_property
    def _sources(self) -> tuple[list[str], np.ndarray]:
        """The distinct inputs, and the index among them of each matrix column's input."""
        names = [*self.encoder.number_sources, *self.encoder.category_names]
        sources, indices = np.unique(names, return_inverse=True)
        return sources.tolist(), indices
