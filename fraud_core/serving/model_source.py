"""Where a served model comes from."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from fraud_core.score.scorer import find_bundle_directory
from fraud_core.utils.manifest import MANIFEST_FILE, compute_file_sha256, verify_manifest


class ModelSource(Protocol):
    """A directory or a registry alias, whose model may change."""

    def get_revision(self) -> str:
        """Return a value that changes with the model, cheaply."""

    def fetch_model(
        self, revision: str
    ) -> contextlib.AbstractContextManager[tuple[Path, str | None]]:
        """Yield the model's directory, and its URI by version number if it is registered."""


@dataclass(frozen=True)
class ModelDirectory:
    """The service follows the directory: replace its model, or repoint a symbolic link."""

    path: Path

    def get_revision(self) -> str:
        directory = find_bundle_directory(self.path)
        manifest = directory / MANIFEST_FILE
        return compute_file_sha256(manifest) if manifest.is_file() else verify_manifest(directory)

    @contextlib.contextmanager
    def fetch_model(self, revision: str) -> Iterator[tuple[Path, None]]:
        yield self.path, None
