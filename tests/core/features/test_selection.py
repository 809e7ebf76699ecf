"""Selection finds planted signals, drops noise, and reads only the `fit` rows."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest

from fraud_core.data.column_types import ROW, TIME
from fraud_core.evaluation.metrics import compute_average_precision
from fraud_core.features import planner
from fraud_core.features.selection import sample
from fraud_core.features.selection.history_candidates import (
    HistoryRoles,
    detect_counterparties,
    generate_history_specs,
)
from fraud_core.features.spec import Family
from fraud_core.score import Scorer
from tests.support.event_tables import create_options
from tests.support.payments import ROLES, generate_payments, prepare_frame, train_models_locally

ROW_COUNT = 2500
ROW_INDEX = pl.int_range(pl.len())


def generate_sales():
    """Fraud is a unit price far from that of its product, or one of a few exact quantities."""
    rng = np.random.default_rng(0)
    product, quantity = rng.integers(0, 100, ROW_COUNT), rng.integers(1, 200, ROW_COUNT)
    is_mispriced = rng.random(ROW_COUNT) < 0.08
    factor = np.where(is_mispriced, rng.choice([0.4, 2.5], ROW_COUNT), 1)
    price = rng.lognormal(0, 2, 100)[product] * factor * rng.lognormal(0, 0.1, ROW_COUNT)
    return pl.DataFrame(
        {
            "product": [f"product-{number}x" for number in product],
            "quantity": quantity,
            "value": price * quantity,
            "fraud": is_mispriced | (quantity % 17 == 3),
        }
    )


def list_families(plan):
    return {spec.family for spec in plan.specs}


def list_history_candidates(columns, entities, code_columns=(), prefix_columns=()):
    table = pl.DataFrame(columns).with_columns(ROW_INDEX.alias(TIME))
    options = replace(create_options(), entities=entities, labelled_entities=entities)
    roles = HistoryRoles(code_columns, prefix_columns, None, (), ())
    return {spec.name for spec in generate_history_specs(table, options, roles)}


@pytest.fixture(scope="module")
def payments():
    """Frauds are large for their card, and far from its home."""
    table, rng = generate_payments(ROW_COUNT), np.random.default_rng(1)
    home = table["card"].to_numpy() % 80 - 40.0
    latitude = np.where(table["fraud"], rng.uniform(-40, 40, ROW_COUNT), home)
    return table.with_columns(lat=latitude.round(), lon=rng.normal(10, 0.1, ROW_COUNT))


def prepare_payments(table, directory, **options):
    return prepare_frame(table, directory, **ROLES | options, latitude="lat", longitude="Lon")


@pytest.fixture(scope="module")
def prepared(payments, tmp_path_factory):
    return prepare_payments(payments, tmp_path_factory.mktemp("selection"))


def test_a_saved_model_uses_peer_groups_and_exact_values_without_a_time(tmp_path):
    table = generate_sales()
    prepared = prepare_frame(table, tmp_path, label="fraud", amount="value")
    assert {Family.PEER_GROUP, Family.KEY} <= list_families(prepared.plan)
    model = train_models_locally(prepared, tmp_path, ["logistic"])["logistic"]
    test = prepared.split.test
    assert compute_average_precision(prepared.test_labels, model.probabilities[test]) > 0.8

    rows = table[prepared.frame[ROW].gather(test)].with_columns(
        pl.col("product").str.to_uppercase()
    )
    scores = Scorer.load(model.bundle_folder).score(rows)
    np.testing.assert_allclose(scores["fraud_probability"], model.probabilities[test], rtol=1e-4)
    assert scores["reason_1"].str.contains("the usual for this product").any()
    for path in model.bundle_folder.rglob("*.*"):
        assert b"product-1" not in path.read_bytes()


def test_planted_signals_are_selected_and_a_useless_entity_is_dropped(prepared):
    plan = prepared.plan
    assert {Family.GEOGRAPHY, Family.BASELINE} <= list_families(plan)
    assert plan.features[0] == "time: hour" and "card: rows in 30d" in plan.features
    assert sum(spec.partition_column == "shop" for spec in plan.specs) <= 12
    assert len({spec.code for spec in plan.specs}) == len(plan.specs)


def test_core_features_only_disables_selection(payments, tmp_path):
    plan = prepare_payments(payments, tmp_path, core_features_only=True).plan
    assert Family.GEOGRAPHY not in list_families(plan)
    assert sum(spec.partition_column == "shop" for spec in plan.specs) > 20


@pytest.mark.parametrize("strategy", ["time", "entity"])
def test_validation_and_test_rows_do_not_change_the_selection(payments, tmp_path, strategy):
    options = {"split": strategy, "test_from": ROLES["test_from"] if strategy == "time" else None}
    original = prepare_payments(payments, tmp_path / "original", **options)
    is_validation, is_test = (
        ROW_INDEX.is_in(original.frame[ROW].gather(rows).implode())
        for rows in (original.split.held, original.split.test)
    )
    changed = payments.with_columns(
        pl.when(is_validation | is_test).then(pl.col(name).reverse()).otherwise(name).alias(name)
        for name in ("amount", "lat", "shop")
    ).with_columns(fraud=pl.when(is_test).then(1 - pl.col("fraud")).otherwise("fraud"))
    assert prepare_payments(changed, tmp_path / "changed", **options).plan == original.plan


def test_a_large_table_is_selected_on_a_sample_of_its_latest_rows(prepared, monkeypatch):
    monkeypatch.setattr(sample, "MIN_HISTORY_ROWS", 800)
    monkeypatch.setattr(sample, "MAX_LEGITIMATE", 100)
    drawn = sample.SelectionSample.from_split(prepared.frame, prepared.split, needs_history=True)
    assert len(drawn.history) == 800 and drawn.row_indices.min() >= 200
    assert drawn.history[ROW][-1] == prepared.frame[ROW][int(prepared.split.fit[-1])]
    assert np.sum(drawn.split.labels == 0) == 100
    np.testing.assert_array_equal(drawn.history["fraud"][drawn.row_indices], drawn.split.labels)


def test_an_account_that_repeats_fraud_is_learned_without_a_label_delay(payments, tmp_path):
    table = payments.select("paid_at", "card", "distance", fraud=pl.col("card") % 5 == 0)
    prepared = prepare_frame(table, tmp_path, label="fraud", time="paid_at", entities=("card",))
    model = train_models_locally(prepared, tmp_path, ["logistic"])["logistic"]
    probabilities = model.probabilities[prepared.split.test]
    assert compute_average_precision(prepared.test_labels, probabilities) > 0.95


def test_useless_entities_do_not_lower_average_precision(payments, tmp_path):
    rng = np.random.default_rng(2)
    entities = {name: rng.integers(0, 200, ROW_COUNT) for name in ("card", "shop", "device")}
    table = payments.select("paid_at", "amount", "channel", "fraud")
    roles = {"label": "fraud", "time": "paid_at", "amount": "amount", "label_delay": "2d"}
    precisions = []
    for columns in ({}, entities):
        directory = tmp_path / str(len(columns))
        prepared = prepare_frame(
            table.with_columns(**columns), directory, **roles, entities=tuple(columns)
        )
        model = train_models_locally(prepared, directory, ["logistic"])["logistic"]
        probabilities = model.probabilities[prepared.split.test]
        precisions.append(compute_average_precision(prepared.test_labels, probabilities))
    assert precisions[1] > precisions[0] - 0.03 > 0.3


def test_entities_are_derived_from_domains_networks_and_card_prefixes():
    columns = {
        "card": [f"{411111 + number % 3}{number:010d}" for number in range(20)],
        "email": [f"user{number}@shop{number % 2}.example" for number in range(20)],
        "ip": [f"10.0.{number % 2}.{number}" for number in range(20)],
    }
    names = list_history_candidates(columns, ("email",), ("ip",), ("card",))
    assert {
        f"{name}: rows in 10m" for name in ("email domain", "ip network", "card prefix")
    } <= names


def test_an_entity_may_have_the_name_of_a_derived_entity():
    columns = {"email domain": ["x", "y", "y"], "email": ["a@x", "b@y", "c@y"]}
    assert "email domain: distinct email in 1h" in list_history_candidates(columns, tuple(columns))


def test_links_are_proposed_where_few_of_many_devices_are_shared():
    cards = np.arange(20_000)
    columns = {"card": cards.astype(str), "device": np.char.add("d", cards.clip(150).astype(str))}
    names = list_history_candidates(columns, ("card", "device"))
    assert "device: distinct card with known fraud in 30d" in names
    assert "card: distinct device in 1h" not in names


def test_links_are_proposed_from_more_rows_than_the_thin_sample(payments, tmp_path, monkeypatch):
    monkeypatch.setattr(planner, "_SAMPLE_ROWS", 20)
    monkeypatch.setattr(planner, "select_features", lambda *arguments: arguments[-1])
    table = payments.with_columns(shop=ROW_INDEX // 2)  # No two sampled rows share a shop.
    assert "shop: distinct card in 1h" in prepare_payments(table, tmp_path).plan.features


def test_counterparties_are_detected_but_two_serial_numberings_are_not():
    rng = np.random.default_rng(0)
    sender, payee = (rng.zipf(1.3, (2, 3000)) % 2000).astype(str)
    table = pl.DataFrame(
        {
            "customer": rng.integers(0, 300, 3000).astype(str),
            "terminal": rng.integers(0, 900, 3000).astype(str),
            "sender": sender,
            "payee": payee,
        }
    )
    assert detect_counterparties(table, ["customer", "terminal"]) == ()
    assert detect_counterparties(table, ["sender", "payee"]) == ("sender", "payee")
