"""The rows of a file to score, kept on disk in batches so that they need not fit in memory."""

from collections.abc import Iterator
from pathlib import Path

import polars as pl

from fraud_core.data.concat import CommonLayout
from fraud_core.data.files import read_raw_batches
from fraud_core.data.format_resolution import (
    FormatEvidence,
    collect_evidence,
    merge_evidence,
    resolve_file_formats,
    try_saved_formats,
)
from fraud_core.data.schema import MissingColumnsError, parse_rows
from fraud_core.errors import InputError
from fraud_core.score.scorer import Scorer
from fraud_core.utils.progress import ProgressCallback

VALUES_PER_BATCH = 2_000_000
_MIN_ASSUMED_COLUMNS = 40  # A file may have more columns than the model reads.


class Spool:
    """A source's rows, both raw and typed.

    Every row is typed before the first is scored, so an invalid cell ends the run early.
    """

    def __init__(
        self, scorer: Scorer, source: str | Path, directory: Path, progress: ProgressCallback
    ) -> None:
        self._parser = parser = scorer.parser
        self._lookups = parser.lookups.get_indexes()  # One version for the whole file.
        self.directory = directory
        self.row_count = 0
        self.batch_sizes: list[int] = []
        self._layout = CommonLayout()  # Files may differ in columns and dtypes.
        file_indices, is_typed = [], True
        batch_size = VALUES_PER_BATCH // max(_MIN_ASSUMED_COLUMNS, len(parser.schema.column_types))
        batches = read_raw_batches(source, parser.get_file_dataset(source), batch_size)
        for index, (file_index, raw) in enumerate(batches):
            raw.write_ipc(self._get_path("raw", index), compression="lz4")
            schema = parser.schema
            scorer.complete_legacy_schema(raw)
            is_typed &= index == 0 or parser.schema is schema
            is_typed = is_typed and self._try_saved_formats(raw, index)
            file_indices.append(file_index)
            self._layout.add(raw)
            self.batch_sizes.append(len(raw))
            self.row_count += len(raw)
            progress(0, f"read {self.row_count:,} rows")
        if not is_typed:
            self._parse_by_file(file_indices)

    def iterate_raw(self) -> Iterator[pl.DataFrame]:
        for index in range(len(self.batch_sizes)):
            yield self._layout.convert(self.read_batch("raw", index))

    def scan_typed(self) -> pl.LazyFrame:
        paths = [self._get_path("typed", index) for index in range(len(self.batch_sizes))]
        return pl.scan_ipc(paths, glob=False)

    def read_batch(self, kind: str, index: int) -> pl.DataFrame:
        """Return a batch. `kind` is "raw" or "typed"."""
        return pl.read_ipc(self._get_path(kind, index).read_bytes())

    def _try_saved_formats(self, raw: pl.DataFrame, index: int) -> bool:
        parser = self._parser
        try:
            typed = try_saved_formats(
                raw, parser.schema, parser.dataset, self.row_count, lookups=self._lookups
            )
        except MissingColumnsError as error:
            raise InputError(f"{error}, or set `skip_rows` if the header was not found") from None
        if typed is not None:
            self._write_typed(typed, index)
        return typed is not None

    def _parse_by_file(self, file_indices: list[int]) -> None:
        """Decide each file's formats from all of its batches, and then type the batches."""
        schema, dataset = self._parser.schema, self._parser.dataset
        evidence: dict[int, FormatEvidence] = {}
        for index, file_index in enumerate(file_indices):
            found = collect_evidence(self.read_batch("raw", index), schema, dataset)
            evidence[file_index] = merge_evidence([evidence.get(file_index, {}), found])
        schemas = resolve_file_formats(
            schema, dataset, [*evidence.values()], self._parser.option_scope
        )
        schemas_by_file = dict(zip(evidence, schemas, strict=True))
        first_row = 0
        for index, file_index in enumerate(file_indices):
            raw = self.read_batch("raw", index)
            typed = parse_rows(raw, schemas_by_file[file_index], dataset, first_row, self._lookups)
            self._write_typed(typed, index)
            first_row += len(raw)

    def _write_typed(self, typed: pl.DataFrame, index: int) -> None:
        typed.write_ipc(self._get_path("typed", index))

    def _get_path(self, kind: str, index: int) -> Path:
        return self.directory / f"{kind}-{index}"
