"""A file, directory, glob or URL as a `Source`."""

from collections.abc import Iterator
from dataclasses import dataclass

import polars as pl

from fraud_core.config.dataset import DatasetConfig
from fraud_core.data import column_names
from fraud_core.data.sources import remote
from fraud_core.data.sources.base import SourceKind, combine_digests
from fraud_core.data.sources.discovery import (
    compute_file_digest,
    get_file_fingerprint,
    get_partition_columns,
    list_files,
)
from fraud_core.data.sources.location import SourceFile
from fraud_core.data.sources.readers import read_file, translate_read_errors
from fraud_core.errors import InputError


@dataclass
class FileSource:
    location: str
    dataset: DatasetConfig
    kind = SourceKind.FILES

    def fetch(self) -> None:
        for file in list_files(self.location, self.dataset):
            # `compute_digest` downloads a file again if its server reports no version.
            if not file.is_local and remote.get_file_version(file.filesystem, file.path):
                with translate_read_errors(file):
                    remote.download_file(file.filesystem, file.path, file.name, is_last_use=False)

    def get_fingerprint(self) -> str:
        files = list_files(self.location, self.dataset)
        return "\n".join(f"{file.path} {get_file_fingerprint(file)}" for file in files)

    def compute_digest(self) -> str:
        return combine_digests(
            f"{compute_file_digest(file)}{get_partition_columns(file, self.location)}"
            for file in list_files(self.location, self.dataset)
        )

    def read_chunks(self, chunk_size: int | None = None) -> Iterator[tuple[int, pl.DataFrame]]:
        """Column names are spelled as in the first file that has them."""
        files = list_files(self.location, self.dataset)
        known: list[str] = []
        for file_index, file in enumerate(files):
            partitions = get_partition_columns(file, self.location)
            columns = None
            for chunk in read_file(file, self.dataset, chunk_size):
                added = {k: pl.lit(v) for k, v in partitions.items() if k not in chunk.columns}
                chunk = chunk.with_columns(**added) if added else chunk
                if columns is None:
                    columns = _match_columns(chunk.columns, known, file, self.dataset)
                    known += [name for name in columns if name not in known]
                chunk.columns = columns
                yield file_index, chunk
        if not known:
            raise InputError(f"{files[0].name} is empty: export the table again, with its header")


def _match_columns(
    columns: list[str], known: list[str], file: SourceFile, dataset: DatasetConfig
) -> list[str]:
    """Return a file's column names as earlier files spell them. Refuse a file of another table."""
    if not known or columns == known:
        return columns
    free = [name for name in known if name not in columns]
    matched = [
        name if name in known else column_names.find_column(name, free) or name for name in columns
    ]
    shared = [name for name in matched if name in known]
    if 3 * len(shared) >= 2 * max(len(known), len(columns)):
        return matched
    # Any number of other columns may come and go, if those with a role are there.
    roles = filter(None, (dataset.id, dataset.time, dataset.amount, dataset.account))
    in_known = [name for name in roles if column_names.find_column(name, known)]
    if all(column_names.find_column(name, shared) for name in in_known) and (
        len(in_known) >= 3 or (len(shared) >= 3 and 2 * len(shared) > min(len(known), len(columns)))
    ):
        return matched
    raise InputError(
        f"{file.name} has other columns than the files before it: "
        "move it away, or pick the table's files with a glob"
    )
