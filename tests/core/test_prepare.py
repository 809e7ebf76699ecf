"""The preparation stages: column roles, cache keys and stored results."""

import contextlib
import pkgutil
import sqlite3
from dataclasses import replace
from unittest import mock

import numpy as np
import polars as pl
import pytest

import fraud_core.prepare
from fraud_core.data.describe import load_dataset
from fraud_core.data.stored_table import read_rows
from fraud_core.evaluation.metrics import compute_auroc
from fraud_core.prepare import Prepared, load_table, prepare, replace_split
from fraud_core.score import Scorer
from fraud_core.store import Store
from tests.support.payments import generate_payments, prepare_frame, train_models_locally


@pytest.mark.parametrize("timing", [{}, {"time": "paid_at"}])
def test_naming_a_merchant_as_an_entity_does_not_hide_its_risk(tmp_path, timing):
    table = generate_payments()
    probability = np.where(table["shop"].is_in(["shop-7", "shop-21"]), 0.6, 0.01)
    table = table.with_columns(fraud=np.random.default_rng(1).random(len(table)) < probability)
    prepared = prepare_frame(table, tmp_path, label="fraud", entities=("card", "shop"), **timing)
    model, test = (
        train_models_locally(prepared, tmp_path, ["logistic"])["logistic"],
        prepared.split.test,
    )
    assert "card" not in prepared.plan.inputs
    assert compute_auroc(prepared.test_labels, model.probabilities[test]) > 0.8

    scored = Scorer.load(model.bundle_folder).score(table)["fraud_probability"]
    source_indices = prepared.frame["_row"].gather(test)
    np.testing.assert_allclose(scored.gather(source_indices), model.probabilities[test], rtol=1e-5)


def test_copies_of_a_row_stay_on_one_side_although_each_has_its_own_id(tmp_path):
    unique_rows = generate_payments().drop("card", "paid_at")
    table = pl.concat([unique_rows, unique_rows.filter(fraud=1)]).with_columns(
        payment=pl.int_range(pl.len())
    )
    prepared = prepare_frame(table, tmp_path, label="fraud")
    row_hashes = prepared.frame.select(unique_rows.columns[1:]).hash_rows().to_numpy()
    assert not np.isin(row_hashes[prepared.split.test], row_hashes[prepared.split.train]).any()


@pytest.fixture
def payments_file(tmp_path):
    generate_payments().write_csv(tmp_path / "payments.csv")
    return tmp_path / "payments.csv"


def open_prepared(file, **options):
    dataset = load_dataset(file, label="fraud", time="paid_at", entities="card", **options)
    return Prepared.open(prepare(dataset, Store(file.parent / "store")))


@pytest.mark.parametrize(
    ("options", "expected_calls"),
    [
        ({"licence": "CC0", "schedule": "0 5 * * *", "review_cost": 3.0}, []),
        ({"hindsight": True}, ["plan_features"]),
        ({"core_features_only": True}, ["plan_features"]),
        ({"test_fraction": 0.3}, ["build_split", "plan_features"]),
        ({"ignore": ("shop",)}, ["read_table", "build_split", "plan_features"]),
    ],
)
def test_an_option_reruns_only_the_stages_that_read_it(payments_file, options, expected_calls):
    open_prepared(payments_file)
    names = ("read_table", "build_split", "plan_features")
    spies = {name: mock.Mock(wraps=getattr(fraud_core.prepare, name)) for name in names}

    with mock.patch.multiple(fraud_core.prepare, **spies):
        prepared = open_prepared(payments_file, **options)

    assert [name for name, spy in spies.items() if spy.called] == expected_calls
    assert {name: getattr(prepared.dataset, name) for name in options} == options


