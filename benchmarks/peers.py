"""fraudflow beside AutoGluon, FLAML and a specialist's LightGBM, on the same splits.

    python -m venv peers
    peers/bin/pip install "autogluon.tabular[lightgbm,catboost,xgboost]==1.6.3" flaml
    python -m benchmarks.peers peers/bin/python
    python -m benchmarks.peers peers/bin/python --tables DIRECTORY
    python -m benchmarks.peers --tables DIRECTORY --peers specialist

`--tables` replaces the six standard tables by a directory's dataset files. Under a time split
every peer validates on the latest training rows. To time scoring, AutoGluon is fitted again on the
features that `xgboost` reads.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks import peer_runner, peer_tables, specialist
from benchmarks.common import format_difference, measure_seconds, print_table, write_dataset_file
from fraud_core.benchmark import benchmark
from fraud_core.comparison import Comparison
from fraud_core.config.dataset import DatasetConfig
from fraud_core.data.column_types import TIME
from fraud_core.evaluation.estimate import Estimate
from fraud_core.evaluation.intervals import compute_ranking_metrics
from fraud_core.models.bundle import ModelBundle
from fraud_core.store import Store

PEER_TITLES = {"autogluon": "AutoGluon", "flaml": "FLAML", "specialist": "Specialist"}
TIME_LIMITS = {"autogluon": 120, "flaml": 40}  # In seconds.
TIMED_TABLES = ("ccfraud", "article")


@dataclass(frozen=True)
class PeerEnvironment:
    python: str
    time_limit: float | None

    def run_peer(
        self, peer: str, columns: pl.DataFrame, comparison: Comparison
    ) -> tuple[Estimate, dict[str, float]]:
        """Return the peer's average precision, and its seconds for "fit", "batch" and "row"."""
        prepared, split = comparison.prepared, comparison.prepared.split
        if split.strategy == "time":
            columns = columns.with_columns(prepared.frame[TIME].alias(peer_runner.TIME))
        labels = pl.Series(peer_runner.LABEL, split.labels[split.train].astype(int))
        with tempfile.TemporaryDirectory() as temporary_directory:
            directory = Path(temporary_directory)
            columns[split.train].with_columns(labels).write_parquet(directory / "train.parquet")
            columns[split.test].write_parquet(directory / "test.parquet")
            time_limit = self.time_limit or TIME_LIMITS[peer]
            command = [self.python, peer_runner.__file__, peer, str(directory), str(time_limit)]
            output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
            precision = measure_precision(np.load(directory / "scores.npy"), comparison)
        return precision, json.loads(output.splitlines()[-1])


def measure_precision(scores: np.ndarray, comparison: Comparison) -> Estimate:
    """Return the test average precision on `comparison`'s resamples, so that differences pair."""
    test = comparison.test_set
    metrics = compute_ranking_metrics(test.labels, scores, test.weights, test.resamples)
    return metrics["average_precision"]


def time_command(dataset: DatasetConfig, home: str) -> float:
    """Time the whole command, from the raw file to the report, in a new home."""
    options = dataset.model_dump(mode="json", exclude_defaults=True)
    file = write_dataset_file(Path(home, "dataset.toml"), options)
    command = [sys.executable, "-m", "deployments.cli", "benchmark", file, "--models", "xgboost"]
    environment = os.environ | {"FRAUDFLOW_HOME": home}
    run_options = {"check": True, "env": environment, "stdout": subprocess.DEVNULL}
    return measure_seconds(lambda: subprocess.run(command, **run_options))


def compare_scoring(
    environment: PeerEnvironment, comparison: Comparison
) -> tuple[list[str], Estimate]:
    """Return the time ratios for a batch and for one row, and AutoGluon's average precision."""
    bundle = ModelBundle.load(comparison.models["xgboost"].bundle_folder)
    rows, test = comparison.prepared.rows, comparison.prepared.split.test
    encoded = bundle.model.encoder.transform(rows, np.arange(len(rows)))
    categories = pl.DataFrame(encoded.categories).cast(pl.String).cast(pl.Categorical)
    columns = pl.DataFrame(encoded.numbers).hstack(categories.select(pl.all().name.prefix("c")))
    precision, seconds = environment.run_peer("autogluon", columns, comparison)
    batch_seconds, row_seconds = (
        statistics.median(
            measure_seconds(partial(bundle.predict_probabilities, rows, indices))
            for indices in calls
        )
        for calls in ([test] * peer_runner.BATCH_COUNT, test[: peer_runner.SINGLE_ROW_COUNT, None])
    )
    ratios = [
        format_ratio(batch_seconds, seconds["batch"]),
        format_ratio(1000 * row_seconds, 1000 * seconds["row"]),
    ]
    return ratios, precision


