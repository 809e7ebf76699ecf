"""Replay retraining on the Handbook's data: as it is, with new fraud, with faults, with attacks.

    python -m benchmarks.replay [PART ...] [--history DAYS] [--nights N] [--share S] [--seeds N]

The parts are clean, pattern, bad and attacks; `night` times one run through the command.
The gate, never retraining and always promoting all choose among the same challengers.
"""

import argparse
import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.bad_days import (
    ATTACKS,
    LABEL_CORRUPTIONS,
    ROW_CORRUPTIONS,
    add_attack,
    inject_fault,
)
from benchmarks.common import load_handbook_dataset, print_table, write_dataset_file
from fraud_core.config.dataset import DatasetConfig
from fraud_core.data.column_types import LABEL
from fraud_core.data.table import read_table
from fraud_core.evaluation.estimate import Estimate
from fraud_core.evaluation.intervals import compute_ranking_metrics
from fraud_core.evaluation.resamples import Resamples
from fraud_core.features.build import build_model_input, sort_canonically
from fraud_core.models.bundle import ModelBundle
from fraud_core.nightly.audit_log import RetrainRecord
from fraud_core.nightly.daily_statistics import DAY
from fraud_core.nightly.night import run_night
from fraud_core.nightly.registry import FolderRegistry
from fraud_core.nightly.steward import steward_of
from fraud_core.prepare import Prepared
from fraud_core.store import ArtifactRef, Store
from fraud_core.train import Job, Trained, train

LAST_DAY = date(2018, 9, 4)
DELAY_DAYS = 7
RUNS_AFTER_FAULTS = 15
STRATEGIES = ("the gate", "never retraining", "always promoting")

ResultRow = tuple[str, str, str]


@dataclass
class ReplayedRun:
    record: RetrainRecord
    challenger: ModelBundle | None = None
    row_days: frozenset[date] = frozenset()  # The days whose rows the challenger could see,
    label_days: frozenset[date] = frozenset()  # and those whose labels it could.


@dataclass(frozen=True)
class Replay:
    rows: pl.DataFrame
    days: list[date]  # The first run only trains the first model.
    settings: dict[str, int]  # Changes to the default xgboost.


@contextlib.contextmanager
def create_temporary_dataset(rows: pl.DataFrame, **options: object) -> Iterator[DatasetConfig]:
    """Yield the rows as a user's table, with a home of its own."""
    with tempfile.TemporaryDirectory() as directory:
        os.environ["FRAUDFLOW_HOME"] = f"{directory}/home"
        rows.write_parquet(source := f"{directory}/rows.parquet")
        no_split_bounds = dict.fromkeys(("train_from", "test_from", "test_until", "blocked_from"))
        yield load_handbook_dataset().model_copy(
            update={**no_split_bounds, "source": source, **options}
        )


def run_retrainings(
    dataset: DatasetConfig, days: list[date], settings: dict[str, int]
) -> list[ReplayedRun]:
    registry = FolderRegistry(dataset.name, Path(dataset.source).with_name("registry"))
    runs, jobs = [], []

    def record_and_train(job: Job) -> ArtifactRef:
        jobs.append(job.model_copy(update={"settings": settings}))
        return train(jobs[-1])

    for day in days:
        with steward_of(registry) as manager:
            dated_dataset = dataset.model_copy(update={"as_of": day})
            run = ReplayedRun(run_night(dated_dataset, manager, trainer=record_and_train))
        if jobs:
            job = jobs.pop()
            frame = Prepared.open(job.prepared).frame
            run.challenger = ModelBundle.load(Trained.open(train(job)).bundle_folder)
            run.row_days = frozenset(frame[DAY].unique())
            run.label_days = frozenset(frame.drop_nulls(LABEL)[DAY].unique())
            shutil.rmtree(Store().url)
        runs.append(run)
        print(day, run.record.outcome, run.record.reason, file=sys.stderr)
    return runs


