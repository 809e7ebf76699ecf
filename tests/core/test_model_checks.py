"""`check_model` rejects a model that breaks any one rule of the contract."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

from fraud_core.model_checks import check_model
from fraud_core.models.logistic import Logistic


class UnscoredValidationRows(Logistic):
    def fit(self, rows, split, context):
        return np.full_like(super().fit(rows, split, context), np.nan)


class InSampleScores(Logistic):
    def fit(self, rows, split, context):
        return super().fit(rows, split, context) + 4 * split.labels - 2


class InvertedScores(Logistic):
    def score(self, rows, row_indices):
        return -super().score(rows, row_indices)


class WeightedScores(Logistic):
    def score(self, rows, row_indices):
        return super().score(rows, row_indices) + 3


class PickledState(Logistic):
    def save(self, directory):
        (directory / "state.bin").write_bytes(pickle.dumps(self.coefficients))


class SavedRawValues(Logistic):
    def fit(self, rows, split, context):
        self.shops = rows.frame["shop"]
        return super().fit(rows, split, context)

    def save(self, directory):
        self.shops.to_frame().write_csv(directory / "shops.csv")


class BatchDependentScores(Logistic):
    def score(self, rows, row_indices):
        return super().score(rows, row_indices) + len(row_indices) / 1e4


class TableDependentScores(Logistic):
    def score(self, rows, row_indices):
        return super().score(rows, row_indices) + len(rows) / 1e4


class PropagatedNulls(Logistic):
    def score(self, rows, row_indices):
        return super().score(rows, row_indices) + 0 * rows.frame["amount"].to_numpy()[row_indices]


class FittedOnTestRows(Logistic):
    def fit(self, rows, split, context):
        return super().fit(rows, split, context) + rows.frame["amount"].mean() / 1e4


class Unseeded(Logistic):
    seeds = iter(range(2))

    def fit(self, rows, split, context):
        return super().fit(rows, split, replace(context, seed=next(self.seeds)))


@pytest.mark.parametrize(
    ("model_class", "rule"),
    [
        (UnscoredValidationRows, "finite for every row of `split.held`"),
        (InSampleScores, "out-of-fold log-odds"),
        (InvertedScores, "AUROC"),
        (WeightedScores, "population's fraud rate"),
        (PickledState, "no pickle.*state.bin"),
        (SavedRawValues, "no raw value.*shops.csv"),
        (BatchDependentScores, "any subset and order"),
        (TableDependentScores, "earlier rows"),
        (PropagatedNulls, "missing numbers"),
        (FittedOnTestRows, "not on the test rows"),
        (Unseeded, "`context.seed`"),
    ],
)
def test_a_violation_names_its_rule(model_class, rule):
    with pytest.raises(AssertionError, match=rule):
        check_model(model_class, {"n_folds": 2, "inverse_penalties": [0.03]})
