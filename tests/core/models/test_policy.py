import numpy as np
import polars as pl
import pytest

from fraud_core.config.dataset import DatasetConfig
from fraud_core.config.times import MICROSECONDS
from fraud_core.data.column_types import TIME
from fraud_core.errors import InputError
from fraud_core.evaluation.costs import evaluate_actions, fit_amount_rule
from fraud_core.evaluation.evaluation_set import EvaluationSet
from fraud_core.evaluation.resamples import Resamples
from fraud_core.models.policy import (
    APPROVE,
    DECISIONS,
    DECLINE,
    REVIEW,
    Policy,
    estimate_daily_rows,
    fit_policy,
    refit_policy,
)

ROW_COUNT, DAY_COUNT = 20_000, 10
COSTS = {"amount": "amount", "review_cost": 3, "decline_cost": 20}


def make_decisions(policy, probabilities, frame):
    return pl.Series(DECISIONS).gather(policy.choose_actions(probabilities, frame))


def generate_rows(seed=0):
    rng = np.random.default_rng(seed)
    probabilities = 1 / (1 + np.exp(-rng.normal(-4, 2.5, ROW_COUNT)))
    times = np.linspace(0, DAY_COUNT * MICROSECONDS["d"], ROW_COUNT).astype(np.int64)
    frame = pl.DataFrame({"amount": rng.lognormal(4, 1, ROW_COUNT), TIME: times})
    return probabilities, rng.random(ROW_COUNT) < probabilities, frame


def fit_test_policy(weight=1.0, **options):
    probabilities, labels, frame = generate_rows()
    dataset = DatasetConfig(name="x", source="x", **options)
    weights = np.full(ROW_COUNT, weight)
    return fit_policy(probabilities, labels, weights, frame, dataset, weights.sum() / DAY_COUNT)


def fit_on_amounts(amounts, currencies=None, **options):
    """Fit a policy on the probabilities and labels of `generate_rows()`, with other amounts."""
    probabilities, labels, frame = generate_rows()
    frame = frame.with_columns(amount=pl.Series(amounts), currency=pl.lit(None, pl.String))
    if currencies is not None:
        frame, options = frame.with_columns(currency=currencies), options | {"currency": "currency"}
    dataset = DatasetConfig(name="x", source="x", **{"amount": "amount"} | options)
    policy = fit_policy(probabilities, labels, np.ones(ROW_COUNT), frame, dataset)
    return Policy.model_validate_json(policy.model_dump_json()), frame


def evaluate_policy(policy, actions, labels, frame):
    row_count = len(frame)
    evaluation_set = EvaluationSet(
        frame, labels, np.ones(row_count), Resamples.draw(np.arange(row_count), 1)
    )
    return evaluate_actions(policy, actions, evaluation_set)


def test_each_row_gets_the_cheapest_action():
    frame = pl.DataFrame({"amount": [100, 100, 100, 1, 0, None]})
    probabilities = np.array([0.01, 0.3, 0.95, 0.5, 0.99, 0.3])
    decisions = make_decisions(fit_test_policy(**COSTS), probabilities, frame)
    assert decisions.to_list() == ["approve", "review", "decline", "approve", "approve", "review"]


@pytest.mark.parametrize("missing", COSTS)
def test_nothing_is_declined_on_an_assumed_cost(missing):
    policy = fit_test_policy(**COSTS | {missing: None})
    probabilities, _, frame = generate_rows(1)
    assert set(policy.choose_actions(probabilities, frame)) == {APPROVE, REVIEW}
    assert any(missing in assumption for assumption in policy.assumptions)


@pytest.mark.parametrize(("capacity", "weight"), [(50, 1), (500, 10), (0, 1)])
def test_reviews_on_new_rows_fill_the_capacity(capacity, weight):
    saved = fit_test_policy(weight, **COSTS, reviews_per_day=capacity).model_dump_json()
    probabilities, _, frame = generate_rows(1)
    actions = Policy.model_validate_json(saved).choose_actions(probabilities, frame)
    assert weight * (actions == REVIEW).sum() / DAY_COUNT == pytest.approx(capacity, rel=0.15)


