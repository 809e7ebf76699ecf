"""Defining and typing the computed columns of a training table."""

import graphlib
from collections.abc import Mapping

import polars as pl

from fraud_core.config.dataset import COLUMN_OPTIONS, DatasetConfig
from fraud_core.data.column_format import DEFAULT_FORMAT, ColumnFormat
from fraud_core.data.column_inference import infer_text_type
from fraud_core.data.column_names import (
    escape_name,
    find_column,
    format_list,
    quote_text,
    require_column,
)
from fraud_core.data.column_types import ColumnType
from fraud_core.data.enrichment.computed import (
    ComputedColumn,
    find_dependencies,
    find_outcome_inputs,
    get_expressions,
    locate_expression_error,
)
from fraud_core.data.enrichment.evaluation import (
    evaluate_derived_column,
    find_lookup_rows,
    join_lookup_column,
)
from fraud_core.data.enrichment.lookups import RawLookup, locate_lookup_errors, read_lookup
from fraud_core.data.enrichment.tokens import list_column_names
from fraud_core.data.schema import (
    Schema,
    build_typed_frame,
    parse_column,
)
from fraud_core.data.schema_inference import infer_schema
from fraud_core.diagnostics import Diagnostic
from fraud_core.errors import InputError

_UNMATCHED_WARNING_FRACTION = 0.5


class Enricher:
    """Adds a dataset's derived and looked-up columns to its typed training rows."""

    def __init__(self, dataset: DatasetConfig, raw_columns: list[str]) -> None:
        """Read the lookups. `columns` then names the raw and the computed columns."""
        self.columns = list(raw_columns)
        self._lookups: list[tuple[RawLookup, dict[str, str]]] = []
        for name in get_expressions(dataset):
            if find_column(name, self.columns) or not name.strip() or escape_name(name) != name:
                raise InputError(f"The name of `derived.{name}` is taken or invalid: rename it")
            self.columns.append(name)
        for index, config in enumerate(dataset.lookups):
            with locate_lookup_errors(index):
                lookup = read_lookup(config, dataset)
                outputs = lookup.list_outputs(self.columns)
            self._lookups.append((lookup, outputs))
            self.columns += outputs

    def add_columns(
        self, frame: pl.DataFrame, schema: Schema, dataset: DatasetConfig
    ) -> tuple[pl.DataFrame, Schema, list[Diagnostic]]:
        """Return the typed rows and their schema, both with the computed columns."""
        if not (computed := self._define_columns(dataset)):
            return frame, schema, []
        _validate_dependencies(computed, dataset)
        typed = {name: frame[name] for name in schema.column_types}
        diagnostics: list[Diagnostic] = []
        for name, column in computed.items():
            if column.lookup is None:
                schema = schema.model_copy(update={"computed": schema.computed | {name: column}})
                values = evaluate_derived_column(name, typed, schema, dataset)
                schema = schema.add_columns(_infer_derived_schema(values, dataset))
                column_type, column_format = schema.column_types[name], schema.get_format(name)
                typed[name] = parse_column(values, column_type, column_format, dataset)
            elif name not in typed:
                with locate_lookup_errors(column.lookup):
                    schema = self._join_lookup(
                        column.lookup, computed, typed, schema, dataset, diagnostics
                    )
        diagnostics += _describe_restricted_columns(schema, dataset)
        return build_typed_frame(typed, schema, dataset, 0, len(frame)), schema, diagnostics

    def _define_columns(self, dataset: DatasetConfig) -> dict[str, ComputedColumn]:
        """Return the computed columns, each after its inputs."""
        computed, available = {}, list(dict.fromkeys(filter(None, [*self.columns, dataset.time])))
        for name, expression in get_expressions(dataset).items():
            try:
                spellings = list_column_names(expression)
                inputs = [require_column(each, available, "derived") for each in spellings]
            except InputError as error:
                raise locate_expression_error(error, name, dataset) from None
            computed[name] = ComputedColumn(
                inputs=(*dict.fromkeys(inputs),), expression=expression, time_zone=dataset.time_zone
            )
        for index, (lookup, outputs) in enumerate(self._lookups):
            with locate_lookup_errors(index):
                inputs = [require_column(key, available, "on") for key in lookup.config.on]
                if lookup.config.time:
                    if not dataset.time:
                        raise InputError("`time` needs the dataset's own `time`: name that column")
                    inputs.append(dataset.time)
            for name, column in outputs.items():
                computed[name] = ComputedColumn(
                    inputs=(*inputs,), lookup=index, lookup_column=column
                )
        graph = {name: column.inputs for name, column in computed.items()}
        try:
            order = list(graphlib.TopologicalSorter(graph).static_order())
        except graphlib.CycleError as error:
            cycle = format_list(error.args[1][1:])
            raise InputError(f"{cycle} are computed from one another: correct `derived`") from None
        return {name: computed[name] for name in order if name in computed}

    def _join_lookup(
        self,
        index: int,
        computed: Mapping[str, ComputedColumn],
        typed: dict[str, pl.Series],
        schema: Schema,
        dataset: DatasetConfig,
        diagnostics: list[Diagnostic],
    ) -> Schema:
        """Add the lookup's columns to `typed`, and its findings to `diagnostics`."""
        lookup, outputs = self._lookups[index]
        inference = infer_schema(lookup.select_files(outputs), dataset)
        joined = {name: computed[name] for name in outputs}
        schema = schema.add_columns(inference.schema.model_copy(update={"computed": joined}))
        table = lookup.build_index(index, schema, dataset)
        rows = find_lookup_rows(table, next(iter(joined.values())), typed, dataset)
        if not rows.count():
            as_of = " at or before the transaction's time" if lookup.config.time else ""
            raise InputError(
                f"no row matches {format_list(lookup.config.on)}{as_of}: set `on` and `key` to "
                "columns that both tables write the same way"
            )
        typed |= {name: join_lookup_column(table, name, rows, dataset) for name in outputs}
        diagnostics += [
            Diagnostic(f"In `lookups[{index}]`: {each.text}", each.is_warning)
            for each in inference.diagnostics
        ]
        if count := rows.null_count():
            text = f"{count:,} of {len(rows):,} rows have no match in `lookups[{index}]`."
            diagnostics.append(Diagnostic(text, count > _UNMATCHED_WARNING_FRACTION * len(rows)))
        if dataset.time and not lookup.config.time:
            text = (
                f"`lookups[{index}]` has no `time`, so earlier rows get today's values of "
                f"{format_list(list(outputs))}. If these change, join their history with `time`."
            )
            diagnostics.append(Diagnostic(text))
        return schema


