"""The `[derived]` and `[[lookups]]` tables of a dataset file."""

from typing import Self

from pydantic import Field, field_validator, model_validator

from fraud_core.config.locations import Location, validate_query
from fraud_core.config.section import ConfigSection, define_option
from fraud_core.config.times import parse_time_columns_option


class LookupConfig(ConfigSection, frozen=True):
    """A table whose columns are left-joined to each transaction."""

    source: Location = Field(repr=False)
    on: tuple[str, ...] = Field(min_length=1)  # The transactions' key columns.
    key: tuple[str, ...] = ()  # The lookup's key columns, if they are not named like `on`.
    time: str | None = None  # The lookup's column with the time from which a row is known.
    columns: tuple[str, ...] | None = Field(None, min_length=1)  # None joins all but the key.
    prefix: str = ""  # Prepended to the names of the joined columns.
    query: str | None = None
    sheet: str | None = None

    _parse_time = field_validator("time", mode="before")(parse_time_columns_option)

    @field_validator("on", "key", "columns", mode="before")
    @classmethod
    def _wrap_single_column(cls, value: object) -> object:
        return (value,) if isinstance(value, str) else value

    @model_validator(mode="after")
    def _validate_lookup(self) -> Self:
        if self.key and len(self.key) != len(self.on):
            raise ValueError(f"`key` has {len(self.key)} columns, and `on` has {len(self.on)}")
        validate_query(self.source, self.query, "source", "query")
        return self


class EnrichmentConfig(ConfigSection, frozen=True):
    derived: dict[str, str] = define_option("New columns, as SQL expressions over one row.", {})
    lookups: tuple[LookupConfig, ...] = define_option("Tables to join to each row.", ())
