"""A small table of payments with a planted cause, and real comparisons of models on it."""

import copy
from datetime import datetime
from pathlib import Path

import numpy as np
import polars as pl

from fraud_core.benchmark import train_models
from fraud_core.compare import compare
from fraud_core.comparison import Comparison
from fraud_core.data.describe import load_dataset
from fraud_core.models.catalog import ModelSpec, choose_models
from fraud_core.prepare import Prepared, prepare
from fraud_core.report.terminal import print_leaderboard, render_text
from fraud_core.store import Store
from fraud_core.train import Trained, train

CARD_NUMBER = "4539148803436467"
MARKUP_PAYLOAD = "<img src=x onerror=alert(1)> $\\frac$ [red]|*x*"
SIGNAL_COLUMN = "<b>distance</b>"
ROLES = {
    "label": "fraud",
    "time": "time",
    "entities": ("card",),
    "amount": "amount",
    "baseline_score": "old_score",
    "protected": ("region",),
    "segments": ("channel", "card", "wallet", "amount"),
    "review_cost": 2.0,
    "decline_cost": 12.0,
    "reviews_per_day": 10,
}


def generate_payments(row_count: int = 8000) -> pl.DataFrame:
    """Fraud follows SIGNAL_COLUMN, which is higher in the north whether or not a row is fraud."""
    random = np.random.default_rng(0)
    north = random.random(row_count) < 0.3
    distance = random.normal(size=row_count) + north
    risk = 2 * distance - 5.5
    cards = np.array([CARD_NUMBER, *(f"5{n:015d}" for n in random.integers(10**14, size=199))])
    seconds = np.sort(random.integers(40 * 86400, size=row_count))
    return pl.DataFrame(
        {
            "time": np.datetime64(datetime(2025, 3, 1), "us") + seconds * 10**6,
            "card": cards[random.integers(-20, 200, size=row_count).clip(min=0)],
            "wallet": random.choice([f"card {CARD_NUMBER}", "none"], row_count),
            "amount": random.lognormal(4, 0.8, row_count).round(2),
            SIGNAL_COLUMN: distance,
            "channel": random.choice(
                ["web", "shop", MARKUP_PAYLOAD], row_count, p=[0.6, 0.35, 0.05]
            ),
            "region": np.where(north, "north", "south"),
            "old_score": 500 + 50 * (risk + random.normal(0, 5, row_count)),
            "fraud": (random.random(row_count) < 1 / (1 + np.exp(-risk))).astype(int),
        }
    )


def run_comparison(
    table: pl.DataFrame, directory: Path, models: list[str], **options
) -> Comparison:
    table.write_parquet(directory / "payments.parquet")
    store = Store(directory / "store")
    prepared = prepare(load_dataset(directory / "payments.parquet", **options), store)
    trained = train_models(prepared, choose_models(models), store, threads=1, trainer=train)
    return compare(Prepared.open(prepared), *trained)


def make_stub_model(
    model: Trained, family: str, probabilities: np.ndarray, **fitted_params
) -> Trained:
    """Return a trained model under another family's name, with scores of the test's choosing."""
    other = copy.copy(model)
    other.spec, other.name = ModelSpec(family=family), family
    other.probabilities, other.facts = probabilities, fitted_params
    return other


def render_leaderboard_text(comparison):
    return render_text(lambda console: print_leaderboard(comparison, console))
