"""Number of distinct items in the last `parameter` microseconds."""

import numpy as np

from fraud_core.features.aggregators.base import Aggregator, Context, Outputs
from fraud_core.features.aggregators.heap import store_cell
from fraud_core.features.aggregators.queue import (
    ENTRY_HEADER_SIZE,
    HEAD,
    NEXT,
    QUEUE_SIZE,
    expire_entries,
    push_entry,
)
from fraud_core.utils.jit import jit_internal

# Entries are numbered from 1. An item holds the number of its latest entry, and only that entry
# is marked, so the count is the number of marked entries in the queue.
_COUNT, _PUSHED_COUNT, _EXPIRED_COUNT = range(QUEUE_SIZE, QUEUE_SIZE + 3)
_ITEM_NUMBER, _ITEM_ENTRY = range(2)
_ENTRY_MARK = ENTRY_HEADER_SIZE
_ENTRY_SIZE = ENTRY_HEADER_SIZE + 1


@jit_internal
def read(heap: np.ndarray, context: Context) -> Outputs:
    state = context.state
    entry = int(heap[state + HEAD])
    count, _ = expire_entries(heap, state, context.free_list, context.time - context.parameter)
    if count:
        marked_count = 0.0
        for _ in range(count):
            marked_count += heap[entry + _ENTRY_MARK]
            entry = int(heap[entry + NEXT])
        heap[state + _COUNT] -= marked_count
        heap[state + _EXPIRED_COUNT] += count
    return heap[state + _COUNT], 0.0, 0.0


@jit_internal
def update(heap: np.ndarray, context: Context, value: float) -> None:
    state, item = context.state, context.item
    if not item:
        return
    if heap[item + _ITEM_NUMBER] > heap[state + _EXPIRED_COUNT]:
        store_cell(heap, int(heap[item + _ITEM_ENTRY]) + _ENTRY_MARK, 0)
    else:
        heap[state + _COUNT] += 1
    entry = push_entry(heap, state, context.free_list, _ENTRY_SIZE, context.time)
    heap[entry + _ENTRY_MARK] = 1
    heap[state + _PUSHED_COUNT] += 1
    heap[item + _ITEM_NUMBER] = heap[state + _PUSHED_COUNT]
    heap[item + _ITEM_ENTRY] = entry


AGGREGATOR = Aggregator(
    ("count",), read, update, QUEUE_SIZE + 3, item_size=2, entry_size=_ENTRY_SIZE
)
