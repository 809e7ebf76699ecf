"""One booster of the bag. It references no table, so it can be sent to a Dask worker."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import xgboost as xgb

from fraud_core.features.encoders.encoder import EncodedFeatures, Encoder

# A booster's attribute: the offset that the fraud weight adds to its log-odds.
FRAUD_WEIGHT_ATTRIBUTE = "log_fraud_weight"


@dataclass(frozen=True)
class Sample:
    indices: np.ndarray  # In `split.train`.
    matrix: np.ndarray
    labels: np.ndarray
    weights: np.ndarray


class _Booster(xgb.Booster):
    def _assign_dmatrix_features(self, data: xgb.DMatrix) -> None:
        """Skip what XGBoost repeats for every tree: decoding each column's type, under the GIL."""
        if not getattr(self, "_has_features", False):
            super()._assign_dmatrix_features(data)
            self._has_features = True


@dataclass
class BagMember:
    parameters: dict[str, Any]
    feature_types: list[str]
    sample: Sample
    validation_matrix: np.ndarray  # The rows for early stopping.
    column_mask: np.ndarray | None = None  # The columns that it may split on. None is all.
    booster: xgb.Booster | None = None

    def boost(self, tree_counts: Sequence[int]) -> tuple[Self, list[np.ndarray]]:
        """Boost to each of `tree_counts`; return self and the validation margins at each."""
        train_matrix, validation_matrix = self._matrices
        if self.booster is None:
            self.booster = _Booster(self.parameters, [train_matrix, validation_matrix])
        margins = []
        for count in tree_counts:
            for iteration in range(self.booster.num_boosted_rounds(), count):
                self.booster.update(train_matrix, iteration)
            margins.append(self.booster.predict(validation_matrix, output_margin=True))
        return self, margins

    @cached_property
    def _matrices(self) -> tuple[xgb.DMatrix, xgb.DMatrix]:
        """Cached between calls, so that XGBoost adds only the new trees to its predictions."""
        sample, n_bins = self.sample, self.parameters["max_bin"]
        options: dict[str, Any] = {"feature_types": self.feature_types, "nthread": 1}
        matrix = sample.matrix
        if self.column_mask is not None and not self.column_mask.all():
            # XGBoost skips missing values, and the booster keeps the encoder's column numbers.
            matrix = np.where(self.column_mask, matrix, np.float32(np.nan))
        train_matrix = xgb.QuantileDMatrix(matrix, sample.labels, max_bin=n_bins, **options)
        # Set after the bins are cut: unweighted, they are finest where the frauds are.
        train_matrix.set_weight(sample.weights)
        return train_matrix, xgb.DMatrix(self.validation_matrix, **options)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_matrices"}


def build_matrix(encoded: EncodedFeatures) -> np.ndarray:
    if not encoded.categories.shape[1]:
        return encoded.numbers
    return np.hstack([encoded.numbers, encoded.categories], dtype=np.float32, casting="unsafe")


def get_feature_types(encoder: Encoder) -> list[str]:
    return ["q"] * len(encoder.number_names) + ["c"] * len(encoder.category_names)
