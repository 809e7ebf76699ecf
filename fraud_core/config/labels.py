"""Where the labels are, what they mean, and when they become known."""

from typing import Literal, Self

from pydantic import field_validator, model_validator

from fraud_core.config.locations import Location, validate_query
from fraud_core.config.section import ConfigSection, define_option, to_option_text
from fraud_core.config.times import (
    Duration,
    Timestamp,
    parse_duration_us,
    parse_time_columns_option,
    parse_timestamp,
)


class LabelConfig(ConfigSection, frozen=True):
    label: str | None = define_option("Column that says whether a row was fraud.")
    positive: str | None = define_option("The label's value for fraud, if not 1, true, yes or Y.")
    negative: str | None = define_option(
        "The label's values for legitimate rows, if they are unclear."
    )
    # Unset means "unknown", but refuses a label whose nulls look like the legitimate rows.
    missing_label: Literal["unknown", "legitimate"] | None = define_option(
        "What a blank label means."
    )
    label_delay: Duration | None = define_option("Time until a label is final, such as 7d.")
    reports: Location | None = define_option(
        "Table of fraud reports: the `id` column and the time reported.", repr=False
    )
    report_query: str | None = define_option("SQL query that gives the reports, from a database.")
    report_time: str | None = define_option("Column of `reports` with the time reported.")
    as_of: Timestamp | None = define_option("Use only what was known at this time.")

    _convert_label_values = field_validator("positive", "negative", mode="before")(to_option_text)
    _parse_report_time = field_validator("report_time", mode="before")(parse_time_columns_option)
    _parse_as_of = field_validator("as_of", mode="before")(parse_timestamp)

    @model_validator(mode="after")
    def _validate_report_query(self) -> Self:
        validate_query(self.reports, self.report_query, "reports", "report_query")
        return self

    @property
    def label_delay_us(self) -> int | None:
        return None if self.label_delay is None else parse_duration_us(self.label_delay)
