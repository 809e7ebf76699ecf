import numpy as np
import pytest

from benchmarks.intervals import compute_reference_metrics
from fraud_core.data.split import Split
from fraud_core.evaluation.intervals import compute_ranking_metrics, measure
from fraud_core.evaluation.resamples import MAX_CLUSTERS, Resamples
from fraud_core.evaluation.selection import select_model


def generate_scores(row_count, seed=0):
    random = np.random.default_rng(seed)
    probabilities = 1 / (1 + np.exp(-random.normal(-3, 1.5, row_count)))
    return (random.random(row_count) < probabilities).astype(int), probabilities


def make_split(labels, validation_count):
    rows = np.arange(len(labels))
    fit, validation, test = rows[validation_count:], rows[:validation_count], rows[:0]
    return Split(
        "random", fit, validation, test, labels.astype(np.float32), np.ones(len(rows)), rows
    )


@pytest.mark.parametrize("decimals", [1, 2, 12])
@pytest.mark.parametrize("legitimate_weight", [1, 7.5])
def test_every_metric_equals_scikit_learns_on_every_resample(decimals, legitimate_weight):
    labels, probabilities = generate_scores(1500)
    probabilities = probabilities.round(decimals)
    weights = np.where(labels, 1.0, legitimate_weight)
    resamples = Resamples.draw(np.arange(1500) // 3, resample_count=10)
    metrics = measure(labels, probabilities, weights, resamples)
    for replicate in range(11):
        drawn = weights * resamples.counts[resamples.clusters, replicate]
        expected = compute_reference_metrics(labels, probabilities, drawn)
        assert {name: metrics[name].replicates[replicate] for name in metrics} == pytest.approx(
            expected
        )


def test_recall_is_fdbs_where_a_fraud_sits_exactly_on_the_limit_and_for_a_constant_score():
    labels = np.array([*[0] * 29, 1, *[0] * 2871, 1])
    resamples = Resamples.draw(np.arange(len(labels)), resample_count=1)
    for scores, recall in [(-np.arange(len(labels)), 0.5), (np.zeros(len(labels)), 0.01)]:
        actual = compute_ranking_metrics(labels, scores, None, resamples)["recall_at_1pct_fpr"]
        assert actual.value == pytest.approx(recall)


def test_recall_at_the_same_alerts_interpolates_within_a_tie():
    labels, scores = np.array([1, 1, 0, 0, 0, 1]), np.array([9, 5, 5, 5, 5, 1])
    resamples = Resamples.draw(np.arange(6), resample_count=1)
    three_alerts = resamples.estimate_total(np.full(6, 0.5))
    actual = compute_ranking_metrics(labels, scores, None, resamples, three_alerts)
    assert actual["recall_at_same_alerts"].value == pytest.approx(1.5 / 3)


def test_pooling_many_rows_into_clusters_keeps_the_standard_error():
    values = np.random.default_rng(0).normal(size=20 * MAX_CLUSTERS)
    total = Resamples.draw(np.arange(len(values))).estimate_total(values)
    assert total.standard_error == pytest.approx(np.sqrt(len(values)), rel=0.07)
    assert total.high - total.low == pytest.approx(2 * 1.96 * np.sqrt(len(values)), rel=0.1)


def test_copies_within_an_account_do_not_narrow_the_interval():
    labels, probabilities = (np.repeat(values, 9) for values in generate_scores(1000))
    by_account, by_row = (
        measure(labels, probabilities, None, Resamples.draw(np.arange(9000) // size))["auroc"]
        for size in (9, 1)
    )
    assert by_account.standard_error == pytest.approx(3 * by_row.standard_error, rel=0.15)


def test_one_account_still_gets_an_interval_and_so_does_one_fraud():
    labels = np.arange(100) == 90
    auroc = compute_ranking_metrics(labels, np.arange(100), None, Resamples.draw(np.zeros(100)))[
        "auroc"
    ]
    assert auroc.low < auroc.value < auroc.high


def test_pairing_shows_a_difference_that_separate_intervals_hide():
    labels, probabilities = generate_scores(10_000)
    noisy = probabilities * np.random.default_rng(1).lognormal(0, 0.4, len(labels))
    resamples = Resamples.draw(np.arange(len(labels)))
    good, worse = (
        compute_ranking_metrics(labels, scores, None, resamples)["auroc"]
        for scores in (probabilities, noisy)
    )
    assert good.low < worse.high
    assert (good - worse).low > 0


def test_the_simplest_model_within_a_standard_error_is_recommended():
    labels, truth = generate_scores(5000)
    poor = truth * np.random.default_rng(1).lognormal(0, 2, len(labels))
    one_more_fraud = truth.copy()
    one_more_fraud[np.flatnonzero(labels)[0]] = 1
    one_more_fraud[np.flatnonzero(labels == 0)[0]] = 0.6
    scores = {"simple": poor, "middling": truth, "complex": one_more_fraud}
    selection = select_model(scores, make_split(labels, validation_count=5000))
    assert (selection.model, selection.best) == ("middling", "complex")


@pytest.mark.parametrize("max_rows", [10**6, 2000])
def test_a_tie_on_validation_rows_is_broken_by_out_of_fold_scores(max_rows, monkeypatch):
    monkeypatch.setattr("fraud_core.evaluation.selection.MAX_LEGITIMATE_ROWS", max_rows)
    labels, truth = generate_scores(5000)
    split, is_validation = make_split(labels, validation_count=500), np.arange(5000) < 500
    poor_elsewhere, validation_only = (
        np.where(is_validation, truth, rest) for rest in (truth[::-1], np.nan)
    )
    selection = select_model({"simple": poor_elsewhere, "complex": truth}, split)
    assert (selection.model, selection.rejected_ties) == ("complex", ["simple"])
    assert (
        select_model({"simple": poor_elsewhere, "complex": validation_only}, split).model
        == "simple"
    )
