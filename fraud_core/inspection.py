"""Inspecting a table: column types, roles and leakage."""

from dataclasses import dataclass, replace
from typing import Any

import polars as pl

from fraud_core.config.dataset import COLUMN_OPTIONS, TIMESTAMP_OPTIONS, DatasetConfig
from fraud_core.config.times import join_time_columns
from fraud_core.data import column_names, role_inference
from fraud_core.data.column_types import LABEL, ColumnType
from fraud_core.data.concat import concatenate_raw
from fraud_core.data.files import read_raw_files
from fraud_core.data.ordering import compute_canonical_order
from fraud_core.data.sources.factory import is_built_in
from fraud_core.data.sources.sql import reuse_query_results
from fraud_core.data.splitter import build_split
from fraud_core.data.table import TypedTable, build_table
from fraud_core.diagnostics import Diagnostic
from fraud_core.errors import InputError
from fraud_core.features.leakage.screening import get_content_columns, screen_inputs

_ROLE_LISTS = {"entities": "entity", "ignore": "ignored", "protected": "protected"}


@dataclass(frozen=True)
class ColumnSummary:
    """One column of an inspected table."""

    name: str
    column_type: ColumnType
    role: str
    distinct_count: int
    null_count: int


@dataclass(frozen=True)
class DatasetInspection:
    """How a benchmark would read a table. Its only raw value is the label's `positive`."""

    dataset: DatasetConfig  # With the guesses filled in.
    guessed_options: tuple[str, ...]  # Options that the user did not set.
    columns: list[ColumnSummary]
    row_count: int
    labelled_count: int
    fraud_count: int
    diagnostics: list[Diagnostic]
    column_names: list[str]  # The raw columns, then the computed ones.


def inspect_dataset(dataset: DatasetConfig) -> DatasetInspection:
    """Read a table, guess the roles that the dataset leaves open, and screen it for leaks."""
    with reuse_query_results():
        return _inspect_rows(read_raw_files(dataset.source, dataset), dataset)


def _inspect_rows(raw_files: list[pl.DataFrame], dataset: DatasetConfig) -> DatasetInspection:
    raw = concatenate_raw(raw_files)
    guesses, errors = _guess_label(raw, dataset), []
    # These options need `time`, so they apply only once it has been guessed.
    keys = () if dataset.time else ("label_delay", *TIMESTAMP_OPTIONS)
    deferred = {name: value for name, value in dataset if name in keys and value is not None}
    if deferred and dataset.reports:
        deferred["reports"] = dataset.reports
    initial = dataset.model_copy(update=dict.fromkeys(deferred))
    # A refusal that is due to a guess becomes a warning, so that the table is still shown.
    try:
        table = build_table(raw_files, initial.model_copy(update=guesses))
    except InputError as error:
        if "label" not in guesses:
            raise
        table, guesses = build_table(raw_files, initial), {}
        errors.append(Diagnostic(f"A likely label was not used. {error}.", True))
    is_typed_with_roles = True
    roles = {} if is_built_in(dataset.source) else _guess_roles(table)
    if roles or deferred:
        guesses |= roles
        try:
            table = build_table(raw_files, dataset.model_copy(update=guesses))
        except InputError as error:
            errors.append(Diagnostic(f"With the guessed roles, a benchmark stops. {error}.", True))
            guessed = table.dataset.model_copy(update=roles | deferred)
            table = replace(table, dataset=guessed, diagnostics=[])
            is_typed_with_roles = False
    if table.dataset.currency and dataset.currency is None:
        guesses["currency"] = table.dataset.currency

    usable, diagnostics = (
        _screen_columns(table) if is_typed_with_roles else (table.candidate_columns, [])
    )
    columns = [
        ColumnSummary(
            name,
            column_type,
            _describe_role(name, table.dataset, usable),
            table.frame[name].drop_nulls().n_unique(),
            table.frame[name].null_count(),
        )
        for name, column_type in table.schema.column_types.items()
        if name not in dataset.row_filters
    ]
    labels = table.frame[LABEL]
    counts = len(labels), labels.count(), int(labels.sum())
    diagnostics = [*errors, *table.diagnostics, *diagnostics]
    names = [*raw.columns, *table.schema.computed]
    return DatasetInspection(table.dataset, tuple(guesses), columns, *counts, diagnostics, names)


def _guess_label(raw: pl.DataFrame, dataset: DatasetConfig) -> dict[str, Any]:
    label = dataset.label or (None if dataset.reports else role_inference.guess_label(raw))
    if label is None:
        return {}
    guesses = {} if dataset.label else {"label": label}
    column = column_names.find_column(label, raw.columns)  # None for a computed label.
    if column and not dataset.positive and (positive := role_inference.guess_positive(raw[column])):
        guesses["positive"] = positive
    return guesses


def _guess_roles(table: TypedTable) -> dict[str, Any]:
    dataset, frame = table.dataset, table.frame
    free = set(table.candidate_columns) - {dataset.amount}
    guesses: dict[str, Any] = {}
    time = role_inference.guess_time(frame, table.schema.select(free))
    time_columns = [time] if time else []
    # A counter's unit cannot be guessed, so it is only reported.
    if (
        time
        and not dataset.time
        and (table.schema.column_types[time] == ColumnType.DATE or dataset.time_unit)
    ):
        if table.schema.column_types[time] == ColumnType.DATE:
            time_columns = role_inference.guess_time_columns(frame, table.schema.select(free), time)
        guesses["time"] = join_time_columns(time_columns)
    rest = table.schema.select(free - set(time_columns))
    found = {
        "entities": tuple(role_inference.guess_entities(frame, rest)),
        "id": role_inference.guess_id(frame, rest),
        "amount": role_inference.guess_amount(rest),
        "declined": role_inference.guess_declined(frame, rest),
        "baseline_score": role_inference.guess_baseline_score(rest),
    }
    return guesses | {key: v for key, v in found.items() if v and not getattr(dataset, key)}


def _screen_columns(table: TypedTable) -> tuple[dict[str, ColumnType], list[Diagnostic]]:
    """Screen the columns on the training rows, as a benchmark does."""
    dataset, candidates = table.dataset, table.candidate_columns
    if not (dataset.label or dataset.reports):
        return candidates, [Diagnostic("No column looks like a label: name it with --label.", True)]
    frame = table.frame[compute_canonical_order(table.frame, [*dataset.entities, *candidates])]
    random_split = DatasetConfig(name=dataset.name, source="", label=dataset.label, split="random")
    errors = []
    for splitting in (dataset, random_split):
        try:
            split = build_split(frame, splitting, get_content_columns(table))
        except InputError as error:
            errors.append(Diagnostic(f"A benchmark would stop here. {error}.", True))
        else:
            screening = screen_inputs(frame, candidates, dataset, split)
            return screening.inputs, [*errors, *screening.diagnostics]
    return candidates, [errors[0], Diagnostic("The leakage screen could not run.", True)]


def _describe_role(name: str, dataset: DatasetConfig, usable: dict[str, ColumnType]) -> str:
    roles = [key for key in COLUMN_OPTIONS if getattr(dataset, key) == name]
    roles += [role for key, role in _ROLE_LISTS.items() if name in getattr(dataset, key)]
    return ", ".join(roles) or ("feature" if name in usable else "left out")
