"""The interface between an aggregator and the engine."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

# Bits of an event's kind. A labelled transaction has the first two.
TRANSACTION, LABEL, REPORT = 1, 2, 4
MAX_OUTPUT_COUNT = 3

Outputs = tuple[float, float, float]


class Context(NamedTuple):
    """What one call of an aggregator works on."""

    state: int  # Heap address of the state for the event's key. It starts as zeros.
    item: int  # Likewise for the secondary key; 0 if the event has none.
    free_list: int  # Heap address of this aggregate's list of expired queue entries.
    parameter: float
    time: float  # Microseconds. For a fraud report, the time reported.
    kind: int


@dataclass(frozen=True)
class Aggregator:
    """A state layout with two compiled functions. Sizes count heap cells.

    `read` returns the outputs before an event, and may expire entries. `update` records the event.
    Each takes amortised constant time.
    """

    outputs: tuple[str, ...]
    read: Callable[[np.ndarray, Context], Outputs]
    update: Callable[[np.ndarray, Context, float], None]
    state_size: int
    item_size: int = 0
    entry_size: int = 0
    extra_kinds: int = 0  # Event kinds that it records besides the aggregate's source.

    @property
    def has_window(self) -> bool:
        """Whether its parameter is a time window."""
        return self.entry_size > 0
