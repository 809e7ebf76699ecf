"""The decision rule, dates, currency, operating points and reason codes that the report states."""

import html
import re
from datetime import timedelta

import numpy as np
import polars as pl
import pytest

from fraud_core.data.describe import load_dataset
from fraud_core.data.table import read_table
from fraud_core.errors import InputError
from fraud_core.models.policy import DECISIONS, Policy
from fraud_core.report.decision import describe_currency, describe_dates, describe_rule
from fraud_core.report.formatting import format_approval_rate
from fraud_core.report.html import render_report
from fraud_core.report.markdown import render_leaderboard_markdown
from fraud_core.report.model_cards import render_model_card
from tests.support.comparisons import (
    MARKUP_PAYLOAD,
    generate_payments,
    render_leaderboard_text,
    run_comparison,
)

POLICY = Policy(
    amount="amount",
    typical_loss=100,
    review_cost=4,
    decline_cost=None,
    review_fraction=None,
    min_review_gain=0,
    assumptions=(),
)
REVIEW_COST = 30
OPTIONS = {"id": "id", "time": "time", "amount": "amount_eur", "label_delay": "2d"}
OPTIONS |= {"review_cost": REVIEW_COST, "time_zone": "Asia/Tokyo", "test_from": "2025-03-25"}


def apply_printed_rule(rule, probability, amount):
    """Return the decision that a reader of `rule` would make."""
    rule = rule.replace("\N{MULTIPLICATION SIGN}", "*").replace("\N{MINUS SIGN}", "-")
    variables = {"probability": probability, "amount": amount}
    for action, condition in re.findall(r"(?i)(review|decline) when (.+?)\. ", rule):
        if eval(condition.replace("|amount|", "abs(amount)"), variables):
            return action.lower()
    return "approve"


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"min_review_gain": 6.123456789, "review_fraction": 0.01},
        {"decline_cost": 15},
        {"decline_cost": 15, "min_review_gain": 3.3, "review_fraction": 0.01},
        {"decline_cost": 3},
        {"decline_cost": 15, "min_review_gain": np.finfo(float).max, "review_fraction": 0},
        {"min_review_gain": np.finfo(float).max, "review_fraction": 0},
        {"amount": None},
        {"threshold": 0.00740123},
        {"payment_sign": "negative"},
    ],
)
def test_the_printed_rule_gives_the_policys_decisions(fields):
    policy, random = POLICY.model_copy(update=fields), np.random.default_rng(0)
    probabilities, amounts = random.random(500) ** 3, random.lognormal(3, 1.5, 500)
    amounts *= -1 if policy.payment_sign == "negative" else 1
    actions = policy.choose_actions(probabilities, pl.DataFrame({"amount": amounts}))
    rule = describe_rule(policy)
    actual = [apply_printed_rule(rule, *row) for row in zip(probabilities, amounts, strict=True)]
    assert actual == [DECISIONS[action] for action in actions]


def test_an_approval_rate_is_100_percent_only_without_alerts():
    rates = list(map(format_approval_rate, (0, 0.00004, 0.0312, 1)))
    assert rates == ["100%", "99.9960%", "96.9%", "0.0%"]


@pytest.fixture(scope="module")
def payments():
    rows = generate_payments(5000).with_row_index("id").rename({"amount": "amount_eur"})
    reason = pl.when(pl.col("id") % 2 == 0).then(pl.lit("10.40")).otherwise(pl.lit(MARKUP_PAYLOAD))
    return rows.drop("card", "wallet", "old_score").with_columns(reason=reason)


@pytest.fixture(scope="module")
def comparison(payments, tmp_path_factory):
    directory = tmp_path_factory.mktemp("chargebacks")
    reports = payments.filter(fraud=1).select("id", "reason", reported=pl.col("time"))
    later = reports.with_columns(pl.col("reported") + timedelta(hours=5), reason=pl.lit("0"))
    pl.concat([later, reports]).write_csv(directory / "reports.csv")
    options = {"reports": str(directory / "reports.csv"), "report_time": "reported"}
    options |= OPTIONS | {"segments": ["reason", "channel"]}
    return run_comparison(payments.drop("fraud", "reason"), directory, ["logistic"], **options)