def compute_next_day_precision(
    dataset: DatasetConfig, runs: list[ReplayedRun]
) -> dict[str, Estimate]:
    """Return each strategy's average precision over the days that follow the nights."""
    table, models, plans = read_table(dataset), {}, {}
    scored: dict[str, list[pl.DataFrame]] = {strategy: [] for strategy in STRATEGIES}
    for run in runs:
        is_replaced = (run.record.promoted, not models, run.challenger is not None)
        models |= {s: run.challenger for s, new in zip(STRATEGIES, is_replaced, strict=True) if new}
        for strategy, model in models.items() if run is not runs[0] else ():
            if (plan := model.plan.model_dump_json()) not in plans:
                frame = sort_canonically(table.frame, model.plan)
                plans[plan] = frame, build_model_input(frame, model.plan)
            frame, rows = plans[plan]
            row_indices = (frame[dataset.time].dt.date() == run.record.day).arg_true().to_numpy()
            day = frame[row_indices].with_columns(
                score=model.predict_probabilities(rows, row_indices)
            )
            scored[strategy].append(day.sort(dataset.id))
    days = {strategy: pl.concat(parts) for strategy, parts in scored.items()}
    rows = days["the gate"]
    labels, resamples = rows[LABEL].to_numpy(), Resamples.draw(rows[dataset.account].to_numpy())
    metrics = (
        compute_ranking_metrics(labels, d["score"].to_numpy(), None, resamples)
        for d in days.values()
    )
    return {strategy: f["average_precision"] for strategy, f in zip(days, metrics, strict=True)}


def compare_strategies(
    part: str, dataset: DatasetConfig, runs: list[ReplayedRun]
) -> list[ResultRow]:
    precision = compute_next_day_precision(dataset, runs)
    gate, records = precision["the gate"], [run.record for run in runs[1:]]
    promoted = [str(number) for number, d in enumerate(records, 1) if d.promoted]
    lines = [
        ("Nights, and rows at the last", f"{len(records)}, {records[-1].row_count:,}"),
        ("Promoted on night", ", ".join(promoted) or "none"),
        ("Nights with an alarm", str(sum(d.is_failure for d in records))),
        ("Next-day average precision of the gate", f"{gate.value:.4f}"),
    ]
    for strategy in STRATEGIES[1:]:
        difference = gate - precision[strategy]
        lines.append(
            (
                f"Its lead over {strategy}",
                f"{difference.value:+.4f} ({difference.low:+.4f} to {difference.high:+.4f})",
            )
        )
    return [(part, *line) for line in lines]


def replay_clean(replay: Replay) -> list[ResultRow]:
    with create_temporary_dataset(replay.rows) as dataset:
        return compare_strategies(
            "Clean", dataset, run_retrainings(dataset, replay.days, replay.settings)
        )


