"""Labels from a separate table of fraud reports, such as chargebacks."""

from collections.abc import Iterable, Sequence
from datetime import time

import polars as pl

from fraud_core.config.dataset import DatasetConfig
from fraud_core.data import column_names
from fraud_core.data.column_format import ColumnFormat
from fraud_core.data.column_inference import has_time_name
from fraud_core.data.column_types import KNOWN_AT, LABEL, REPORT_COLUMN_PREFIX, TIME
from fraud_core.data.concat import concatenate_raw
from fraud_core.data.duplicates import drop_duplicate_columns, find_duplicate_columns
from fraud_core.data.files import read_files
from fraud_core.data.parsing.time_columns import (
    find_time_columns,
    infer_time_of_day_width,
    parse_time_columns,
)
from fraud_core.data.parsing.times import infer_time_format, parse_times, to_epoch_us
from fraud_core.data.parsing.values import cast_to_text, raise_on_invalid
from fraud_core.data.schema import Schema, mask_declined_labels, normalize_identifiers
from fraud_core.data.sources.factory import open_report_source
from fraud_core.diagnostics import Diagnostic
from fraud_core.errors import InputError

_MAX_UNMATCHED_FRACTION = 0.5
_UNMATCHED_WARNING_FRACTION = 0.1


class UnmatchedReportsDiagnostic(Diagnostic):
    """Most reports of the table's period match no row.

    Training refuses such a table. Scoring accepts it, since a history may hold only some accounts.
    """


def require_matched_reports(diagnostics: Iterable[Diagnostic]) -> None:
    """Raise InputError if the diagnostics of a table include an `UnmatchedReportsDiagnostic`."""
    for diagnostic in diagnostics:
        if isinstance(diagnostic, UnmatchedReportsDiagnostic):
            raise InputError(diagnostic.text.removesuffix("."))


def read_fraud_reports(
    dataset: DatasetConfig, schema: Schema, segments: Sequence[str] = ()
) -> pl.DataFrame:
    """Return one row per reported id: `id` (normalized text) and its first `time` (Int64, us).

    That first report's values of `segments` follow, under names with REPORT_COLUMN_PREFIX.
    """
    if not (dataset.reports and dataset.id and dataset.time and dataset.label_delay):
        raise InputError("`reports` needs the keys `id`, `time` and `label_delay`: set all three")
    try:
        return _read_first_reports(dataset.id, dataset, schema, segments)
    except InputError as error:
        raise InputError(f"In `reports`: {error}") from None


def label_reported_rows(
    frame: pl.DataFrame, reports: pl.DataFrame, dataset: DatasetConfig
) -> pl.DataFrame:
    """Mark typed rows as fraud from their first report on. Reports after `as_of` do not exist yet.

    A row with no report keeps its label; in a table with no label column it is legitimate.
    """
    reported = _build_report_time(reports, dataset)
    is_known = reported.is_not_null()
    if dataset.as_of is not None:
        is_known &= reported <= to_epoch_us(dataset.as_of, dataset)
    unreported = pl.col(LABEL) if dataset.label else pl.lit(0)
    label = pl.when(is_known).then(1).when(reported.is_not_null()).then(0).otherwise(unreported)
    known_at = pl.when(is_known).then(pl.max_horizontal(reported, TIME)).otherwise(KNOWN_AT)
    frame = frame.with_columns(label.cast(pl.Int8).alias(LABEL), known_at.alias(KNOWN_AT))
    if dataset.declined:
        frame = frame.with_columns(mask_declined_labels(frame[LABEL], frame[dataset.declined]))
    return frame


def apply_fraud_reports(
    frame: pl.DataFrame, dataset: DatasetConfig, schema: Schema, reports: pl.DataFrame | None = None
) -> tuple[pl.DataFrame, list[Diagnostic]]:
    """Label `frame` by `reports`, which are read if None. Raises InputError if no id matches."""
    reports = read_fraud_reports(dataset, schema) if reports is None else reports
    assert dataset.id
    is_matched = reports["id"].is_in(frame[dataset.id].implode())
    if len(reports) and not is_matched.any():
        raise InputError(
            f"None of the {len(reports):,} reports has an id that is in "
            f"{column_names.quote_text(dataset.id)}: set `id` to a column that both tables write "
            "the same way"
        )
    frame = label_reported_rows(frame, reports, dataset)
    for name in reports.columns[2:]:
        values = pl.col(dataset.id).replace_strict(
            reports["id"], reports[name], default=None, return_dtype=pl.String
        )
        frame = frame.with_columns(pl.when(pl.col(LABEL) == 1).then(values).alias(name))
    if is_matched.all():
        return frame, []
    median_lag = frame.select((_build_report_time(reports, dataset) - pl.col(TIME)).median()).item()
    estimated_times = reports["time"] - median_lag
    return frame, [_describe_unmatched(frame[TIME], estimated_times, is_matched, dataset.id)]


def _build_report_time(reports: pl.DataFrame, dataset: DatasetConfig) -> pl.Expr:
    assert dataset.id
    return pl.col(dataset.id).replace_strict(
        reports["id"], reports["time"], default=None, return_dtype=pl.Int64
    )


