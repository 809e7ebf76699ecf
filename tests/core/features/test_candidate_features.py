"""The values and reasons of the candidate features."""

import numpy as np
import polars as pl
import pytest

from fraud_core.data.column_types import TIME
from fraud_core.features.hashing import MISSING, compute_code_order, hash_keys
from fraud_core.features.plan import FeaturePlan
from fraud_core.features.units import format_duration, format_number, format_window
from tests.support.event_tables import (
    build_candidate_specs,
    compute_batch_features,
    create_plan,
    create_table,
)

PLAN = create_plan(extra_specs=build_candidate_specs())


def compute_last_row(rows):
    return compute_batch_features(create_table(rows), PLAN).row(-1, named=True)


def assert_values(features, expected):
    assert {name: features[name] for name in expected} == pytest.approx(expected, rel=1e-3)


def test_counterparty_features_read_the_other_role():
    last = compute_last_row(
        [
            ("b", "a", 100.0, "web", 0, 1),
            ("c", "a", 50.0, "web", 1, 0),
            ("a", "c", 10.0, "web", 2, 0),
            ("a", "b", 20.0, "web", 5, 0),
        ]
    )
    expected = {
        "card: rows as shop in 30d": 2,
        "card: distinct counterparties as shop in 30d": 2,
        "card: amount as shop over amount as card in 30d": 150 / 30,
        "card: fraud rate as shop in 30d": 1 / 2,
        "card: days since last row as shop": 4,
        "shop: frauds as card in 30d": 1,
        "card and shop: reverse rows": 1,
        "card and shop: reverse frauds": 1,
        "card: days since first row": 3,
    }
    assert_values(last, expected)


@pytest.mark.parametrize(("other_card_count", "expected"), [(3, 1), (30, 0)])
def test_fraud_is_passed_on_through_a_shared_entity_unless_it_is_a_hub(other_card_count, expected):
    rows = [("a", "x", 5.0, "web", 0, 1), ("a", "y", 5.0, "web", 3, 0)]
    rows += [(f"c{index}", "y", 5.0, "web", 3, 0) for index in range(other_card_count)]
    last = compute_last_row([*rows, ("b", "y", 5.0, "web", 4, 0)])
    assert last["shop: distinct card with known fraud in 30d"] == expected


def test_distance_and_speed_skip_rows_without_valid_coordinates():
    # `amount` is both coordinates: from (0, 0) to (45, 45) is a sixth of a great circle.
    amounts = [0.0, None, 500.0, 45.0]
    last = compute_last_row([("a", "x", value, "web", day, 0) for day, value in enumerate(amounts)])
    assert_values(
        last, {"card: km from last row": 6671.7, "card: km/h since last row": 6671.7 / 72}
    )


def test_short_windows_and_pair_age():
    minutes_and_shops = [(0, "y"), (1440, "x"), (2875, "y"), (2879.5, "x"), (2880, "x")]
    table = create_table([("a", shop, 1.0, "web", 0, 0) for _, shop in minutes_and_shops])
    times = pl.Series(TIME, [int(minute * 60e6) for minute, _ in minutes_and_shops])
    expected = {
        "card: rows in 1m": 1,
        "card: rows in 10m": 2,
        "card: distinct shop in 1h": 2,
        "card: days since first row": 2,
        "card and shop: days since first row": 1,
    }
    features = compute_batch_features(table.with_columns(times), PLAN)
    assert_values(features.row(-1, named=True), expected)


def test_only_earlier_declines_count():
    last = compute_last_row(
        [("a", "x", flag, "web", day, 0) for day, flag in enumerate([1, None, 1])]
    )
    assert_values(last, {"card: declines in 30d": 1, "card: decline rate in 30d": 1 / 2})


@pytest.mark.parametrize(
    ("part", "first", "same", "different"),
    [
        ("domain", "a@Mail.example", "b@mail.example", "a@other.example"),
        ("network", "10.1.2.3", "10.1.2.250", "10.1.25.3"),
        ("network", "2001:db8:1::1", "2001:DB8:1:ff::2", "2001:db8:2::1"),
        ("prefix_6", "411111******1111", "4111112222", "4111121111"),
    ],
)
def test_key_parts(part, first, same, different):
    hashes = hash_keys(pl.Series([first, same, different, None]), part)
    assert hashes[0] == hashes[1] != hashes[2] and hashes[3] == MISSING
    assert hash_keys([first], part)[0] == hashes[0]


def test_code_order_sorts_like_the_codes_and_reads_only_a_prefix():
    assert np.all(np.diff(compute_code_order(["9Z", "A01.1", "a01.2", "B", "b2"], 36)) > 0)
    orders = compute_code_order(["01", "4111111111111111", None], 10)
    np.testing.assert_array_equal(orders, [10_000, 411_111, np.nan])


def test_every_candidate_survives_json_and_has_a_distinct_code_and_a_complete_reason():
    assert FeaturePlan.model_validate_json(PLAN.model_dump_json()) == PLAN
    assert len({spec.code for spec in PLAN.specs}) == len(PLAN.specs)
    for spec in PLAN.specs:
        assert not {"{", "}"} & set(spec.describe_value(0.00001)), spec.name


def test_a_reason_code_never_changes():
    assert PLAN.specs_by_name["card: rows in 1h"].code == "VEL-67140"


def test_reasons_use_natural_units():
    def describe_feature(name, value):
        return PLAN.specs_by_name[name].describe_value(value)

    assert (
        describe_feature("card: days since last row", 5 / 1440)
        == "this card's last row was 5 minutes before"
    )
    assert describe_feature("card: sum of amount in 1d", 1234.5).endswith(
        "to 1,234.50 in the last day"
    )
    assert list(map(format_number, [0.00001234, 99.6, -0.0, 3.0])) == ["0.000012", "100", "0", "3"]
    assert list(map(format_duration, [0, 1.5, 40])) == ["0 seconds", "36 hours", "40 days"]
    assert list(map(format_window, ["10m", "60m", "1.5d"])) == ["10 minutes", "hour", "36 hours"]