@pytest.fixture(scope="module")
def test_rows(payments, comparison):
    predictions = comparison.predictions
    return payments[predictions["row"]].with_columns(probability=predictions["logistic"])


@pytest.fixture(scope="module")
def page(comparison):
    return render_report(comparison)


def test_every_output_states_the_rule(comparison, page):
    rule = f"Review when probability \N{MULTIPLICATION SIGN} amount_eur > {REVIEW_COST}."
    for text in (
        page.partition("</header>")[0],
        render_leaderboard_text(comparison),
        render_leaderboard_markdown(comparison),
        render_model_card(comparison, "logistic"),
    ):
        assert rule in html.unescape(text)


def test_the_first_screen_has_the_dates_the_currency_and_the_approval_rate(
    comparison, test_rows, page
):
    # Training ends `label_delay` before the test, and the test as long before the last row.
    dates = {"Training dates": "2025-03-01 to 2025-03-22", "Test dates": "2025-03-25 to 2025-04-07"}
    assert describe_dates(comparison) == dates
    approval_rate = (test_rows["probability"] * test_rows["amount_eur"] <= REVIEW_COST).mean()
    for text in (*dates.values(), "EUR, the unit of", f"{approval_rate:.1%}</strong>approval rate"):
        assert text in page.partition("</header>")[0]


def test_a_currency_that_the_table_does_not_state_is_not_guessed(comparison):
    assert "does not state" in describe_currency(POLICY, comparison.prepared)


def test_operating_points_are_priced_and_the_policy_is_marked(test_rows, page):
    table = page.partition("Operating points")[2].partition("</table>")[0]
    rows = re.findall(r'<tr class="(\w*)"><th scope="row">(.*?)</th>(.*?)</tr>', table, re.DOTALL)
    assert [title.strip()[:17] for style, title, _ in rows if style] == ["The decision rule"]
    fraud_amounts = test_rows["amount_eur"] * test_rows["fraud"]
    for style, title, cells in rows:
        threshold, recall, *_, loss, saved = re.findall(r"<td>([^<]*)", cells)
        if style:
            is_reviewed = test_rows["probability"] * test_rows["amount_eur"] > REVIEW_COST
        else:
            is_reviewed = test_rows["probability"] > float(threshold)
        expected_loss = REVIEW_COST * is_reviewed.sum() + fraud_amounts.filter(~is_reviewed).sum()
        assert recall == f"{is_reviewed.filter(test_rows['fraud'] == 1).mean():.1%}"
        assert loss == f"{expected_loss:,.0f}"
        assert saved == f"{fraud_amounts.sum() - expected_loss:,.0f}"
        assert ("loses money" in title) == (expected_loss > fraud_amounts.sum())
    assert "loses money" in table


def test_recall_is_broken_down_by_a_column_of_the_first_report(comparison, test_rows, page):
    is_caught = pl.col("probability") * pl.col("amount_eur") > REVIEW_COST
    expected = test_rows.filter(fraud=1).group_by("reason").agg(pl.len(), recall=is_caught.mean())
    assert {
        group.name: (group.fraud_count, pytest.approx(group.recall.value))
        for group in comparison.report_segments["reason"]
    } == {name: (count, recall) for name, count, recall in expected.iter_rows()}
    assert list(comparison.segments) == ["channel"]
    assert "10.40" in page
    assert "<img src=x" not in page


def test_a_column_of_the_reports_cannot_become_a_feature(comparison):
    prepared, dataset = comparison.prepared, comparison.dataset
    assert not [name for name in prepared.rows.frame.columns if "reason" in name]
    options = dataset.model_dump(exclude_defaults=True, exclude={"source"})
    for change in ({"keep": ["reason"]}, {"features": ["reason"]}, {"segments": ["cause"]}):
        with pytest.raises(InputError, match=next(iter(change))):
            read_table(load_dataset(dataset.source, **options | change))
