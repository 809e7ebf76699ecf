import functools

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fraud_core.data.column_types import KNOWN_AT, ROW, TIME
from fraud_core.features import batch
from fraud_core.features.plan import FeaturePlan
from tests.support.event_tables import (
    DAY,
    DELAY_DAYS,
    build_candidate_specs,
    compute_batch_features,
    create_plan,
    create_table,
    draw_rows,
)

ROWS = draw_rows()


@functools.cache
def get_plan(delay=DELAY_DAYS, currency=None):
    return create_plan(delay, currency, build_candidate_specs(delay))


def compute_features(frame, delay=DELAY_DAYS, currency=None):
    return compute_batch_features(frame, get_plan(delay, currency))


def assert_frames_equal(left, right):
    np.testing.assert_array_equal(left.to_numpy(), right.to_numpy())


@given(rows=ROWS)
def test_later_rows_never_change_a_feature(rows):
    frame = create_table(rows)
    is_earlier = frame[TIME] <= frame[TIME][0]
    assert_frames_equal(
        compute_features(frame.filter(is_earlier)), compute_features(frame).filter(is_earlier)
    )


@given(rows=ROWS, seed=st.integers(0, 99))
def test_shuffling_the_file_changes_nothing(rows, seed):
    frame = create_table(rows)
    assert_frames_equal(
        compute_features(frame.sample(fraction=1, shuffle=True, seed=seed)), compute_features(frame)
    )


@given(rows=ROWS)
def test_rows_at_one_instant_do_not_see_one_another(rows):
    frame = create_table(rows, 0)
    alone = frame.filter((pl.col(TIME) < frame[TIME][0]) | (pl.col(ROW) == 0))
    assert_frames_equal(compute_features(alone, delay=0)[0], compute_features(frame, delay=0)[0])


@given(rows=ROWS, delay=st.integers(0, 3))
def test_a_label_has_no_effect_before_its_delay_has_passed(rows, delay):
    frame = create_table(rows, delay)
    flipped = create_table([(*rows[0][:5], 1 - (rows[0][5] or 0)), *rows[1:]], delay)
    too_early = frame[TIME] < (rows[0][4] + max(delay, 1)) * DAY
    assert_frames_equal(
        *(compute_features(each, delay).filter(too_early) for each in (frame, flipped))
    )


@given(rows=ROWS)
def test_a_row_needs_only_the_rows_of_its_entities(rows):
    frame = create_table(rows)
    shared = pl.col("card").eq_missing(rows[0][0]) | (pl.col("shop") == rows[0][1])
    names = [spec.name for spec in get_plan().specs if spec.partition_column in ("card", "shop")]
    assert_frames_equal(
        *(compute_features(each)[names].head(1) for each in (frame.filter(shared), frame))
    )


def test_partitions_and_threads_change_nothing(monkeypatch):
    frame = create_table(
        [(f"c{i % 7}", f"s{i % 5}", i * 1.5, "web", i // 3, i % 4 == 0) for i in range(90)]
    )
    whole = compute_features(frame)
    monkeypatch.setattr(batch, "EVENTS_PER_PARTITION", 8)
    assert_frames_equal(compute_features(frame), whole)


def test_features_have_their_expected_values():
    last = compute_features(
        create_table(
            [
                ("a", "x", 500.0, "pos", 0, 0),
                ("a", "y", 10.0, "web", 4, 1),
                ("b", "y", 70.0, "web", 5, 1),
                ("a", "y", 30.0, "web", 9, 0),
                ("a", "y", 360.0, "pos", 10, 0),
            ]
        )
    ).row(-1, named=True)
    expected = {
        "time: weekday": 7,
        "card: earlier rows": 3,
        "card: days since last row": 1,
        "card: rows in 7d": 2,
        "card: sum of amount in 7d": 40,
        "card: mean amount in 7d": 20,
        "card: amount over its 30d mean": 2,
        "card: share of rows with this channel": 1 / 3,
        "card: share of rows with this shop": 2 / 3,
        "card: fraud rate in 30d": 1 / 2,
        "shop: rows with a new card in 30d": 2,
        "shop: fraud rate in 7d": 1,
        "shop: frauds in a row": 2,
        "shop: days since its run of frauds began": 6,
        "shop: amount of last known fraud": 70,
    }
    assert {name: last[name] for name in expected} == pytest.approx(expected)


def test_a_fraud_counts_from_its_report_and_looks_legitimate_until_then():
    frame = create_table([("a", "x", 5.0, "web", day, int(day == 0)) for day in (0, 4, 6)])
    reported_late = frame.with_columns(pl.Series(KNOWN_AT, [5 * DAY, 6 * DAY, 8 * DAY]))
    rates = compute_features(reported_late)["card: fraud rate in 30d"]
    assert rates[1:].to_list() == [0, 0.5]


def test_a_feature_is_described_in_words():
    description = get_plan().specs_by_name["card: amount over its 30d mean"].describe_value(6.24)
    assert description == "amount is 6.2 times this card's mean of the last 30 days"


def test_a_plan_survives_json_with_any_column_name():
    plan = create_plan(currency='it\'s "a" column(1)')
    assert FeaturePlan.model_validate_json(plan.model_dump_json()) == plan
    assert len({spec.id for spec in plan.specs}) == len(plan.specs)


def test_an_outlier_after_equal_amounts_has_a_large_z_score():
    amounts = [9.99] * 30 + [5000.0]
    frame = create_table([("a", "x", amount, "web", day, 0) for day, amount in enumerate(amounts)])
    z_scores = compute_features(frame)["card: amount in deviations from usual"]
    assert z_scores[-2] == pytest.approx(0, abs=1e-6)
    assert z_scores[-1] > 100


def test_amounts_of_different_currencies_are_never_combined():
    payments = [(10.0, "USD"), (9000.0, "JPY"), (30.0, "usd"), (40.0, "USD")]
    rows = [("a", "x", *payment, day, int(day < 2)) for day, payment in enumerate(payments)]
    last = compute_features(create_table(rows), currency="channel").row(-1, named=True)
    for entity in ("card", "shop"):
        assert last[f"{entity}: rows in 7d"] == 3
        assert last[f"{entity}: sum of amount in 7d"] == 40
        assert last[f"{entity}: amount over its 30d mean"] == 2
        assert last[f"{entity}: amount of last known fraud"] == 10
        assert last[f"{entity}: amount in deviations from usual"] > 1


def test_a_category_in_another_case_is_not_new():
    frame = create_table(
        [("a", "x", 5.0, word, day, 0) for day, word in enumerate(["web", "Web", "pos"])]
    )
    assert compute_features(frame)["card: share of rows with this channel"][1:].to_list() == [1, 0]
