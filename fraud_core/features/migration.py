"""Reading the feature plan of a format 1 model, which stored options and names but no specs."""

from typing import Any

from fraud_core.features.catalog.calendar import HOUR, WEEKDAY
from fraud_core.features.catalog.core import CoreOptions, build_core_specs


def migrate_plan(stored: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of the `FeaturePlan` that computes the same values."""
    specs = [HOUR, WEEKDAY]
    if stored["uses_history"]:
        specs += build_core_specs(
            CoreOptions(
                entities=tuple(stored["entities"]),
                amount=stored["amount"],
                numeric_columns=tuple(stored["habit_numbers"]),
                log_scaled_columns=tuple(stored["log_scaled"]),
                categorical_columns=tuple(stored["habit_categories"]),
                labelled_entities=tuple(stored["labelled_entities"]),
                label_delay_us=stored["label_delay_us"],
                scores_constant_history=False,
            )
        )
    specs_by_name = {spec.name: spec for spec in specs}
    unchanged = ("inputs", "entities", "amount", "timed", "time_zone")
    return {key: stored[key] for key in unchanged} | {
        "baseline_columns": stored["habit_numbers"],
        "specs": [specs_by_name[name] for name in stored["features"]],
    }
