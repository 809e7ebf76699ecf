"""The saved model: schema, feature plan, model, calibration, policy, and its base models."""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import BaseModel

from fraud_core.config.dataset import DatasetConfig
from fraud_core.data.schema import Schema
from fraud_core.errors import InputError
from fraud_core.features.history_checks import HistorySummary
from fraud_core.features.model_input import ModelInput
from fraud_core.features.plan import FeaturePlan
from fraud_core.models.base import Model
from fraud_core.models.calibration import Calibration
from fraud_core.models.catalog import FAMILIES, ModelSpec
from fraud_core.models.policy import Policy
from fraud_core.utils.manifest import verify_manifest, write_manifest

METADATA_FILE = "bundle.json"


class BundleMetadata(BaseModel, frozen=True):
    """The content of `bundle.json`. Reading it imports no model framework."""

    spec: ModelSpec
    settings: dict[str, Any]
    dataset: DatasetConfig
    table_schema: Schema
    plan: FeaturePlan
    calibration: Calibration
    policy: Policy
    parents: list[str]
    trained_until: int | None  # The last training row's time, in microseconds since 1970.
    data_digest: str
    code_version: str
    history_summary: HistorySummary | None = None  # None with no entities, or in an older model.
    setting_overrides: dict[str, Any] = {}  # From the dataset and the job. Empty in format 1.
    plugin: str | None = None  # The pip requirement of a family that is not built in.

    @classmethod
    def load(cls, directory: Path) -> Self:
        return cls.model_validate_json((directory / METADATA_FILE).read_bytes())


@dataclass(frozen=True)
class ModelBundle:
    spec: ModelSpec
    dataset: DatasetConfig
    schema: Schema
    plan: FeaturePlan
    model: Model
    calibration: Calibration
    policy: Policy
    parents: Mapping[str, "ModelBundle"]
    trained_until: int | None
    sha256: str  # Of the manifest, so of every file.
    history_summary: HistorySummary | None = None
    setting_overrides: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def load(cls, directory: Path) -> "ModelBundle":
        """Load the model in `directory`. Raises `ChecksumError` if a file is altered."""
        return cls._load_recursively(Path(directory), {})

    @classmethod
    def _load_recursively(cls, directory: Path, loaded: dict[str, "ModelBundle"]) -> "ModelBundle":
        sha256 = verify_manifest(directory)
        if sha256 not in loaded:  # Base models can share a base model.
            metadata = BundleMetadata.load(directory)
            if metadata.spec.family not in FAMILIES:
                raise InputError(
                    f"The saved model is of the family {metadata.spec.family!r}, which is not "
                    f"installed: pip install {metadata.plugin or '--upgrade fraudflow'}"
                )
            family = FAMILIES[metadata.spec.family].import_class()
            settings = type(family.presets["default"]).model_validate(metadata.settings)
            loaded[sha256] = cls(
                spec=metadata.spec,
                dataset=metadata.dataset,
                schema=metadata.table_schema,
                plan=metadata.plan,
                model=family.load(directory / "model", settings),
                calibration=metadata.calibration,
                policy=metadata.policy,
                parents={
                    name: cls._load_recursively(directory / "parents" / name, loaded)
                    for name in metadata.parents
                },
                trained_until=metadata.trained_until,
                sha256=sha256,
                history_summary=metadata.history_summary,
                setting_overrides=metadata.setting_overrides,
            )
        return loaded[sha256]

    def add_parent_scores(self, rows: ModelInput, row_indices: np.ndarray) -> ModelInput:
        """Return `rows` with every parent model's scores for `row_indices`."""
        for name, parent in self.parents.items():
            if name not in rows.parent_scores:
                rows = parent.add_parent_scores(rows, row_indices)
                scores = np.full(len(rows), np.nan)
                scores[row_indices] = to_log_odds(parent.predict_probabilities(rows, row_indices))
                rows = replace(rows, parent_scores={**rows.parent_scores, name: scores})
        return rows

    def predict_probabilities(self, rows: ModelInput, row_indices: np.ndarray) -> np.ndarray:
        """Return the calibrated probability of fraud of the rows `row_indices`."""
        log_odds = self.model.score(self.add_parent_scores(rows, row_indices), row_indices)
        return self.calibration.to_probabilities(log_odds)


def write_bundle(
    directory: Path, metadata: BundleMetadata, model: Model, parent_directories: Mapping[str, Path]
) -> None:
    (directory / "model").mkdir(parents=True)
    model.save(directory / "model")
    for name in metadata.parents:
        shutil.copytree(parent_directories[name], directory / "parents" / name)
    (directory / METADATA_FILE).write_text(metadata.model_dump_json(indent=1), encoding="utf-8")
    write_manifest(directory)


def to_log_odds(probabilities: np.ndarray) -> np.ndarray:
    return np.log(probabilities) - np.log1p(-probabilities)
