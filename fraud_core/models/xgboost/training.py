"""Fitting the bag: selecting its parameters, then boosting all members in lockstep."""

import itertools
import math
from dataclasses import asdict, replace
from functools import partial

import numpy as np
import xgboost as xgb

from fraud_core.data.folds import (
    Fold,
    iter_stratified_folds,
    iter_validation_first_folds,
    list_validation_windows,
)
from fraud_core.data.split import Split
from fraud_core.features.encoders.encoder import Encoder
from fraud_core.features.model_input import ModelInput
from fraud_core.models import bagging
from fraud_core.models.base import FitContext
from fraud_core.models.xgboost.member import FRAUD_WEIGHT_ATTRIBUTE, BagMember
from fraud_core.models.xgboost.search import SearchResult, search_parameters
from fraud_core.models.xgboost.settings import TreeParameters, XGBoostSettings
from fraud_core.models.xgboost.training_set import TrainingSet
from fraud_core.settings import get_settings

TREES_PER_CHECK = 10
MIN_GAIN = 1e-3  # The fraction of the loss that more trees must save.


class BagTrainer:
    def __init__(
        self,
        rows: ModelInput,
        split: Split,
        encoder: Encoder,
        settings: XGBoostSettings,
        context: FitContext,
    ) -> None:
        self._split, self._settings, self._context = split, settings, context
        self._column_names = [*encoder.number_names, *encoder.category_names]
        self._training_set = TrainingSet(rows, split, encoder, settings, context)

    def run(self) -> tuple[list[xgb.Booster], np.ndarray]:
        """Return the boosters, and out-of-fold log-odds along `split.train`."""
        settings, seed, training_set = self._settings, self._context.seed, self._training_set
        self.selection = self._select_parameters()
        iter_seed_folds = (
            iter_validation_first_folds if settings.held_is_a_fold else iter_stratified_folds
        )
        seeds = range(seed * settings.n_seeds, (seed + 1) * settings.n_seeds)
        folds, depths = [], []
        for fold_seed, depth in zip(seeds, itertools.cycle(self.selection.parameters.depths)):
            for fold in iter_seed_folds(self._split, settings.n_folds, fold_seed):
                folds.append(fold)
                depths.append(depth)
        validation_masks = np.array([fold.validation_mask for fold in folds])
        boosters = self._boost_members(folds, depths, validation_masks)
        for booster in boosters:
            booster.set_attr(**{FRAUD_WEIGHT_ATTRIBUTE: repr(math.log(training_set.fraud_weight))})
        self._context.progress(0.9, "scoring training rows out of fold")
        return boosters, training_set.predict_log_odds(boosters, validation_masks)

    def get_fitted_params(self) -> dict[str, str | float]:
        """After `run`, return the selected parameters and the columns that were dropped."""
        values = asdict(self.selection.parameters)
        values["depths"] = ", ".join(map(str, values["depths"]))
        columns = zip(self._column_names, self.selection.column_probabilities, strict=True)
        if unstable := [name for name, probability in columns if not probability]:
            values["unstable_columns"] = ", ".join(unstable)
        return values

    def _select_parameters(self) -> SearchResult:
        settings, training_set = self._settings, self._training_set
        result = SearchResult(
            TreeParameters(**settings.get_fixed_parameters()),
            np.ones(len(training_set.feature_types)),
        )
        windows = list_validation_windows(self._split, self._context.seed)
        if settings.search:
            self._context.progress(0, "selecting tree settings")
            result = search_parameters(training_set, windows, result)
        if settings.tuning_seconds:
            from fraud_core.models.xgboost.tuning import tune_parameters  # Imports Optuna.

            result = tune_parameters(training_set, windows, result)
        return result

    def _boost_members(
        self, folds: list[Fold], depths: list[int], validation_masks: np.ndarray
    ) -> list[xgb.Booster]:
        """Return one booster per fold, truncated to the tree count with the least pooled loss."""
        settings, context, training_set = self._settings, self._context, self._training_set
        validation = training_set.draw_sample(validation_masks.max(axis=0), [context.seed])
        member_indices = [np.flatnonzero(mask) for mask in validation_masks[:, validation.indices]]
        members = [
            self._create_member(
                fold, depth, validation.matrix[indices], context.seed * len(folds) + index
            )
            for index, (fold, depth, indices) in enumerate(
                zip(folds, depths, member_indices, strict=True)
            )
        ]
        weights = validation.weights
        if settings.search:
            weights = weights * self._split.compute_recency_weights(validation.indices)
        counts = [*range(TREES_PER_CHECK, settings.max_trees, TREES_PER_CHECK), settings.max_trees]
        # Each call sends a member's sample to Dask again, so there one call covers ten checks.
        stride = 10 if get_settings().dask_address else 1
        losses = context.curves.setdefault("out_of_fold_log_loss", [])
        best_count, best_loss = 0, math.inf
        for index, count in enumerate(counts):
            if index % stride == 0:
                results = context.map_in_parallel(
                    partial(BagMember.boost, tree_counts=counts[index : index + stride]), members
                )
                members = [member for member, _ in results]
            margins = [margins_by_count[index % stride] for _, margins_by_count in results]
            pooled = bagging.average_out_of_fold(
                len(validation.labels), list(zip(member_indices, margins, strict=True))
            )
            losses.append(bagging.compute_logistic_loss(pooled, validation.labels, weights))
            if count <= settings.min_trees or losses[-1] < best_loss * (1 - MIN_GAIN):
                best_count, best_loss = count, losses[-1]
            elif count - best_count >= settings.patience:
                break
            context.progress(0.9 * count / max(count + 100, settings.min_trees), f"{count} trees")
        return [member.booster[:best_count] for member in members if member.booster is not None]

    def _create_member(
        self, fold: Fold, depth: int, validation_matrix: np.ndarray, seed: int
    ) -> BagMember:
        parameters, probabilities = self.selection.parameters, self.selection.column_probabilities
        sample = self._training_set.draw_sample(
            fold.train_mask, [seed, 1], parameters.max_sample_rows
        )
        column_mask = np.random.default_rng([seed, 4]).random(len(probabilities)) < probabilities
        return self._training_set.create_member(
            sample, validation_matrix, replace(parameters, depths=(depth,)), seed, column_mask
        )
