"""Ten times the rows: time and peak memory from a Parquet file to `xgboost`'s scores."""

import argparse
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.common import (
    create_temporary_store,
    load_handbook_dataset,
    print_table,
    train_locally,
)
from fraud_core.config.dataset import DatasetConfig
from fraud_core.data import ato
from fraud_core.data.describe import load_dataset
from fraud_core.prepare import Prepared, prepare


def generate_takeovers(multiplier: int, file: Path) -> DatasetConfig:
    ato.generate(500_000 * multiplier, seed=7).write_parquet(file)
    return load_dataset("ato", source=file)


def generate_card_payments(multiplier: int, file: Path) -> DatasetConfig:
    """The Handbook's table, repeated for other customers at other terminals; all of it trains.

    Amounts and times get new noise; otherwise trees memorize the copies and never stop early.
    """
    handbook, rng = load_handbook_dataset(), np.random.default_rng(0)
    table = pl.read_parquet(handbook.source).drop(handbook.ignore)
    copies = (
        table.with_columns(
            pl.col(handbook.id, *handbook.entities) + copy * 10**7,
            pl.col(handbook.amount) * rng.lognormal(0, 0.2, len(table)),
            pl.col(handbook.time)
            + pl.duration(seconds=pl.Series(rng.integers(0, 86_400, len(table)))),
        )
        for copy in range(multiplier)
    )
    pl.concat(copies).write_parquet(file)
    roles = handbook.model_dump(
        include={"label", "id", "time", "entities", "amount", "label_delay"}
    )
    return load_dataset(file, **roles)


def measure_training(dataset: DatasetConfig) -> tuple[int, float, float, float]:
    """Return the rows, the seconds for features and for the model, and the peak in GB."""
    with create_temporary_store() as store:
        started = time.perf_counter()
        prepared = Prepared.open(prepare(dataset, store))
        prepared_time = time.perf_counter()
        trained = train_locally("xgboost", prepared, store)
        seconds = (prepared_time - started, time.perf_counter() - prepared_time)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
        return len(trained.probabilities), *seconds, peak


def run_in_subprocess(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--times", type=int, default=10)
    times, lines = parser.parse_args().times, []
    for title, generate in {
        "Generated takeovers": generate_takeovers,
        "Card payments": generate_card_payments,
    }.items():
        totals = []
        for size in (1, times):
            with tempfile.TemporaryDirectory() as directory:
                dataset = run_in_subprocess(generate, size, Path(directory, "rows.parquet"))
                row_count, features, model, peak = run_in_subprocess(measure_training, dataset)
            totals.append(features + model)
            values = (features, model, totals[-1] / totals[0], peak)
            lines.append([title, f"{row_count:,}", *(f"{value:.1f}" for value in values)])
    header = ["Data", "Rows", "Features, s", "`xgboost`, s", "Times as long", "Peak memory, GB"]
    print_table(header, lines)


if __name__ == "__main__":
    main()
