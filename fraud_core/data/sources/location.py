"""`SourceFile`: a local or remote file, opened with decompression."""

import io
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import IO

import fsspec

from fraud_core.data.sources import remote
from fraud_core.errors import InputError
from fraud_core.utils.redaction import REDACTED, redact_url

_COMPRESSED_SUFFIXES = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zip")
_COMPRESSION_MAGIC = {
    "gzip": rb"\x1f\x8b",
    "bz2": rb"BZh[1-9](?:1AY&SY|\x17rE8P)",
    "xz": rb"\xfd7zXZ",
    "zstd": rb"\x28\xb5\x2f\xfd",
}
# What Spark, Hadoop, macOS and Excel write beside a table. Other names with "_" may hold rows.
_BOOKKEEPING = re.compile(
    r"\.|~\$|__MACOSX$|__pycache__$|_SUCCESS|_(?:started|committed)_"
    r"|_(?:temporary|(?:common_|spark_)?metadata|symlink_format_manifest)$|.*_\$folder\$$"
)


@dataclass(frozen=True)
class SourceFile:
    """A file on this machine or behind a URL."""

    filesystem: fsspec.AbstractFileSystem
    path: str
    is_source: bool = True  # False for rows to score and for `reports`: see `LayoutOptions`.

    @property
    def name(self) -> str:
        """The name alone: the rest of a URL may hold a secret."""
        if self.is_local:
            return PurePosixPath(self.path).name
        url = redact_url(self.path if "://" in self.path else f"file://{self.path}")
        return PurePosixPath(re.sub(f"[?#]{REDACTED}$", "", url)).name

    @property
    def is_local(self) -> bool:
        return "file" in self.filesystem.protocol

    @property
    def suffix(self) -> str:
        """The suffix that gives the format, such as .csv for a.CSV.gz."""
        name = PurePosixPath(self.name.lower())
        return (
            PurePosixPath(name.stem).suffix if name.suffix in _COMPRESSED_SUFFIXES else name.suffix
        )

    @property
    def compression(self) -> str | None:
        """A local file's compression. Warehouses omit its suffix, and HTTP may have undone it."""
        if self.name.lower().endswith(".zip"):
            return "zip"
        head = self.filesystem.cat_file(self.path, 0, 16)
        return next((k for k, magic in _COMPRESSION_MAGIC.items() if re.match(magic, head)), None)

    @contextmanager
    def ensure_local(self, is_last_use: bool = True) -> Iterator["SourceFile"]:
        """Yield the file, or a temporary copy of a remote one: not every server can seek."""
        if self.is_local:
            yield self
            return
        copy = remote.download_file(self.filesystem, self.path, self.name, is_last_use)
        yield replace(self, filesystem=fsspec.filesystem("file"), path=str(copy.path))

    def open(self) -> IO[bytes]:
        """Open a local file's bytes, decompressed."""
        if (compression := self.compression) == "zstd":
            import pyarrow

            return io.BufferedReader(pyarrow.input_stream(self.path, compression))
        if compression != "zip":
            return self.filesystem.open(self.path, "rb", compression=compression)
        with zipfile.ZipFile(self.path) as archive:
            members = [m for m in archive.namelist() if not (m.endswith("/") or is_hidden(m))]
            if len(members) != 1:
                raise InputError(
                    f"{self.name} holds {len(members)} files: extract it to a directory"
                )
            if archive.getinfo(members[0]).flag_bits & 1:
                raise InputError(f"{self.name} is encrypted: extract it with its password")
            return archive.open(members[0])

    def open_text(self, encoding: str) -> IO[str]:
        """Open a local file's text, with its own line ends."""
        return io.TextIOWrapper(self.open(), encoding, newline="")


def is_hidden(relative_path: str) -> bool:
    """Such as .DS_Store, Spark's _temporary and the ~$ file of a workbook that is open."""
    return any(_BOOKKEEPING.match(part) for part in relative_path.split("/") if part != ".")
