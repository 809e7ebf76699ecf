"""Tasks that load a dataset, split it and build its features.

They do not use Prefect's cache, whose keys cover neither a file's bytes nor the library's code.
"""

from prefect import task
from prefect.cache_policies import NO_CACHE

import fraud_core.prepare as stages
from fraud_core.config.dataset import DatasetConfig
from fraud_core.data.sources.base import SourceKind
from fraud_core.data.sources.factory import get_source_kind
from fraud_core.store import ArtifactRef, Store
from fraud_core.utils.tracebacks import redact_errors
from tasks.retries import RETRY_OPTIONS


@task(task_run_name="generate_dataset {dataset.name}", cache_policy=NO_CACHE, **RETRY_OPTIONS)
def generate_dataset(dataset: DatasetConfig, store: Store) -> ArtifactRef:
    """Simulate the rows of a `generated:` source, and store them typed."""
    with redact_errors():
        return stages.load_table(dataset, store)


@task(task_run_name="load_fdb {dataset.name}", cache_policy=NO_CACHE, **RETRY_OPTIONS)
def load_fdb(dataset: DatasetConfig, store: Store) -> ArtifactRef:
    """Download the missing files of an FDB set, and store its rows typed."""
    with redact_errors():
        return stages.load_table(dataset, store)


@task(task_run_name="load_table {dataset.name}", cache_policy=NO_CACHE, **RETRY_OPTIONS)
def load_table(dataset: DatasetConfig, store: Store) -> ArtifactRef:
    """Read files, URLs or a SQL query, and store the rows typed."""
    with redact_errors():
        return stages.load_table(dataset, store)


@task(task_run_name="split_table {dataset.name}", cache_policy=NO_CACHE, **RETRY_OPTIONS)
def split_table(table: ArtifactRef, dataset: DatasetConfig, store: Store) -> ArtifactRef:
    """Assign the rows to training, validation and test."""
    with redact_errors():
        return stages.split_table(table, dataset, store)


@task(task_run_name="build_features {dataset.name}", cache_policy=NO_CACHE, **RETRY_OPTIONS)
def build_features(
    table: ArtifactRef, split: ArtifactRef, dataset: DatasetConfig, store: Store
) -> ArtifactRef:
    """Screen the columns for leakage, and build the features that every model shares."""
    with redact_errors():
        return stages.build_features(table, split, dataset, store)


def run_load_task(dataset: DatasetConfig, store: Store) -> ArtifactRef:
    """Run the task that loads the kind of source that `dataset` has."""
    tasks = {SourceKind.GENERATED: generate_dataset, SourceKind.FDB: load_fdb}
    return tasks.get(get_source_kind(dataset), load_table)(dataset, store)


PREPARATION_TASKS = stages.PreparationStages(run_load_task, split_table, build_features)