def test_the_load_key_covers_computed_columns_and_a_lookups_content(payments_file, tmp_path):
    store, lookup_file = Store(tmp_path / "store"), tmp_path / "shops.csv"
    shops = generate_payments().select("shop").unique()
    shops.with_columns(floor=1).write_csv(lookup_file)
    options = {"label": "fraud", "time": "paid_at", "entities": "card"}
    options["lookups"] = [{"source": lookup_file, "on": "shop"}]
    options["derived"] = {"half": "amount / 2", "twice": "amount * 2"}

    def load_rows(**changes):
        return read_rows(
            load_table(load_dataset(payments_file, **options | changes), store).fetch()
        )

    columns = load_rows().columns
    reordered = load_rows(derived=dict(reversed(options["derived"].items()))).columns
    assert reordered != columns and sorted(reordered) == sorted(columns)
    aggregate = {"name": "large", "function": "count", "by": "card", "where": "amount > 50"}
    assert load_rows(aggregates=[aggregate]).width == len(columns) + 1
    shops.with_columns(floor=22).write_csv(lookup_file)
    assert load_rows()["floor"].unique().to_list() == [22]


def test_the_load_key_does_not_depend_on_a_password(tmp_path):
    connection = sqlite3.connect(tmp_path / "bank.db")
    with contextlib.closing(connection):
        connection.executescript("create table payments as select 1 as fraud union select 0")
    url, store = f"sqlite:///{tmp_path}/bank.db?password=", Store(tmp_path / "store")
    options = {"query": "select * from payments", "label": "fraud"}

    first, second = (load_table(load_dataset(url + text, **options), store) for text in "ab")

    assert first == second


@pytest.mark.parametrize("patched", ["prepare.read_table", "data.files.read_raw_files"])
def test_a_source_that_changes_after_hashing_is_not_stored_under_the_old_key(
    payments_file, patched
):
    original, row_count = payments_file.read_bytes(), len(generate_payments())
    read = pkgutil.resolve_name(f"fraud_core.{patched}")

    def truncate_and_read(*arguments):
        generate_payments().head(-100).write_csv(payments_file)
        return read(*arguments)

    with mock.patch(f"fraud_core.{patched}", truncate_and_read):
        truncated = open_prepared(payments_file)
    payments_file.write_bytes(original)
    restored = open_prepared(payments_file)

    assert [len(truncated.frame), len(restored.frame)] == [row_count - 100, row_count]
    assert truncated.digest != restored.digest
    assert "changed while it was read" in truncated.diagnostics[0].text


def test_a_sql_source_is_cached_by_the_querys_result(tmp_path):
    def count_prepared_rows():
        url, query = f"sqlite:///{tmp_path}/bank.db", "select * from payments"
        dataset = load_dataset(url, query=query, label="fraud")
        return len(Prepared.open(prepare(dataset, Store(tmp_path / "store"))).frame)

    rows = generate_payments().select("amount", "fraud").rows()
    with contextlib.closing(
        sqlite3.connect(tmp_path / "bank.db", isolation_level=None)
    ) as database:
        database.executescript("create table payments (amount real, fraud integer); begin")
        database.executemany("insert into payments values (?, ?)", rows)
        database.commit()
        first_count = count_prepared_rows()
        database.execute("delete from payments where rowid <= 10")

    assert [first_count, count_prepared_rows()] == [len(rows), len(rows) - 10]


def test_a_replaced_split_shares_the_stored_features(payments_file):
    prepared, store = open_prepared(payments_file), Store(payments_file.parent / "store")
    split = replace(prepared.split, test=prepared.split.test[:50])

    replaced = Prepared.open(replace_split(prepared.ref, split, store))

    assert len(replaced.test_labels) == 50
    assert replaced.rows.features.filename == prepared.rows.features.filename


def test_a_deleted_stage_result_is_rebuilt(payments_file):
    expected = open_prepared(payments_file).frame
    for file in list(payments_file.parent.glob("store/prepared/*/table.parquet")):
        file.unlink()

    assert open_prepared(payments_file).frame.equals(expected)


def test_a_remote_store_gives_the_same_features(payments_file, tmp_path, monkeypatch):
    monkeypatch.setenv("FRAUDFLOW_HOME", str(tmp_path / "home"))
    local = open_prepared(payments_file)

    remote = Prepared.open(prepare(local.dataset, Store(f"memory://{tmp_path.name}/store")))

    np.testing.assert_array_equal(remote.rows.features, local.rows.features)
