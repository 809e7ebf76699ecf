import numpy as np
import polars as pl
import pytest

from benchmarks.leakage import find_errors, generate_table
from fraud_core.data.column_types import ROW
from fraud_core.data.describe import load_dataset
from fraud_core.prepare import Prepared, prepare
from fraud_core.store import Store
from tests.support.payments import ROLES, generate_payments, prepare_frame

ROW_COUNT = 2500
FRAUD, TIME, ROW_INDEX = pl.col("fraud") == 1, pl.col("paid_at"), pl.int_range(pl.len())
rng = np.random.default_rng(0)
UNIFORM = pl.lit(pl.Series(rng.random(ROW_COUNT)))
NOISE = pl.lit(pl.Series(rng.random(ROW_COUNT)))
LEAK = "gives the label away"

EXCLUDED = {
    "scenario": (pl.when(FRAUD).then(1 + ROW_INDEX % 3).otherwise(0), LEAK),
    "refund": (pl.when(FRAUD).then("amount").otherwise(0), LEAK),
    "analyst_score": (UNIFORM - FRAUD, LEAK),
    "either_tail": (UNIFORM + FRAUD * (ROW_INDEX % 2 * 4 - 2), LEAK),
    "status": (pl.when(FRAUD).then(pl.lit("disputed")).otherwise(pl.lit("settled")), LEAK),
    "wiped": (pl.when(~FRAUD | (UNIFORM < 0.5)).then(NOISE), "it is blank"),
    "case_opened": (pl.when(FRAUD & (UNIFORM < 0.5)).then(TIME), "it is filled"),
    "closed_at": (TIME + pl.duration(days=1 + 30 * FRAUD), LEAK),
    "part_refund": (pl.when(FRAUD & (UNIFORM < 0.7)).then("amount").otherwise(0), "its default"),
    "outcome": (
        pl.when(FRAUD & (UNIFORM < 0.7))
        .then(pl.lit("lost"))
        .otherwise(pl.format("s{}", ROW_INDEX % 3)),
        "otherwise rare value",
    ),
    "analyst": (pl.when(FRAUD).then(pl.lit("a@bank.com")).otherwise(pl.lit("z@bank.com")), LEAK),
    "case_notes": (
        pl.when(FRAUD | (ROW_INDEX == 5)).then(
            pl.format("called the holder on line {}", ROW_INDEX)
        ),
        LEAK,
    ),
    "region": (pl.when(FRAUD & (UNIFORM < 0.3)).then(pl.lit("XX")).otherwise(pl.lit("FR")), LEAK),
    "summary": (pl.format("payment {} of the {} kind", ROW_INDEX, FRAUD), "its default"),
    "reference": (
        pl.format(
            "{}-{}",
            pl.when(FRAUD & (UNIFORM < 0.4)).then(pl.lit("CB")).otherwise(pl.lit("TX")),
            pl.Series(rng.integers(10**9, 10**10, ROW_COUNT)),
        ),
        LEAK,
    ),
    "line": (ROW_INDEX + 1, "a row number"),
    "line_of_file": (ROW_INDEX % 500, "a row number"),
    "policy": (pl.Series(rng.permutation(ROW_COUNT) + 70_000), "a unique id"),
    "order_id": (pl.Series(rng.choice(10**8, ROW_COUNT, replace=False)), "a unique id"),
    "token": (pl.Series([rng.bytes(8).hex() for _ in range(ROW_COUNT)]), "a unique id"),
    "receipt": (pl.format("R{}", 10**9 + ROW_INDEX * 1000), "a unique id"),
    "day_count": (TIME.dt.ordinal_day(), "a proxy for the time"),
    "local_time": (TIME + pl.duration(hours=2), "a proxy for the time"),
    "paid_on": (TIME.dt.date(), "a proxy for the time"),
    "week": (TIME.dt.strftime("%Y week %U"), "a proxy for the time"),
    "stamp": (TIME.dt.epoch("ms"), "a proxy for the time"),
    "currency": (pl.lit("EUR"), "constant"),
    "remark": (pl.lit(None, pl.String), "empty"),
}
RETAINED = {
    "strong": UNIFORM + 0.8 * FRAUD,
    "balance_in_cents": pl.Series(rng.choice(10**8, ROW_COUNT, replace=False)),
    "signed_up": TIME - pl.duration(seconds=(UNIFORM * 3600).cast(int)),
    "payments_so_far": ROW_INDEX.over("card"),
    "failed_logins": ROW_INDEX % 3 + 3 * (FRAUD & (UNIFORM < 0.7)),
    "country": pl.when(FRAUD & (UNIFORM < 0.3))
    .then(pl.lit("XX"))
    .otherwise(pl.format("C{}", ROW_INDEX % 30)),
    "hour": TIME.dt.hour(),
    "rarely_blank": pl.when(~(FRAUD & (FRAUD.cum_sum() < 8))).then(UNIFORM),
    "memo": pl.format("payment {} at {} by {}", ROW_INDEX, "shop", "channel"),
    "link": pl.format("https://shop.example/{}", ROW_INDEX),
    "email": pl.format("user{}@example.org", ROW_INDEX),
    "ip": pl.format("10.0.{}.{}", ROW_INDEX // 250, ROW_INDEX % 250),
}


@pytest.fixture(scope="module")
def table():
    return generate_payments(ROW_COUNT).with_columns(
        **RETAINED, **{k: v[0] for k, v in EXCLUDED.items()}
    )


@pytest.fixture(scope="module")
def prepared(table, tmp_path_factory):
    return prepare_frame(table, tmp_path_factory.mktemp("leaks"))


@pytest.mark.parametrize("name", EXCLUDED)
def test_a_column_is_excluded_with_a_diagnostic(prepared, name):
    assert name not in prepared.plan.inputs
    cause = EXCLUDED[name][1]
    (diagnostic,) = [n for n in prepared.diagnostics if f"'{name}'" in n.text and cause in n.text]
    assert diagnostic.is_warning == (LEAK in diagnostic.text)
    assert ("keep" in diagnostic.text) == (cause not in ("constant", "empty"))


def test_legitimate_columns_are_retained(prepared):
    assert set(prepared.plan.inputs) == {*RETAINED, "amount", "channel", "distance"}
    assert not prepared.plan.masks


@pytest.mark.parametrize(("row_count", "fraud_rate"), [(5000, 0.03), (3000, 0.15)])
def test_the_error_rates_on_generated_columns(row_count, fraud_rate):
    generated = generate_table(row_count, fraud_rate, seed=100)
    missed, lost = find_errors(generated)
    # The first is only higher on frauds. The second is also on accounts whose fraud came later.
    assert set(missed) <= {"support_contacts", "standing"}
    assert set(lost) <= set(generated.ambiguous)


def test_keep_and_amount_columns_are_never_excluded(table, tmp_path):
    options = ROLES | {"amount": "refund", "keep": ("scenario", "line")}
    assert {"refund", "scenario", "line"} < set(
        prepare_frame(table, tmp_path, **options).plan.inputs
    )


def test_the_later_of_two_dates_whose_difference_leaks_is_excluded(table, tmp_path):
    dated = table.select("closed_at", "paid_at", "signed_up", "fraud")
    assert set(prepare_frame(dated, tmp_path, label="fraud").plan.inputs) == {
        "paid_at",
        "signed_up",
    }


def test_a_leak_is_found_where_nearly_all_rows_are_fraud(table, tmp_path):
    reverse = table.select("status", "strong", "distance", fraud=~FRAUD)
    assert set(prepare_frame(reverse, tmp_path, label="fraud").plan.inputs) == {
        "strong",
        "distance",
    }


def test_the_order_of_rows_does_not_matter(table, prepared, tmp_path):
    shuffled = table.drop("line_of_file").sample(fraction=1, shuffle=True, seed=0).sort("fraud")
    assert prepare_frame(shuffled, tmp_path).plan.inputs == prepared.plan.inputs


def test_test_rows_are_not_read(table, prepared, tmp_path):
    is_train = ROW_INDEX.is_in(prepared.frame[ROW].gather(prepared.split.train).implode())
    changed = table.with_columns(
        scenario=pl.when(is_train).then("scenario").otherwise(ROW_INDEX % 4),
        strong=pl.when(is_train).then("strong").otherwise(9 * FRAUD),
    )
    assert prepare_frame(changed, tmp_path).plan.inputs == prepared.plan.inputs


def test_account_relative_age_and_row_count_are_retained(tmp_path):
    table = generate_payments(ROW_COUNT).sort("card", "paid_at").drop("payment")
    days = (TIME - TIME.min()).dt.total_hours() / 24
    table = table.with_columns(paid_at=days, account_age=days, nth=ROW_INDEX.over("card"))
    options = {"label": "fraud", "time": "paid_at", "time_unit": "d", "entities": ("card",)}
    inputs = prepare_frame(table, tmp_path, split="entity", **options).plan.inputs
    assert {"account_age", "nth"} < set(inputs)


def test_the_handbooks_scenario_is_excluded_and_its_amount_retained(shared_data, tmp_path):
    table = pl.read_parquet(shared_data / "handbook" / "transactions.parquet").tail(60_000)
    options = {"label": "TX_FRAUD", "time": "TX_DATETIME"}
    inputs = prepare_frame(table, tmp_path, **options).plan.inputs
    assert set(inputs) == {"TX_AMOUNT", "CUSTOMER_ID", "TERMINAL_ID"}


def test_all_ccfraud_columns_are_retained(shared_data, tmp_path, monkeypatch):
    monkeypatch.setenv("FRAUDFLOW_DATA", str(shared_data))
    inputs = Prepared.open(prepare(load_dataset("fdb:ccfraud"), Store(tmp_path))).plan.inputs
    assert len(inputs) == 29
