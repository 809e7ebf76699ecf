"""Storage of each version's reference profile, in the home and in the registry's shared state."""

import contextlib
import json
from collections.abc import Iterable

from fraud_core.errors import InputError
from fraud_core.nightly.audit_log import get_state_directory
from fraud_core.nightly.registry import Registry, SharedState
from fraud_core.store import Store

PROFILE_FILE = "profile.json"


class ProfileStore:
    """Profiles as JSON, by the version's fingerprint. Each is written once."""

    def __init__(self, registry: Registry) -> None:
        self._registry, self._state = registry, registry.shared_state
        self._directory = get_state_directory(registry.name)
        self._store = Store(self._directory)

    def read(self, version: str) -> bytes | None:
        key = self._get_key(version)
        if stored := self._store.find(key):
            return (stored.fetch() / PROFILE_FILE).read_bytes()
        content = self._state.read_file(f"{key}.json") if self._state else None
        if not content or not _is_complete(content):
            return None
        self._write_locally(key, content)
        return content

    def write(self, version: str, content: bytes) -> None:
        key = self._get_key(version)
        if self._state:
            self._state.write_file(f"{key}.json", content)
        self._write_locally(key, content)

    def delete(self, version: str) -> None:
        self._store.delete(self._get_key(version))

    def upload_all(self, state: SharedState) -> None:
        for file in self._directory.glob(f"profiles/*/{PROFILE_FILE}"):
            if self._store.find(key := f"profiles/{file.parent.name}"):
                state.write_file(f"{key}.json", file.read_bytes())

    def is_from_other_registry(self, versions: Iterable[str]) -> bool:
        """Return whether the home has profiles, and none is of the registry's `versions`."""
        fingerprints = {path.name for path in self._directory.glob("profiles/*/")}
        for version in versions:
            with contextlib.suppress(InputError):  # The registry has no such version.
                if self._registry.get_fingerprint(version) in fingerprints:
                    return False
        return bool(fingerprints)

    def _get_key(self, version: str) -> str:
        return f"profiles/{self._registry.get_fingerprint(version)}"

    def _write_locally(self, key: str, content: bytes) -> None:
        self._store.get_or_create(key, lambda path: (path / PROFILE_FILE).write_bytes(content))


def _is_complete(content: bytes) -> bool:
    """An upload is not atomic, so a killed one may have left a prefix of the document."""
    try:
        return bool(json.loads(content))
    except ValueError:
        return False
