"""Remote files: the HTTP client's settings, change detection, and reusable local copies."""

import shutil
import string
import tempfile
import threading
import time
import weakref
from pathlib import Path
from typing import Any
from urllib.parse import quote

import fsspec

from fraud_core.errors import classify_remote_error

CONNECT_TIMEOUT_SECONDS = 30
READ_TIMEOUT_SECONDS = 300  # Without a byte from the server. A download has no total limit.
_COPY_LIFETIME_SECONDS = 600
# The keys under which fsspec's file systems report a version or a modification time.
_VERSION_KEYS = (
    *("etag", "content-md5", "digest", "generation", "md5hash"),
    *("mtime", "created", "last-modified", "lastmodified", "last_modified", "updated", "modify"),
)


class LocalCopy:
    """A downloaded file in a private directory, which is deleted with the last reference."""

    def __init__(self, name: str, version: str | None) -> None:
        directory = tempfile.mkdtemp(prefix="fraudflow-download-")
        weakref.finalize(self, shutil.rmtree, directory, ignore_errors=True)
        self.path = Path(directory) / (name or "table")
        self.version, self.size = version, 0
        self.used_at = time.monotonic()


_copies: dict[tuple[fsspec.AbstractFileSystem, str], LocalCopy] = {}
_lock = threading.Lock()


def resolve_url(url: str) -> tuple[fsspec.AbstractFileSystem, str]:
    """Return the file system and the path of a URL or a local path."""
    if not url.lower().startswith(("http://", "https://")):
        return fsspec.url_to_fs(url)
    # A signature covers the URL's bytes, so only what HTTP cannot carry is escaped.
    filesystem = fsspec.filesystem("http", encoded=True, get_client=_create_http_session)
    return filesystem, quote(url, safe=string.punctuation)


async def _create_http_session(**options: Any) -> Any:
    import aiohttp

    timeout = aiohttp.ClientTimeout(
        total=None, sock_connect=CONNECT_TIMEOUT_SECONDS, sock_read=READ_TIMEOUT_SECONDS
    )
    return aiohttp.ClientSession(
        timeout=timeout, trust_env=True, requote_redirect_url=False, **options
    )


def get_file_version(filesystem: fsspec.AbstractFileSystem, path: str) -> str | None:
    """Return a file's size with its ETag or modification time, or None if neither is known."""
    _delete_expired_copies()
    try:
        filesystem.invalidate_cache(path)
        info = {key.lower(): value for key, value in filesystem.info(path).items()}
    except Exception:  # Each store has its own. Reading the file reports the cause.
        return None
    stamps = [f"{key}={info[key]}" for key in _VERSION_KEYS if info.get(key)]
    return " ".join([f"size={info.get('size')}", *stamps]) if stamps else None


def download_file(
    filesystem: fsspec.AbstractFileSystem, path: str, name: str, is_last_use: bool
) -> LocalCopy:
    """Return a local copy, which is reused while the server reports the same version.

    Where it reports none, a copy made with `is_last_use=False` serves the next last use only: a
    run then parses the bytes that it hashed.
    """
    key, version = (filesystem, path), get_file_version(filesystem, path)
    with _lock:
        copy = _copies.pop(key, None)
    is_current = copy and copy.version == version and (version or is_last_use)
    if not (copy and is_current and copy.path.exists()):
        copy = LocalCopy(name, version)
        try:
            filesystem.get_file(path, str(copy.path))
        except Exception as error:  # Each store has its own, and they quote the whole URL.
            status = getattr(error, "status", None)
            cause = f"HTTP {status}" if status else type(error).__name__
            raise classify_remote_error(error)(
                f"{name} cannot be fetched ({cause}): check the URL and your access to it"
            ) from None
    disk = shutil.disk_usage(copy.path)
    with _lock:
        cached_bytes = sum(other.size for other in _copies.values())
        copy.size, copy.used_at = copy.path.stat().st_size, time.monotonic()
        # A source of many files can be larger than the local disk.
        if (version or not is_last_use) and cached_bytes + copy.size < disk.free:
            _copies[key] = copy
    return copy


def _delete_expired_copies() -> None:
    oldest = time.monotonic() - _COPY_LIFETIME_SECONDS
    with _lock:
        while _copies and _copies[key := next(iter(_copies))].used_at < oldest:
            del _copies[key]  # The dictionary is in order of last use.
