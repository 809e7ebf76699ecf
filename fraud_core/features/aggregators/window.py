"""Count and sum of the non-null values in the last `parameter` microseconds."""

import numpy as np

from fraud_core.features.aggregators.base import Aggregator, Context, Outputs
from fraud_core.features.aggregators.queue import (
    ENTRY_HEADER_SIZE,
    QUEUE_SIZE,
    expire_entries,
    push_entry,
)
from fraud_core.utils.jit import jit_internal

# The sum is a difference of running totals, so it does not depend on when entries expire.
_COUNT, _TOTAL, _EXPIRED_TOTAL = range(QUEUE_SIZE, QUEUE_SIZE + 3)
_ENTRY_TOTAL = ENTRY_HEADER_SIZE
_ENTRY_SIZE = ENTRY_HEADER_SIZE + 1


@jit_internal
def read(heap: np.ndarray, context: Context) -> Outputs:
    state = context.state
    count, last = expire_entries(heap, state, context.free_list, context.time - context.parameter)
    if count:
        heap[state + _COUNT] -= count
        heap[state + _EXPIRED_TOTAL] = heap[last + _ENTRY_TOTAL]
    return heap[state + _COUNT], heap[state + _TOTAL] - heap[state + _EXPIRED_TOTAL], 0.0


@jit_internal
def update(heap: np.ndarray, context: Context, value: float) -> None:
    if np.isnan(value):
        return
    state = context.state
    entry = push_entry(heap, state, context.free_list, _ENTRY_SIZE, context.time)
    heap[state + _COUNT] += 1
    heap[state + _TOTAL] += value
    heap[entry + _ENTRY_TOTAL] = heap[state + _TOTAL]


AGGREGATOR = Aggregator(("count", "sum"), read, update, QUEUE_SIZE + 3, entry_size=_ENTRY_SIZE)
