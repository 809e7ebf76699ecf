"""The record of each model's retraining schedule, from which missed runs are detected."""

from datetime import UTC, datetime
from typing import Annotated

from pydantic import BaseModel, Field

from fraud_core.config.dataset import DatasetConfig
from fraud_core.nightly.audit_log import (
    FORMAT_VERSION,
    get_state_directory,
    list_models_with_file,
)
from fraud_core.utils.atomic import write_text_atomically

SCHEDULE_FILE = "schedule.json"


class ScheduleRecord(BaseModel, validate_by_name=True, serialize_by_alias=True):
    """Written when a schedule is added, so that even a first run can be missed."""

    format: int = FORMAT_VERSION
    schedule: str | None  # None once it has been removed.
    time_zone: str = "UTC"
    created_at: Annotated[datetime, Field(alias="at")]


def save_schedules(scheduled: list[DatasetConfig], still_scheduled: set[str]) -> None:
    """Record the schedules of `scheduled`, and that all others but `still_scheduled` are gone."""
    now = datetime.now(UTC)
    records = {
        name: ScheduleRecord(schedule=None, created_at=now)
        for name in list_models_with_file(SCHEDULE_FILE)
    }
    records = {name: record for name, record in records.items() if name not in still_scheduled}
    records |= {
        dataset.name: ScheduleRecord(
            schedule=dataset.schedule, time_zone=dataset.time_zone, created_at=now
        )
        for dataset in scheduled
    }
    for name, record in records.items():
        previous = load_schedule(name)
        if not previous or (previous.schedule, previous.time_zone) != (
            record.schedule,
            record.time_zone,
        ):
            get_state_directory(name).mkdir(parents=True, exist_ok=True)
            write_text_atomically(
                get_state_directory(name) / SCHEDULE_FILE, record.model_dump_json()
            )


def load_schedule(name: str) -> ScheduleRecord | None:
    file = get_state_directory(name) / SCHEDULE_FILE
    return ScheduleRecord.model_validate_json(file.read_bytes()) if file.exists() else None
