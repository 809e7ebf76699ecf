"""The selection of tree settings, on tables where the right choice is known."""

from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
from scipy.special import expit

from fraud_core.data.folds import list_validation_windows
from fraud_core.data.split import Split
from fraud_core.features.encoders.encoder import Encoder
from fraud_core.models.base import FitContext
from fraud_core.models.xgboost import search, training_set
from fraud_core.models.xgboost.settings import TreeParameters, XGBoostSettings
from fraud_core.models.xgboost.training import BagTrainer
from tests.support.payments import prepare_frame

ROW_COUNT = 4000
TIME = np.arange(ROW_COUNT) / ROW_COUNT
INPUTS = np.random.default_rng(0).normal(size=(36, ROW_COUNT))
SMALL_BAG = {"n_seeds": 1, "n_folds": 1, "max_trees": 10}


@pytest.fixture(scope="module")
def build_trainer(tmp_path_factory):
    """Return a function that builds a trainer for labels drawn from the given log-odds."""
    frame = pl.DataFrame(INPUTS.T).with_columns(
        time=pl.Series([datetime(2026, 1, 1) + timedelta(seconds=s) for s in range(ROW_COUNT)]),
        fraud=pl.Series(np.arange(ROW_COUNT) % 2),
    )
    options = {"label": "fraud", "time": "time", "core_features_only": True}
    rows = prepare_frame(frame, tmp_path_factory.mktemp("rows"), **options).rows

    def build(log_odds, context=None, **settings):
        labels = np.random.default_rng(1).random(ROW_COUNT) < expit(log_odds)
        indices = np.arange(ROW_COUNT)
        parts = np.split(indices, [ROW_COUNT * 4 // 5, ROW_COUNT])
        split = Split("time", *parts, labels.astype(np.float32), np.ones(ROW_COUNT), indices)
        settings = XGBoostSettings(**SMALL_BAG | settings)
        return BagTrainer(rows, split, Encoder.fit(rows, split), settings, context or FitContext())

    return build


def select_parameters(trainer):
    trainer.run()
    return trainer.selection.parameters


def test_an_additive_signal_gets_shallow_trees_and_an_interaction_deep_ones(build_trainer):
    additive = select_parameters(build_trainer(INPUTS[:6].sum(axis=0) - 2))
    interaction = select_parameters(build_trainer(4 * np.sign(INPUTS[:3] + 0.5).prod(axis=0)))
    assert (additive.depths, interaction.depths) == (search.SHALLOW_DEPTHS, search.DEEP_DEPTHS)
    assert additive.recency_half_life == 0


def test_a_sharp_threshold_in_the_tail_gets_more_bins(build_trainer):
    trainer = build_trainer(14 * (np.abs(INPUTS[:4]) > 2.42).any(axis=0) - 7)
    assert select_parameters(trainer).n_bins == 256


def test_a_lasting_change_gets_recency_weights(build_trainer):
    trainer = build_trainer(3 * np.where(TIME < 0.3, INPUTS[0], INPUTS[1]) - 2)
    assert select_parameters(trainer).recency_half_life > 0


def test_a_column_whose_sign_alternates_is_dropped(build_trainer):
    sign = np.array([1.5, 1.5, -1, -0.5, -1])[(TIME * 5).astype(int)]
    trainer = build_trainer(2 * INPUTS[0] + sign * INPUTS[1] - 2, recency_half_life=0)
    (booster,), _ = trainer.run()
    assert "column_1" in trainer.get_fitted_params()["unstable_columns"].split(", ")
    assert {"f0", "f1"} & set(booster.get_score()) == {"f0"}


def test_uninformative_columns_are_subsampled_but_not_dropped(build_trainer):
    trainer = build_trainer(4 * INPUTS[30] - 2)
    trainer.run()
    probabilities = trainer.selection.column_probabilities
    assert probabilities[30] == 1
    assert np.count_nonzero((probabilities > 0) & (probabilities < 1)) >= 16


@pytest.mark.parametrize("options", [{}, {"tuning_seconds": 600, "tuning_trials": 2}])
def test_a_given_setting_is_never_changed(build_trainer, options):
    fixed = {"depths": (6,), "learning_rate": 0.07, "n_bins": 16, "l2": 3, "column_share": 0.4}
    parameters = select_parameters(build_trainer(INPUTS[:6].sum(axis=0) - 2, **fixed, **options))
    assert {name: getattr(parameters, name) for name in fixed} == fixed


def test_without_search_the_defaults_are_used(build_trainer):
    assert select_parameters(build_trainer(INPUTS[0], search=False)) == TreeParameters()


def test_tuning_improves_on_its_start_and_stops_at_its_budget(build_trainer):
    log_odds, context = 3 * np.where(TIME < 0.2, INPUTS[0], INPUTS[1]) - 2, FitContext()
    trainer = build_trainer(log_odds, context, search=False, tuning_seconds=600, tuning_trials=5)
    parameters = select_parameters(trainer)
    first, *others = context.curves["trial_log_loss"]
    assert len(others) == 4 and min(others) < first
    assert parameters.l2 != TreeParameters().l2

    context = FitContext()
    build_trainer(log_odds, context, search=False, tuning_seconds=1e-9).run()
    assert len(context.curves["trial_log_loss"]) == 1


def test_a_limited_sample_keeps_the_frauds_and_the_weighted_odds(build_trainer):
    data = build_trainer(INPUTS[0] - 3)._training_set
    full, limited = (data.draw_sample(np.ones(ROW_COUNT, bool), [0], limit) for limit in (0, 1000))
    assert len(limited.labels) == pytest.approx(1000, rel=0.1)
    assert limited.labels.sum() == full.labels.sum()
    assert limited.weights.sum() == pytest.approx(full.weights.sum(), rel=0.1)


def test_a_table_too_large_to_cache_gives_the_same_scores(build_trainer, monkeypatch):
    _, expected = build_trainer(INPUTS[0] - 2, search=False).run()
    monkeypatch.setattr(training_set, "MAX_CACHED_CELLS", 0)
    np.testing.assert_array_equal(build_trainer(INPUTS[0] - 2, search=False).run()[1], expected)


def test_validation_windows_follow_their_training_rows(build_trainer):
    windows = list_validation_windows(build_trainer(INPUTS[0], search=False)._split, seed=0)
    bounds = [np.flatnonzero(window.validation_mask)[[0, -1]].tolist() for window in windows]
    assert bounds == [[3200, 3999], [2400, 3199], [1600, 2399]]
    assert [np.flatnonzero(window.train_mask)[-1] for window in windows] == [3199, 2399, 1599]
