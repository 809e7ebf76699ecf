"""The interface of a model registry, and one in a local directory for use without MLflow."""

import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Protocol

from fraud_core.errors import InputError
from fraud_core.store import Store
from fraud_core.utils.atomic import write_text_atomically
from fraud_core.utils.manifest import MANIFEST_FILE, compute_file_sha256

if TYPE_CHECKING:
    from fraud_core.prepare import Prepared
    from fraud_core.train import Trained

Alias = Literal["champion", "challenger"]


class SharedState(Protocol):
    """A lock, files and log revisions of one model, which workers with separate homes share."""

    def try_lock(self) -> bool:
        """Acquire the lock, unless a live worker holds it. The caller holds its home's lock."""

    def release_lock(self) -> None:
        """Release the lock, if it is held."""

    def list_revisions(self) -> list[str]:
        """Return the committed revisions of the audit log, oldest first."""

    def commit_revision(self, index: int, revision: str) -> None:
        """Raise TransientError if the lock was lost, or `index` has another revision."""

    def read_file(self, path: str) -> bytes | None:
        """Return a file's content, or None if it does not exist."""

    def write_file(self, path: str, content: bytes) -> None:
        """Create or replace a file. It need not be atomic."""


class Registry(Protocol):
    """The versions of one model. The caller holds that model's lock."""

    name: str

    @property
    def shared_state(self) -> SharedState | None:
        """None if all runs of the model use one home."""

    def get_alias_version(self, alias: Alias) -> str | None:
        """Return the version that has the alias."""

    def set_alias(self, alias: Alias, version: str | None) -> None:
        """Move the alias atomically, or remove it if `version` is None."""

    def register_version(self, trained: "Trained", prepared: "Prepared", reason: str) -> str:
        """Register a model atomically. The same model again gets the same version."""

    def register_copy(self, bundle_directory: Path, original: str, description: str) -> str:
        """Register a saved model that derives from the version `original`, in the same way."""

    def get_fingerprint(self, version: str) -> str:
        """Return a file name that only this model has, in any registry, or raise InputError."""

    def download_version(self, version: str, destination: Path) -> None:
        """Copy the version's files into an empty directory."""

    def restore_version(self, version: str, directory: Path) -> None:
        """Replace the version's files with `directory`, which `download_version` wrote."""

    def list_unaliased_versions(self) -> list[str]:
        """Return the versions that `register_version` made and that have no alias, oldest first."""

    def delete_version(self, version: str) -> None:
        """Delete a version and its files."""


class FolderRegistry:
    """A model registry in a local directory, with a subdirectory per version and a file per alias.

    Args:
        name: The model's name, which is its dataset's.
        directory: The registry's directory. It is created if it is missing.

    Raises:
        OSError: `directory` cannot be created.

    Example:
        >>> from tempfile import mkdtemp
        >>> registry = FolderRegistry("cards", Path(mkdtemp()))
        >>> print(registry.get_alias_version("champion"))
        None
    """

    shared_state = None

    def __init__(self, name: str, directory: Path) -> None:
        self.name = name
        self.directory = directory
        (directory / "versions").mkdir(parents=True, exist_ok=True)

    def get_bundle_directory(self, version: str) -> Path:
        return self.directory / "versions" / version / "bundle"

    def get_alias_version(self, alias: Alias) -> str | None:
        file = self.directory / alias
        return (file.read_text() or None) if file.exists() else None

    def set_alias(self, alias: Alias, version: str | None) -> None:
        write_text_atomically(self.directory / alias, version or "")

    def register_version(self, trained: "Trained", prepared: "Prepared", reason: str) -> str:
        return self.register_copy(trained.bundle_folder, "", reason)

    def register_copy(self, bundle_directory: Path, original: str, description: str) -> str:
        fingerprint = compute_file_sha256(bundle_directory / MANIFEST_FILE)
        versions = self._list_versions()
        if matches := [
            version for version in versions if self.get_fingerprint(version) == fingerprint
        ]:
            return matches[0]

        def write_version(directory: Path) -> None:
            shutil.copytree(bundle_directory, directory / "bundle")
            (directory / "identity").write_text(fingerprint)

        version = str(int(versions[-1]) + 1 if versions else 1)
        Store(self.directory / "versions").get_or_create(version, write_version)
        return version

    def get_fingerprint(self, version: str) -> str:
        if version not in self._list_versions():
            raise InputError(f"{self.name} has no version {version}")
        return (self.directory / "versions" / version / "identity").read_text()

    def download_version(self, version: str, destination: Path) -> None:
        shutil.copytree(self.get_bundle_directory(version), destination, dirs_exist_ok=True)

    def restore_version(self, version: str, directory: Path) -> None:
        shutil.rmtree(self.get_bundle_directory(version), ignore_errors=True)
        shutil.copytree(directory, self.get_bundle_directory(version))

    def list_unaliased_versions(self) -> list[str]:
        aliased = (self.get_alias_version("champion"), self.get_alias_version("challenger"))
        return [version for version in self._list_versions() if version not in aliased]

    def delete_version(self, version: str) -> None:
        shutil.rmtree(self.directory / "versions" / version)

    def _list_versions(self) -> list[str]:
        names = (path.name for path in (self.directory / "versions").iterdir())
        return sorted(filter(str.isdigit, names), key=int)
