"""The `[[aggregates]]` of a dataset file, and the validation of the columns that features read."""

import statistics

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings

from fraud_core.data.column_types import ROW, TIME
from fraud_core.errors import InputError
from fraud_core.score import Scorer
from tests.support.event_tables import (
    CUSTOM_AGGREGATES,
    DAY,
    build_custom_specs,
    compute_batch_features,
    create_plan,
    create_table,
    draw_rows,
)
from tests.support.payments import ROLES, generate_payments, prepare_frame, train_models_locally

PLAN = create_plan().model_copy(update={"specs": build_custom_specs()})
TABLE = generate_payments(800).with_columns(
    status=pl.when(pl.col("payment") % 7 == 0)
    .then(pl.lit("declined"))
    .otherwise(pl.lit("approved")),
    disputed=pl.col("fraud") * 2,
)
DECLINES = {"name": "declines", "function": "count", "by": "shop", "where": "status = 'declined'"}


def compute_expected(config, row, earlier_rows):
    rows = [
        earlier
        for earlier in earlier_rows
        if all(row[key] is not None and earlier[key] == row[key] for key in config.by)
        and (config.window is None or row[TIME] - earlier[TIME] < 3 * DAY)
        and (config.column is None or earlier[config.column] is not None)
    ]
    values = [earlier[config.column or TIME] for earlier in rows]
    match config.function:
        case "count" | "sum" | "count_distinct":
            return {"count": len, "sum": sum}.get(config.function, lambda v: len(set(v)))(values)
        case _ if not values:
            return np.nan
        case "std":
            return statistics.stdev(values) if len(values) > 1 else np.nan
        case "time_since_last":
            return (row[TIME] - rows[-1][TIME]) / 1e6
        case "last" if config.column == "channel":
            return np.nan if row["channel"] is None else float(values[-1] == row["channel"])
        case "last":
            return values[-1]
    return {"mean": statistics.mean, "min": min, "max": max}[config.function](values)


@settings(max_examples=30)
@given(rows=draw_rows())
def test_each_function_equals_its_definition(rows):
    frame = create_table(rows)
    features = compute_batch_features(frame, PLAN).to_dicts()
    ordered = frame.sort(TIME, *PLAN.columns).to_dicts()
    for row in ordered:
        earlier_rows = [earlier for earlier in ordered if earlier[TIME] < row[TIME]]
        expected = {c.name: compute_expected(c, row, earlier_rows) for c in CUSTOM_AGGREGATES}
        assert features[row[ROW]] == pytest.approx(expected, nan_ok=True, rel=1e-5, abs=0.02)


def test_an_unbounded_window_needs_no_history_length():
    assert PLAN.lookback_us == 3 * DAY


@pytest.mark.parametrize("entities", [("card",), ()])
def test_a_filtered_aggregate_survives_selection_and_is_scored(tmp_path, entities):
    options = ROLES | {"entities": entities, "declined": "status", "aggregates": [DECLINES]}
    prepared = prepare_frame(TABLE, tmp_path, **options)
    frame, last = prepared.frame, prepared.frame.row(-1, named=True)
    declines = frame.filter(pl.col(TIME) < last[TIME], shop=last["shop"], status=1)
    assert prepared.rows.features[-1, prepared.plan.features.index("declines")] == len(declines) > 0

    model, test = (
        train_models_locally(prepared, tmp_path, ["logistic"])["logistic"],
        prepared.split.test,
    )
    rows = TABLE[frame[ROW].gather(test)].drop("status", "fraud")
    scores = Scorer.load(model.bundle_folder).score(rows, reasons=False)
    np.testing.assert_allclose(scores["fraud_probability"], model.probabilities[test], rtol=1e-4)


@pytest.mark.parametrize(
    ("aggregate", "message"),
    [
        ({"function": "mean", "column": "fraud"}, "reveals `label`"),
        ({"function": "mean", "column": "disputed"}, "'disputed', which may give the label away"),
        ({"where": "disputed > 0"}, "'disputed', which may give the label away"),
        ({"function": "sum", "column": "channel"}, "not numeric"),
        ({"function": "sum"}, "needs a `column`"),
        ({"by": "status"}, "put that condition in `where`"),
        ({"by": "store"}, "store"),
        ({"name": "amount"}, "name of a column"),
        ({"window": "0d"}, "above zero"),
    ],
)
def test_an_invalid_aggregate_is_refused(tmp_path, aggregate, message):
    aggregates = [{"name": "mine", "function": "count", "by": ["shop"]} | aggregate]
    with pytest.raises(InputError, match=message):
        prepare_frame(TABLE, tmp_path, **ROLES, declined="status", aggregates=aggregates)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"latitude": "distance"}, "set both"),
        ({"latitude": "payment", "longitude": "distance"}, "column of degrees"),
        ({"counterparties": "card"}, "two different columns"),
        ({"counterparties": "card,channel"}, "add it to `entities`"),
        ({"aggregates": [DECLINES, DECLINES]}, "rename one"),
    ],
)
def test_an_invalid_role_is_refused(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        prepare_frame(TABLE, tmp_path, **ROLES, **options)
