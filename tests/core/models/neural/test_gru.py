import subprocess
import sys
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from scipy.special import expit

from fraud_core.data import ato
from fraud_core.data.column_types import TIME
from fraud_core.errors import DoesNotApply
from fraud_core.evaluation.metrics import compute_auroc, compute_average_precision
from fraud_core.features.build import build_model_input, sort_canonically
from fraud_core.models.base import FitContext
from fraud_core.models.bundle import ModelBundle
from fraud_core.models.neural.gru import kernels, steps
from fraud_core.models.neural.gru.model import Gru, GruSettings
from fraud_core.models.occlusion import list_input_names
from tests.support.payments import generate_payments, prepare_frame, train_models_locally

pytestmark = pytest.mark.integration

# Not the article's: the run-up is large amounts, and fraud itself is hard to tell from it.
TAKEOVER = ato.Constants(
    rows_per_account=50,
    fraud_rate=None,
    leave_chance=(0.02, 0.35, 0.3, 0.1),
    amount_factor=(1.0, 3.0, 0.4, 0.6),
    amount_spread=(0.5, 0.5, 0.5, 0.5),
)
NAMES = {"account_id": "user", "timestamp": "day", "txn_amount": "paid", "merchant_cat": "trade"}
ROLES = {
    "label": "fraud",
    "time": "day",
    "time_unit": "d",
    "entities": ("user",),
    "split": "entity",
}


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    frame = ato.generate(20_000, 1, TAKEOVER).rename(NAMES)
    noise = np.random.default_rng(0).random(frame.height)
    frame = frame.with_columns(
        paid_in_cents=pl.col("paid") * 100, weather=np.where(noise < 0.3, "rain", "sun"), wet=noise
    )
    return prepare_frame(frame, tmp_path_factory.mktemp("takeover"), **ROLES)


@pytest.fixture(scope="module")
def trained(prepared, tmp_path_factory):
    return train_models_locally(prepared, tmp_path_factory.mktemp("models"), ["logistic", "gru"])


@pytest.fixture(scope="module")
def gru(trained):
    return ModelBundle.load(trained["gru"].bundle_folder).model


def score_frame(gru, prepared, frame):
    """Return the frame in order, with a score for each row."""
    frame = sort_canonically(frame, prepared.plan)
    scores = gru.score(build_model_input(frame, prepared.plan), np.arange(frame.height))
    return frame.with_columns(score=scores)


def test_it_beats_history_features_on_a_takeover_of_another_shape(prepared, trained):
    precision = {
        name: compute_average_precision(
            prepared.test_labels, model.probabilities[prepared.split.test]
        )
        for name, model in trained.items()
    }
    assert precision["gru"] > precision["logistic"] + 0.03


def test_the_filter_finds_the_unlabelled_run_up(gru):
    states = gru.step_encoder.state_filter
    normal, fraud = states.initial_probabilities.argmax(), states.fraud_rates.argmax()
    run_up = states.shifts[:, 0].argmax()
    assert len({normal, run_up, fraud}) == 3
    assert states.transition_matrix[run_up, fraud] == pytest.approx(
        TAKEOVER.leave_chance[1], abs=0.07
    )


def test_the_filter_leaves_out_counters_copies_and_uninformative_columns(gru):
    numbers = gru.step_encoder.columns.numbers
    selected = {
        numbers[column]
        for column in gru.step_encoder.observation_encoder.continuous_columns
        if column < len(numbers)
    }
    assert {"account_age", "paid", "paid_in_cents", "wet"} <= set(numbers)
    assert len(selected & {"paid", "paid_in_cents"}) == 1
    assert not selected & {"account_age", "wet"}
    assert (
        gru.step_encoder.columns.categories.index("weather")
        not in gru.step_encoder.observation_encoder.discrete_columns
    )


