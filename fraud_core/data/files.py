"""Reading a source's raw rows: whole, file by file, or in batches."""

import itertools
import operator
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import polars as pl

from fraud_core.config.dataset import DatasetConfig
from fraud_core.data.concat import concatenate_raw
from fraud_core.data.describe import load_dataset
from fraud_core.data.sources.base import Source
from fraud_core.data.sources.factory import open_source


def read_raw(
    source: str | Path | DatasetConfig, dataset: DatasetConfig | None = None, **options: Any
) -> pl.DataFrame:
    """Return all rows of a table as its source holds them: untyped, with no column added.

    Args:
        source: A dataset, or anything that `load_dataset` takes: a built-in name, a file,
            directory, glob, URL, database URL or dataset file.
        dataset: Supplies `encoding`, `sheet`, `query` and other options for the location `source`.
        **options: Such options, if there is no `dataset`.

    Returns:
        The rows in source order. Every column of a delimited file is text.

    Raises:
        InputError: The source is missing or invalid.
        TransientError: Its server is unavailable.

    Example:
        >>> read_raw("generated:ato?rows=1000").height
        1000
    """
    if dataset is None or isinstance(source, DatasetConfig):
        dataset = source if isinstance(source, DatasetConfig) else load_dataset(source, **options)
        source = dataset.source
    return concatenate_raw(read_raw_files(source, dataset))


def read_raw_files(source: str | Path, dataset: DatasetConfig) -> list[pl.DataFrame]:
    return read_files(open_source(source, dataset))


def read_files(source: Source) -> list[pl.DataFrame]:
    """Return the rows of each file of a source, in the file's own dtypes."""
    files = itertools.groupby(source.read_chunks(), operator.itemgetter(0))
    return [concatenate_raw([chunk for _, chunk in chunks]) for _, chunks in files]


def read_raw_batches(
    source: str | Path, dataset: DatasetConfig, batch_size: int
) -> Iterator[tuple[int, pl.DataFrame]]:
    """Yield each file's index with up to `batch_size` rows. A header alone gives one batch."""
    files = itertools.groupby(
        open_source(source, dataset).read_chunks(batch_size), operator.itemgetter(0)
    )
    for file_index, chunks in files:
        pending, is_first = None, True
        for _, chunk in chunks:
            pending = chunk if pending is None else concatenate_raw([pending, chunk])
            while len(pending) >= batch_size:
                yield file_index, pending.head(batch_size)
                pending, is_first = pending.slice(batch_size), False
        if pending is not None and (len(pending) or is_first):
            yield file_index, pending
