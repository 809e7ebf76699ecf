"""The sha256 manifest that marks a directory as complete and detects changes to its files."""

import functools
import hashlib
import json
import re
from pathlib import Path

from fraud_core.errors import ChecksumError, InputError

MANIFEST_FILE = "manifest.json"
FORMAT_VERSION = 2
# Metadata that file managers, archivers and file servers add to a directory. No loader reads it.
_SYSTEM_FILE = re.compile(
    r"(^|/)(__MACOSX/|\.AppleDouble/|@eaDir/)"
    r"|(^|/)(\.DS_Store|\.localized|Icon\r|(eh)?Thumbs\.db|desktop\.ini|\.directory)$"
    r"|(^|/)(\._[^/]*|\.nfs[\da-f]+)$|:Zone\.Identifier$",
    re.IGNORECASE,
)


def write_manifest(directory: Path) -> str:
    """Write the manifest, which marks `directory` as complete, and return its sha256."""
    files = {name: compute_file_sha256(directory / name) for name in list_artifact_files(directory)}
    text = json.dumps({"format": FORMAT_VERSION, "files": files}, indent=1).encode()
    (directory / MANIFEST_FILE).write_bytes(text)
    return compute_sha256(text)


def verify_manifest(directory: Path) -> str:
    """Check every file against the manifest, and return the manifest's sha256."""
    try:
        text = (directory / MANIFEST_FILE).read_bytes()
        manifest = json.loads(text)
        format_version, files = manifest["format"], manifest["files"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ChecksumError(
            f"{directory} has no readable {MANIFEST_FILE}: restore or rebuild it"
        ) from error
    if format_version > FORMAT_VERSION:
        raise InputError(f"{directory} is in format {format_version}: upgrade fraudflow to open it")
    for name in sorted({*files, *list_artifact_files(directory)}):
        if not (directory / name).is_file() or compute_file_sha256(directory / name) != files.get(
            name
        ):
            raise ChecksumError(
                f"{directory / name} differs from its manifest: restore or rebuild it"
            )
    return compute_sha256(text)


def compute_file_sha256(path: Path) -> str:
    """Return a file's sha256, reading it only once while it stays unchanged."""
    stat = path.stat()
    return _hash_file(path, (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))


@functools.lru_cache(maxsize=4096)
def _hash_file(path: Path, _identity: tuple[int, ...]) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def list_artifact_files(directory: Path) -> list[str]:
    paths = (path for path in directory.rglob("*") if path.is_file())
    names = (path.relative_to(directory).as_posix() for path in paths)
    return sorted(name for name in names if name != MANIFEST_FILE and not _SYSTEM_FILE.search(name))


def compute_sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
