"""What comparing 8 models and writing the report add to a run, at a million test rows."""

import copy
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl
from scipy.special import expit

from benchmarks.common import create_temporary_store, print_table, train_locally
from fraud_core.compare import compare
from fraud_core.data.describe import load_dataset
from fraud_core.models.catalog import FAMILIES, ModelSpec
from fraud_core.prepare import Prepared, prepare
from fraud_core.report.files import write_results
from fraud_core.train import Trained

TRAINING_ROW_COUNT = 50_000


def main() -> None:
    rows = [[f"{row_count:,}", *_time_report(row_count)] for row_count in (100_000, 1_000_000)]
    print_table(["Test rows, 8 models", "Compare", "Report and all files", "report.html"], rows)


def _time_report(test_row_count: int) -> list[str]:
    with tempfile.TemporaryDirectory() as temporary_directory, create_temporary_store() as store:
        directory = Path(temporary_directory)
        _generate_payments(test_row_count).write_parquet(directory / "payments.parquet")
        dataset = load_dataset(
            directory / "payments.parquet",
            label="fraud",
            time="day",
            time_unit="d",
            entities=("account",),
            amount="amount",
            train_column="is_train",
            protected=("region",),
        )
        prepared = Prepared.open(prepare(dataset, store))
        models = _make_model_variants(train_locally("logistic", prepared, store))
        started = time.perf_counter()
        comparison = compare(prepared, models)
        compared = time.perf_counter()
        write_results(comparison, directory)
        written = time.perf_counter()
        size = (directory / "report.html").stat().st_size
    return [f"{compared - started:.1f} s", f"{written - compared:.1f} s", f"{size / 1e6:.2f} MB"]


def _generate_payments(test_row_count: int) -> pl.DataFrame:
    random, row_count = np.random.default_rng(0), TRAINING_ROW_COUNT + test_row_count
    risk = random.normal(-6, 1.8, row_count)
    return pl.DataFrame(
        {
            "day": np.linspace(0, 100, row_count),
            "account": random.integers(row_count // 50, size=row_count),
            "amount": random.lognormal(4, 1, row_count),
            "region": random.choice(list("NESW"), row_count),
            "risk": risk,
            "is_train": np.arange(row_count) < TRAINING_ROW_COUNT,
            "fraud": random.random(row_count) < expit(risk),
        }
    )


def _make_model_variants(model: Trained) -> list[Trained]:
    """Return a noisy copy of `model` for each family: only the report is timed."""
    random, variants = np.random.default_rng(1), []
    for family in FAMILIES:
        variant = copy.copy(model)
        variant.spec, variant.name = ModelSpec(family=family), family
        variant.probabilities = model.probabilities ** random.uniform(
            0.9, 1.1, len(model.probabilities)
        )
        variants.append(variant)
    return variants


if __name__ == "__main__":
    main()
