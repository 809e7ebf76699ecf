"""The state of a program's aggregators, for every key seen so far."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

import numpy as np

from fraud_core.features.aggregators.heap import JOURNAL_LIMIT, KEY_COUNT, TOP
from fraud_core.features.engine.events import Events, split_blocks
from fraud_core.features.engine.kernel import rehash_table, rollback_journal, run_block
from fraud_core.features.engine.program import Program

_EVENTS_PER_BLOCK = 512  # The registers and records of a block fit in the CPU cache.


class FeatureState:
    """Two arrays that `apply_events` updates in place. It is not thread-safe."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._heap = np.zeros(program.static_size)
        self._heap[TOP] = program.static_size
        self._table = np.zeros((2, 2), np.uint64)

    @classmethod
    def from_arrays(cls, program: Program, arrays: dict[str, np.ndarray]) -> Self:
        """Restore what `to_arrays` returned for the same program and `ENGINE_VERSION`."""
        state = cls(program)
        state._heap, state._table = arrays["heap"], arrays["table"]
        return state

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return views of the state, valid until the next event."""
        return {"heap": self._heap[: int(self._heap[TOP])], "table": self._table}

    def apply_events(self, events: Events) -> np.ndarray:
        """Record `events`, and return the (event_count, feature_count) features before each.

        The events of each key must be in time order, and one call must hold all of an instant's.
        """
        program = self.program
        features = np.empty((len(events), program.feature_count), np.float32)
        for block in split_blocks(events.times, _EVENTS_PER_BLOCK):
            self._reserve_keys(block.stop - block.start)
            self._reserve_cells(block.stop - block.start)
            run_block(
                program.instructions,
                program.keys,
                program.empty_record,
                program.register_count,
                self._heap,
                self._table,
                events.times[block],
                events.kinds[block],
                events.numbers[block],
                events.hashes[block],
                features[block],
            )
        return features

    def preview_events(self, events: Events) -> np.ndarray:
        """Return what `apply_events` would, and leave the state unchanged."""
        self._reserve_keys(len(events))  # The journal refers to slots, which a rehash would move.
        with self._open_journal():
            return self.apply_events(events)

    @contextmanager
    def _open_journal(self) -> Iterator[None]:
        self._heap[JOURNAL_LIMIT] = self._heap[TOP]
        try:
            yield
        finally:
            rollback_journal(self._heap, self._table)

    def _reserve_keys(self, event_count: int) -> None:
        key_count = int(self._heap[KEY_COUNT]) + event_count * len(self.program.keys)
        if 3 * key_count > 2 * len(self._table):
            table = np.zeros((1 << (2 * key_count).bit_length(), 2), np.uint64)
            rehash_table(self._table, table)
            self._table = table

    def _reserve_cells(self, event_count: int) -> None:
        top = int(self._heap[TOP])
        if (size := top + event_count * self.program.max_cells_per_event) > len(self._heap):
            heap = np.empty(size + top)  # Pages that are never written take no memory.
            heap[:top] = self._heap[:top]
            self._heap = heap
