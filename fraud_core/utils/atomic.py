"""Files and directories that appear complete or not at all."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

TEMPORARY_SUFFIX = ".draft"  # Cache pruning recognizes what a killed process left by it.


@contextlib.contextmanager
def write_atomically(path: Path, mode: int = 0o666) -> Iterator[Path]:
    """Yield an empty hidden file beside `path`, which replaces `path` unless the block raises.

    Concurrent writers need no lock: the last one wins. `mode` is reduced by the umask.
    """
    temporary_path = path.with_name(f".{uuid.uuid4().hex}{TEMPORARY_SUFFIX}")
    temporary_path.touch(mode, exist_ok=False)
    try:
        yield temporary_path
        with temporary_path.open("rb") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text_atomically(path: Path, text: str, mode: int = 0o666) -> None:
    with write_atomically(path, mode) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


@contextlib.contextmanager
def create_directory_atomically(directory: Path, mode: int = 0o777) -> Iterator[Path]:
    """Yield an empty directory, which is renamed to `directory` unless the block raises.

    `directory` must not exist, and the caller must hold a lock on it: the temporary name is fixed,
    so that the next attempt deletes what a killed one left.
    """
    temporary_directory = directory.with_suffix(TEMPORARY_SUFFIX)
    shutil.rmtree(temporary_directory, ignore_errors=True)
    temporary_directory.mkdir(mode)
    try:
        yield temporary_directory
        temporary_directory.rename(directory)
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)
