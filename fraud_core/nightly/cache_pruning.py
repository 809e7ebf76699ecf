"""Deletion of unused cache entries. The store may be a directory that also holds users' files."""

import contextlib
import json
import re
import shutil
import time
from pathlib import Path

from filelock import FileLock, Timeout

from fraud_core.settings import get_settings
from fraud_core.store import Store
from fraud_core.utils.manifest import MANIFEST_FILE

DAY_SECONDS = 86_400
# Days since last use. A prepared table is as large as the data, and every run makes a new one.
STORE_RETENTION_DAYS = {"prepared": 2, "trained": 14}
CACHE_RETENTION_DAYS = {"fetched": 2, "checkpoints": 14}
_ENTRY_NAME = re.compile(r"(?:[0-9a-f]{32}){1,2}(?:\.draft)?")


def prune_cache(store: Store) -> int:
    """Delete the entries that fraudflow wrote and has not used recently, and return how many.

    A store behind a URL is skipped: other machines use it, and its files show no last use.
    """
    retention = {
        get_settings().cache_directory / kind: days for kind, days in CACHE_RETENTION_DAYS.items()
    }
    if "://" not in store.url:
        retention |= {Path(store.url, kind): days for kind, days in STORE_RETENTION_DAYS.items()}
    return sum(
        _delete_if_unused(directory, time.time() - days * DAY_SECONDS)
        for parent, days in retention.items()
        for directory in parent.glob("*/")
    )


def _delete_if_unused(directory: Path, since: float) -> bool:
    lock = directory.with_suffix(".lock")  # Held while the entry is being built.
    with contextlib.suppress(Timeout, FileNotFoundError):
        if directory.stat().st_mtime < since and _is_cache_entry(directory):
            with FileLock(lock, timeout=0):
                shutil.rmtree(directory)
                lock.unlink()
            return True
    return False


def _is_cache_entry(directory: Path) -> bool:
    """Return whether `directory` is named by a cache key and holds only what its manifest lists."""
    if directory.is_symlink() or not _ENTRY_NAME.fullmatch(directory.name):
        return False
    if directory.suffix or directory.parent.name == "checkpoints":
        return True  # Unfinished work has no manifest.
    try:
        manifest = json.loads((directory / MANIFEST_FILE).read_bytes())
        expected_files = {MANIFEST_FILE, *manifest["files"].keys()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return False
    # Hidden files, such as .DS_Store, are a file manager's.
    files = (path for path in directory.rglob("[!.]*") if path.is_file())
    return isinstance(manifest.get("format"), int) and all(
        file.relative_to(directory).as_posix() in expected_files for file in files
    )
