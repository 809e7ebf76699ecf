"""Choosing the `Source` for a location, and operations on all sources of a dataset."""

import os
from pathlib import Path

from fraud_core.config.dataset import DatasetConfig
from fraud_core.config.enrichment import LookupConfig
from fraud_core.config.locations import is_sql_url
from fraud_core.data.sources import fdb, generated
from fraud_core.data.sources.base import Source, SourceKind, combine_digests
from fraud_core.data.sources.file_source import FileSource
from fraud_core.data.sources.sql import SqlSource
from fraud_core.errors import InputError


def is_built_in(location: str) -> bool:
    """Return whether `location` names a generated or FDB dataset instead of a path or URL."""
    return location.startswith((generated.PREFIX, fdb.PREFIX))


def open_source(location: str | Path, dataset: DatasetConfig, query: str | None = None) -> Source:
    """Return the source at `location`, without any I/O. `dataset` gives the file options.

    For a database, `query` defaults to that of `dataset`.
    """
    location = os.fspath(location)
    if location.startswith(generated.PREFIX):
        return generated.GeneratedSource(location, dataset)
    if location.startswith(fdb.PREFIX):
        return fdb.FdbSource(location)
    if not is_sql_url(location):
        return FileSource(location, dataset)
    if not (query := query or dataset.query):
        raise InputError("The source is a database, and the dataset has no `query`: name a file")
    return SqlSource(location, query, dataset)


def open_report_source(dataset: DatasetConfig) -> Source:
    assert dataset.reports
    return open_source(dataset.reports, dataset, dataset.report_query)


def open_lookup_source(lookup: LookupConfig, dataset: DatasetConfig) -> Source:
    # The layout options describe the transactions' files.
    layout = {"sheet": lookup.sheet, "skip_rows": None, "skip_footer": None}
    return open_source(lookup.source, dataset.model_copy(update=layout), lookup.query)


def list_sources(dataset: DatasetConfig) -> list[Source]:
    """Return every table that `dataset` reads, the transactions first."""
    reports = [open_report_source(dataset)] if dataset.reports else []
    lookups = [open_lookup_source(lookup, dataset) for lookup in dataset.lookups]
    return [open_source(dataset.source, dataset), *reports, *lookups]


def get_source_kind(dataset: DatasetConfig) -> SourceKind:
    """Return the kind of the transactions' source."""
    return open_source(dataset.source, dataset).kind


def fetch_sources(dataset: DatasetConfig, *, generate: bool = True) -> None:
    """Download every table of `dataset`, and with `generate`, simulate the generated ones."""
    for source in list_sources(dataset):
        if generate or source.kind != SourceKind.GENERATED:
            source.fetch()


def compute_source_digest(dataset: DatasetConfig) -> str:
    """Return a sha256 of the content of every table of `dataset`. Call `fetch_sources` first."""
    return combine_digests(source.compute_digest() for source in list_sources(dataset))
