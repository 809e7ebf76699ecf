"""A linked queue of timed entries, shared by the aggregators that have a time window."""

import numpy as np

from fraud_core.features.aggregators.heap import JOURNAL_LIMIT, allocate_cells, store_cell
from fraud_core.utils.jit import jit_internal

# The first cells of the aggregator's state. TAIL is valid only while HEAD is not null.
HEAD, TAIL = range(2)
QUEUE_SIZE = 2
# The first cells of an entry.
NEXT, ENTRY_TIME = range(2)
ENTRY_HEADER_SIZE = 2


@jit_internal
def push_entry(heap: np.ndarray, state: int, free_list: int, size: int, time: float) -> int:
    """Append an entry and return it. A late event takes the time of the entry before it."""
    entry = int(heap[free_list])
    if entry and not heap[JOURNAL_LIMIT]:
        heap[free_list] = heap[entry + NEXT]
    else:
        entry = allocate_cells(heap, size)
    if heap[state + HEAD]:
        tail = int(heap[state + TAIL])
        time = max(time, heap[tail + ENTRY_TIME])
        store_cell(heap, tail + NEXT, entry)
    else:
        heap[state + HEAD] = entry
    heap[state + TAIL], heap[entry + NEXT], heap[entry + ENTRY_TIME] = entry, 0, time
    return entry


@jit_internal
def expire_entries(heap: np.ndarray, state: int, free_list: int, cutoff: float) -> tuple[int, int]:
    """Remove the entries at or before `cutoff`, and return their count and the last of them.

    They stay readable, and linked from the old head, until the next `push_entry`.
    """
    first = int(heap[state + HEAD])
    entry, last, count = first, 0, 0
    while entry and heap[entry + ENTRY_TIME] <= cutoff:
        last, count = entry, count + 1
        entry = int(heap[entry + NEXT])
    if count:
        heap[state + HEAD] = entry
        free_entries(heap, free_list, first, last)
    return count, last


@jit_internal
def free_entries(heap: np.ndarray, free_list: int, first: int, last: int) -> None:
    """Offer the linked entries from `first` to `last` for reuse, unless a rollback may follow."""
    if not heap[JOURNAL_LIMIT]:
        heap[last + NEXT], heap[free_list] = heap[free_list], first
