"""Metrics on the test rows whose account has no fraud in training."""

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score

from fraud_core.report import summary
from fraud_core.report.html import render_report
from fraud_core.report.markdown import render_leaderboard_markdown
from fraud_core.report.model_cards import render_model_card
from tests.support.comparisons import render_leaderboard_text, run_comparison

ROW_COUNT, TEST_START = 4000, 3000
ROLES = {"label": "fraud", "time": "time", "time_unit": "h", "test_from": TEST_START}
ROLES |= {"entities": ["account"], "baseline_score": "old_score"}
WARNING = "the overall metrics depend on those"


def make_table(new_victim_count):
    """Accounts under 15 are always defrauded, and `old_score` is noise.

    `segment` identifies those accounts. `new_victim_count` others get one fraud in the test.
    """
    random = np.random.default_rng(0)
    accounts = random.integers(300, size=ROW_COUNT)
    is_fraud = (accounts < 15) & (random.random(ROW_COUNT) < 0.8)
    others = np.flatnonzero((accounts >= 15) & (np.arange(ROW_COUNT) >= TEST_START))
    is_fraud[others[:new_victim_count]] = True
    return pl.DataFrame(
        {
            "time": np.arange(ROW_COUNT),
            "account": pl.Series([f"a{index}" for index in accounts]).scatter(others[::50], None),
            "segment": (accounts < 15) + random.normal(0, 0.3, ROW_COUNT),
            "old_score": random.random(ROW_COUNT),
            "fraud": is_fraud.astype(int),
        }
    )


def list_warnings(comparison):
    return " ".join(
        note.text for note in summary.collect_diagnostics(comparison) if note.is_warning
    )


def test_the_subset_is_measured_and_shown_beside_the_overall_metrics(tmp_path):
    table = make_table(new_victim_count=12)
    comparison = run_comparison(table, tmp_path, ["logistic"], **ROLES)
    victims = table[:TEST_START].filter(fraud=1)["account"].to_list()
    predictions = comparison.predictions
    rows = table[predictions["row"]].with_columns(predictions["logistic"])
    subset = rows.filter(~pl.col("account").is_in(victims).fill_null(False))
    assert subset["account"].has_nulls()

    for row in comparison.leaderboard.iter_rows(named=True):
        scores = subset["logistic" if row["model"] == "logistic" else "old_score"]
        assert (row["rows_no_prior_fraud"], row["frauds_no_prior_fraud"]) == (len(subset), 12)
        for name, score in (
            ("average_precision", average_precision_score),
            ("auroc", roc_auc_score),
        ):
            key, expected = f"{name}_no_prior_fraud", score(subset["fraud"], scores)
            assert row[key] == pytest.approx(expected)
            assert row[f"{key}_low"] < expected < row[f"{key}_high"]

    precision = average_precision_score(subset["fraud"], subset["logistic"])
    outputs = [
        render(comparison)
        for render in (render_leaderboard_text, render_leaderboard_markdown, render_report)
    ]
    for text in (*outputs, render_model_card(comparison, "logistic")):
        assert f"{len(subset):,} test rows (12 frauds) whose account has no fraud" in text
        assert f"{precision:.3f} (" in text
    assert WARNING in list_warnings(comparison)


def test_too_few_frauds_give_counts_and_no_metric(tmp_path):
    comparison = run_comparison(make_table(new_victim_count=2), tmp_path, ["logistic"], **ROLES)
    metrics = comparison.figures("logistic")
    assert metrics["frauds_no_prior_fraud"] == 2
    assert "auroc_no_prior_fraud" not in metrics
    for text in (render_leaderboard_text(comparison), render_report(comparison)):
        assert "too few to measure separately" in text
    assert WARNING in list_warnings(comparison)


def test_under_an_entity_split_the_subset_is_the_whole_test(tmp_path):
    table = make_table(new_victim_count=40).drop("time")
    comparison = run_comparison(table, tmp_path, ["logistic"], label="fraud", entities=["account"])
    metrics = comparison.figures("logistic")
    assert metrics["rows_no_prior_fraud"] == len(comparison.test_set)
    assert metrics["auroc_no_prior_fraud"] == metrics["auroc"]
    assert WARNING not in list_warnings(comparison)


def test_a_table_without_accounts_has_no_subset(tmp_path):
    table = make_table(new_victim_count=0).select("segment", "fraud")
    comparison = run_comparison(table, tmp_path, ["logistic"], label="fraud")
    assert not [name for name in comparison.leaderboard.columns if "prior" in name]
    assert "no fraud in training" not in render_report(comparison)
