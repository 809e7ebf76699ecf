"""Directories that are complete or absent, named by URL and checked against a sha256 manifest.

A local store keeps an entry in KEY/, and creates it by a rename under a lock. A remote store has
neither, so each upload gets its own KEY/UPLOAD_ID/, and KEY/current names the latest complete one.
"""

import contextlib
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

import fsspec
from filelock import FileLock
from fsspec.implementations.local import LocalFileSystem
from pydantic import BaseModel, Field

from fraud_core.errors import ChecksumError, TransientError, classify_remote_error
from fraud_core.settings import get_settings
from fraud_core.utils.atomic import create_directory_atomically
from fraud_core.utils.manifest import (
    MANIFEST_FILE,
    compute_sha256,
    list_artifact_files,
    verify_manifest,
    write_manifest,
)
from fraud_core.utils.permissions import PRIVATE_MODE, create_private_directory, is_world_accessible
from fraud_core.utils.redaction import redact_url

_POINTER = "current"
# The end of an entry's URL: KIND/HASH, and in a remote store /UPLOAD_ID.
_ENTRY_PATH = re.compile(r"(?<=/)[a-z]+/[\da-f]{32}(?:/[\da-f]{32})?(?=$|\?)")


class RelativeRef(BaseModel, frozen=True):
    """A reference from one entry to another of the same store. It holds no host or credentials."""

    path: str
    sha256: str


class ArtifactRef(BaseModel, frozen=True):
    """The URL of a complete directory, and the sha256 of its manifest."""

    url: str = Field(repr=False)  # It may contain the store's credentials.
    sha256: str

    def fetch(self) -> Path:
        """Return the verified local directory. A remote one is downloaded once."""
        if not (directory := _get_local_path(self.url)):
            directory = get_settings().cache_directory / "fetched" / self.sha256
            _build_once(directory, self._download)
        if verify_manifest(directory) != self.sha256:
            raise ChecksumError(f"{directory} differs from what was stored: delete it and rerun")
        return directory

    def to_relative(self) -> RelativeRef:
        return RelativeRef(path=_ENTRY_PATH.findall(self.url)[-1], sha256=self.sha256)

    def resolve(self, other: RelativeRef) -> "ArtifactRef":
        """Return the absolute form of `other`, an entry of the same store as this one."""
        root, _, query = self.url.rpartition(self.to_relative().path)
        return ArtifactRef(url=f"{root}{other.path}{query}", sha256=other.sha256)

    def _download(self, destination: Path) -> None:
        with _open_remote(self.url) as (filesystem, path):
            filesystem.get(f"{path}/", f"{destination}/", recursive=True)


