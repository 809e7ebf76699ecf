"""The protocol that every source of rows implements."""

import hashlib
from collections.abc import Iterable, Iterator
from enum import StrEnum
from typing import Protocol

import polars as pl


class SourceKind(StrEnum):
    FILES = "files"
    SQL = "sql"
    FDB = "fdb"
    GENERATED = "generated"


class Source(Protocol):
    """The location of one table. Creating one performs no I/O.

    Methods raise `TransientError` where a retry can help, and `InputError` otherwise.
    """

    kind: SourceKind

    def fetch(self) -> None:
        """Generate or download the rows, so that the next read in this process is local."""

    def get_fingerprint(self) -> str:
        """Return a value that changes when the rows do, from metadata where there is any."""

    def compute_digest(self) -> str:
        """Return a sha256 of the content, without parsing or generating it. Call `fetch` first."""

    def read_chunks(self, chunk_size: int | None = None) -> Iterator[tuple[int, pl.DataFrame]]:
        """Yield each file's index with chunks of its raw rows.

        With `chunk_size`, a hint in rows, memory use does not grow with a file or a query result.
        """


def combine_digests(parts: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()
