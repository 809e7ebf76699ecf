"""Reading a dataset into a `TypedTable`."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl

from fraud_core.config.columns import COLUMN_LIST_OPTIONS
from fraud_core.config.dataset import COLUMN_OPTIONS, TIMESTAMP_OPTIONS, DatasetConfig
from fraud_core.config.times import join_time_columns
from fraud_core.data import column_names, files, role_inference
from fraud_core.data.column_format import MIXED
from fraud_core.data.column_inference import is_unused
from fraud_core.data.column_types import LABEL, TIME, WEIGHT, ColumnType
from fraud_core.data.concat import concatenate_raw
from fraud_core.data.currency import resolve_currency
from fraud_core.data.duplicates import drop_duplicate_columns
from fraud_core.data.enrichment.inference import Enricher, find_restricted_columns
from fraud_core.data.format_resolution import parse_files
from fraud_core.data.fraud_reports import apply_fraud_reports, read_fraud_reports
from fraud_core.data.parsing.time_columns import find_time_columns
from fraud_core.data.parsing.times import to_epoch_us
from fraud_core.data.parsing.values import raise_on_invalid
from fraud_core.data.schema import Schema
from fraud_core.data.schema_inference import infer_schema
from fraud_core.data.sources import fdb
from fraud_core.data.sources.factory import compute_source_digest, fetch_sources, is_built_in
from fraud_core.data.sources.sql import reuse_query_results
from fraud_core.diagnostics import Diagnostic
from fraud_core.errors import InputError


@dataclass(frozen=True)
class TypedTable:
    """Typed rows in source order, with the reserved columns of `column_types.py`."""

    frame: pl.DataFrame
    schema: Schema
    dataset: DatasetConfig  # Its column names are spelled as in `frame`.
    digest: str
    diagnostics: list[Diagnostic]

    @property
    def candidate_columns(self) -> dict[str, ColumnType]:
        """The columns that the dataset's options allow as features."""
        dataset, column_types = self.dataset, self.schema.column_types
        excluded = {
            getattr(dataset, key) for key in COLUMN_OPTIONS if key not in ("amount", "currency")
        }
        # With a delay, an entity's reported frauds are features. Without one, only its value
        # carries an entity's risk.
        history_entities = dataset.entities if dataset.label_delay else dataset.entities[:1]
        excluded |= {*history_entities, *dataset.ignore, *dataset.protected}
        excluded |= {*dataset.row_filters, *find_restricted_columns(self.schema, dataset)}
        allowed = set(column_types if dataset.features is None else dataset.features) - excluded
        return {name: column_type for name, column_type in column_types.items() if name in allowed}


def read_table(dataset: DatasetConfig) -> TypedTable:
    """Read and type a dataset, with its lookups, derived columns and fraud reports."""
    with reuse_query_results():
        fetch_sources(dataset, generate=False)
        digest = compute_source_digest(dataset)
        raw_files = files.read_raw_files(dataset.source, dataset)
        if not (dataset.label or dataset.reports):
            likely = role_inference.guess_label(concatenate_raw(raw_files))
            example = f", likely {column_names.quote_text(likely)}" if likely else ""
            raise InputError(
                f"No `label` is named: give --label the column that marks fraud{example}"
            )
        return build_table(raw_files, dataset, digest)


def build_table(
    raw: pl.DataFrame | Sequence[pl.DataFrame], dataset: DatasetConfig, digest: str = ""
) -> TypedTable:
    """Type raw rows that are already in memory: one frame, or one for each file of a source."""
    raw_files = [raw] if isinstance(raw, pl.DataFrame) else raw
    if not sum(map(len, raw_files)):
        raise InputError(f"{dataset.name} has a header but no rows: export the table again")
    raw_files = _rename_columns(raw_files)
    enricher = Enricher(dataset, list(dict.fromkeys(n for file in raw_files for n in file.columns)))
    columns = enricher.columns
    dataset, time_columns = _resolve_columns(dataset, columns)
    raw_files = _drop_duplicates(raw_files, dataset, time_columns)
    inference = infer_schema(raw_files, dataset, time_columns)
    schema = inference.schema
    is_resolved = len(raw_files) == 1 or not any(
        MIXED in (value.decimal, value.date_order) for value in schema.formats.values()
    )
    # Deciding the formats file by file needs the text.
    raw_files = inference.files if is_resolved else raw_files
    frame = parse_files(raw_files, schema, dataset, is_resolved=is_resolved)
    frame, schema, diagnostics = enricher.add_columns(frame, schema, dataset)
    diagnostics[:0] = inference.diagnostics
    _check_weights(frame, dataset)
    dataset, currency_diagnostics = resolve_currency(frame, schema, dataset)
    diagnostics += currency_diagnostics

    if sample := fdb.detect_sample(dataset.source, frame):
        name = dataset.name.removesuffix(fdb.SAMPLE_SUFFIX) + fdb.SAMPLE_SUFFIX
        dataset, diagnostics = dataset.model_copy(update={"name": name}), [sample, *diagnostics]
    if dataset.reports:
        report_segments = [name for name in dataset.segments if name not in columns]
        reports = read_fraud_reports(dataset, schema, report_segments)
        frame, report_diagnostics = apply_fraud_reports(frame, dataset, schema, reports)
        diagnostics += report_diagnostics
    frame = _filter_before_as_of(frame, dataset)
    diagnostics += _describe_unlabelled_rows(frame, dataset) + _describe_repeated_ids(
        frame, dataset
    )
    if not is_built_in(dataset.source):
        checks = (role_inference.detect_unnamed_roles, role_inference.detect_unnamed_time_of_day)
        diagnostics[:0] = filter(None, (check(frame, schema, dataset) for check in checks))
    return TypedTable(frame, schema, dataset, digest, diagnostics)