def test_an_outlying_date_does_not_change_the_daily_rows():
    times = generate_rows()[2][TIME].scatter(0, -(10**15))
    assert estimate_daily_rows(times.to_frame()) == pytest.approx(ROW_COUNT / DAY_COUNT, rel=0.01)


def test_the_policy_loses_less_than_any_fixed_threshold():
    policy = fit_test_policy(**COSTS)
    probabilities, labels, frame = generate_rows(1)

    def compute_loss(actions):
        return evaluate_policy(policy, actions, labels, frame).costs[""].loss.value

    policy_loss = compute_loss(policy.choose_actions(probabilities, frame))
    for threshold in np.geomspace(0.001, 1, 20):
        for action in (REVIEW, DECLINE):
            assert policy_loss < compute_loss(np.where(probabilities > threshold, action, APPROVE))


def test_money_is_added_up_with_weights():
    frame = pl.DataFrame({"amount": [100.0, 50, 70, 10, 10]})
    labels, weights = np.array([1, 1, 1, 0, 0]) == 1, np.array([1.0, 1, 1, 10, 10])
    evaluation_set = EvaluationSet(frame, labels, weights, Resamples.draw(np.arange(5)))
    actions = np.array([APPROVE, REVIEW, DECLINE, REVIEW, DECLINE])
    result = evaluate_actions(fit_test_policy(**COSTS), actions, evaluation_set).costs[""]
    assert result.loss.value == 100 + 3 + 0 + 10 * 3 + 10 * 20
    assert result.saved_fraction.value == pytest.approx(1 - result.loss.value / 220)
    assert result.recall.value == pytest.approx(120 / 220)


def test_the_amount_rule_is_the_best_one_or_none():
    frame, policy = pl.DataFrame({"amount": [500.0, 400, 300, 2, 1]}), fit_test_policy(**COSTS)
    assert fit_amount_rule(policy, np.array([0, 1, 0, 1, 0]), np.ones(5), frame) == 400
    assert fit_amount_rule(policy, np.array([0, 0, 0, 1, 0]), np.ones(5), frame) == np.inf


def test_rows_without_a_probability_set_the_costs_but_not_the_capacity():
    probabilities, labels, frame = generate_rows()
    dataset = DatasetConfig(name="x", source="x", amount="amount", reviews_per_day=50)
    partly_scored = np.where(np.arange(ROW_COUNT) % 4, np.nan, probabilities)
    complete, partial = (
        fit_policy(scores, labels, np.ones(ROW_COUNT), frame, dataset)
        for scores in (probabilities, partly_scored)
    )
    assert partial.review_cost == complete.review_cost
    assert partial.min_review_gain == pytest.approx(complete.min_review_gain, rel=0.2)


PROBABILITIES, LABELS, FRAME = generate_rows()
AMOUNTS = FRAME["amount"].to_numpy()
IS_REFUND = (np.arange(ROW_COUNT) % 10 == 0) & ~LABELS
WITH_REFUNDS = np.where(IS_REFUND, -AMOUNTS, AMOUNTS)


@pytest.mark.parametrize("amounts", [AMOUNTS, WITH_REFUNDS], ids=["payments", "with refunds"])
@pytest.mark.parametrize(
    "options", [{}, COSTS | {"reviews_per_day": 50}], ids=["assumed", "stated"]
)
def test_negative_debits_give_the_decisions_and_money_of_positive_ones(amounts, options):
    results = []
    for signed_amounts in (amounts, -amounts):
        policy, frame = fit_on_amounts(signed_amounts, **options)
        actions = policy.choose_actions(PROBABILITIES, frame)
        totals = evaluate_policy(policy, actions, LABELS, frame).costs[""]
        rule = fit_amount_rule(policy, LABELS, np.ones(ROW_COUNT), frame)
        results.append((actions.tolist(), totals.loss.value, totals.recall.value, rule))
        assert totals.fraud_total.value == pytest.approx(AMOUNTS[LABELS].sum())
        assert (actions[amounts < 0] == APPROVE).all()
        assert (actions[amounts > 0] == REVIEW).any()
    assert results[0] == results[1]


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    "is_negated", [np.arange(ROW_COUNT) % 4 == 0, LABELS], ids=["any", "frauds"]
)
def test_both_signs_are_payments_if_frauds_have_the_less_frequent_one(sign, is_negated):
    policy, frame = fit_on_amounts(sign * np.where(is_negated, -AMOUNTS, AMOUNTS), **COSTS)
    expected = fit_test_policy(**COSTS).choose_actions(PROBABILITIES, FRAME)
    assert np.array_equal(policy.choose_actions(PROBABILITIES, frame), expected)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("amounts", [AMOUNTS, WITH_REFUNDS], ids=["payments", "with refunds"])
