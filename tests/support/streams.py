"""A small card feed with low-volume weekends, and a runner for its retraining."""

import json
import shutil
import tempfile
import uuid
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from fraud_core.data.describe import load_dataset
from fraud_core.nightly.audit_log import AuditLog, RetrainRecord, get_state_directory
from fraud_core.nightly.backups import fetch_with_backup
from fraud_core.nightly.night import run_night
from fraud_core.nightly.registry import FolderRegistry
from fraud_core.nightly.steward import steward_of
from fraud_core.train import train
from fraud_core.utils.manifest import write_manifest

START = date(2025, 3, 3)
OPTIONS = {
    "name": "cards",
    "label": "fraud",
    "id": "id",
    "time": "time",
    "entities": ["card", "shop"],
    "amount": "amount",
    "label_delay": "2d",
    "gate_window": "3d",
    "core_features_only": True,  # Feature selection would add to the cost of every run.
}


def get_date(day_index: int) -> date:
    return START + timedelta(day_index)


def generate_payments(day_count=45, per_day=400, seed=0, new_pattern_from=None) -> pl.DataFrame:
    """About 6% are fraud, by `risk`. The new pattern is nine in ten payments by phone."""
    rng = np.random.default_rng(seed)
    sizes = [per_day // 3 if get_date(n).weekday() >= 5 else per_day for n in range(day_count)]
    days = np.repeat(np.arange(day_count), rng.poisson(sizes))
    seconds = np.sort(days * 86_400 + rng.integers(86_400, size=len(days)))
    risk = rng.normal(size=len(days))
    channel = rng.choice(["shop", "web", "phone"], len(days), p=[0.5, 0.42, 0.08])
    fraud = rng.random(len(days)) < 1 / (1 + np.exp(5 - 2.7 * risk))
    if new_pattern_from is not None:
        fraud |= (days >= new_pattern_from) & (channel == "phone") & (rng.random(len(days)) < 0.9)
    return pl.DataFrame(
        {
            "id": [f"t{number}" for number in range(len(days))],
            "time": np.datetime64(START, "us") + seconds * np.timedelta64(1, "s"),
            "card": [f"c{number}" for number in rng.integers(500, size=len(days))],
            "shop": [f"s{number}" for number in rng.integers(100, size=len(days))],
            "amount": rng.lognormal(3, 1, len(days)).round(2),
            "risk": risk.round(3),
            "channel": channel,
            "fraud": fraud.astype(int),
        }
    )


def write_dataset(directory: Path, rows: pl.DataFrame, **options) -> Path:
    """Write the table and its dataset file. A key given as None is left out."""
    directory.mkdir(parents=True, exist_ok=True)
    rows.write_parquet(directory / "rows.parquet")
    options = {"source": "rows.parquet", **OPTIONS, **options}
    lines = (
        f"{key} = {json.dumps(value)}\n" for key, value in options.items() if value is not None
    )
    (directory / "cards.toml").write_text("".join(lines))
    return directory / "cards.toml"


def get_run_time(day_index: int) -> datetime:
    return datetime.combine(get_date(day_index), datetime.min.time()) + timedelta(hours=2)


class Feed:
    """Retrains through the library, with a small bag so that each run takes under a second."""

    def __init__(self, directory: Path, rows: pl.DataFrame, **options) -> None:
        self.directory, self.rows, self.options = directory, rows, options
        self.registry = FolderRegistry("cards", directory / "registry")
        self.jobs = []

    @property
    def dataset(self):
        return load_dataset(write_dataset(self.directory, self.rows, **self.options))

    @property
    def log(self) -> AuditLog:
        return AuditLog(get_state_directory("cards"))

    def lock_model(self):
        return steward_of(self.registry)

    def run_retraining(self, day_index: int, models=(), **options) -> RetrainRecord:
        dataset = self.dataset.model_copy(update={"as_of": get_run_time(day_index)})
        with self.lock_model() as manager:
            return run_night(
                dataset, manager, models, trainer=self._train_small_bag, threads=1, **options
            )

    def _train_small_bag(self, job):
        if job.model.family == "xgboost":
            small = {"n_seeds": 1, "n_folds": 2, "max_trees": 30, "learning_rate": 0.25}
            small |= {"column_share": 1.0, "depths": [2]}
            job = job.model_copy(update={"settings": small | job.settings})
        self.jobs.append(job)
        return train(job)

    def add_version(self, outcome="promoted") -> str:
        """Register a copy of the champion as the winner of a run, without training."""
        with self.lock_model() as manager, tempfile.TemporaryDirectory() as directory:
            log, copy = manager.log, Path(directory, "bundle")
            source = fetch_with_backup(self.registry, log.champion)
            shutil.copytree(source, copy)
            (copy / "copy-id").write_text(uuid.uuid4().hex)
            write_manifest(copy)
            version = self.registry.register_copy(copy, log.champion, "")
            manager.profiles.write(version, manager.profiles.read(log.champion))
            fields = {"champion": log.champion, "version": version, "outcome": outcome}
            run = log.find_training_run(log.champion)
            manager.append_entry(run.model_copy(update=fields | {"created_at": datetime.now(UTC)}))
        return version


class SavedFeed:
    """A feed's home and registry, built once by `set_up(feed)` and then copied for each test."""

    def __init__(self, directory: Path, rows: pl.DataFrame, set_up) -> None:
        self._feed = Feed(directory, rows)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("FRAUDFLOW_HOME", str(directory / "home"))
            set_up(self._feed)

    def restore(self, home: Path, directory: Path, **options) -> Feed:
        shutil.copytree(self._feed.directory / "home", home, dirs_exist_ok=True)
        shutil.copytree(self._feed.directory / "registry", directory / "registry")
        feed = Feed(directory, self._feed.rows, **options)
        feed.directory = self._feed.directory  # The saved models name this source.
        return feed
