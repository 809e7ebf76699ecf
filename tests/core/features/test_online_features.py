import itertools

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fraud_core.data.column_types import KNOWN_AT, LABEL, ROW, TIME
from fraud_core.features.catalog.entity import Entity
from fraud_core.features.expression import EVENT_KEY, Column, Key
from fraud_core.features.online import MAX_PREVIEWED_FUTURE_EVENTS, OnlineFeatures
from tests.support.event_tables import (
    DAY,
    build_candidate_specs,
    build_custom_specs,
    compute_batch_features,
    create_plan,
    create_table,
    draw_rows,
)

CARD, SHOP, AMOUNT = Entity.from_column("card"), Entity.from_column("shop"), Column("amount")
WINDOW = 3.0 * DAY
EXPRESSIONS = {
    "distinct": CARD.aggregate("distinct", "count", parameter=WINDOW, item=(Key("channel"),)),
    "maximum": CARD.aggregate("maximum", "maximum", AMOUNT, parameter=WINDOW),
    "lookup": CARD.sum_values(AMOUNT, "3d", lookup=SHOP.by, where=AMOUNT > 0),
    "two hops": SHOP.get_lagged_value(CARD.count_events(source="report")),
}
EXPRESSION_SPECS = [
    CARD.create_spec(name, name, "{}", value) for name, value in EXPRESSIONS.items()
]
PLAN = create_plan(
    extra_specs=[
        *EXPRESSION_SPECS,
        *build_candidate_specs(),
        *build_custom_specs(),
    ],
    time_zone="Asia/Kolkata",
)
ROWS = draw_rows(days=st.integers(0, 12) | st.integers(0, 80), max_size=60)


def create_stream(rows):
    """Return rows in time order. Ties keep their drawn order, which is not the canonical one."""
    frame = create_table(sorted(rows, key=lambda row: row[4]))
    return frame.with_columns((pl.col(ROW) + 1).cast(pl.UInt64).alias(EVENT_KEY))


