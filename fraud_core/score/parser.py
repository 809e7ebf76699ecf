"""Conversion of raw rows to the typed rows that a saved model reads."""

import copy
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import polars as pl

from fraud_core.config.dataset import DatasetConfig
from fraud_core.config.file_format import validate_file_options
from fraud_core.data.column_types import KNOWN_AT, LABEL, TIME
from fraud_core.data.enrichment.computed import find_dependencies, find_outcome_inputs
from fraud_core.data.format_resolution import OptionScope, parse_batch, parse_files, resolve_formats
from fraud_core.data.schema import Schema, find_optional_columns
from fraud_core.models.bundle import ModelBundle
from fraud_core.score.frames import to_frame, validate_pandas_values
from fraud_core.score.legacy import get_legacy_columns
from fraud_core.score.lookups import LookupLoader


class RowParser:
    """A model's schema and dataset options, reduced to the columns that scoring reads.

    `file_options` are dataset keys for rows that are formatted differently from the training
    table. With `reads_id`, the id is parsed even for a model with no entities.
    """

    def __init__(
        self,
        bundle: ModelBundle,
        file_options: Mapping[str, str | int | None] | None = None,
        *,
        reads_id: bool = False,
    ) -> None:
        self.bundle, plan = bundle, bundle.plan
        self._file_options = validate_file_options(dict(file_options or {}))

        # An invalid value in a column that scoring does not use must not stop it.
        unused: dict[str, Any] = {"as_of": None, "weight": None}
        if not plan.uses_labels:
            unused |= {"label": None, "reports": None}
            declined, computed = bundle.dataset.declined, bundle.schema.computed
            if declined not in {*computed, *find_dependencies(plan.columns, computed)}:
                unused["declined"] = None
        if not (plan.entities or reads_id):
            unused["id"] = None
        self.training_dataset = bundle.dataset.model_copy(update=unused)
        self.dataset = dataset = self.training_dataset.model_copy(update=self._file_options)
        roles = (dataset.time, dataset.id, dataset.label, dataset.declined, bundle.policy.amount)
        columns = [*plan.columns, *filter(None, (*roles, dataset.currency))]
        self.set_schema(bundle.schema.select(columns))
        self.lookups = LookupLoader(self.saved_schema, self.training_dataset)
        self.legacy_columns = get_legacy_columns(self.schema)  # Their format is not yet known.

    def set_schema(self, saved_schema: Schema) -> None:
        self.saved_schema = saved_schema
        self.schema = resolve_formats(saved_schema, self.dataset, {})  # With the options applied.

    def copy_without_file_options(self) -> Self:
        """Return a parser of rows in the training table's formats. It shares the lookups."""
        parser = copy.copy(self)
        parser._file_options, parser.dataset = {}, self.training_dataset
        parser.set_schema(self.saved_schema)
        return parser

    @property
    def option_scope(self) -> OptionScope:
        """Which rows `self.dataset.decimal` was stated for."""
        return "these_rows" if "decimal" in self._file_options else "training_rows"

    @property
    def required_columns(self) -> list[str]:
        """The raw columns that a row to score must have."""
        schema, optional = self.schema, find_optional_columns(self.schema, self.dataset)
        optional |= {self.dataset.time} if schema.time_columns else set()
        names = [name for name in schema.raw_column_types if name not in optional]
        return list(dict.fromkeys([*schema.time_columns, *names]))

    @cached_property
    def content_columns(self) -> list[str]:
        """The raw columns behind the model's inputs that are known when a row is scored.

        They identify a row, also after its outcome is known or a lookup has changed.
        """
        computed, columns = self.schema.computed, self.bundle.plan.columns
        outcomes = {self.dataset.declined, *find_outcome_inputs(computed, self.dataset)}
        names = dict.fromkeys([*columns, *sorted(find_dependencies(columns, computed))])
        return [name for name in names if name not in computed and name not in outcomes]

    @property
    def history_columns(self) -> list[str]:
        """The typed columns that are kept of an earlier row."""
        plan, dataset = self.bundle.plan, self.dataset
        names = [*plan.columns, *[TIME] * bool(dataset.time), *[LABEL, KNOWN_AT] * plan.uses_labels]
        roles = (dataset.id, dataset.declined, self.bundle.policy.amount, dataset.currency)
        names += [name for name in roles if name in self.schema.column_types]
        return list(dict.fromkeys([*names, *self.content_columns]))

    def get_file_dataset(self, source: str | Path) -> DatasetConfig:
        """Return the options with which to read a file to score, or a history file."""
        stated = {key: self._file_options.get(key) for key in ("skip_rows", "skip_footer")}
        if all(value is None for value in stated.values()):
            return self.dataset  # For another `source`, the reader skips no data row by them.
        return self.dataset.model_copy(update={"source": str(source), **stated})

    def parse_frame(self, frame: pl.DataFrame, is_from_pandas: bool = False) -> pl.DataFrame:
        """Type the result of `to_frame` by the saved formats. The batch decides no format."""
        if is_from_pandas:
            validate_pandas_values(frame, self.schema)
        return parse_batch(frame, self.schema, self.dataset, self.lookups.get_indexes())

    def parse_files(
        self, files: Sequence[pl.DataFrame], is_training_source: bool, is_from_pandas: bool
    ) -> pl.DataFrame:
        """Type the files of a history, each of which may prove its own formats."""
        schema, dataset, option_scope = self.schema, self.dataset, self.option_scope
        if is_training_source:
            schema, dataset = self.saved_schema, self.training_dataset
            is_legacy = schema.get_format(dataset.time or "").is_legacy
            option_scope = "training_rows" if is_legacy else "these_rows"
        if is_from_pandas:
            validate_pandas_values(files[0], schema)
        return parse_files(files, schema, dataset, option_scope, lookups=self.lookups.get_indexes())

    def create_empty_frame(self) -> pl.DataFrame:
        """Return no rows, with the dtypes of `history_columns`."""
        typed = self.parse_frame(to_frame([], self.schema))
        return pl.DataFrame([typed[name] for name in self.history_columns])
