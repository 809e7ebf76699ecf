"""The `[[aggregates]]` tables of a dataset file."""

import hashlib
from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from fraud_core.config.section import ConfigSection
from fraud_core.config.times import Duration, parse_duration_us

MAX_KEY_COLUMNS = 6

AggregateFunction = Literal[
    "count", "sum", "mean", "std", "min", "max", "last", "count_distinct", "time_since_last"
]


class AggregateConfig(ConfigSection, frozen=True):
    """`function` of `column` over earlier rows in `window` that share `by` and meet `where`."""

    name: str = Field(min_length=1)
    function: AggregateFunction
    column: str | None = None
    by: tuple[str, ...] = Field(min_length=1, max_length=MAX_KEY_COLUMNS)
    window: Duration | None = None  # None is all history.
    where: str | None = Field(default=None, min_length=1)  # An SQL expression over one row.

    @field_validator("by", mode="before")
    @classmethod
    def _wrap_single_column(cls, value: object) -> object:
        return (value,) if isinstance(value, str) else value

    @model_validator(mode="after")
    def _validate_arguments(self) -> Self:
        if self.column is None and self.function not in ("count", "time_since_last"):
            raise ValueError(f"The aggregate {self.name!r} needs a `column` for {self.function}")
        if self.window is not None and not parse_duration_us(self.window):
            raise ValueError(f"The aggregate {self.name!r} needs a `window` above zero, or none")
        return self

    @property
    def filter_column(self) -> str | None:
        """The hidden column that holds the result of `where`."""
        return self.where and f"_where_{hashlib.sha256(self.where.encode()).hexdigest()[:12]}"