def find_restricted_columns(schema: Schema, dataset: DatasetConfig) -> dict[str, str]:
    """Return the columns that reveal a role which is no feature, each with the role's key.

    They are computed from such a column, or a computed `label` or `declined` is computed from
    them. `keep` lifts the restriction.
    """
    if not schema.computed:
        return {}
    keys = ("label", "declined", "weight", "baseline_score", "train_column")
    sources = {getattr(dataset, key): key for key in keys}
    sources |= dict.fromkeys(dataset.protected, "protected")
    restricted = find_outcome_inputs(schema.computed, dataset)
    for name, column in schema.computed.items():
        causes = [sources.get(each) or restricted.get(each) for each in column.inputs]
        if cause := next(filter(None, causes), None):
            restricted[name] = cause
    names = restricted.keys() - {*sources, *dataset.keep, *dataset.row_filters}
    return {name: restricted[name] for name in schema.column_types if name in names}


def _describe_restricted_columns(schema: Schema, dataset: DatasetConfig) -> list[Diagnostic]:
    names_by_key: dict[str, list[str]] = {}
    for name, key in find_restricted_columns(schema, dataset).items():
        names_by_key.setdefault(key, []).append(name)
    return [
        Diagnostic(
            f"Left out because they reveal `{key}`: {format_list(names)}. "
            "The key `keep` brings a column back."
        )
        for key, names in names_by_key.items()
    ]


def _validate_dependencies(computed: Mapping[str, ComputedColumn], dataset: DatasetConfig) -> None:
    """Refuse a column that reads the label, and an input role that reads a later outcome."""
    input_roles = {dataset.time, dataset.amount, dataset.currency, *dataset.entities}
    outcomes = find_outcome_inputs(computed, dataset)
    for name, column in computed.items():
        dependencies = find_dependencies(column.inputs, computed)
        key = "label" if dataset.label in dependencies else None
        if name in input_roles and dataset.declined in dependencies:
            key = "declined"
        if name in dataset.row_filters and "label" in map(outcomes.get, dependencies):
            key = "label"
        if key:
            problem = InputError(
                f"it reads {quote_text(getattr(dataset, key))}, the `{key}`, which is unknown "
                "when a row is scored: remove it"
            )
            if column.lookup is None:
                raise locate_expression_error(problem, name, dataset)
            with locate_lookup_errors(column.lookup):
                raise problem


def _infer_derived_schema(values: pl.Series, dataset: DatasetConfig) -> Schema:
    """The expression's dtype decides the type, unless the column has a role."""
    name, column_format = values.name, DEFAULT_FORMAT
    if name in dataset.row_filters and values.dtype != pl.Boolean:
        problem = InputError(f"it gives {values.dtype}, not true or false: write a condition")
        raise locate_expression_error(problem, name, dataset)
    if name in (*(getattr(dataset, key) for key in COLUMN_OPTIONS), *dataset.entities):
        return infer_schema([values.to_frame()], dataset).schema
    if values.dtype == pl.String:
        column_type = infer_text_type(values)
    elif values.dtype in (pl.Date, pl.Datetime):
        column_type = ColumnType.DATE
    else:
        column_type, column_format = (
            ColumnType.NUMBER,
            ColumnFormat(is_flag=values.dtype == pl.Boolean),
        )
    return Schema(column_types={name: column_type}, formats={name: column_format})
