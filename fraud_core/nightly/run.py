"""The state that the stages of one retraining run share."""

import functools
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from fraud_core.config.dataset import DatasetConfig
from fraud_core.config.locations import redact_location
from fraud_core.data.parsing.times import to_epoch_us
from fraud_core.models.bundle import ModelBundle
from fraud_core.models.catalog import ModelSpec, choose_models, get_setting_overrides
from fraud_core.nightly.audit_log import RetrainRecord
from fraud_core.nightly.monitoring import ReferenceProfile
from fraud_core.nightly.policy_changes import get_policy_options, get_policy_overrides
from fraud_core.nightly.promotion_manager import PromotionManager
from fraud_core.nightly.snapshot import to_datetime, to_local_day
from fraud_core.prepare import Prepared
from fraud_core.train import Job

INITIAL_MODEL = ModelSpec(family="xgboost")


class RetrainRun:
    """Each stage adds its results to `record`, so that a run that stops early still logs them."""

    def __init__(
        self,
        dataset: DatasetConfig,
        manager: PromotionManager,
        models: Sequence[str],
        accept_source: bool,
    ) -> None:
        self.started_at = time.perf_counter()
        self.manager, self.log = manager, manager.log
        policy_options = get_policy_options(dataset)
        self.dataset = dataset.model_copy(update=get_policy_overrides(self.log, policy_options))
        self.specs = choose_models(models) if models else []  # The challenger is the last.
        as_of = datetime.now(UTC) if dataset.as_of is None else dataset.as_of
        self.as_of_us = to_epoch_us(as_of, dataset)
        self.record = RetrainRecord(
            name=dataset.name,
            as_of=to_datetime(self.as_of_us),
            day=to_local_day(self.as_of_us, dataset),
            schedule=dataset.schedule,
            time_zone=dataset.time_zone,
            max_champion_age=dataset.max_champion_age,
            champion=self.log.champion,
            source=redact_location(dataset.source),
            accept_source=accept_source,
            policy_options=policy_options,
        )
        self.champion: ModelBundle | None = None
        self.profile: ReferenceProfile | None = None
        self.is_verified = True  # False while `as_of` or `source` awaits comparison with the table.
        self.open_prepared = functools.cache(Prepared.open)  # Stages share the loaded table.
        self._champion_settings: dict[ModelSpec, dict[str, Any]] = {}

    def load_champion(self) -> None:
        """Load the champion and its profile. Its models are the default for `specs`."""
        if version := self.record.champion:
            self.champion = self.manager.load_version(version)
            self.profile = self.load_profile(version)
            self._champion_settings = _collect_settings(self.champion)
        self.specs = self.specs or list(self._champion_settings) or [INITIAL_MODEL]

    def load_profile(self, version: str) -> ReferenceProfile | None:
        content = self.manager.profiles.read(version)
        return ReferenceProfile.model_validate_json(content) if content else None

    def save_profile(self, version: str, profile: ReferenceProfile) -> None:
        self.manager.profiles.write(version, profile.model_dump_json().encode())

    def add_champion_settings(self, job: Job) -> Job:
        """Return `job` with the champion's settings, except those that the dataset file sets."""
        configured = get_setting_overrides(self.dataset, job.model)
        settings = self._champion_settings.get(job.model, {})
        inherited = {name: value for name, value in settings.items() if name not in configured}
        return job.model_copy(update={"settings": inherited | job.settings})


def _collect_settings(bundle: ModelBundle) -> dict[ModelSpec, dict[str, Any]]:
    """Return the setting overrides of each base model of `bundle`, in training order, then its."""
    settings: dict[ModelSpec, dict[str, Any]] = {}
    for parent in bundle.parents.values():
        settings |= _collect_settings(parent)
    return settings | {bundle.spec: dict(bundle.setting_overrides)}
