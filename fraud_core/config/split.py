"""The options of the split into training and test rows."""

from typing import Literal

from pydantic import field_validator

from fraud_core.config.section import ConfigSection, define_option
from fraud_core.config.times import Timestamp, parse_timestamp

SPLIT_BOUND_OPTIONS = ("train_from", "test_from", "test_until", "blocked_from")


class SplitConfig(ConfigSection, frozen=True):
    split: Literal["time", "entity", "random"] | None = define_option(
        "How the test rows are selected."
    )
    test_fraction: float = define_option("Fraction of rows to test on.", 0.2, gt=0, lt=1)
    train_column: str | None = define_option(
        "Column that is true for training rows, false for test rows."
    )
    train_from: Timestamp | None = define_option("First time to train on.")
    test_from: Timestamp | None = define_option("First time to test on.")
    test_until: Timestamp | None = define_option("End of the test, exclusive.")
    blocked_from: Timestamp | None = define_option(
        "Test no account with a known fraud since this time."
    )

    _parse_bounds = field_validator(*SPLIT_BOUND_OPTIONS, mode="before")(parse_timestamp)