def format_ratio(ours: float, theirs: float) -> str:
    return f"{ours:.3g} / {theirs:.3g} = {theirs / ours:.1f}x"


def compare_on_table(
    name: str, dataset: DatasetConfig, peers: list[str], environment: PeerEnvironment, home: str
) -> tuple[list[str], list[str] | None]:
    """Return the table's accuracy row, and its speed row if it is timed."""
    is_timed = name in TIMED_TABLES and "autogluon" in peers
    run_seconds = time_command(dataset, home) if is_timed else 0
    comparison = benchmark(dataset, store=Store(Path(home, "cache", "store")))
    prepared, speed_row = comparison.prepared, None
    recommended = comparison.results[comparison.recommended].metrics["average_precision"]
    accuracy_row = [name, f"`{comparison.recommended}`", f"{recommended.value:.3f}"]
    for peer in peers:
        if peer == "specialist":
            columns = peer_tables.select_raw_columns(prepared)
            derived = peer_tables.get_specialist_columns(name)
            scores = specialist.predict_test_rows(prepared, columns, derived)
            precision = measure_precision(scores, comparison)
        else:
            columns = peer_tables.select_peer_columns(name, prepared)
            precision, seconds = environment.run_peer(peer, columns, comparison)
        accuracy_row.append(f"{precision.value:.3f}; {format_difference(recommended - precision)}")
        if is_timed and peer == "autogluon":
            bag = comparison.results["xgboost"].metrics["average_precision"]
            ratios, on_our_features = compare_scoring(environment, comparison)
            speed_row = [name, format_ratio(run_seconds, seconds["fit"] + seconds["batch"])]
            speed_row += [format_difference(bag - precision), *ratios]
            speed_row.append(format_difference(bag - on_our_features))
    return accuracy_row, speed_row


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("python", nargs="?", default=sys.executable, help="of the peers' venv")
    parser.add_argument("names", nargs="*", help="the tables to run (default: all)")
    parser.add_argument("--tables", type=Path, help="a directory of dataset files")
    parser.add_argument("--peers", nargs="+", choices=PEER_TITLES, default=list(PEER_TITLES))
    parser.add_argument("--time-limit", type=float, help=f"in seconds (default: {TIME_LIMITS})")
    arguments = parser.parse_args()
    if arguments.tables:
        datasets = peer_tables.load_dataset_files(arguments.tables.resolve())
    else:
        datasets = peer_tables.load_standard_datasets()
    if not datasets or not set(arguments.names) <= set(datasets):
        parser.error(f"The available tables are: {', '.join(datasets) or 'none'}")
    environment = PeerEnvironment(arguments.python, arguments.time_limit)
    accuracy_rows, speed_rows = [], []
    for name in arguments.names or datasets:
        with tempfile.TemporaryDirectory() as home:
            accuracy_row, speed_row = compare_on_table(
                name, datasets[name], arguments.peers, environment, home
            )
        print(*accuracy_row, *(speed_row or ()), file=sys.stderr)
        accuracy_rows.append(accuracy_row)
        if speed_row:
            speed_rows.append(speed_row)
    header = [f"{PEER_TITLES[peer]}; our lead" for peer in arguments.peers]
    print_table(["Average precision", "Recommended", "Ours", *header], accuracy_rows)
    if speed_rows:
        print()
        header = ["Whole run, s", "Our lead", "Test rows, s", "One row, ms", "Lead, same features"]
        print_table(["`xgboost` / AutoGluon", *header], speed_rows)


if __name__ == "__main__":
    main()
