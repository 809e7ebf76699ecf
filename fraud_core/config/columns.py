"""The roles of the table's columns."""

from typing import Self

from pydantic import field_validator, model_validator

from fraud_core.config.aggregates import AggregateConfig
from fraud_core.config.section import ConfigSection, define_option
from fraud_core.config.times import parse_time_columns_option

COLUMN_LIST_OPTIONS = ("entities", "ignore", "keep", "features", "segments", "protected")


class ColumnConfig(ConfigSection, frozen=True):
    id: str | None = define_option("Column that identifies a row.")
    time: str | None = define_option("Column with the time of a row, or Date,Time if it has two.")
    entities: tuple[str, ...] = define_option("Columns to keep history for; the account first.", ())
    amount: str | None = define_option("Column with the money at stake.")
    currency: str | None = define_option("Column with the currency of `amount`.")
    declined: str | None = define_option("Column that is true for payments that were declined.")
    latitude: str | None = define_option("Column with the latitude of a row, in degrees.")
    longitude: str | None = define_option("Column with the longitude of a row, in degrees.")
    counterparties: tuple[str, ...] = define_option(
        "Two of `entities` that share one set of accounts: the sender, then the recipient.", ()
    )
    weight: str | None = define_option("Column with how many real rows a sampled row stands for.")
    baseline_score: str | None = define_option("Column with the score of the system in place.")
    ignore: tuple[str, ...] = define_option("Columns that are never features.", ())
    keep: tuple[str, ...] = define_option(
        "Columns to use although they look like leaks or ids.", ()
    )
    features: tuple[str, ...] | None = define_option("The only columns known at payment time.")
    segments: tuple[str, ...] = define_option("Columns to break results down by.", ())
    protected: tuple[str, ...] = define_option(
        "Columns to audit by, and never use as features.", ()
    )
    aggregates: tuple[AggregateConfig, ...] = define_option("User-defined history features.", ())
    core_features_only: bool = define_option(
        "Use all core features and `aggregates`, with no other candidates and no selection.", False
    )

    _parse_time = field_validator("time", mode="before")(parse_time_columns_option)

    @field_validator(*COLUMN_LIST_OPTIONS, "counterparties", mode="before")
    @classmethod
    def _split_commas(cls, value: object) -> object:
        if isinstance(value, str):
            return tuple(name.strip() for name in value.split(",") if name.strip())
        return value

    @model_validator(mode="after")
    def _validate_feature_roles(self) -> Self:
        if (self.latitude is None) != (self.longitude is None):
            raise ValueError("`latitude` and `longitude` need each other: set both")
        if (
            self.counterparties
            and not len(set(self.counterparties)) == len(self.counterparties) == 2
        ):
            raise ValueError("`counterparties` needs two different columns: sender and recipient")
        names = [aggregate.name for aggregate in self.aggregates]
        if repeated := [a.name for a in self.aggregates if names.count(a.name) > 1]:
            raise ValueError(f"Two `aggregates` are named {repeated[0]!r}: rename one")
        return self

    @property
    def row_filters(self) -> dict[str, str]:
        """The SQL `where` of each aggregate, by the hidden column that holds its result."""
        return {a.filter_column: a.where for a in self.aggregates if a.filter_column and a.where}

    @property
    def feature_source_columns(self) -> list[str]:
        """The columns that `latitude`, `longitude`, `counterparties` and `aggregates` name."""
        names = [self.latitude, self.longitude, *self.counterparties]
        names += [name for a in self.aggregates for name in (a.column, *a.by)]
        return list(dict.fromkeys(filter(None, names)))

    @property
    def account(self) -> str | None:
        """The entity that sequence models follow and that folds keep together."""
        return self.entities[0] if self.entities else None
