"""An early check for the most common mistakes, which reads only the first rows of a file."""

from pathlib import Path

from fraud_core.config.columns import COLUMN_LIST_OPTIONS
from fraud_core.config.dataset import COLUMN_OPTIONS, DatasetConfig
from fraud_core.data.column_names import escape_name, find_column
from fraud_core.data.parsing.time_columns import find_time_columns
from fraud_core.data.sources.discovery import list_files
from fraud_core.data.sources.factory import open_source
from fraud_core.data.sources.file_source import FileSource
from fraud_core.data.sources.readers import EXCEL_SUFFIXES
from fraud_core.data.table import read_table
from fraud_core.errors import InputError

_CHUNK_ROW_COUNT = 1000


def validate_local_header(dataset: DatasetConfig) -> None:
    """Raise `InputError` if a local source is missing or empty, or lacks a named column.

    The error is always the one that `read_table` raises, which runs only if the header fails.
    """
    source = open_source(dataset.source, dataset)
    if not isinstance(source, FileSource) or "://" in dataset.source:
        return
    first_file = list_files(dataset.source, dataset)[0]
    # With these options a named column may be absent from the file. A workbook is parsed whole.
    has_added_columns = any(value for key, value in dataset if key in ("derived", "lookups"))
    if has_added_columns or Path(first_file.name).suffix.lower() in EXCEL_SUFFIXES:
        return
    try:
        _, chunk = next(source.read_chunks(_CHUNK_ROW_COUNT))
        is_valid = _has_named_columns(dataset, list(map(escape_name, chunk.columns)))
    except InputError:
        is_valid = False
    if not is_valid:
        read_table(dataset)


def _has_named_columns(dataset: DatasetConfig, columns: list[str]) -> bool:
    if dataset.time:
        find_time_columns(dataset.time, columns)  # It raises InputError.
    names = [getattr(dataset, key) for key in COLUMN_OPTIONS if key != "time"]
    names += [name for key in COLUMN_LIST_OPTIONS for name in getattr(dataset, key) or ()]
    has_labels = bool(dataset.label or dataset.reports)
    return has_labels and all(find_column(name, columns) for name in names if name)
