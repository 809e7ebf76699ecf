"""An audit log that several homes share. Each home's `decisions.jsonl` is a replica of it.

The shared log is a sequence of revisions. A revision is named OFFSET-SHA256: the log's first OFFSET
bytes followed by the revision's file are the new log, whose digest is SHA256. A revision exists
only once it is committed, and each index is committed once, so no writer overwrites another.
"""

import contextlib
import heapq
import json
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from fraud_core.errors import ChecksumError, InputError, TransientError
from fraud_core.nightly.audit_log import AuditLog, LogEntry, RetrainRecord, serialize_entry
from fraud_core.nightly.profiles import ProfileStore
from fraud_core.nightly.registry import Registry, SharedState
from fraud_core.utils.atomic import write_atomically
from fraud_core.utils.manifest import compute_sha256

FULL_REVISION_INTERVAL = 100  # A new home downloads at most this many files.


class ReplicatedLog(AuditLog):
    """Opening it updates the replica. The caller holds the home's file lock."""

    def __init__(self, directory: Path, registry: Registry, state: SharedState) -> None:
        super().__init__(directory)
        self._state, self._profiles = state, ProfileStore(registry)
        revisions = state.list_revisions()
        self._revision_count = len(revisions)
        self._shared_content = self._download_log(revisions)

        # A home of an earlier release has a log of its own, and so does each of several workers.
        shared_lines = self._shared_content.splitlines(keepends=True)
        known_lines = set(shared_lines)
        local_lines = self.content.splitlines(keepends=True)
        unshared = [
            (line, entry)
            for line, entry in zip(local_lines, self.entries, strict=True)
            if line not in known_lines
        ]
        if any(getattr(entry, "version", None) for _, entry in unshared):
            self._require_same_registry(registry)
        merged = heapq.merge(shared_lines, (line for line, _ in unshared), key=_parse_entry_time)
        if (content := b"".join(merged)) != self.content:
            self.load_content(content)
            with write_atomically(self.file) as temporary_path:
                temporary_path.write_bytes(content)

    def publish_local_entries(self) -> None:
        """Share what only this home has. The caller holds the shared lock."""
        if self.content != self._shared_content:
            self._profiles.upload_all(self._state)
            self._commit_content(self.content)

    def append_entry(self, entry: LogEntry) -> None:
        self._commit_content(self.content + serialize_entry(entry))
        super().append_entry(entry)

    def append_failure(self, record: RetrainRecord) -> None:
        """If the shared log is unavailable, the next holder of this home's lock publishes it."""
        with contextlib.suppress(TransientError):
            self._commit_content(self.content + serialize_entry(record))
        super().append_entry(record)

    def _commit_content(self, content: bytes) -> None:
        if content == self._shared_content:
            return
        is_append = content.startswith(self._shared_content)
        is_full = not is_append or self._revision_count % FULL_REVISION_INTERVAL == 0
        offset = 0 if is_full else len(self._shared_content)
        revision = f"{offset}-{compute_sha256(content)}"
        self._state.write_file(f"log/{revision}.jsonl", content[offset:])
        self._state.commit_revision(self._revision_count, revision)
        self._shared_content = content
        self._revision_count += 1

    def _download_log(self, revisions: list[str]) -> bytes:
        content = self.content if revisions else b""
        for revision in reversed(list(_iterate_missing(revisions, compute_sha256(content)))):
            offset, digest = revision.split("-")
            content = content[: int(offset)] + (
                self._state.read_file(f"log/{revision}.jsonl") or b""
            )
            if compute_sha256(content) != digest:
                raise ChecksumError(
                    f"The shared audit log's file log/{revision}.jsonl is missing or corrupt: "
                    "give every worker access to the registry's artifacts, or restore them"
                )
        return content

    def _require_same_registry(self, registry: Registry) -> None:
        versions = {getattr(entry, "version", None) for entry in self.entries} - {None}
        if self._profiles.is_from_other_registry(sorted(map(str, versions), reverse=True)):
            raise InputError(
                f"{self.file} is the log of other versions of {registry.name} than this registry "
                f"has: use the MLflow server that it was written with, or move {self.file.parent} "
                "away to continue with this one"
            )


def _iterate_missing(revisions: list[str], local_digest: str) -> Iterator[str]:
    """Yield the revisions that a replica with `local_digest` needs, newest first."""
    for revision in reversed(revisions):
        if revision.endswith(local_digest):
            return
        yield revision
        if revision.startswith("0-"):
            return


def _parse_entry_time(line: bytes) -> datetime:
    return datetime.fromisoformat(json.loads(line)["at"])