class Store:
    """The cache of prepared tables and trained models, in a directory or at an fsspec URL.

    Args:
        url: The location. By default FRAUDFLOW_STORE, or else cache/store in FRAUDFLOW_HOME.

    Example:
        >>> store = Store("memory://example")
        >>> ref = store.get_or_create("notes/1", lambda path: (path / "a.txt").write_text("text"))
        >>> store.find("notes/1") == ref, (ref.fetch() / "a.txt").read_text()
        (True, 'text')
    """

    def __init__(self, url: str | Path | None = None) -> None:
        settings = get_settings()
        self.url = str(url or settings.store_url or settings.cache_directory / "store")
        self._local_root = _get_local_path(self.url)

    def find(self, key: str) -> ArtifactRef | None:
        """Return the directory stored under `key`, or None if it is absent or damaged."""
        try:
            ref = self._read_ref(key)
            directory = ref.fetch()
        except (FileNotFoundError, ChecksumError):
            return None
        with contextlib.suppress(OSError):  # The store may be read-only.
            os.utime(directory)  # Pruning reads this as the time of last use.
        return ref

    def get_or_create(self, key: str, write: Callable[[Path], object]) -> ArtifactRef:
        """Return the entry of `key`, calling `write(empty_directory)` only if there is none."""

        def write_with_manifest(directory: Path) -> None:
            write(directory)
            write_manifest(directory)

        if ref := self.find(key):
            return ref
        if root := self._local_root:
            create_private_directory(root)
            mode = PRIVATE_MODE if is_world_accessible(root) else 0o777
            _build_once(root / key, write_with_manifest, mode)
        else:
            with tempfile.TemporaryDirectory() as temporary_directory:
                write_with_manifest(Path(temporary_directory))
                # Another worker may have finished first.
                return self.find(key) or self._upload(Path(temporary_directory), key)
        if ref := self.find(key):
            return ref
        raise ChecksumError(f"The store's copy of {key} is incomplete: check the store's disk")

    def delete(self, key: str) -> None:
        """Delete the entry of `key` from a local store, if it exists."""
        assert self._local_root is not None
        shutil.rmtree(self._local_root / key, ignore_errors=True)
        (self._local_root / key).with_suffix(".lock").unlink(missing_ok=True)

    def _read_ref(self, key: str) -> ArtifactRef:
        if self._local_root:
            manifest = (self._local_root / key / MANIFEST_FILE).read_bytes()
            return ArtifactRef(
                url=f"file://{self._local_root / key}", sha256=compute_sha256(manifest)
            )
        with _open_remote(self._join_url(key)) as (filesystem, path):
            pointer = filesystem.cat_file(f"{path}/{_POINTER}").decode(errors="replace")
        if not (match := re.fullmatch(r"([\da-f]{32}) ([\da-f]{64})", pointer)):
            raise ChecksumError(f"{key}/{_POINTER} is incomplete")
        return ArtifactRef(url=self._join_url(f"{key}/{match[1]}"), sha256=match[2])

    def _upload(self, directory: Path, key: str) -> ArtifactRef:
        upload_id = uuid.uuid4().hex
        ref = ArtifactRef(
            url=self._join_url(f"{key}/{upload_id}"), sha256=verify_manifest(directory)
        )
        with _open_remote(ref.url) as (filesystem, path):
            for name in [*list_artifact_files(directory), MANIFEST_FILE]:
                filesystem.put_file(str(directory / name), f"{path}/{name}")
        ref.fetch()  # Verify the upload before other workers can find it.
        with _open_remote(self._join_url(key)) as (filesystem, path):
            filesystem.pipe_file(f"{path}/{_POINTER}", f"{upload_id} {ref.sha256}".encode())
        return ref

    def _join_url(self, relative_path: str) -> str:
        # Not `unstrip_protocol`, which drops the host, port and user of ftp:// and sftp://.
        base, separator, query = self.url.partition("?")
        return f"{base.removesuffix('/')}/{relative_path}{separator}{query}"


def _build_once(directory: Path, write: Callable[[Path], object], mode: int = 0o777) -> None:
    """Create `directory` with `write`, unless it is complete by the time the lock is held."""
    directory.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(directory.with_suffix(".lock")):
        try:
            verify_manifest(directory)
        except ChecksumError:
            shutil.rmtree(directory, ignore_errors=True)
            with create_directory_atomically(directory, mode) as temporary_directory:
                write(temporary_directory)


def _get_local_path(url: str) -> Path | None:
    """Return the absolute path that `url` names, or None if it is remote. It does not connect."""
    if fsspec.core.split_protocol(url)[0] in (None, *LocalFileSystem.protocol):
        return Path(fsspec.url_to_fs(url)[1])
    return None


@contextlib.contextmanager
def _open_remote(url: str) -> Iterator[tuple[fsspec.AbstractFileSystem, str]]:
    """Yield the filesystem and path of `url`. Failures become OSError, without the URL's secrets.

    Each operation opens a new connection, because an FTP connection times out while a model trains.
    """
    try:
        filesystem, path = fsspec.url_to_fs(url)
        filesystem.invalidate_cache()
        yield filesystem, path
    except Exception as error:  # The back ends' errors share no base class.
        cause, redacted_url = type(error).__name__, redact_url(url)
        if redacted_url == url:  # Otherwise the message may quote a part of the password.
            cause += f": {error}".splitlines()[0]
        error_type: type[OSError] = OSError
        if isinstance(error, FileNotFoundError):
            error_type = FileNotFoundError
        elif classify_remote_error(error) is TransientError:
            error_type = TransientError
        raise error_type(
            f"Cannot access {redacted_url} ({cause}): check the store's URL and credentials"
        ) from None
