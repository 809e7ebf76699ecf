"""When a model is retrained, and when a challenger replaces the champion."""

from typing import Literal

from fraud_core.config.section import ConfigSection, define_option
from fraud_core.config.times import Duration


class RetrainingConfig(ConfigSection, frozen=True):
    schedule: str = define_option("Cron line of the nightly retrain, in `time_zone`.", "0 2 * * *")
    promotion: Literal["auto", "manual"] = define_option(
        "Promote a winner automatically, or wait for `promote`.", "auto"
    )
    gate_window: Duration = define_option(
        "Span of the newest matured rows on which the gate evaluates.", "7d"
    )
    min_gain: float = define_option(
        "Least gain in average precision for which a challenger wins.", 0.0, ge=0, le=1
    )
    max_champion_age: Duration = define_option(
        "Age after which a tie replaces the champion.", "30d"
    )
