"""The dates on which retraining found invalid data, which scoring excludes from history too."""

from datetime import date
from pathlib import Path
from typing import Annotated, Self

import polars as pl
from pydantic import BaseModel, Field, ValidationError

from fraud_core.config.dataset import DatasetConfig
from fraud_core.config.locations import redact_location
from fraud_core.data.column_types import LABEL, TIME
from fraud_core.errors import InputError
from fraud_core.features.plan import FeaturePlan
from fraud_core.settings import get_settings
from fraud_core.utils.atomic import write_text_atomically


class QuarantinedDates(BaseModel, frozen=True, validate_by_name=True, serialize_by_alias=True):
    """Derived from a model's audit log, and rewritten whenever it differs from the log."""

    labels: list[date] = []
    duplicates: Annotated[list[date], Field(alias="repeats")] = []
    columns: dict[str, list[date]] = {}
    sources: list[str] = []  # Where the checked table has been, redacted. Empty if unknown.

    @classmethod
    def load(cls, name: str) -> Self:
        try:
            return cls.model_validate_json(_get_path(name).read_bytes())
        except FileNotFoundError:
            return cls()
        except ValidationError:
            raise InputError(
                f"{_get_path(name)} is corrupt: the next retrain rewrites it"
            ) from None

    @classmethod
    def load_for_dataset(cls, dataset: DatasetConfig) -> Self:
        """Return the dates of `dataset`, or none if they are of another table with its name."""
        quarantine = cls.load(dataset.name)
        is_same_table = (
            not quarantine.sources or redact_location(dataset.source) in quarantine.sources
        )
        return quarantine if is_same_table else cls()

    def save(self, name: str) -> None:
        file, content = _get_path(name), self.model_dump_json()
        if not self.days:
            file.unlink(missing_ok=True)
        elif not file.exists() or file.read_bytes() != content.encode():
            file.parent.mkdir(exist_ok=True)
            write_text_atomically(file, content)

    @property
    def days(self) -> list[date]:
        return sorted(set().union(self.labels, self.duplicates, *self.columns.values()))

    def apply_to_history(self, frame: pl.DataFrame, plan: FeaturePlan) -> pl.DataFrame:
        """Null only the invalid values: dropping a day's rows would make accounts look dormant."""
        if not self.days:
            return frame
        times = frame[TIME].cast(pl.Datetime("us", "UTC"))
        day = times.dt.convert_time_zone(plan.time_zone).dt.date()
        is_selected = frame[[TIME, *plan.columns]].hash_rows().is_first_distinct()
        is_selected |= ~day.is_in(self.duplicates)
        invalid_dates = {name: self.columns[name] for name in plan.columns if name in self.columns}
        invalid_dates[LABEL] = self.labels
        nulled = (frame[name].set(day.is_in(days), None) for name, days in invalid_dates.items())
        return frame.with_columns(nulled).filter(is_selected)


def _get_path(name: str) -> Path:
    return get_settings().home / "bad_days" / f"{name}.json"