def _rename_columns(raw_files: Sequence[pl.DataFrame]) -> list[pl.DataFrame]:
    """Escape reserved names, and drop the columns with neither a name nor a value."""
    names = {
        values.name: column_names.escape_name(values.name)
        for file in raw_files
        for values in file
        if not (values.name.startswith("unnamed_") and values.null_count() == len(values))
    }
    return [
        pl.DataFrame({names[values.name]: values for values in file if values.name in names})
        for file in raw_files
    ]


def _drop_duplicates(
    raw_files: Sequence[pl.DataFrame], dataset: DatasetConfig, time_columns: tuple[str, ...]
) -> list[pl.DataFrame]:
    def is_used(name: str) -> bool:
        has_role = name in (*_list_role_columns(dataset), *time_columns)
        return has_role or not is_unused(name, dataset)

    first_rows = itertools.accumulate(map(len, raw_files), initial=0)
    pairs = zip(raw_files, first_rows, strict=False)
    return [drop_duplicate_columns(file, is_used, first_row) for file, first_row in pairs]


def _resolve_columns(
    dataset: DatasetConfig, columns: list[str]
) -> tuple[DatasetConfig, tuple[str, ...]]:
    """Return the dataset with names as the table spells them, and the time's columns if several."""
    options: dict[str, Any] = {}
    time_columns = find_time_columns(dataset.time, columns) if dataset.time else ()
    for key in COLUMN_OPTIONS:
        if name := getattr(dataset, key):  # `currency = ""` names no column.
            is_time = key == "time"
            options[key] = (
                join_time_columns(time_columns)
                if is_time
                else column_names.require_column(name, columns, key)
            )
    roles = {column: key for key, column in options.items()} | dict.fromkeys(time_columns, "time")
    for key, column in options.items():
        if roles[column] != key:
            raise InputError(
                f"{column_names.quote_text(column)} is both `{key}` and `{roles[column]}`: give it "
                "one role"
            )
    for key in COLUMN_LIST_OPTIONS:
        if (listed := getattr(dataset, key)) is not None:
            options[key] = tuple(
                dict.fromkeys(
                    # With `reports`, a segment that the table lacks is a column of the reports.
                    (column_names.find_column(name, columns) or name)
                    if key == "segments" and dataset.reports
                    else column_names.require_column(name, columns, key)
                    for name in listed
                )
            )
    for column in options["entities"]:
        if roles.get(column, "id") != "id":
            raise InputError(
                f"{column_names.quote_text(column)} is both `{roles[column]}` and in `entities`: "
                "give it one role"
            )
    for key in ("label_delay", *TIMESTAMP_OPTIONS):
        if getattr(dataset, key) is not None and dataset.time is None:
            raise InputError(f"`{key}` needs the time of each row: name its column with `time`")
    return dataset.model_copy(update=options), time_columns if len(time_columns) > 1 else ()


def _list_role_columns(dataset: DatasetConfig) -> list[str]:
    return [*filter(None, (getattr(dataset, key) for key in COLUMN_OPTIONS)), *dataset.entities]


def _check_weights(frame: pl.DataFrame, dataset: DatasetConfig) -> None:
    if dataset.weight:
        problem = "`weight` must be positive: write 1 for a row that was not sampled"
        raise_on_invalid(dataset.weight, frame[WEIGHT].fill_null(0) <= 0, problem)


def _filter_before_as_of(frame: pl.DataFrame, dataset: DatasetConfig) -> pl.DataFrame:
    if dataset.as_of is None:
        return frame
    earlier = frame.filter(pl.col(TIME) < to_epoch_us(dataset.as_of, dataset))
    if earlier.is_empty():
        raise InputError(f"{dataset.name} has no row before {dataset.as_of}: set a later `as_of`")
    return earlier


def _describe_unlabelled_rows(frame: pl.DataFrame, dataset: DatasetConfig) -> list[Diagnostic]:
    if not (dataset.label or dataset.reports):
        return []
    declined_count = int(frame[dataset.declined].sum()) if dataset.declined else 0
    counts = {
        "were declined": declined_count,
        "have no label": frame[LABEL].null_count() - declined_count,
    }
    return [
        Diagnostic(f"{count:,} rows {what}: they feed history, and are not trained or tested on.")
        for what, count in counts.items()
        if count
    ]


def _describe_repeated_ids(frame: pl.DataFrame, dataset: DatasetConfig) -> list[Diagnostic]:
    if dataset.id is None:
        return []
    ids = frame[dataset.id].drop_nulls()
    if not (repeat_count := len(ids) - ids.hash().n_unique()):
        return []
    column = column_names.quote_text(dataset.id)
    text = f"{repeat_count:,} rows repeat an earlier {column}: was a file loaded twice?"
    return [Diagnostic(text, is_warning=True)]
