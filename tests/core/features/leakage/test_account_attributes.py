"""Columns that only identify the fraud accounts are excluded."""

import numpy as np
import polars as pl
import pytest

from fraud_core.data.column_types import ColumnType
from fraud_core.data.describe import load_dataset
from fraud_core.evaluation.metrics import compute_average_precision
from fraud_core.features.leakage.association import has_association
from fraud_core.prepare import Prepared, prepare
from fraud_core.store import Store
from tests.support.payments import generate_payments, prepare_frame, train_models_locally

ROLES = {"label": "fraud", "id": "payment", "time": "paid_at", "entities": ("card",)}
ATTRIBUTES = {"age", "city", "born", "shop_latitude"}
SIGNALS = {"amount", "is_new_customer", "device"}


def generate_accounts(account_count, victim_count, fraud_fraction):
    """`fraud_fraction` of each victim's rows are frauds. ATTRIBUTES are noise."""
    rng, row_count = np.random.default_rng(0), 8 * account_count
    card = rng.integers(0, account_count, row_count)
    is_victim = np.arange(account_count) < victim_count
    is_fraud = is_victim[card] & (rng.random(row_count) < fraud_fraction)
    is_new = rng.random(account_count) < np.where(is_victim, 0.95, 0.1)
    return generate_payments(row_count).select(
        "payment",
        "paid_at",
        card=card,
        fraud=is_fraud,
        amount=rng.lognormal(3 + is_fraud),
        age=rng.integers(18, 80, account_count)[card],
        city="c" + rng.integers(0, 300, account_count).astype(str)[card],
        born=pl.Series(rng.integers(0, 9000, account_count)[card]).cast(pl.Date),
        shop_latitude=rng.normal(40, 5, account_count)[card] + rng.uniform(-1, 1, row_count),
        is_new_customer=is_new[card],
        device=np.where(is_fraud, rng.integers(0, account_count, row_count), card).astype(float),
    )


@pytest.mark.parametrize(
    ("account_count", "victim_count", "fraud_fraction"),
    [(400, 6, 0.7), (400, 30, 0.5), (1500, 150, 0.8)],
    ids=["6 victims", "30 victims", "account-level labels"],
)
def test_attributes_that_predict_no_new_account_are_excluded(
    tmp_path, account_count, victim_count, fraud_fraction
):
    table = generate_accounts(account_count, victim_count, fraud_fraction)
    prepared = prepare_frame(table, tmp_path, **ROLES, keep=("born",))
    assert set(prepared.plan.inputs) == SIGNALS | {"born"}
    (diagnostic,) = [
        diagnostic
        for diagnostic in prepared.diagnostics
        if "constant within an account" in diagnostic.text
    ]
    assert "'age', 'city', 'shop_latitude'" in diagnostic.text and "`keep`" in diagnostic.text


def test_attributes_are_retained_where_frauds_are_spread_over_accounts(tmp_path):
    table = generate_accounts(400, 400, 0.03)
    assert set(prepare_frame(table, tmp_path, **ROLES).plan.inputs) > ATTRIBUTES


def test_noise_is_rarely_found_to_be_associated():
    rng = np.random.default_rng(0)
    results = [
        has_association(pl.Series(values), column_type, rng.permutation(800) < fraud_count)
        for fraud_count in (4, 40) * 25
        for values, column_type in (
            (rng.random(800), ColumnType.NUMBER),
            (rng.integers(0, 300, 800).astype(str), ColumnType.HIGH_CARDINALITY),
        )
    ]
    assert sum(results) <= 3


def test_the_four_victims_of_the_sparknov_sample_are_not_memorised(
    shared_data, tmp_path, monkeypatch
):
    monkeypatch.setenv("FRAUDFLOW_DATA", str(shared_data))
    prepared = Prepared.open(prepare(load_dataset("fdb:sparknov"), Store(tmp_path)))
    assert set(prepared.plan.inputs) == {"merchant", "category", "amt"}
    probabilities = train_models_locally(prepared, tmp_path, ["xgboost"])["xgboost"].probabilities
    assert (
        compute_average_precision(prepared.test_labels, probabilities[prepared.split.test]) > 0.45
    )
