"""Latency of `fraudflow serve`, beside a feature store, and its agreement with a benchmark.

python -m benchmarks.serving latency [--rows 1000000] [--minutes 5] [--peer PYTHON SCRIPT]
python -m benchmarks.serving families
python -m benchmarks.serving replay DATASET.toml
"""

import argparse
import contextlib
import itertools
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl
import psutil

from benchmarks.common import print_table
from benchmarks.serving_client import Client, run_service
from fraud_core import Scorer, load_dataset, read_raw
from fraud_core.benchmark import benchmark
from fraud_core.data.column_types import ROW, TIME
from tasks.tracking.model_format import save_mlflow_model
from tasks.tracking.runs import get_mlflow_client

ENTITIES = ("account", "card", "device", "ip", "email", "merchant")
HISTORY_DAYS = 90
SAMPLE_COUNT = 3000
START = np.datetime64("2026-01-01", "ms")


def generate_payments(row_count: int, daily_rows: float) -> pl.DataFrame:
    """Frauds come in bursts, from a few devices, with larger amounts than their account's."""
    rng = np.random.default_rng(0)
    account_count = int(daily_rows * HISTORY_DAYS / 10)
    account = rng.integers(0, account_count, row_count)
    is_fraud = np.repeat(rng.random(row_count // 4 + 1) < 0.005, 4)[:row_count]
    account = np.where(is_fraud, account[np.arange(row_count) // 4 * 4], account)
    is_new_device = rng.random(row_count) < np.where(is_fraud, 0.6, 0.05)
    device = np.where(is_new_device, -rng.integers(1, account_count // 5, row_count), account)
    gaps = rng.exponential(86_400_000 / daily_rows, row_count).cumsum()
    return pl.DataFrame(
        {
            "id": np.arange(row_count),
            "time": START + gaps.astype("timedelta64[ms]"),
            "account": account,
            "card": 2 * account + rng.integers(0, 2, row_count),
            "device": device,
            "ip": 3 * device + rng.integers(0, 3, row_count),
            "email": account,
            "merchant": rng.zipf(1.3, row_count) % 5000,
            "amount": rng.lognormal(3 + account % 5 / 3 + 0.8 * is_fraud, 0.7).round(2),
            "channel": rng.choice(["web", "app", "till"], row_count),
            "fraud": is_fraud.astype(int),
        }
    ).with_columns(pl.format(f"{name}-{{}}", name).alias(name) for name in ENTITIES)


def train_models(history: pl.DataFrame, directory: Path, models: list[str]) -> dict[str, Path]:
    history.write_parquet(path := directory / "history.parquet")
    roles = {"id": "id", "time": "time", "label": "fraud", "amount": "amount"}
    dataset = load_dataset(str(path), entities=ENTITIES, label_delay="7d", **roles)
    return {name: model.bundle_folder for name, model in benchmark(dataset, models).models.items()}


def iterate_events(rows: pl.DataFrame) -> Iterator[dict]:
    return rows.drop("fraud").with_columns(pl.col("time").dt.to_string()).iter_rows(named=True)


def measure_latencies(
    client: Client, events: Iterator[dict], count: int, rate: float | None = None
) -> np.ndarray:
    """Return milliseconds. At a fixed `rate` they count from when a request was due to be sent."""
    latencies, start = np.empty(count), time.perf_counter()
    for index, event in enumerate(itertools.islice(events, count)):
        due = start + index / rate if rate else time.perf_counter()
        while time.perf_counter() < due:  # A sleep would overshoot by a tenth of the latency.
            pass
        client.post_json("/v1/score", event)
        latencies[index] = 1000 * (time.perf_counter() - due)
    return latencies


def run_latency(directory: Path, row_count: int, minutes: float, peer: list[str] | None) -> None:
    table = generate_payments(row_count + int(minutes * 120_000) + 20_000, row_count / HISTORY_DAYS)
    history, live = table[:row_count], table[row_count:]
    model = train_models(history, directory, ["xgboost"])["xgboost"]
    rows = [("Features of the model", len(Scorer.load(model).plan.specs))]
    if peer:
        output = subprocess.run([*peer, str(len(ENTITIES))], capture_output=True, check=True).stdout
        rows += [(f"Peer: {k}", f"{v:.2f}") for k, v in json.loads(output.splitlines()[-1]).items()]

    events, started = iterate_events(live), time.perf_counter()
    with run_service(model) as (process, port), contextlib.closing(Client(port)) as client:
        rows.append(("Start from the source, s", f"{time.perf_counter() - started:.1f}"))
        time.sleep(5)  # The first snapshot is being written.
        latencies = measure_latencies(client, events, SAMPLE_COUNT)
        rate = 0.6 * 1000 / latencies.mean()
        rows += [
            ("Median, ms", f"{np.median(latencies):.2f}"),
            ("Capacity, 1/s", round(rate / 0.6)),
        ]
        latencies = measure_latencies(client, events, int(rate * 60 * minutes), rate)
        for level in (50, 99, 99.9):
            rows.append(
                (f"At 60%: percentile {level}, ms", f"{np.percentile(latencies, level):.2f}")
            )
        rows.append(("Memory, MB", psutil.Process(process.pid).memory_info().rss // 10**6))
    started = time.perf_counter()
    with run_service(model):
        rows.append(("Restart from the snapshot, s", f"{time.perf_counter() - started:.1f}"))

    large = history.with_columns(id=-1 - pl.col("id"), account=pl.lit("large"))
    pl.concat([history, large]).write_parquet(directory / "large.parquet")
    options = ("--history", directory / "large.parquet", "--event-log", directory / "large.db")
    alternating = pl.when(pl.col("id") % 2 == 0).then(pl.lit("large")).otherwise("account")
    live = live.head(SAMPLE_COUNT).with_columns(account=alternating)
    with run_service(model, *options) as (_, port), contextlib.closing(Client(port)) as client:
        time.sleep(5)
        latencies = measure_latencies(client, iterate_events(live), SAMPLE_COUNT)
    is_large = (live["account"] == "large").to_numpy()
    rows.append((f"Account with {row_count:,} rows, ms", f"{np.median(latencies[is_large]):.2f}"))
    rows.append(("Small accounts beside it, ms", f"{np.median(latencies[~is_large]):.2f}"))
    print_table(["Measure", "Value"], rows)


def run_families(directory: Path, models: list[str]) -> None:
    table, rows = generate_payments(21_000, 20_000 / HISTORY_DAYS), []
    for name, model in train_models(table[:20_000], directory, models).items():
        with (
            run_service(model, "--event-log", directory / f"{name}.db") as (_, port),
            contextlib.closing(Client(port)) as client,
        ):
            latencies = measure_latencies(client, iterate_events(table[20_000:]), 1000)
        rows.append((name, *(f"{np.percentile(latencies, level):.1f}" for level in (50, 99))))
    print_table(["Model", "Median, ms", "99th percentile, ms"], rows)


def run_replay(directory: Path, dataset_file: str) -> None:
    """Send a table's test period one event a request, through a `kill -9` and a promotion."""
    dataset = load_dataset(dataset_file)
    comparison = benchmark(dataset, ["logistic", "xgboost"])
    frame, test = comparison.prepared.frame, comparison.prepared.split.test
    registry, raw = get_mlflow_client(), read_raw(dataset.source, dataset)
    registry.create_registered_model(dataset.name)
    for name in ("xgboost", "logistic"):
        save_mlflow_model(comparison.models[name].bundle_folder, directory / name)
        registry.create_model_version(dataset.name, (directory / name).as_uri())
    registry.set_registered_model_alias(dataset.name, "champion", "1")

    first, last = int(test.min()), int(test.max())
    assert frame[TIME][first - 1] <= frame[TIME][first], "The split must be by time"
    raw[frame[ROW][:first]].write_parquet(history := directory / "history.parquet")
    events = json.loads(raw[frame[ROW][first : last + 1]].write_json())
    results = []
    for end, is_promoted in ((len(events) // 3, False), (len(events), True)):
        with (
            run_service(f"models:/{dataset.name}@champion", "--history", history) as (
                process,
                port,
            ),
            contextlib.closing(Client(port)) as client,
        ):
            for index in range(len(results), end):
                if is_promoted and index == len(events) // 2:
                    registry.set_registered_model_alias(dataset.name, "champion", "2")
                results.append(client.post_json("/v1/score", events[index]))
            process.kill()
    answers, rows = pl.DataFrame(results, infer_schema_length=None)[test - first], []
    for name, model in comparison.models.items():
        is_own = answers["model_version"].str.contains(f"/{name}@").to_numpy()
        errors = np.abs(answers["fraud_probability"].to_numpy() - model.probabilities[test])[is_own]
        rows.append((name, len(errors), f"{errors.max(initial=0):.1e}"))
    print_table(["Model", "Test events answered", "Largest difference from the benchmark"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    latency = commands.add_parser("latency")
    latency.add_argument("--rows", type=int, default=1_000_000)
    latency.add_argument("--minutes", type=float, default=5)
    latency.add_argument("--peer", nargs=2, metavar=("PYTHON", "SCRIPT"))
    default_models = ["logistic", "xgboost", "gru", "ft_transformer", "tab_transformer", "ensemble"]
    commands.add_parser("families").add_argument("models", nargs="*", default=default_models)
    commands.add_parser("replay").add_argument("dataset")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        os.environ["FRAUDFLOW_HOME"] = str(directory / "home")
        if arguments.command == "latency":
            run_latency(directory, arguments.rows, arguments.minutes, arguments.peer)
        elif arguments.command == "families":
            run_families(directory, arguments.models)
        else:
            run_replay(directory, arguments.dataset)


if __name__ == "__main__":
    main()
