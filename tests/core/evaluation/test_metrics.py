import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest
from sklearn import metrics as reference

from fraud_core.evaluation import metrics
from fraud_core.evaluation.curves import compute_reliability, find_operating_thresholds
from fraud_core.report.formatting import format_exact

ROW = st.tuples(st.integers(0, 1), st.integers(0, 8), st.sampled_from([0.5, 1, 20]))


@given(st.lists(ROW, max_size=60))
def test_the_curve_and_the_log_loss_equal_scikit_learns_with_ties_and_weights(rows):
    labels, scores, weights = np.array([(0, 3, 1), (1, 4, 1), *rows]).T
    scores = scores / 8
    curve = metrics.ThresholdCurve.from_scores(labels, scores, weights)
    expected = reference.roc_curve(labels, scores, sample_weight=weights, drop_intermediate=False)
    np.testing.assert_allclose([curve.fpr, curve.recall, curve.thresholds], expected)
    expected_loss = reference.log_loss(labels, scores, sample_weight=weights)
    losses = metrics.compute_row_log_loss(labels == 1, scores)
    assert np.average(losses, weights=weights) == pytest.approx(expected_loss)


def test_one_class_has_no_ranking_metric():
    assert np.isnan(metrics.compute_auroc(np.zeros(3), np.arange(3)))
    assert np.isnan(metrics.compute_average_precision(np.zeros(3), np.arange(3)))


@pytest.mark.parametrize(
    ("labels", "scores", "cause"),
    [([0, 2], [0, 1], "neither 0 nor 1"), ([0, 1], [0, np.nan], "NaN"), ([0, 1], [0], "row_count")],
)
def test_bad_arrays_are_refused(labels, scores, cause):
    with pytest.raises(ValueError, match=cause):
        metrics.compute_auroc(np.array(labels), np.array(scores))


def test_card_precision_takes_an_accounts_worst_row_and_drops_it_once_caught():
    day, account, score, label = np.array(
        [
            *[(0, 0, 9, 0), (0, 0, 1, 1), (0, 0, 8, 0), (0, 1, 7, 0), (0, 2, 2, 1)],
            *[(1, 0, 9, 0), (1, 1, 5, 1), (1, 2, 4, 1), (1, 3, 3, 0)],
            (2, 1, 9, 1),
        ]
    ).T
    actual = metrics.compute_daily_card_precision(label, score[None], account, day, k=2)
    assert actual.tolist() == [[0.5, 1, 0]]


@pytest.fixture(scope="module")
def rare_fraud():
    random = np.random.default_rng(0)
    probabilities = 1 / (1 + np.exp(-random.normal(-9, 2.2, 200_000)))
    return random.random(len(probabilities)) < probabilities, probabilities


def test_reliability_has_many_bins_at_a_tenth_of_a_per_cent_of_fraud(rare_fraud):
    labels, probabilities = rare_fraud
    true, inflated = (
        compute_reliability(metrics.ThresholdCurve.from_scores(labels, scores), labels.sum())
        for scores in (probabilities, probabilities**0.7)
    )
    assert len(true.predicted) >= 6
    assert np.mean((true.low < true.predicted) & (true.predicted < true.high)) >= 0.8
    assert (inflated.predicted[1:] > inflated.high[1:]).all()


def test_a_reliability_bin_has_scipys_wilson_interval():
    labels = np.arange(200) < 13
    curve = compute_reliability(metrics.ThresholdCurve.from_scores(labels, np.full(200, 0.1)), 13)
    expected = binomtest(13, 200).proportion_ci(method="wilson")
    assert (curve.low[0], curve.high[0]) == pytest.approx(tuple(expected))


@pytest.mark.parametrize("decimal_count", [4, 17])
def test_a_printed_operating_threshold_reaches_its_goal(rare_fraud, decimal_count):
    labels, probabilities = rare_fraud
    probabilities = probabilities.round(decimal_count) + 1e-9
    curve = metrics.ThresholdCurve.from_scores(labels, probabilities)
    thresholds = find_operating_thresholds(curve)
    assert len(thresholds) == 7
    for goal, threshold in thresholds.items():
        text = format_exact(threshold)
        assert len(text) < 16
        is_flagged = probabilities > float(text)
        assert (is_flagged == (probabilities >= float(text))).all()
        target = float(re.search(r"([\d.]+)%", goal)[1]) / 100
        if goal.startswith("Catch"):
            assert target <= is_flagged[labels].mean() < target + 0.02
        else:
            assert 0.9 * target < is_flagged[~labels].mean() <= target
