"""The interface of the ordered log from which every replica derives its state."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

EVENT, LABEL = 0, 1
READ_BATCH_SIZE = 1000


class Entry(NamedTuple):
    """A scored event or a posted label. Times are microseconds since 1970."""

    kind: int
    event_id: str | None
    time: int | None  # Of the event, or when the label became known.
    history_end: int  # The end of the history that the service had when it appended the entry.
    payload: bytes  # The event's JSON object, or the label as b"0" or b"1".
    position: int = 0  # Strictly increasing, and at least the clock's time of the append.
    answer: bytes | None = None  # The JSON object of the response.
    features: bytes | None = None  # float32, in the order of the answering model's features.
    shadow_answer: bytes | None = None


class Answer(NamedTuple):
    position: int
    body: bytes
    features: bytes


class AppendResult(NamedTuple):
    previous_position: int  # Of the last entry before the call, or 0.
    positions: list[int]  # A duplicate event has that of the first event with its id.


class EventLog(ABC):
    """It is thread-safe. Every method raises TransientError if the log is unavailable."""

    identity: str  # Random, so that a snapshot is never combined with another log.

    @abstractmethod
    def append_entries(self, entries: Sequence[Entry]) -> AppendResult:
        """Append all entries atomically, except events whose `event_id` is in the log."""

    @abstractmethod
    def read_entries(self, after: int, until: int, limit: int) -> list[Entry]:
        """Return the first `limit` entries with `after` < position <= `until`."""

    @abstractmethod
    def get_entries(self, positions: Sequence[int]) -> list[Entry]:
        """Return the entries at `positions` that have not expired, in the same order."""

    @abstractmethod
    def find_event(self, event_id: str) -> Entry | None: ...

    @abstractmethod
    def save_answers(self, answers: Sequence[Answer]) -> list[bytes]:
        """Store each answer unless its event has one. Return the bodies that are stored."""

    @abstractmethod
    def save_shadow_answers(self, answers: Sequence[Answer]) -> None:
        """Store each body unless its event has a shadow answer."""

    @abstractmethod
    def get_last_position(self) -> int: ...

    @abstractmethod
    def get_expired_position(self) -> int:
        """Return the position of the last deleted entry, or 0."""

    @abstractmethod
    def delete_entries(self, until: int, limit: int) -> int:
        """Delete the first `limit` entries with position <= `until`, and return their count."""

    @abstractmethod
    def flush(self) -> None:
        """Make what was written survive a power cut, as far as this process can."""

    @abstractmethod
    def close(self) -> None: ...

    def iterate_batches(self, after: int = 0, until: int | None = None) -> Iterator[list[Entry]]:
        """Yield the entries up to `until`, which is by default the last one at this time."""
        until = self.get_last_position() if until is None else until
        while after < until and (entries := self.read_entries(after, until, READ_BATCH_SIZE)):
            yield entries
            after = entries[-1].position