def test_rows_with_the_other_sign_convention_are_refused(sign, amounts):
    row_count = 30
    policy, frame = fit_on_amounts(sign * amounts, **COSTS)
    negated = frame.head(row_count).with_columns(-pl.col("amount"))
    with pytest.raises(InputError, match=f"of {row_count} rows.*negate the column"):
        policy.choose_actions(PROBABILITIES[:row_count], negated)
    assert len(policy.choose_actions(PROBABILITIES[:row_count], negated, validate_signs=False))


@pytest.mark.parametrize("sign", [1, -1])
def test_a_sign_that_training_never_had_is_reviewed_alone_and_in_a_batch(sign):
    policy, _ = fit_on_amounts(sign * AMOUNTS, **COSTS)
    frame = pl.DataFrame({"amount": [-900.0, -0.5, 900.0, 0.0, None]}) * sign
    expected = ["review", "approve", "approve", "approve", "approve"]
    assert make_decisions(policy, np.full(5, 1e-5), frame).to_list() == expected
    assert [make_decisions(policy, np.array([1e-5]), frame[i]).item() for i in range(5)] == expected


def test_a_few_refunds_alone_are_approved_if_training_had_refunds():
    policy, _ = fit_on_amounts(WITH_REFUNDS, **COSTS)
    refunds = pl.DataFrame({"amount": [-900.0] * 5})
    assert make_decisions(policy, np.full(5, 0.99), refunds).to_list() == ["approve"] * 5


FORMAT_1 = {"amount": "amount", "typical_loss": 90, "review_cost": 3, "decline_cost": 20}
FORMAT_1 |= {"review_share": None, "min_review_gain": 0, "assumptions": []}


def test_a_format_1_policy_keeps_its_decisions_and_refuses_negated_rows():
    policy = Policy.model_validate(FORMAT_1)
    frame = pl.DataFrame({"amount": [100, 100, 100, -50, None]})
    decisions = make_decisions(policy, np.array([0.01, 0.3, 0.95, 0.99, 0.3]), frame)
    assert decisions.to_list() == ["approve", "review", "decline", "approve", "review"]
    assert make_decisions(policy, np.array([0.99]), frame[3]).to_list() == ["approve"]
    negated = pl.DataFrame({"amount": -AMOUNTS})
    with pytest.raises(InputError, match="negate the column"):
        policy.choose_actions(PROBABILITIES, negated)
    trained_on_debits = Policy.model_validate(FORMAT_1 | {"typical_loss": 100})
    assert (trained_on_debits.choose_actions(PROBABILITIES, negated) == APPROVE).all()


IS_YEN = np.arange(ROW_COUNT) % 3 == 0
CURRENCIES = pl.Series(np.where(IS_YEN, "JPY", "USD"))
DOLLARS_AND_YEN = np.where(IS_YEN, 150 * AMOUNTS, AMOUNTS)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("options", [{}, COSTS, COSTS | {"reviews_per_day": 50}])
def test_mixed_currencies_give_the_decisions_of_the_converted_amounts(options, sign):
    policy, frame = fit_on_amounts(sign * DOLLARS_AND_YEN, CURRENCIES, **options)
    converted_policy, converted = fit_on_amounts(AMOUNTS, **options)
    actions = policy.choose_actions(PROBABILITIES, frame)
    expected = converted_policy.choose_actions(PROBABILITIES, converted)
    assert np.count_nonzero(actions != expected) < 0.02 * np.count_nonzero(expected)