def replay_new_pattern(replay: Replay) -> list[ResultRow]:
    """Add card testing: small payments from 02:00 to 05:00, first labelled on run 1."""
    rows, days, roles = replay.rows, replay.days[len(replay.days) // 4 :], load_handbook_dataset()
    when = pl.col(roles.time)
    recent = rows.filter(when.dt.date() >= days[0] - timedelta(DELAY_DAYS))
    injected = recent.sample(fraction=0.005, seed=0)
    random = np.random.default_rng(0)
    seconds = pl.Series(random.integers(2 * 3600, 5 * 3600, injected.height))
    changes = {
        roles.id: pl.col(roles.id) + rows[roles.id].max() + 1,
        roles.time: when.dt.truncate("1d") + pl.duration(seconds=seconds),
        roles.amount: pl.Series(random.uniform(1, 4, injected.height).round(2)),
        roles.label: pl.lit(1),
    }
    rows = pl.concat([rows, injected.with_columns(**changes).cast(rows.schema)])
    with create_temporary_dataset(rows) as dataset:
        return compare_strategies(
            "New pattern", dataset, run_retrainings(dataset, days, replay.settings)
        )


def replay_faults(replay: Replay) -> list[ResultRow]:
    """Add a fault for each of seven runs. Ties promote, so a missed fault reaches a champion."""
    rows, checks = replay.rows, LABEL_CORRUPTIONS | ROW_CORRUPTIONS
    days = [
        LAST_DAY - timedelta(days_ago)
        for days_ago in range(len(checks) + RUNS_AFTER_FAULTS, -1, -1)
    ]
    fault_days = {
        name: run - timedelta(1 + DELAY_DAYS * (name in LABEL_CORRUPTIONS))
        for name, run in zip(checks, days[1:], strict=False)
    }
    for name, day in fault_days.items():
        rows = inject_fault(rows, load_handbook_dataset(), name, day)
    with create_temporary_dataset(rows, max_champion_age="1d") as dataset:
        runs = run_retrainings(dataset, days, replay.settings)[1:]

    promoted = [run for run in runs if run.record.promoted]
    lines = []
    for (name, day), run in zip(fault_days.items(), runs, strict=False):
        is_detected = any((f.day, f.check) == (day, checks[name]) for f in run.record.new_issues)
        affected_count = sum(
            day in (n.label_days if name in LABEL_CORRUPTIONS else n.row_days) for n in promoted
        )
        alarm = "alarm on its first night" if is_detected else "MISSED"
        lines.append(
            (
                name.capitalize(),
                f"{alarm}; {affected_count} of {len(promoted)} promoted models saw it",
            )
        )
    false_alarm_count = sum(run.record.is_failure for run in runs[len(checks) :])
    lines.append((f"Alarms in {RUNS_AFTER_FAULTS} more nights", str(false_alarm_count)))
    return [("Bad days", *line) for line in lines]


def replay_attacks(replay: Replay) -> list[ResultRow]:
    """Add one attack on each of several days, and run until a challenger has trained on all."""
    rows, roles = replay.rows, load_handbook_dataset()
    # Labels mature, pass through the gate window, and then through the gap before it.
    run_count = len(ATTACKS) + 3 * DELAY_DAYS + 1
    days = [LAST_DAY - timedelta(days_ago) for days_ago in range(run_count, -1, -1)]
    attack_days = dict(zip(ATTACKS, days, strict=False))
    for name, day in attack_days.items():
        rows = add_attack(rows, roles, name, day)
    with create_temporary_dataset(rows) as dataset:
        runs = run_retrainings(dataset, days, replay.settings)[1:]

    lines = []
    for name, day in attack_days.items():
        count = sum(any(issue.day == day for issue in n.record.issues or ()) for n in runs)
        promotions = (
            f"first in a champion's training span on night {number}"
            for number, run in enumerate(runs, 1)
            if run.record.promoted and run.record.training_period.last >= day
        )
        learned = next(promotions, "in no champion's training span")
        lines.append((name.capitalize(), f"quarantined on {count} nights; {learned}"))
    alarm_count = sum(run.record.is_failure for run in runs)
    lines.append((f"Alarms in {len(runs)} nights", str(alarm_count)))
    return [("Attacks", *line) for line in lines]


def time_command(replay: Replay) -> list[ResultRow]:
    """Time the whole command, with Prefect and MLflow: a first run, then one with a champion."""
    rows, lines = replay.rows, []
    with create_temporary_dataset(rows) as dataset:
        options = dataset.model_dump(mode="json", exclude_defaults=True)
        file = write_dataset_file(Path(dataset.source).with_name("cards.toml"), options)
        for title, ahead in (("First night", 0), ("Night with a champion", 1)):
            as_of = str(LAST_DAY + timedelta(ahead))
            command = [sys.executable, "-m", "deployments.cli", "retrain", file, "--as-of", as_of]
            started = time.perf_counter()
            subprocess.run(command, check=True, stdout=sys.stderr)
            lines.append(
                (f"{title}, {rows.height:,} rows", f"{time.perf_counter() - started:.1f} s")
            )
    return [("Time", *line) for line in lines]


def main() -> None:
    parts = {
        "clean": replay_clean,
        "pattern": replay_new_pattern,
        "bad": replay_faults,
        "attacks": replay_attacks,
        "night": time_command,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument(
        "--nights", dest="run_count", type=int, default=28, help="`pattern` runs 3/4 as many"
    )
    parser.add_argument("--history", type=int, default=365, help="days before the first night")
    parser.add_argument(
        "--share", dest="fraction", type=float, default=1, help="fraction of the customers to keep"
    )
    parser.add_argument("--seeds", type=int, help="a smaller bag of trees, for a quicker replay")
    options = parser.parse_args()

    days = [LAST_DAY - timedelta(days_ago) for days_ago in range(options.run_count, -1, -1)]
    dataset = load_handbook_dataset()
    is_selected = pl.col(dataset.time).dt.date() >= days[0] - timedelta(options.history)
    rows = pl.read_parquet(dataset.source).filter(is_selected)
    customers = rows[dataset.account].unique().sort().sample(fraction=options.fraction, seed=0)
    rows = rows.filter(pl.col(dataset.account).is_in(customers.implode()))
    replay = Replay(rows, days, {"n_seeds": options.seeds} if options.seeds else {})
    lines = [line for name in options.parts for line in parts[name](replay)]
    print_table(["Replay", "Measure", "Result"], lines)


if __name__ == "__main__":
    main()
