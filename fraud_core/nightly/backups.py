"""Backups of registered versions, from which corrupt registry files are restored."""

import contextlib
import logging
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

from fraud_core.errors import ChecksumError, InputError
from fraud_core.models.bundle import METADATA_FILE
from fraud_core.nightly.audit_log import get_state_directory
from fraud_core.nightly.registry import Registry
from fraud_core.store import Store
from fraud_core.utils.manifest import compute_file_sha256, verify_manifest

logger = logging.getLogger(__name__)


_KEY_PREFIX = "spares"  # The directory's name in existing homes.


def find_backup(registry: Registry, version: str) -> Path | None:
    """Return the directory of the backup of `version`, if it is intact. It needs no lock."""
    backup = _get_store(registry).find(f"{_KEY_PREFIX}/{registry.get_fingerprint(version)}")
    return backup.fetch() / "model" if backup else None


def fetch_with_backup(registry: Registry, version: str) -> Path:
    """Return the saved model of `version` from its backup, which is created if it is missing.

    The registry's files are restored if they differ. Raises `ChecksumError` if both copies are
    corrupt. The caller holds the model's lock.
    """
    key = f"{_KEY_PREFIX}/{registry.get_fingerprint(version)}"
    with tempfile.TemporaryDirectory() as temporary_directory:
        registered = Path(temporary_directory)
        registry.download_version(version, registered)

        def write_backup(directory: Path) -> None:
            try:
                verify_manifest(_find_bundle(registered))
            except ChecksumError as error:
                raise ChecksumError(
                    f"Version {version} of {registry.name} is corrupt and has no intact backup: "
                    "restore its files, or promote another version"
                ) from error
            shutil.copytree(registered, directory / "model")

        backup = _get_store(registry).get_or_create(key, write_backup).fetch() / "model"
        if _compute_digests(registered) != _compute_digests(backup):
            logger.warning(f"Version {version} was altered in the registry: restoring its files.")
            registry.restore_version(version, backup)
    return _find_bundle(backup)


def prune_backups(registry: Registry, retained_versions: Iterable[str]) -> None:
    """Delete the backups of all versions except `retained_versions`."""
    fingerprints = set()
    for version in retained_versions:
        with contextlib.suppress(InputError):  # It was deleted from the registry.
            fingerprints.add(registry.get_fingerprint(version))
    for backup in get_state_directory(registry.name).glob(f"{_KEY_PREFIX}/*/"):
        if backup.name not in fingerprints:
            _get_store(registry).delete(f"{_KEY_PREFIX}/{backup.name}")


def _get_store(registry: Registry) -> Store:
    return Store(get_state_directory(registry.name))


def _find_bundle(directory: Path) -> Path:
    """Return the outermost saved model: those deeper down are the ones that it builds on."""
    directories = (file.parent for file in directory.rglob(METADATA_FILE))
    return min(directories, key=lambda path: len(path.parts), default=directory)


def _compute_digests(directory: Path) -> dict[Path, str]:
    files = (path for path in directory.rglob("*") if path.is_file())
    # Python leaves compiled copies beside the code of a model that it has loaded.
    return {
        file.relative_to(directory): compute_file_sha256(file)
        for file in files
        if "__pycache__" not in file.parts
    }