def test_money_is_totalled_in_each_currency_and_never_across_them():
    policy, _ = fit_on_amounts(DOLLARS_AND_YEN, CURRENCIES, **COSTS)
    policy = policy.model_copy(update={"currency_scales": {"USD": 1, "JPY": 150}})
    cases = [  # Amount, currency, label, action.
        (100.0, "USD", True, APPROVE),
        (25.0, "usd ", True, REVIEW),
        (10.0, "USD", False, APPROVE),
        (9000.0, "JPY", True, REVIEW),
        (500.0, "JPY", False, DECLINE),
        (70.0, "CHF", True, APPROVE),
        (1e6, None, True, REVIEW),
    ]
    frame = pl.DataFrame(cases, ["amount", "currency", "label", "action"], orient="row")
    outcome = evaluate_policy(policy, frame["action"].to_numpy(), frame["label"].to_numpy(), frame)
    totals = [(m.fraud_total.value, m.recall.value, m.loss.value) for m in outcome.costs.values()]
    assert list(outcome.costs) == ["USD", "JPY", "CHF"]
    np.testing.assert_allclose(totals, [(125, 0.2, 103), (9000, 1, 23 * 150), (70, 0, np.nan)])
    assert outcome.recall.value == 3 / 5


@pytest.mark.parametrize("currency", ["KWD", None, " "])
def test_a_payment_in_an_unknown_currency_is_decided_as_the_mean_fraud(currency):
    policy, _ = fit_on_amounts(DOLLARS_AND_YEN, CURRENCIES, **COSTS)
    frame = pl.DataFrame(
        {"amount": [0.5, 0.5, 1e7, 0.0], "currency": pl.Series([currency] * 4, dtype=pl.String)}
    )
    decisions = make_decisions(policy, np.array([0.3, 0.99, 0.001, 0.99]), frame)
    assert decisions.to_list() == ["review", "decline", "approve", "approve"]


def test_frauds_do_not_set_the_scale_of_a_currency():
    is_attacked = LABELS | (np.arange(ROW_COUNT) % 100 == 0)
    currencies = pl.Series(np.where(is_attacked, "EUR", "USD"))
    policy, _ = fit_on_amounts(np.where(LABELS, 50 * AMOUNTS, AMOUNTS), currencies)
    assert policy.currency_scales["EUR"] == pytest.approx(1, rel=0.2)


def test_a_threshold_reviews_exactly_the_rows_above_it():
    policy, frame = fit_on_amounts(WITH_REFUNDS, **COSTS, reviews_per_day=5, threshold=0.2)
    probabilities = np.r_[0.2, PROBABILITIES[1:]]
    expected = np.where(probabilities > 0.2, REVIEW, APPROVE)
    assert np.array_equal(policy.choose_actions(probabilities, frame), expected)
    assert sum("no effect" in assumption for assumption in policy.assumptions) == 2


@pytest.mark.parametrize("original", [{}, COSTS | {"reviews_per_day": 5}, {"threshold": 0.5}])
@pytest.mark.parametrize(
    "options",
    [
        {"threshold": 0.1},
        {"review_cost": 9, "decline_cost": 40},
        {"reviews_per_day": 0},
        {"reviews_per_day": 60},
        {"review_cost": 1, "decline_cost": 30, "reviews_per_day": 100},
    ],
)
def test_a_refitted_policy_decides_like_one_fitted_on_the_rows(original, options):
    saved, frame = fit_on_amounts(AMOUNTS, **original)
    expected, _ = fit_on_amounts(AMOUNTS, **options)

    policy = refit_policy(saved, DatasetConfig(name="x", source="x", amount="amount", **options))

    actions, expected_actions = (p.choose_actions(PROBABILITIES, frame) for p in (policy, expected))
    tolerance = 0.08 * DAY_COUNT * options.get("reviews_per_day", 0)
    assert np.count_nonzero(actions != expected_actions) <= tolerance
    assert policy.assumptions == expected.assumptions


def test_a_format_1_policy_takes_new_costs_but_no_capacity():
    policy, options = Policy.model_validate(FORMAT_1), {"name": "x", "source": "x", "time": "t"}
    assert refit_policy(policy, DatasetConfig(**options, review_cost=7)).review_cost == 7
    with pytest.raises(InputError, match="earlier release"):
        refit_policy(policy, DatasetConfig(**options, reviews_per_day=7))
