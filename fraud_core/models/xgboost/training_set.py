"""The training rows as XGBoost reads them: encoded, sampled and weighted for each member."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
import xgboost as xgb

from fraud_core.data.folds import iter_validation_first_folds
from fraud_core.data.split import Split
from fraud_core.features.encoders.encoder import Encoder
from fraud_core.features.model_input import ModelInput
from fraud_core.models import bagging
from fraud_core.models.bagging import WeightedSampler
from fraud_core.models.base import FitContext
from fraud_core.models.xgboost.forest import Forest
from fraud_core.models.xgboost.member import BagMember, Sample, build_matrix, get_feature_types
from fraud_core.models.xgboost.settings import TreeParameters, XGBoostSettings

MAX_FRAUDS = 20_000  # In one member's sample. Above it, the members together still see more.
MIN_LEGITIMATE, MAX_LEGITIMATE = 4_000, 40_000
MAX_CACHED_CELLS = 50_000_000  # A larger table is encoded on demand, to bound memory.
PILOT_TREE_COUNT, PILOT_PARAMETERS = 20, TreeParameters(learning_rate=0.4, depths=(4,))


class TrainingSet:
    """Indices and masks run along `split.train`, which is in time order."""

    def __init__(
        self,
        rows: ModelInput,
        split: Split,
        encoder: Encoder,
        settings: XGBoostSettings,
        context: FitContext,
    ) -> None:
        self.split, self.settings, self.context = split, settings, context
        self._rows, self._encoder = rows, encoder
        self.feature_types = get_feature_types(encoder)
        self.labels = split.labels[split.train]
        is_fraud, weights = self.labels == 1, split.weights[split.train]
        self._weights = weights / weights[is_fraud].mean()
        self._odds = weights[is_fraud].sum() / weights[~is_fraud].sum()
        requested = math.inf if settings.fraud_weight == "balanced" else settings.fraud_weight
        self.fraud_weight = max(1.0, min(requested, 1 / self._odds))
        self._matrix: np.ndarray | None = None
        if len(self) * len(self.feature_types) <= MAX_CACHED_CELLS:
            self._matrix = np.concatenate([self._encode_rows(each) for each in self._get_batches()])
        self._sampler = self._fit_sampler()

    def __len__(self) -> int:
        return len(self.labels)

    def count_sampled_rows(self, mask: np.ndarray) -> float:
        """Return the expected size of a sample of `mask` with no `max_rows`."""
        return float(self._sampler.probabilities[mask].sum())

    def draw_sample(self, mask: np.ndarray, seed: list[int], max_rows: int = 0) -> Sample:
        """Return a weighted sample of `mask`, of about `max_rows` rows at most unless that is 0."""
        sampler = self._sampler
        if max_rows and (row_count := self.count_sampled_rows(mask)) > max_rows:
            # Frauds are scarcer, so they are thinned only if they fill half of the sample.
            fraud_count = self.count_sampled_rows(mask & (self.labels == 1))
            legitimate_count = row_count - fraud_count
            new_fraud_count = min(fraud_count, max(max_rows / 2, max_rows - legitimate_count))
            fractions = np.where(
                self.labels == 1,
                new_fraud_count / max(fraud_count, 1),
                (max_rows - new_fraud_count) / max(legitimate_count, 1),
            )
            # A sampled fraud keeps its weight, which is the unit of the penalties.
            weights = sampler.weights * new_fraud_count / max(fraud_count, 1)
            sampler = WeightedSampler(sampler.probabilities * fractions, weights)
        return self._draw_with(sampler, mask, seed)

    def create_member(
        self,
        sample: Sample,
        validation_matrix: np.ndarray,
        parameters: TreeParameters,
        seed: int,
        column_mask: np.ndarray | None = None,
    ) -> BagMember:
        """Return a member of depth `parameters.depths[0]`, which splits only on `column_mask`."""
        if parameters.recency_half_life:
            sample = self._weight_by_recency(sample, parameters.recency_half_life)
        settings, odds = self.settings, self._odds * self.fraud_weight
        penalty_scale = max(1.0, sample.labels.sum() / (settings.frauds_per_unit or math.inf))
        booster_parameters = {
            "objective": "binary:logistic",
            "base_score": odds / (1 + odds),
            "max_depth": parameters.depths[0],
            "eta": parameters.learning_rate,
            "subsample": parameters.row_share,
            "colsample_bytree": parameters.column_share,
            "min_child_weight": parameters.min_leaf_weight * penalty_scale,
            "lambda": parameters.l2 * penalty_scale,
            "max_delta_step": settings.max_leaf_step,
            "max_bin": parameters.n_bins,
            "seed": seed,
            "seed_per_iteration": True,  # Members share threads, and so thread-local generators.
            "nthread": 1,
        }
        return BagMember(
            booster_parameters, self.feature_types, sample, validation_matrix, column_mask
        )

    def predict_log_odds(self, boosters: list[xgb.Booster], masks: np.ndarray) -> np.ndarray:
        """Average for each row the boosters that (n_boosters, n_rows) `masks` marks."""
        forests = [Forest.from_boosters([booster]) for booster in boosters]
        batches = ((self._encode_rows(each), masks[:, each]) for each in self._get_batches())
        return np.concatenate(self.context.map_in_parallel(partial(_score_batch, forests), batches))

    def _fit_sampler(self) -> WeightedSampler:
        """Keep the frauds, and oversample the legitimate rows that a pilot model scores highly.

        Those few hard negatives decide precision, and a uniform sample would miss most of them.
        """
        labels, seed = self.labels, self.context.seed
        if (per_fraud := self.settings.legitimate_per_fraud) is None:
            return WeightedSampler(np.ones(len(labels)), self._weights)
        n_legitimate = np.clip(per_fraud * labels.sum(), MIN_LEGITIMATE, MAX_LEGITIMATE)
        uniform = WeightedSampler.from_class_counts(labels, self._weights, MAX_FRAUDS, n_legitimate)
        if n_legitimate > np.count_nonzero(labels == 0) / 2:
            return uniform

        is_fit = next(iter_validation_first_folds(self.split, 1, seed)).train_mask
        sample = self._draw_with(uniform, is_fit, [seed, 2])
        pilot = self.create_member(sample, sample.matrix[:1], PILOT_PARAMETERS, seed)
        pilot.boost([PILOT_TREE_COUNT])
        assert pilot.booster is not None
        margins = self.predict_log_odds([pilot.booster], np.ones((1, len(labels)), bool))
        # The size of a legitimate row's gradient and curvature, as in minimal variance sampling.
        importance = np.sqrt(1 / (1 + np.exp(-margins))) * (labels == 0)
        probabilities = importance * n_legitimate / importance.sum() + uniform.probabilities / 10
        probabilities = np.where(labels == 1, uniform.probabilities, np.minimum(probabilities, 1))
        return WeightedSampler(probabilities, self._weights)

    def _draw_with(self, sampler: WeightedSampler, mask: np.ndarray, seed: list[int]) -> Sample:
        indices, weights = sampler.sample(mask, seed)
        labels = self.labels[indices]
        weights = weights * np.where(labels == 1, self.fraud_weight, 1)
        if self.settings.legitimate_per_fraud is not None:
            weights /= self.fraud_weight  # `min_leaf_weight` and `l2` are then in frauds.
        return Sample(indices, self._encode_rows(indices), labels, weights)

    def _weight_by_recency(self, sample: Sample, half_life: float) -> Sample:
        """Halve the weights every `half_life` of the rows, and keep the frauds' total weight."""
        decay = self.split.compute_recency_weights(sample.indices, half_life)
        if (is_fraud := sample.labels == 1).any():
            decay /= np.average(decay[is_fraud], weights=sample.weights[is_fraud])
        return replace(sample, weights=sample.weights * decay)

    def _get_batches(self) -> list[np.ndarray]:
        return bagging.split_into_batches(np.arange(len(self)))

    def _encode_rows(self, indices: np.ndarray) -> np.ndarray:
        if self._matrix is not None:
            return self._matrix[indices]
        return build_matrix(self._encoder.transform_training(self._rows, self.split.train[indices]))


def _score_batch(forests: list[Forest], batch: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    matrix, masks = batch
    pairs = zip(forests, map(np.flatnonzero, masks), strict=True)
    return bagging.average_out_of_fold(
        len(matrix),
        [(indices, forest.predict_log_odds(matrix[indices])) for forest, indices in pairs],
    )
