"""The `retrain/nightly` deployment: one schedule per dataset file."""

import re
import zlib
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from uuid import UUID

from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import DeploymentFilter, FlowRunFilter
from prefect.client.schemas.schedules import CronSchedule
from prefect.client.schemas.sorting import FlowRunSort
from prefect.exceptions import ObjectNotFound
from prefect.schedules import Cron, Schedule

from deployments.pools import get_run_options
from flows.retrain import retrain
from fraud_core.config.dataset import DatasetConfig
from fraud_core.data.describe import BUILT_IN_DATASETS, load_dataset
from fraud_core.errors import InputError
from fraud_core.nightly.audit_log import list_models_with_file
from fraud_core.nightly.continuity import is_source_missing
from fraud_core.nightly.cron import get_due_times
from fraud_core.nightly.night import require_retrainable
from fraud_core.nightly.schedules import SCHEDULE_FILE, save_schedules

DEMO_DATASET = "ato-stream"


def register_nightly(
    files: Sequence[Path], pool: str = "cpu", *, schedule_demo: bool = True
) -> list[str]:
    """Schedule the dataset `files` in addition to those registered, and describe each schedule.

    With `schedule_demo`, DEMO_DATASET is scheduled if no file is.
    The files are read again each time, so a changed `schedule` takes effect at the next start.
    """
    datasets = _load_distinct_datasets(files)
    lines, unreadable = [], []
    with get_client(sync_client=True) as client:
        for registered in _read_schedules(client):
            data = registered.parameters.get("data", DEMO_DATASET)
            try:
                dataset = _load_retrainable(data)
            except InputError as error:
                # Its disk may be unmounted temporarily. Its runs will fail, which alerts the user.
                unreadable.append(registered)
                lines.append(f"The retraining runs of {data} will fail: {error}")
                continue
            if data == DEMO_DATASET:
                continue
            if replacement := next((d for d in datasets.values() if d.name == dataset.name), None):
                _require_same_table(dataset, data, replacement)
            else:
                datasets[data] = dataset
        if schedule_demo and not datasets and not unreadable:
            datasets = {DEMO_DATASET: _load_retrainable(DEMO_DATASET)}
        schedules = [
            Cron(
                d.schedule,
                timezone=d.time_zone,
                slug=_format_slug(d.name),
                parameters={"data": data},
            )
            for data, d in datasets.items()
        ]
        slugs = {schedule.slug for schedule in schedules}
        unreadable = [schedule for schedule in unreadable if schedule.slug not in slugs]
        deployment: Any = retrain.to_deployment(
            "nightly",
            description="Retrain a dataset's champion, and promote the challenger if it wins.",
            schedules=[*schedules, *unreadable],
            parameters={
                "data": next(iter(datasets), DEMO_DATASET)
            },  # For a run that is started manually.
            **get_run_options(pool),
        )
        _delete_redundant_late_runs(client, deployment.apply())

    unreadable_slugs = {schedule.slug for schedule in unreadable}
    still_scheduled = {
        name
        for name in list_models_with_file(SCHEDULE_FILE)
        if _format_slug(name) in unreadable_slugs
    }
    save_schedules(list(datasets.values()), still_scheduled)
    for dataset in datasets.values():
        due, _ = get_due_times(dataset.schedule, dataset.time_zone, datetime.now(UTC))
        lines.append(f"{dataset.name} retrains next at {due:%F %R} ({dataset.time_zone})")
    return lines


def _load_retrainable(data: str) -> DatasetConfig:
    dataset = load_dataset(data)
    require_retrainable(dataset)
    return dataset


def _load_distinct_datasets(files: Sequence[Path]) -> dict[str, DatasetConfig]:
    sources = (
        str(file) if str(file) in BUILT_IN_DATASETS else str(file.resolve()) for file in files
    )
    datasets = {data: _load_retrainable(data) for data in sources}
    names = [dataset.name for dataset in datasets.values()]
    if duplicates := [name for name in names if names.count(name) > 1]:
        raise InputError(
            f"Two dataset files have the name {duplicates[0]}: give each its own `name`"
        )
    return datasets


def _require_same_table(scheduled: DatasetConfig, file: str, replacement: DatasetConfig) -> None:
    """Refuse to take over the schedule of another table that still exists."""
    if is_source_missing(scheduled.source):
        return
    for option in ("source", "query"):
        if getattr(scheduled, option) != getattr(replacement, option):
            raise InputError(
                f"{file} is already scheduled under the name {scheduled.name}, with another "
                f"`{option}`: give the new dataset its own `name`, or remove that file if its "
                "table has moved"
            )


def _read_schedules(client: SyncPrefectClient) -> list[Schedule]:
    try:
        schedules = client.read_deployment_by_name("retrain/nightly").schedules
    except ObjectNotFound:
        return []
    return [
        Cron(s.schedule.cron, timezone=s.schedule.timezone, slug=s.slug, parameters=s.parameters)
        for s in schedules
        if isinstance(s.schedule, CronSchedule)
    ]


def _delete_redundant_late_runs(client: SyncPrefectClient, deployment: UUID) -> None:
    """Keep one late run per dataset: it uses all data up to now, so it replaces the others."""
    overdue = client.read_flow_runs(
        deployment_filter=DeploymentFilter.model_validate({"id": {"any_": [deployment]}}),
        flow_run_filter=FlowRunFilter.model_validate(
            {
                "state": {"type": {"any_": ["SCHEDULED"]}},
                "expected_start_time": {"before_": datetime.now(UTC)},
            }
        ),
        sort=FlowRunSort.EXPECTED_START_TIME_DESC,
    )
    seen_sources = set()
    for run in overdue:
        if run.auto_scheduled:
            if (data := run.parameters.get("data", DEMO_DATASET)) in seen_sources:
                client.delete_flow_run(run.id)
            seen_sources.add(data)


def _format_slug(name: str) -> str:
    slug = re.sub("[^a-z0-9]+", "-", name.lower())
    return slug if slug == name else f"{slug}-{zlib.crc32(name.encode()):08x}"
