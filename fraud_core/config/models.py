"""Overrides of the models' settings."""

from typing import Any

from pydantic import field_validator

from fraud_core.config.section import ConfigSection, define_option


class ModelsConfig(ConfigSection, frozen=True):
    # The families own the valid names, so `models.catalog.validate_model_settings` checks them.
    model_settings: dict[str, dict[str, Any]] = define_option(
        "Settings by model, as tables such as [model_settings.xgboost].", {}
    )

    @field_validator("model_settings", mode="before")
    @classmethod
    def _require_model_tables(cls, value: object) -> object:
        if not (isinstance(value, dict) and all(isinstance(v, dict) for v in value.values())):
            raise ValueError("it needs one table per model, such as [model_settings.xgboost]")
        return value
