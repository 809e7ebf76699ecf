"""The checks, the gate and the drift index on their own, with no model trained."""

from datetime import timedelta

import numpy as np
import polars as pl
import pytest

from fraud_core.data.column_types import LABEL
from fraud_core.evaluation.evaluation_set import EvaluationSet
from fraud_core.nightly.daily_statistics import DAY, MATURE, compute_daily_statistics
from fraud_core.nightly.data_checks import find_issues
from fraud_core.nightly.day_checks import ValidationConfig
from fraud_core.nightly.drift import LARGE_DRIFT_PSI, Histogram
from fraud_core.nightly.gate import (
    compute_gate_metrics,
    evaluate_challenger,
    select_finite_estimates,
)
from tests.support.streams import generate_payments, get_date

payment_day = pl.col("time").dt.date()
COLUMNS = ["card", "shop", "amount", "risk", "channel"]


def summarize_days(rows):
    columns = [name for name in rows.columns if name != "fraud"]
    frame = rows.with_columns(**{DAY: payment_day, MATURE: True, LABEL: pl.col("fraud")})
    return compute_daily_statistics(frame, columns, "id")


def find_test_issues(rows, reference_count=28, last=44, **config):
    days = summarize_days(rows)
    checked = [name for name in rows.columns if name not in ("id", "time", "fraud")]
    reference = [summary for summary in days if summary.day < get_date(reference_count)]
    return find_issues(
        days, ValidationConfig(reference, True, checked, "amount", get_date(last), **config)
    )


def replace_from_day(number, column, value):
    return pl.when(payment_day >= get_date(number)).then(value).otherwise(column).alias(column)


@pytest.mark.parametrize("per_day", [10, 60, 400])
@pytest.mark.parametrize("seed", range(4))
def test_clean_feeds_of_any_size_have_no_issue(per_day, seed):
    assert (
        find_test_issues(generate_payments(120, per_day, seed, new_pattern_from=60), last=119) == []
    )


def test_real_changes_are_no_issues():
    rows = generate_payments()
    sale = (
        generate_payments(seed=1, per_day=2_000)
        .filter(payment_day == get_date(35))
        .with_columns(id="x" + pl.col("id"))
    )
    rows = pl.concat([rows, sale]).with_columns(
        replace_from_day(35, "amount", pl.col("amount") * 2),
        day_of_year=(pl.col("time") - timedelta(95)).dt.ordinal_day().cast(pl.Float64),
    )

    assert find_test_issues(rows) == []
    assert find_test_issues(rows.filter(payment_day.dt.weekday() <= 5)) == []


def test_a_stuck_column_a_low_volume_day_and_a_copy_with_new_ids_are_issues():
    rows = generate_payments()
    copy = rows.filter(payment_day == get_date(30)).with_columns(id="x" + pl.col("id"))
    rows = rows.filter((payment_day != get_date(31)) | (pl.col("time").dt.hour() < 2))
    rows = pl.concat([rows, copy]).with_columns(replace_from_day(44, "risk", 0.0))

    issues = [(issue.day, issue.check) for issue in find_test_issues(rows)]

    assert issues == [
        (get_date(30), "repeated_rows"),
        (get_date(31), "few_rows"),
        (get_date(44), "stuck_column"),
    ]


def test_a_day_that_vanishes_is_an_issue_unless_it_has_expired():
    days = summarize_days(generate_payments())
    config = ValidationConfig(days[:28], True, COLUMNS, "amount", get_date(44))

    assert find_issues(days[10:], config) == []
    issues = find_issues(days[:20] + days[21:], config)
    assert [(issue.day, issue.check) for issue in issues] == [(get_date(20), "feed_stopped")]


def test_where_fraud_is_rare_days_without_any_are_tested_together():
    rows = generate_payments(per_day=60).with_columns(replace_from_day(30, "fraud", 0))

    assert find_test_issues(rows.filter(payment_day <= get_date(30)), last=30) == []
    assert {get_date(n) for n in range(30, 45)} <= {issue.day for issue in find_test_issues(rows)}


def test_accepting_one_day_does_not_exempt_the_same_issue_later():
    zeroed = pl.when(payment_day.is_in([get_date(30), get_date(37)])).then(0).otherwise("fraud")
    rows = generate_payments().with_columns(fraud=zeroed)

    issues = find_test_issues(rows, accepted={(get_date(30), "no_frauds", None)})

    assert [issue.day for issue in issues] == [get_date(37)]


