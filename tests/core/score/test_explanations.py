from dataclasses import replace

import numpy as np
import polars as pl
import pytest

from fraud_core.models.attributions import compute_feature_importances
from fraud_core.models.bundle import ModelBundle, to_log_odds
from fraud_core.score import Scorer
from fraud_core.score.explanations import REASON_CODE_COLUMNS, REASON_COLUMNS, REASON_TEXT_COLUMNS
from tests.support.payments import ROLES, generate_payments, prepare_frame, train_models_locally


@pytest.fixture(scope="module")
def table():
    """Three causes, each of which alone makes a fraud."""
    rng = np.random.default_rng(0)
    base = generate_payments(3000)
    cause = rng.choice(["none", "amount", "distance", "memo"], len(base), p=[0.91, *[0.03] * 3])
    typical = 4.0 ** (base["card"].to_numpy() % 4)
    words = np.where(cause == "memo", "urgent gift card for the boss", "weekly shopping and so on")
    return base.with_columns(
        cause=cause,
        fraud=(cause != "none") ^ (rng.random(len(base)) < 0.003),
        amount=50 * typical * rng.lognormal(2.5 * (cause == "amount"), 0.1),
        distance=rng.normal(5 * (cause == "distance")),
        memo=pl.Series([f"{text} {rng.integers(9999)}" for text in words]),
    )


@pytest.fixture(scope="module")
def run(table, tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    # A text that only frauds have is indistinguishable from an analyst's note.
    keys = {"ignore": ("cause",), "keep": ("memo",), "review_cost": 5}
    prepared = prepare_frame(table, directory, **ROLES, **keys)
    return prepared, train_models_locally(
        prepared, directory / "store", ["logistic", "xgboost", "ensemble"]
    )


def load_bundle(run, name):
    bundle = ModelBundle.load(run[1][name.removesuffix("-occluded")].bundle_folder)
    if name.endswith("-occluded"):  # Like a network, it has no contributions of its own.
        bundle.model.compute_contributions = lambda rows, row_indices: None
    return bundle


@pytest.mark.parametrize("name", ["xgboost", "ensemble", "logistic-occluded"])
def test_the_first_reason_is_the_planted_cause(run, table, name):
    latest = table.tail(450)
    scores = Scorer(load_bundle(run, name)).score(latest).hstack([latest["cause"]])
    for cause in ("amount", "distance", "memo"):
        reasons = scores.filter(cause=cause, decision="review")["reason_1"]
        assert len(reasons) >= 5
        assert reasons.str.contains(cause).mean() >= 0.8, reasons.to_list()
    approved = scores.filter(decision="approve")
    assert all(approved[column].is_null().all() for column in REASON_COLUMNS)


def test_reasons_read_as_sentences_and_quote_no_card_or_text(run, table):
    scores = Scorer(load_bundle(run, "xgboost")).score(table.tail(450))
    reasons = pl.concat(scores[column] for column in REASON_TEXT_COLUMNS).drop_nulls()
    assert reasons.str.contains(
        r"^amount is [\d.]+ times this card's mean of the last 30 days$"
    ).any()
    on_amount = sum(
        scores[column].str.starts_with("amount ").fill_null(False).to_numpy()
        for column in REASON_TEXT_COLUMNS
    )
    assert on_amount.max() == 1
    assert "memo is worded like past frauds" in reasons
    assert not reasons.str.contains(r"4111|gift|[{}]").any()


def test_each_reason_has_the_code_of_its_input_in_every_model(run, table):
    for name in ("xgboost", "logistic"):
        bundle = load_bundle(run, name)
        scores = Scorer(bundle).score(table.tail(450))
        texts, codes = (
            pl.concat(scores[column] for column in columns)
            for columns in (REASON_TEXT_COLUMNS, REASON_CODE_COLUMNS)
        )
        assert texts.is_null().equals(codes.is_null())
        assert set(codes.filter(texts.str.contains(r"^distance is [\d.]+$"))) == {"COL-1C929"}
        feature_codes = set(
            codes.drop_nulls().filter(~codes.drop_nulls().str.contains("^COL|^NONE"))
        )
        assert feature_codes and feature_codes <= {spec.code for spec in bundle.plan.specs}


@pytest.mark.parametrize("name", ["logistic-occluded", "ensemble"])
def test_the_planted_causes_drive_the_model(run, name):
    prepared, trained = run
    bundle = load_bundle(run, name)
    scores = {parent: to_log_odds(trained[parent].probabilities) for parent in bundle.parents}
    frauds = prepared.split.held[prepared.split.labels[prepared.split.held] == 1]
    parent_importances = {parent: trained[parent].feature_importances for parent in bundle.parents}
    importances = compute_feature_importances(
        bundle.model, replace(prepared.rows, parent_scores=scores), frauds, parent_importances
    )
    assert min(importances["distance"], importances["memo"]) > 3 * importances["channel"]
