"""A `TypedTable` as files in a store's directory."""

from collections.abc import Collection
from pathlib import Path
from typing import Self

import polars as pl
from pydantic import BaseModel

from fraud_core.config.dataset import DatasetConfig
from fraud_core.data.schema import Schema
from fraud_core.data.table import TypedTable
from fraud_core.diagnostics import Diagnostic

ROWS_FILE, _METADATA_FILE = "table.parquet", "table.json"


class TableMetadata(BaseModel):
    """The fields of a `TypedTable` other than its rows."""

    dataset: DatasetConfig
    table_schema: Schema
    digest: str
    diagnostics: list[Diagnostic]

    @classmethod
    def from_table(cls, table: TypedTable) -> Self:
        return cls(
            dataset=table.dataset,
            table_schema=table.schema,
            digest=table.digest,
            diagnostics=table.diagnostics,
        )

    @classmethod
    def load(cls, directory: Path) -> Self:
        return cls.model_validate_json((directory / _METADATA_FILE).read_bytes())


def save_table(table: TypedTable, directory: Path) -> None:
    metadata = TableMetadata.from_table(table).model_dump_json()
    (directory / _METADATA_FILE).write_text(metadata, encoding="utf-8")
    write_rows(table.frame, directory)


def open_table(directory: Path) -> TypedTable:
    metadata = TableMetadata.load(directory)
    frame = read_rows(directory)
    return TypedTable(
        frame, metadata.table_schema, metadata.dataset, metadata.digest, metadata.diagnostics
    )


def write_rows(frame: pl.DataFrame, directory: Path) -> None:
    frame.write_parquet(directory / ROWS_FILE, compression="lz4", statistics=False)


def read_rows(directory: Path, columns: Collection[str | None] | None = None) -> pl.DataFrame:
    """Return the stored rows. Of `columns`, those that the table lacks are omitted."""
    table = pl.scan_parquet(directory / ROWS_FILE, glob=False)
    if columns is not None:
        # By index, since Polars would read a name such as "^a.*$" as a pattern.
        names = table.collect_schema()
        table = table.select(pl.nth([index for index, name in enumerate(names) if name in columns]))
    # One column at a time: `DataFrame.rechunk` would hold two copies of the table.
    pending = table.collect().get_columns()[::-1]
    return pl.DataFrame([pending.pop().rechunk() for _ in range(len(pending))])
