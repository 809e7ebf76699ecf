"""Fraud reports that omit part of the period, or match no row, must not become labels."""

import re
from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest

from fraud_core.data.describe import load_dataset
from fraud_core.data.table import read_table
from fraud_core.errors import InputError
from fraud_core.prepare import Prepared, prepare
from fraud_core.store import Store

START, ROW_COUNT, DAY_COUNT = datetime(2026, 1, 1), 8000, 160
PAID_DAY, REPORTED_DAY = ((pl.col(n) - START).dt.total_days() for n in ("paid_at", "reported_at"))

rng = np.random.default_rng(0)
ROWS = pl.DataFrame(
    {
        "id": [f"t{index}" for index in range(ROW_COUNT)],
        "paid_at": [
            START + timedelta(day) for day in np.sort(rng.uniform(0, DAY_COUNT, ROW_COUNT))
        ],
        "amount": rng.random(ROW_COUNT),
        "lag": [timedelta(days) for days in rng.uniform(2, 20, ROW_COUNT)],
    }
)
REPORTS = (
    ROWS.filter(pl.col("amount") > 0.94)
    .with_columns(reported_at=pl.col("paid_at") + pl.col("lag"))
    .filter(REPORTED_DAY < DAY_COUNT)
)


def write_dataset(directory, reports, rows=ROWS, **keys):
    rows.drop("lag").write_parquet(directory / "rows.parquet")
    reports.select("id", "reported_at").write_parquet(directory / "reports.parquet")
    keys |= {"id": "id", "time": "paid_at", "label_delay": "20d"}
    return load_dataset(
        directory / "rows.parquet", reports=str(directory / "reports.parquet"), **keys
    )


def prepare_dataset(directory, reports, rows=ROWS, **keys):
    dataset = write_dataset(directory, reports, rows, core_features_only=True, **keys)
    return Prepared.open(prepare(dataset, Store(directory / "store")))


@pytest.mark.parametrize(
    ("is_exported", "keys"),
    [
        (REPORTED_DAY >= 40, ["train_from"]),
        (REPORTED_DAY < 140, ["as_of"]),
        (~REPORTED_DAY.is_between(75, 85), ["train_from", "as_of"]),
        (PAID_DAY >= 25, ["train_from"]),
        (PAID_DAY < 110, ["as_of"]),
        (~PAID_DAY.is_between(75, 85), ["train_from", "as_of"]),
        ((REPORTED_DAY >= 70) | pl.int_range(pl.len()).is_in([40, 90]), ["train_from"]),
    ],
    ids=["start", "end", "hole", "rows' start", "rows' end", "rows' hole", "stray reports"],
)
def test_an_uncovered_period_is_refused_and_the_suggested_key_settles_it(
    tmp_path, is_exported, keys
):
    reports = REPORTS.filter(is_exported)
    with pytest.raises(InputError, match="would count as legitimate") as error:
        prepare_dataset(tmp_path, reports)
    suggestions = dict(re.findall(r"set `(\w+)` to ([\d-]+)", str(error.value)))
    for key in keys:
        prepared = prepare_dataset(tmp_path, reports, **{key: suggestions[key]})
        used_ids = prepared.frame["id"].gather(np.r_[prepared.split.train, prepared.split.test])
        assert not set(used_ids) & set(REPORTS.filter(~is_exported)["id"])


@pytest.mark.parametrize(
    ("reports", "rows"),
    [
        (REPORTS, ROWS),
        (REPORTS.with_columns(pl.col("reported_at").dt.month_end()), ROWS),
        (REPORTS.with_columns(reported_at=pl.col("paid_at") + timedelta(19)), ROWS),
        (REPORTS, ROWS.filter(~PAID_DAY.is_between(40, 80))),
        (REPORTS, ROWS.filter(PAID_DAY >= 95)),
    ],
    ids=["complete", "monthly batches", "constant lag", "no rows for a time", "a shorter table"],
)
def test_complete_reports_are_accepted(tmp_path, reports, rows):
    prepared = prepare_dataset(tmp_path, reports, rows)
    assert set(prepared.frame.filter(_label=1)["id"]) == set(reports["id"]) & set(rows["id"])


@pytest.mark.parametrize(
    "spelling",
    [pl.col("id").cast(pl.Decimal(12, 2)), pl.col("id").cast(str).str.zfill(10)],
    ids=["decimal", "zero-padded"],
)
def test_report_ids_match_in_another_spelling(tmp_path, spelling):
    number = pl.col("id").str.slice(1).cast(int)
    reports = REPORTS.with_columns(number).with_columns(spelling)
    table = read_table(write_dataset(tmp_path, reports, ROWS.with_columns(number)))
    assert table.frame["_label"].sum() == REPORTS.height


@pytest.mark.parametrize("is_exported", [PAID_DAY >= 50, REPORTED_DAY < 115], ids=["start", "end"])
def test_an_uncovered_edge_is_refused_with_few_reports(tmp_path, is_exported):
    few_reports = REPORTS.gather_every(8)
    assert few_reports.height < 65
    assert prepare_dataset(tmp_path, few_reports).frame["_label"].sum() == few_reports.height
    with pytest.raises(InputError, match="would count as legitimate"):
        prepare_dataset(tmp_path, few_reports.filter(is_exported))


def test_missing_label_states_that_a_period_had_no_fraud(tmp_path):
    reports = REPORTS.filter(~PAID_DAY.is_between(60, 85))
    with pytest.raises(InputError, match='missing_label = "legitimate"'):
        prepare_dataset(tmp_path, reports)
    prepared = prepare_dataset(tmp_path, reports, missing_label="legitimate")
    assert prepared.frame["_label"].sum() == reports.height


def test_a_label_column_covers_what_the_reports_omit(tmp_path):
    rows = ROWS.with_columns(fraud=pl.col("amount") > 0.94)
    prepared = prepare_dataset(tmp_path, REPORTS.filter(PAID_DAY > 70), rows, label="fraud")
    assert prepared.frame["_label"].sum() == rows["fraud"].sum()


def test_mostly_unmatched_reports_stop_training_but_not_reading(tmp_path):
    is_mangled = pl.int_range(pl.len()) % 3 > 0
    reports = REPORTS.with_columns(id=pl.when(is_mangled).then("x" + pl.col("id")).otherwise("id"))
    with pytest.raises(InputError, match=r"have an id that is not in 'id'.*set `id`"):
        prepare_dataset(tmp_path, reports)
    frame = read_table(write_dataset(tmp_path, reports)).frame
    assert frame["_label"].sum() == reports.filter(~is_mangled).height


def test_test_rows_keep_reports_that_came_late_and_training_rows_do_not(tmp_path):
    reports = REPORTS.with_columns(pl.col("reported_at") + 2 * pl.col("lag"))
    prepared = prepare_dataset(tmp_path, reports, test_from="2026-04-21")
    ids, split = prepared.frame["id"], prepared.split
    training_frauds = ids.gather(np.flatnonzero(split.labels == 1))
    assert set(training_frauds) == set(reports.filter(PAID_DAY < 90, REPORTED_DAY < 110)["id"])
    assert prepared.test_labels.sum() == len(set(ids.gather(split.test)) & set(reports["id"]))
    assert any("reported after the test began" in note.text for note in prepared.diagnostics)
