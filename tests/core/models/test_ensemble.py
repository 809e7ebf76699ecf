from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from scipy.special import expit

from fraud_core.data.split import Split
from fraud_core.errors import DoesNotApply
from fraud_core.features.model_input import ModelInput
from fraud_core.features.plan import FeaturePlan
from fraud_core.models.base import FitContext
from fraud_core.models.ensemble import Ensemble, EnsembleSettings


def fit_ensemble(labels, **parent_scores):
    """Fit with every row in the validation set."""
    indices = np.arange(len(labels))
    split = Split(
        "random",
        indices[:0],
        indices,
        indices[:0],
        labels.astype(np.float32),
        np.ones(len(indices)),
        indices,
    )
    rows = ModelInput(
        pl.DataFrame(), np.empty((len(indices), 0)), FeaturePlan(inputs={}), parent_scores
    )
    model = Ensemble(EnsembleSettings())
    return model, model.fit(rows, split, FitContext()), rows, split


def test_the_informative_parent_gets_all_weight_and_none_is_negative():
    rng = np.random.default_rng(0)
    truth = rng.normal(-3, 2, 20_000)
    labels = rng.random(len(truth)) < expit(truth)
    model, *_ = fit_ensemble(labels, good=truth, noise=rng.permutation(truth), wrong=-6 - truth)
    assert model.stacking_weights.weights == pytest.approx(
        {"good": 1, "noise": 0, "wrong": 0}, abs=0.07
    )
    assert min(model.stacking_weights.weights.values()) >= 0


@pytest.mark.parametrize("n_frauds", [1, 3])
def test_a_few_frauds_that_are_fully_separated_leave_it_near_the_average(n_frauds):
    labels = np.arange(300) < n_frauds
    scores = np.where(labels, 2.0, -6.0)
    model, out_of_fold_logits, *_ = fit_ensemble(labels, first=scores, second=scores - 0.5)
    assert model.stacking_weights.weights == pytest.approx({"first": 0.5, "second": 0.5}, abs=0.25)
    assert np.isfinite(out_of_fold_logits).all()


def test_a_validation_row_is_scored_by_a_blend_that_never_saw_its_fold():
    rng = np.random.default_rng(1)
    first, second = rng.normal(-2, 1, (2, 500))
    model, out_of_fold_logits, rows, split = fit_ensemble(
        rng.random(500) < expit(first), first=first, second=second
    )
    in_fold = split.assign_folds(5, 0) == 0
    # Unlike labels, weights do not move rows between folds.
    reweighted = replace(split, weights=np.where(in_fold & (split.labels == 0), 50.0, 1.0))
    refitted_logits = model.fit(rows, reweighted, FitContext())
    np.testing.assert_array_equal(refitted_logits[in_fold], out_of_fold_logits[in_fold])
    assert np.abs(refitted_logits - out_of_fold_logits)[~in_fold].mean() > 0.5


def test_one_parent_raises_does_not_apply():
    with pytest.raises(DoesNotApply, match="two finished models"):
        fit_ensemble(np.arange(50) < 5, only=np.zeros(50))
