"""System One's settings and presets."""

from dataclasses import fields
from typing import Self

from pydantic import Field, model_validator

from fraud_core.models.base import ModelSettings
from fraud_core.models.system_one.messages import FineTuningConfig

LAYA = "convaiinnovations/laya@7b928d828b7b0e022f929d9bd2e44165aa270148"
MINILM = "sentence-transformers/all-MiniLM-L6-v2@1110a243fdf4706b3f48f1d95db1a4f5529b4d41"


class SystemOneSettings(ModelSettings, FineTuningConfig, frozen=True):
    """A `FineTuningConfig`, and the rows and fields it applies to. Defaults: the model card's."""

    base: str = LAYA  # A directory, or a hub name with an optional @revision.
    prefer_gpu: bool = False  # With CUDA, unchanged settings come from the "gpu" preset.
    context_fields: int = Field(default=3, ge=0)  # Engineered features in each prompt.

    # The cascade encodes the tree's most uncertain rows, until they cover the fraction `gate_doubt`
    # of its total uncertainty or their training rows total `gate_tokens` tokens.
    gate_doubt: float = Field(default=1.0, gt=0, le=1)
    gate_tokens: int | None = Field(default=None, gt=0)

    sample_rows: int = Field(default=80_000, ge=2)  # Maximum per epoch.
    sample_tokens: int | None = Field(default=None, gt=0)
    # A row's sampling probability is proportional to the tree's error on it, to this power.
    hard_sampling: float = Field(default=0.0, ge=0, le=1)
    validation_folds: int = Field(default=9, ge=2)  # One fold is the validation set.

    @model_validator(mode="after")
    def _validate_ranges(self) -> Self:
        for name in ("batch_size", "head_layers", "lora_layers", "lora_rank", "max_tokens"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise ValueError(f"{name} must be at least 1: {value}")
        if min(epochs := (self.supervised_epochs, self.rlcd_epochs)) < 0 or not any(epochs):
            raise ValueError("supervised_epochs and rlcd_epochs must give at least one epoch")
        if not self.float16_tolerance >= 0:
            raise ValueError(f"float16_tolerance must be at least 0: {self.float16_tolerance}")
        return self

    def to_fine_tuning_config(self) -> FineTuningConfig:
        return FineTuningConfig(
            **self.model_dump(include={field.name for field in fields(FineTuningConfig)})
        )

    def to_gpu_preset(self) -> "SystemOneSettings":
        """Return the "gpu" preset, updated with the settings that differ from `DEFAULT`."""
        return GPU.model_copy(
            update={name: value for name, value in self if value != getattr(DEFAULT, name)}
        )


CARD = SystemOneSettings()
GPU = CARD.model_copy(
    update={
        "evidence": "compact",
        "context_fields": 8,
        "start_at_tree": True,
        "readout_learning_rate": 1e-3,
        "keep_only_gains": True,
        "gate_doubt": 0.99,
        "gate_tokens": 4_000_000,
        "sample_tokens": 2_000_000,
        "hard_sampling": 0.5,
        "validation_folds": 5,
    }
)
CPU = GPU.model_copy(
    update={
        "base": MINILM,
        "lora_layers": 2,
        "head_layers": 1,
        "dropout": False,
        "learning_rate": 3e-4,
        "head_learning_rate": 3e-4,
        "readout_learning_rate": 1e-2,
        "batch_size": 16,
        "context_fields": 4,
        "gate_tokens": 250_000,
        "sample_tokens": 40_000,
        "checkpoint_seconds": 20.0,
    }
)
DEFAULT = CPU.model_copy(update={"prefer_gpu": True})
PRESETS = {"default": DEFAULT, "card": CARD, "cpu": CPU, "gpu": GPU}