def test_tied_rows_see_neither_each_other_nor_later_rows(gru, prepared):
    account = prepared.frame.filter(pl.col("user") == pl.col("user").first()).head(24)
    coarse = account.with_columns(pl.col(TIME).gather(pl.int_range(24) // 3 * 3))
    together = score_frame(gru, prepared, coarse)
    for index in range(24):
        row = together[index]
        history = together.filter(pl.col(TIME) < row[TIME].item())
        alone = score_frame(gru, prepared, pl.concat([history, row]))
        assert alone["score"][-1] == pytest.approx(row["score"].item(), abs=1e-6)


def test_a_contribution_is_the_effect_of_a_null_in_the_window(gru, prepared):
    rows, indices = prepared.rows, prepared.split.test[:200]
    contributions = gru.compute_contributions(rows, indices)
    assert list(contributions) == list_input_names(rows)
    # In an account's first rows, the window holds the whole history.
    index = rows.build_account_index()
    is_short = np.isin(indices, index.order[index.earlier_counts < gru.settings.window])
    assert is_short.any()
    for name in ("paid", "wet"):
        occluded = replace(rows, frame=rows.frame.with_columns(rows.frame[name].clear(len(rows))))
        expected = gru.score(rows, indices) - gru.score(occluded, indices)
        np.testing.assert_allclose(contributions[name][is_short], expected[is_short], atol=1e-6)
    frauds = np.flatnonzero(prepared.split.labels == 1)[:100]
    means = {
        name: values.mean() for name, values in gru.compute_contributions(rows, frauds).items()
    }
    assert max(means, key=means.get) in ("paid", "paid_in_cents")


@pytest.mark.parametrize("account_count", [1, 1_000_000])
def test_a_million_rows_in_one_account_or_in_as_many(gru, prepared, account_count):
    rows, indices = prepared.rows, np.arange(1_000_000)
    table = rows.frame[indices % len(rows)].with_columns(
        pl.Series("user", indices % account_count).cast(pl.String),
        pl.Series(TIME, indices * 10**11),
    )
    features = np.broadcast_to(rows.features[0], (len(indices), rows.features.shape[1]))
    scores = gru.score(replace(rows, frame=table, features=features), indices[::100])
    assert np.isfinite(scores).all()
    assert 0 < expit(scores).mean() < 0.5


def test_smoothing_agrees_with_summing_over_every_path():
    rng = np.random.default_rng(0)
    first, transitions, likelihoods = (
        rng.dirichlet([1] * 3),
        rng.dirichlet([1] * 3, 3),
        rng.random((3, 3)),
    )
    paths = np.einsum(
        "a,ab,bc->abc",
        first * likelihoods[0],
        transitions * likelihoods[1],
        transitions * likelihoods[2],
    )
    paths /= paths.sum()
    states, transition_counts = kernels.run_forward_backward(
        np.vstack([likelihoods, likelihoods]), np.array([0, 3, 6]), first, transitions
    )
    np.testing.assert_allclose(states[3:], [np.einsum(f"abc->{row}", paths) for row in "abc"])
    np.testing.assert_allclose(transition_counts, 2 * (paths.sum(axis=2) + paths.sum(axis=0)))


def test_a_sample_of_accounts_with_no_fraud_leaves_the_filter_out(prepared, monkeypatch):
    monkeypatch.setattr(steps, "_MAX_FIT_ROWS", 100)
    rows, split, labels = prepared.rows, prepared.split, prepared.split.labels.copy()
    labels[steps._sample_accounts(rows, split).order] = 0
    encoder = steps.StepEncoder.fit(rows, replace(split, labels=labels), 10, FitContext())
    assert not encoder.transform(rows, split.test).log_odds.any()


def test_a_table_without_accounts_does_not_apply(tmp_path):
    plain = prepare_frame(generate_payments(600).select("amount", "fraud"), tmp_path, label="fraud")
    with pytest.raises(DoesNotApply, match="set entities and time"):
        Gru(Gru.presets["default"]).fit(plain.rows, plain.split, FitContext())


def test_scoring_needs_no_tensorflow_and_loading_it_prints_nothing(prepared, trained):
    script = f"""
import sys
from fraud_core.models.bundle import ModelBundle
from fraud_core.prepare import Prepared
from fraud_core.store import ArtifactRef
prepared = Prepared.open(ArtifactRef.model_validate_json({prepared.ref.model_dump_json()!r}))
bundle = ModelBundle.load({str(trained["gru"].bundle_folder)!r})
bundle.predict_probabilities(prepared.rows, prepared.split.test)
print("tensorflow" in sys.modules)
from fraud_core.models.neural.gru.training import tf
tf.ones(2) + 1
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (process.stdout, process.stderr) == ("False\n", "")


@pytest.mark.parametrize("card", [pl.lit(7), pl.col("payment")], ids=["one", "one a row"])
def test_it_learns_whatever_the_number_of_accounts(card, tmp_path):
    prepared = prepare_frame(generate_payments(1500).with_columns(card=card), tmp_path)
    model = Gru(GruSettings(window=2, min_steps=50))
    model.fit(prepared.rows, prepared.split, FitContext())
    assert (
        compute_auroc(prepared.test_labels, model.score(prepared.rows, prepared.split.test)) > 0.8
    )
