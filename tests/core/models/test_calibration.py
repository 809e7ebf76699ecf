import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from fraud_core.errors import InputError
from fraud_core.models.calibration import Calibration, adapt_calibration, fit_calibration
from tests.support.comparisons import run_comparison

SLOW_MODULES = {"sklearn", "pandas", "matplotlib", "torch", "tensorflow", "mlflow", "prefect"}
METHODS = ("platt", "isotonic")
WIDE_RANGE = np.unique(np.r_[np.linspace(-60, 60, 2001), -1e4, -500, 500, 1e4])


def generate_log_odds_and_labels(n_rows=60_000, seed=0):
    random = np.random.default_rng(seed)
    log_odds = random.normal(-5, 2, n_rows)
    return log_odds, random.random(n_rows) < 1 / (1 + np.exp(-log_odds))


def test_platt_is_chosen_for_a_linear_distortion_and_equals_a_logistic_regression():
    log_odds, labels = generate_log_odds_and_labels()
    scores = 2 * log_odds + 3
    calibration = fit_calibration(scores, labels)
    reference = LogisticRegression(C=1e9, tol=1e-8).fit(scores[:, None], labels)
    assert calibration.method == "platt"
    assert calibration.slope == pytest.approx(reference.coef_[0, 0], rel=0.01)
    assert calibration.knots_out[0] == pytest.approx(reference.intercept_[0], abs=0.03)


def test_isotonic_is_chosen_for_a_nonlinear_distortion_and_wins_on_new_rows():
    log_odds, labels = generate_log_odds_and_labels()
    new_log_odds, new_labels = generate_log_odds_and_labels(seed=1)
    chosen, platt = (
        fit_calibration(np.exp(log_odds / 2), labels, method=m) for m in (None, "platt")
    )
    losses = [
        log_loss(new_labels, c.to_probabilities(np.exp(new_log_odds / 2))) for c in (chosen, platt)
    ]
    assert chosen.method == "isotonic"
    assert losses[0] < 1.01 * log_loss(new_labels, 1 / (1 + np.exp(-new_log_odds))) < losses[1]
    assert len(chosen.knots_in) < 100


@pytest.mark.parametrize("method", METHODS)
def test_weights_undo_the_sampling_of_legitimate_rows(method):
    log_odds, labels = generate_log_odds_and_labels()
    is_sampled = labels | (np.arange(len(labels)) % 20 == 0)
    weights = np.where(labels, 1, 20)[is_sampled]
    calibration = fit_calibration(
        log_odds[is_sampled] + 3, labels[is_sampled], weights, method=method
    )
    assert calibration.to_probabilities(log_odds + 3).mean() == pytest.approx(
        labels.mean(), rel=0.1
    )


@pytest.mark.parametrize("method", METHODS)
@given(rows=st.lists(st.tuples(st.floats(-40, 40, width=32), st.booleans()), max_size=40))
def test_any_map_is_strictly_increasing_and_never_certain(method, rows):
    scores, labels = np.array([(0, False), (0, True), *rows]).T
    calibration = fit_calibration(scores, labels, method=method)
    probabilities = calibration.to_probabilities(WIDE_RANGE)
    assert (np.diff(probabilities) > 0).all()
    lowest, highest = calibration.to_probabilities(np.array([-np.inf, np.inf]))
    assert 0 < lowest < highest < 1


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("gap", [0.01, 5, 1000])
def test_three_perfectly_separated_frauds_do_not_give_extreme_probabilities(method, gap):
    labels = np.arange(2000) < 3
    scores = np.where(labels, gap, -gap) * np.linspace(1, 1.1, 2000)
    probabilities = fit_calibration(scores, labels, method=method).to_probabilities(scores)
    assert probabilities.max() < 0.95
    assert probabilities.sum() == pytest.approx(3, rel=0.02)


def test_a_saved_map_gives_the_same_probabilities():
    calibration = fit_calibration(*generate_log_odds_and_labels(), method="isotonic")
    loaded = Calibration.model_validate_json(calibration.model_dump_json())
    assert np.array_equal(
        loaded.to_probabilities(WIDE_RANGE), calibration.to_probabilities(WIDE_RANGE)
    )


def test_one_class_is_refused():
    with pytest.raises(InputError, match="one class"):
        fit_calibration(np.arange(5), np.zeros(5))


def test_scoring_imports_no_slow_module(tmp_path):
    table = pl.DataFrame(
        dict(zip(("risk", "fraud"), generate_log_odds_and_labels(3000), strict=True))
    )
    comparison = run_comparison(table, tmp_path, ["logistic"], label="fraud")
    program = (
        "import sys, polars; from fraud_core.score import Scorer;"
        "scores = Scorer.load(sys.argv[1]).score(polars.DataFrame({'risk': [9.0]}));"
        "print(scores['decision'][0], *sys.modules)"
    )
    command = [sys.executable, "-c", program, comparison.models["logistic"].bundle_folder]
    decision, *modules = subprocess.check_output(command, text=True).split()
    assert decision == "review"
    assert not SLOW_MODULES & set(modules)


def compute_adapted_ratio(shifts, row_count):
    """Return the adapted map's mean over the true one, after blocks with these log-odds shifts."""
    log_odds = np.random.default_rng(0).normal(-4, 1.5, row_count)
    shifted = log_odds + np.repeat(shifts, row_count // len(shifts))
    labels = np.random.default_rng(1).logistic(size=row_count) < shifted
    identity = Calibration(method="platt", knots_in=(0,), knots_out=(0,), slope=1)
    adapted = adapt_calibration(identity, log_odds, labels, np.ones(row_count))
    assert (np.diff(adapted.to_probabilities(WIDE_RANGE)) > 0).all()
    return adapted.to_probabilities(log_odds).mean() / identity.to_probabilities(log_odds).mean()


def test_adaptation_follows_a_lasting_change_but_not_a_burst_or_few_frauds():
    assert compute_adapted_ratio([0], 30_000) == pytest.approx(1, abs=0.05)
    assert compute_adapted_ratio([0.8], 30_000) == pytest.approx(1.95, abs=0.1)
    assert compute_adapted_ratio([0, 0, 0, 2.6, 0, 0], 6_000) < 1.4  # The same total of frauds.
    assert 1 < compute_adapted_ratio([0.8], 120) < 1.5
