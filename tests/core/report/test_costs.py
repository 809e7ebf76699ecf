"""Sign conventions and currencies, from a table to its report and its scored rows."""

import re

import numpy as np
import polars as pl
import pytest

from fraud_core.errors import InputError
from fraud_core.report.html import render_report
from fraud_core.report.model_cards import render_model_card
from fraud_core.score import Scorer
from tests.support.comparisons import render_leaderboard_text, run_comparison

ROLES = {"label": "fraud", "amount": "amount", "review_cost": 5, "decline_cost": 20}


def make_payments(row_count=3000):
    random = np.random.default_rng(0)
    risk = random.normal(size=row_count)
    return pl.DataFrame(
        {
            "amount": random.lognormal(4, 0.8, row_count).round(2),
            "risk": risk,
            "unit": np.where(random.random(row_count) < 0.3, "JPY", "USD"),
            "fraud": (random.random(row_count) < 1 / (1 + np.exp(5 - 3 * risk))).astype(int),
        }
    )


def load_scorer(comparison):
    return Scorer.load(comparison.models["logistic"].bundle_folder)


def test_negative_debits_are_flagged_and_positive_rows_are_then_refused(tmp_path):
    payments = make_payments().drop("unit")
    debits = payments.with_columns(-pl.col("amount"))
    comparison = run_comparison(debits, tmp_path, ["logistic"], **ROLES)
    scores = load_scorer(comparison).score(debits, reasons=False)
    probabilities = scores["fraud_probability"].to_numpy()
    expected_losses = [
        probabilities * payments["amount"].to_numpy(),
        np.full(len(payments), 5),
        (1 - probabilities) * 20,
    ]
    expected = np.array(["approve", "review", "decline"])[np.argmin(expected_losses, axis=0)]
    assert scores["decision"].to_list() == expected.tolist()
    assert set(expected) == {"approve", "review", "decline"}
    assert "Negative values of amount are read as payments" in render_leaderboard_text(comparison)
    with pytest.raises(InputError, match="trained with negative payments"):
        load_scorer(comparison).score(payments)


def test_fraud_money_caught_is_reported_for_each_currency(tmp_path):
    rate = pl.when(unit="JPY").then(150).otherwise(1)
    payments = make_payments().with_columns(pl.col("amount") * rate)
    # The policy reads the currency even though no model does.
    keys = ROLES | {"currency": "unit", "ignore": ["unit"], "segments": ["amount"]}
    comparison = run_comparison(payments, tmp_path, ["logistic"], **keys)
    test_rows = payments[comparison.predictions["row"]]
    decisions = load_scorer(comparison).score(test_rows, reasons=False)["decision"]
    frauds = test_rows.with_columns(is_caught=decisions != "approve").filter(fraud=1)
    recall = (pl.col("amount") * pl.col("is_caught")).sum() / pl.col("amount").sum()
    usd, jpy = (frauds.filter(unit=code).select(recall).item() for code in ("USD", "JPY"))
    assert min(usd, jpy) > 0.7

    page = render_report(comparison)
    for text in (
        page,
        render_leaderboard_text(comparison),
        render_model_card(comparison, "logistic"),
    ):
        assert f"{usd:.1%} in USD, {jpy:.1%} in JPY" in text
    assert f"worth {frauds.filter(unit='JPY')['amount'].sum():,.0f} JPY" in page
    assert "a review costs 5 USD" in page
    assert "JPY up to " in page
    assert not re.search(r"\b(nan|None|inf)\b", re.sub(r'base64,[^"]+', "", page))