def create_regular_stream(count):
    return create_stream([("a", "x", 1.0 + day, "web", day, day % 3 // 2) for day in range(count)])


def add_records(online, frame):
    return np.vstack([online.add_event(record)[0] for record in frame.to_dicts()])


def assert_equals_batch(features, frame):
    np.testing.assert_array_equal(features, compute_batch_features(frame, PLAN).to_numpy())


@settings(max_examples=40)
@given(rows=ROWS, data=st.data())
def test_any_replay_equals_batch(rows, data):
    frame = create_stream(rows)
    cuts = sorted({0, frame.height, *data.draw(st.lists(st.integers(0, frame.height), max_size=4))})
    online, parts = OnlineFeatures(PLAN), []
    for start, end in itertools.pairwise(cuts):
        part = frame[start:end]
        as_frame = data.draw(st.booleans())
        parts.append(online.add_frame(part)[0] if as_frame else add_records(online, part))
        if data.draw(st.booleans()):
            arrays, pending = online.to_snapshot(frame.schema)
            copies = {name: array.copy() for name, array in arrays.items()}
            online = OnlineFeatures.from_snapshot(PLAN, copies, pending)
    assert_equals_batch(np.vstack(parts), frame)


@given(rows=ROWS, data=st.data())
def test_a_preview_equals_batch_and_changes_nothing(rows, data):
    frame = create_stream(rows)
    cut = data.draw(st.integers(1, frame.height - 1))
    online = OnlineFeatures(PLAN)
    history_features = add_records(online, frame[:cut])
    previewed = online.preview_frame(frame[cut:])
    np.testing.assert_array_equal(online.preview_event(frame.row(cut, named=True)), previewed[:1])
    np.testing.assert_array_equal(add_records(online, frame[cut:]), previewed)
    assert_equals_batch(np.vstack([history_features, previewed]), frame)


@given(rows=ROWS)
def test_fraud_reports_that_arrive_separately_equal_batch(rows):
    frame = create_stream(rows).with_columns(
        pl.col(KNOWN_AT) + DAY * (pl.col(ROW) % 7).cast(pl.Int64) - 2 * DAY
    )
    online, features, unreported = OnlineFeatures(PLAN), [], []
    for record in frame.to_dicts():
        for fraud in [fraud for fraud in unreported if fraud[KNOWN_AT] <= record[TIME]]:
            online.add_label(fraud, had_label=True)
            unreported.remove(fraud)
        is_fraud = record[LABEL] == 1
        features.append(online.add_event(record | {LABEL: 0} if is_fraud else record)[0])
        unreported += [record] * is_fraud
    assert_equals_batch(np.vstack(features), frame)


@pytest.mark.parametrize("lag", [0, 1])
def test_labels_of_unlabelled_events_that_arrive_in_order_equal_batch(lag):
    frame = create_regular_stream(40)
    online, features, records = OnlineFeatures(PLAN), [], frame.to_dicts()
    for index, record in enumerate(records):
        features.append(online.add_event(record | {LABEL: None})[0])
        if index >= lag:
            online.add_label(records[index - lag], had_label=False)
    assert_equals_batch(np.vstack(features), frame)


@pytest.mark.parametrize("mistyped_indices", [[0], [30], [30, 31, 35]])
def test_a_mistyped_year_expires_no_window(mistyped_indices):
    is_mistyped = pl.col(ROW).is_in(mistyped_indices)
    frame = create_regular_stream(40).with_columns(pl.col(TIME, KNOWN_AT) + is_mistyped * 365 * DAY)
    is_correct = ~frame.select(is_mistyped).to_series().to_numpy()
    features = add_records(OnlineFeatures(PLAN), frame)
    assert_equals_batch(features[is_correct], frame.filter(is_correct))


def test_an_event_with_a_wrong_year_previews_a_bounded_number_of_others():
    frame = create_regular_stream(330).with_columns(pl.col(ROW).alias(TIME) * 1000 + DAY)
    frame = frame.with_columns(pl.col(TIME, KNOWN_AT) + (pl.col(ROW) % 3 == 2) * 365 * DAY)
    features = add_records(OnlineFeatures(PLAN), frame)
    counts = features[2::3, PLAN.features.index("card: rows in 30d")]
    assert counts.tolist() == [min(index, MAX_PREVIEWED_FUTURE_EVENTS) for index in range(110)]


def test_a_late_event_reads_the_present_state_and_then_counts():
    frame = create_regular_stream(40)
    online = OnlineFeatures(PLAN)
    online.add_frame(frame[:39])
    late = frame.row(0, named=True) | {EVENT_KEY: 99}
    assert late[TIME] < online.committed_until
    count, age = map(PLAN.features.index, ["card: rows in 30d", "card: days since last row"])
    features, _ = online.add_event(late)
    assert features[0, count] >= 20
    assert features[0, age] == 0
    assert add_records(online, frame[39:])[0, count] == 29 + 1


@given(rows=ROWS)
def test_aggregators_equal_their_definitions(rows):
    frame = create_stream(rows)
    features = compute_batch_features(frame, PLAN)
    for index, row in enumerate(frame.to_dicts()):
        window = frame.filter(pl.col(TIME).is_between(row[TIME] - WINDOW, row[TIME], "none"))
        card_rows = window.filter(pl.col("card") == pl.lit(row["card"], pl.String))
        incoming = window.filter(pl.col("card") == row["shop"], pl.col("amount") > 0)
        expected = {
            "card: distinct": card_rows["channel"].drop_nulls().n_unique(),
            "card: maximum": np.nan
            if card_rows["amount"].max() is None
            else card_rows["amount"].max(),
            "card: lookup": incoming["amount"].sum(),
        }
        actual = {name: features[index, name] for name in expected}
        assert actual == pytest.approx(expected, nan_ok=True, abs=1e-6, rel=1e-6)


def test_expired_entries_are_reused():
    frame = create_regular_stream(400)
    frame = frame.with_columns(pl.lit(0, pl.UInt64).alias(EVENT_KEY))
    online = OnlineFeatures(create_plan(extra_specs=EXPRESSION_SPECS))
    online.add_frame(frame[:200])
    size = online.state.to_arrays()["heap"].size
    add_records(online, frame[200:])
    assert online.state.to_arrays()["heap"].size <= 1.01 * size


def test_local_time_follows_a_change_of_daylight_saving():
    plan, start = create_plan(time_zone="Europe/London"), 20_540 * DAY  # 2026-03-28
    times = pl.Series(TIME, start + np.arange(144) * DAY // 48)
    frame = create_regular_stream(144).with_columns(times, (times + 2 * DAY).alias(KNOWN_AT))
    features = add_records(OnlineFeatures(plan), frame)
    assert features[[0, -1], 0].tolist() == [0, 0]
    np.testing.assert_array_equal(features, compute_batch_features(frame, plan).to_numpy())
