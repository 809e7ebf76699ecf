"""The embedded event log. Processes on one machine may share it."""

import contextlib
import sqlite3
import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

from fraud_core.errors import InputError, TransientError
from fraud_core.serving.event_log.base import EVENT, Answer, AppendResult, Entry, EventLog
from fraud_core.utils.permissions import PRIVATE_MODE

FORMAT_VERSION = 1
_TABLES = (
    "CREATE TABLE IF NOT EXISTS log (identity TEXT, dataset TEXT, format INTEGER, expired INTEGER)",
    """CREATE TABLE IF NOT EXISTS entries (
        position INTEGER PRIMARY KEY, kind INTEGER, event_id TEXT, time INTEGER,
        history_end INTEGER, payload BLOB, answer BLOB, features BLOB, shadow_answer BLOB)""",
    f"CREATE UNIQUE INDEX IF NOT EXISTS event_ids ON entries (event_id) WHERE kind = {EVENT}",
)
_SELECT = f"SELECT {', '.join(Entry._fields)} FROM entries"
_BY_EVENT_ID = f"WHERE event_id = ? AND kind = {EVENT}"
_LAST_POSITION = "SELECT coalesce((SELECT max(position) FROM entries), expired) FROM log"
# `flush` checkpoints from another thread. This larger limit only resets the file under steady load.
_AUTOCHECKPOINT_PAGES = 20_000


class SqliteLog(EventLog):
    """A commit reaches the operating system at once, and the disk at the next `flush`."""

    def __init__(self, path: Path, dataset_name: str) -> None:
        self._path, self._lock = path, threading.Lock()
        path.parent.mkdir(PRIVATE_MODE, parents=True, exist_ok=True)
        if not path.exists():
            path.touch(0o600)  # SQLite gives its journal files the same mode.
        try:
            self._connection = self._connect()
            with self._transact() as connection:
                for statement in _TABLES:
                    connection.execute(statement)
                connection.execute(
                    "INSERT INTO log SELECT ?, ?, ?, 0 WHERE NOT EXISTS (SELECT 1 FROM log)",
                    (uuid.uuid4().hex, dataset_name, FORMAT_VERSION),
                )
        except sqlite3.DatabaseError as error:
            raise InputError(f"{path} cannot be opened as an event log: {error}") from None
        [(self.identity, owner, version)] = self._query("SELECT identity, dataset, format FROM log")
        if version > FORMAT_VERSION:
            raise InputError(f"{path} is in format {version}: upgrade fraudflow to open it")
        if owner != dataset_name:
            raise InputError(f"{path} is the event log of the dataset {owner!r}: name another file")

    def append_entries(self, entries: Sequence[Entry]) -> AppendResult:
        with self._transact() as connection:
            [previous] = connection.execute(_LAST_POSITION).fetchone()
            position, positions = max(previous + 1, time.time_ns() // 1000), []
            for entry in entries:
                cursor = connection.execute(
                    "INSERT OR IGNORE INTO entries (position, kind, event_id, time, history_end, "
                    "payload) VALUES (?, ?, ?, ?, ?, ?)",
                    (position, *entry[:5]),
                )
                if cursor.rowcount:
                    positions.append(position)
                    position += 1
                else:
                    query = f"SELECT position FROM entries {_BY_EVENT_ID}"
                    positions += connection.execute(query, (entry.event_id,)).fetchone()
        return AppendResult(previous, positions)

    def read_entries(self, after: int, until: int, limit: int) -> list[Entry]:
        query = f"{_SELECT} WHERE position > ? AND position <= ? ORDER BY position LIMIT ?"
        return list(map(Entry._make, self._query(query, after, until, limit)))

    def get_entries(self, positions: Sequence[int]) -> list[Entry]:
        query = f"{_SELECT} WHERE position = ?"
        return [Entry._make(row) for p in positions for row in self._query(query, int(p))]

    def find_event(self, event_id: str) -> Entry | None:
        return next(map(Entry._make, self._query(f"{_SELECT} {_BY_EVENT_ID}", event_id)), None)

    def save_answers(self, answers: Sequence[Answer]) -> list[bytes]:
        statement = (
            "UPDATE entries SET answer = coalesce(answer, ?), features = coalesce(features, ?) "
            "WHERE position = ? RETURNING answer"
        )
        with self._transact() as connection:
            stored = [
                connection.execute(statement, (body, features, position)).fetchall()
                for position, body, features in answers
            ]
        return [rows[0][0] if rows else a.body for rows, a in zip(stored, answers, strict=True)]

    def save_shadow_answers(self, answers: Sequence[Answer]) -> None:
        with self._transact() as connection:
            connection.executemany(
                "UPDATE entries SET shadow_answer = coalesce(shadow_answer, ?) WHERE position = ?",
                [(answer.body, answer.position) for answer in answers],
            )

    def get_last_position(self) -> int:
        return self._query(_LAST_POSITION)[0][0]

    def get_expired_position(self) -> int:
        return self._query("SELECT expired FROM log")[0][0]

    def delete_entries(self, until: int, limit: int) -> int:
        with self._transact() as connection:
            deleted = connection.execute(
                "DELETE FROM entries WHERE position IN (SELECT position FROM entries "
                "WHERE position <= ? ORDER BY position LIMIT ?) RETURNING position",
                (until, limit),
            ).fetchall()
            if deleted:
                connection.execute("UPDATE log SET expired = ?", max(deleted))
        return len(deleted)

    def flush(self) -> None:
        # On a connection of its own, so that no request waits for the disk.
        with self._translate_errors(), contextlib.closing(self._connect()) as connection:
            connection.execute("PRAGMA wal_checkpoint(PASSIVE)")

    def close(self) -> None:
        with self._lock:
            self._connection.close()

    def _connect(self) -> sqlite3.Connection:
        connection = sqlite3.connect(self._path, isolation_level=None, check_same_thread=False)
        connection.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA secure_delete = ON; "
            f"PRAGMA wal_autocheckpoint = {_AUTOCHECKPOINT_PAGES}"
        )
        return connection

    def _query(self, query: str, *parameters: object) -> list[tuple]:
        with self._lock, self._translate_errors():
            return self._connection.execute(query, parameters).fetchall()

    @contextlib.contextmanager
    def _transact(self) -> Iterator[sqlite3.Connection]:
        with self._lock, self._translate_errors(), self._connection:
            self._connection.execute("BEGIN IMMEDIATE")
            yield self._connection

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:  # A full disk, or a lock that is not released.
            raise TransientError(f"The event log {self._path} is unavailable: {error}") from None