def test_a_day_stays_quarantined_when_the_baseline_moves_towards_it():
    rows = generate_payments().with_columns(replace_from_day(30, "amount", pl.col("amount") * 100))
    open_issues = find_test_issues(rows.filter(payment_day <= get_date(30)), last=30)

    assert find_test_issues(rows, reference_count=45) == []
    assert find_test_issues(rows, reference_count=45, open_issues=open_issues) == open_issues != []


@pytest.fixture(scope="module")
def gate_inputs():
    rng = np.random.default_rng(0)
    log_odds = rng.normal(-5, 2, 20_000)
    labels = (rng.random(len(log_odds)) < 1 / (1 + np.exp(-log_odds))).astype(np.int8)
    rows = EvaluationSet.from_frame(pl.DataFrame({LABEL: labels}), np.arange(len(labels)))

    def compute_metrics(noise=0.0, shift=0.0, alert_at=0.2):
        errors = noise * np.random.default_rng(1).normal(size=len(labels))
        probabilities = 1 / (1 + np.exp(-(log_odds + errors + shift)))
        return compute_gate_metrics(rows, probabilities, probabilities > alert_at)

    return rows, compute_metrics


@pytest.mark.parametrize(
    ("challenger", "champion", "result", "expected_text"),
    [
        ({}, {"noise": 1.5}, "better", "ranks better"),
        ({"noise": 1.5}, {}, "worse", "ranks worse"),
        ({}, {}, "tie", "ties"),
        ({"shift": 3}, {"noise": 0.5}, "unsafe", "log loss"),
        ({"shift": 1.2}, {"noise": 1.5, "shift": -1}, "unsafe", "badly calibrated"),
        ({"alert_at": 0.01}, {"noise": 0.5}, "unsafe", "times the alerts"),
        ({"alert_at": 0.8}, {"noise": 0.5}, "unsafe", "far fewer of the frauds"),
    ],
)
def test_the_gate_classifies_a_challenger(gate_inputs, challenger, champion, result, expected_text):
    rows, compute_metrics = gate_inputs

    gate_result = evaluate_challenger(
        rows, compute_metrics(**challenger), compute_metrics(**champion)
    )

    assert gate_result.result == result and expected_text in gate_result.reason


def test_a_significant_gain_below_min_gain_is_a_tie(gate_inputs):
    rows, compute_metrics = gate_inputs
    challenger, champion = compute_metrics(), compute_metrics(noise=1.5)
    gain = (challenger["average_precision"] - champion["average_precision"]).value

    below, above = (
        evaluate_challenger(rows, challenger, champion, gain + d) for d in (0.01, -0.01)
    )

    assert (below.result, above.result) == ("tie", "better") and "min_gain" in below.reason


def test_a_day_of_one_class_omits_undefined_metrics():
    rows = EvaluationSet.from_frame(pl.DataFrame({LABEL: [0] * 50}), np.arange(50))

    metrics = select_finite_estimates(
        compute_gate_metrics(rows, np.full(50, 0.1), np.zeros(50, bool))
    )

    assert set(metrics) == {"log_loss", "alerts"}


def test_drift_is_small_for_the_same_distribution_and_finite_for_any():
    before, after = generate_payments(seed=0), generate_payments(seed=1)
    for name in COLUMNS:
        histogram = Histogram.from_values(before[name])
        assert histogram.compute_psi(after[name]) < 0.01
        assert LARGE_DRIFT_PSI < histogram.compute_psi(after[name].clear(100)) < np.inf
        assert histogram.compute_psi(after[name].clear()) is None
        assert Histogram.from_values(before[name].clear(100)).compute_psi(after[name]) < np.inf
    assert (
        Histogram.from_values(before["amount"]).compute_psi(after["amount"] * 3) > LARGE_DRIFT_PSI
    )


def test_a_profile_holds_no_raw_value():
    number = 4111111111111111
    rows = generate_payments(3).with_columns(card=pl.lit(str(number)), amount=pl.lit(float(number)))
    frame = rows.with_columns(**{DAY: payment_day, MATURE: True, LABEL: pl.col("fraud")})

    statistics = [
        *compute_daily_statistics(frame, COLUMNS, "id"),
        *(Histogram.from_values(rows[name]) for name in COLUMNS),
    ]

    assert not any("411111" in part.model_dump_json().replace(".", "") for part in statistics)
