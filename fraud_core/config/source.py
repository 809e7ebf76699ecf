"""The table's name and location."""

import re
from typing import Self

from pydantic import Field, field_validator, model_validator

from fraud_core.config.locations import Location, validate_query
from fraud_core.config.section import ConfigSection, define_option


class SourceConfig(ConfigSection, frozen=True):
    name: str = Field(description="Name of the dataset, and of its registered model.")
    source: Location = Field(description="File, directory, glob, URL or database URL.", repr=False)
    query: str | None = define_option("SQL query that gives the table, if `source` is a database.")
    licence: str | None = define_option("The data's licence and credit, for the model card.")
    hindsight: bool = define_option("The table has look-ahead columns.", False)

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        # It names directories, locks and a registered model.
        if not re.fullmatch(r"\w[\w .-]{0,119}", name):
            raise ValueError("use up to 120 letters, digits, spaces, dots, dashes and underscores")
        return name

    @model_validator(mode="after")
    def _validate_query(self) -> Self:
        validate_query(self.source, self.query, "source", "query")
        return self