def _describe_unmatched(
    row_times: pl.Series, estimated_times: pl.Series, is_matched: pl.Series, id_name: str
) -> Diagnostic:
    """Return a diagnostic on the unmatched reports, based on those of the table's period.

    `estimated_times` estimates when each report's transaction took place. Reports on earlier or
    later transactions are harmless: an export of chargebacks may span more than the table.
    """
    start, end = (row_times.quantile(level) for level in (0.01, 0.99))  # Ignores mistyped years.
    is_missing = ~is_matched.filter(estimated_times.is_between(start, end))
    if is_missing.sum() > _MAX_UNMATCHED_FRACTION * len(is_missing):
        return UnmatchedReportsDiagnostic(
            f"{is_missing.sum():,} of the {len(is_missing):,} reports from the table's period have "
            f"an id that is not in {column_names.quote_text(id_name)}, so their frauds would count "
            "as legitimate: set `id` to a column that both tables write the same way, or remove "
            "other tables' transactions from `reports`.",
            is_warning=True,
        )
    return Diagnostic(
        f"{(~is_matched).sum():,} of the {len(is_matched):,} reports name no row of the table, "
        "and are not used.",
        is_warning=is_missing.sum() > _UNMATCHED_WARNING_FRACTION * len(is_missing),
    )


def _read_first_reports(
    id_name: str, dataset: DatasetConfig, schema: Schema, segments: Sequence[str]
) -> pl.DataFrame:
    raw = concatenate_raw(read_files(open_report_source(dataset)))
    duplicates = find_duplicate_columns(raw.columns)
    columns = [name for name in raw.columns if name not in duplicates]
    id_column = column_names.require_column(id_name, columns, "id")
    if dataset.report_time:
        time_columns = find_time_columns(dataset.report_time, columns, "report_time")
    else:
        time_columns = (_find_time_column({n: raw[n].dtype for n in columns if n != id_column}),)
    segment_columns = {}
    for name in segments:
        if (column := column_names.find_column(name, columns)) is None:
            raise InputError(
                f"`segments` names {column_names.quote_text(name)}, which is a column of neither "
                f"the table nor the reports: the reports have {column_names.format_list(columns)}"
            )
        segment_columns[name] = column
    used = (id_column, *time_columns, *segment_columns.values())
    raw = drop_duplicate_columns(raw, lambda name: name in used)
    times = parse_report_times([raw[name] for name in time_columns], dataset, schema)
    raise_on_invalid(time_columns[0], times.is_null(), "`report_time` is missing: fill it in")
    ids = normalize_identifiers(raw[id_column], schema, id_name)
    reports = pl.DataFrame({"id": ids, "time": times.to_physical()})
    for name, column in segment_columns.items():
        values = cast_to_text(raw[column]).str.strip_chars().replace("", None)
        reports = reports.with_columns(values.alias(REPORT_COLUMN_PREFIX + name))
    reports = reports.drop_nulls("id").sort(reports.columns[1:], nulls_last=True)
    return reports.unique("id", keep="first")


def parse_report_times(parts: list[pl.Series], dataset: DatasetConfig, schema: Schema) -> pl.Series:
    """`parts` is one column, or a date, a time of day and optionally a time zone."""
    event_format = schema.get_format(dataset.time or "")
    column_format = infer_time_format(parts[0], dataset, schema.date_order)
    if len(parts) > 1:
        column_format = column_format.replace(width=infer_time_of_day_width(parts[1]))
        report_dataset = dataset.model_copy(update={"time": dataset.report_time})
        return parse_time_columns(parts, column_format, report_dataset)
    column_format = column_format.replace(is_serial_date=event_format.is_serial_date)
    times = parse_times(parts[0], column_format, dataset, is_event_time=True)
    # A report with no time of day may have come at any hour, so no row of that day may use it.
    is_date = _is_date_only(parts[0], times, dataset, event_format)
    return times.dt.offset_by("1d") if is_date else times


def _find_time_column(columns: dict[str, pl.DataType]) -> str:
    for candidates in (
        list(columns),
        [name for name in columns if has_time_name(name)],
        [name for name in columns if "report" in name.casefold() and has_time_name(name)],
        [name for name, dtype in columns.items() if dtype in (pl.Date, pl.Datetime)],
    ):
        if len(candidates) == 1:
            return candidates[0]
    raise InputError("The column with the report time is ambiguous: name it with `report_time`")


def _is_date_only(
    values: pl.Series, times: pl.Series, dataset: DatasetConfig, event_format: ColumnFormat
) -> bool:
    """Return whether `values`, parsed to `times`, are dates with no time of day."""
    is_text = values.dtype == pl.String
    if is_text and values.str.contains(":").any():
        return False
    is_written = is_text and not values.str.contains(r"^\s*-?[0-9]*[.,]?[0-9]+\s*$").any()
    is_counter = dataset.time_unit and not event_format.is_serial_date
    if event_format.is_legacy or is_counter:
        return is_written or values.dtype == pl.Date
    # A workbook's date, a serial date and 20260131 all parse to midnight.
    return (times.dt.convert_time_zone(dataset.time_zone).dt.time() == time.min).all()
