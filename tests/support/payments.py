"""A small table of card payments with a known fraud signal, and helpers that train on it."""

from datetime import datetime, timedelta

import numpy as np
import polars as pl

from fraud_core.benchmark import train_models
from fraud_core.data.describe import load_dataset
from fraud_core.models.catalog import choose_models
from fraud_core.prepare import Prepared, prepare
from fraud_core.store import Store
from fraud_core.train import train

FIRST_CARD = 4_111_111_111_110_000
ROLES = {
    "label": "fraud",
    "id": "payment",
    "time": "paid_at",
    "entities": ("card", "shop"),
    "amount": "amount",
    "label_delay": "2d",
    "test_from": "2026-02-20",
    "as_of": "2026-03-10",
}


def generate_payments(n_rows=2500, seed=0):
    """Frauds are large for their card, and more often on the web."""
    rng = np.random.default_rng(seed)
    card = rng.integers(0, 80, n_rows)
    fraud = rng.random(n_rows) < 0.06
    hours = np.sort(rng.integers(0, 60 * 24, n_rows))  # Whole hours, so that some times tie.
    amount = rng.lognormal(3 + card % 4 / 2 + 1.5 * fraud, 0.5).round(2)
    return pl.DataFrame(
        {
            "payment": np.arange(n_rows),
            "paid_at": [datetime(2026, 1, 1) + timedelta(hours=int(hour)) for hour in hours],
            "card": FIRST_CARD + card,
            "shop": [f"shop-{shop}" for shop in rng.integers(0, 30, n_rows)],
            "amount": amount,
            "channel": np.where(rng.random(n_rows) < 0.3 + 0.4 * fraud, "web", "till"),
            "distance": pl.Series(np.where(card % 9, rng.random(n_rows), np.nan)).fill_nan(None),
            "fraud": fraud.astype(int),
        }
    )


def prepare_frame(frame, directory, **keys):
    directory.mkdir(parents=True, exist_ok=True)
    frame.write_parquet(directory / "payments.parquet")
    dataset = load_dataset(str(directory / "payments.parquet"), **(keys or ROLES))
    return Prepared.open(prepare(dataset, Store(directory / "store")))


def train_models_locally(prepared, directory, models, **settings):
    """Train in this process, with any family's settings changed, and return the models by name."""
    # Otherwise System One would find no gain here, and save no encoder to test.
    settings = {"system_one": {"keep_only_gains": False}} | settings

    def run(job):
        return train(job.model_copy(update={"settings": settings.get(job.model.family, {})}))

    specs = choose_models(models)
    trained, skipped = train_models(prepared.ref, specs, Store(directory), threads=1, trainer=run)
    assert not skipped
    return {model.name: model for model in trained}
