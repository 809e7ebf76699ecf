"""Maximum of the non-null values in the last `parameter` microseconds, by a monotonic queue."""

import numpy as np

from fraud_core.features.aggregators.base import Aggregator, Context, Outputs
from fraud_core.features.aggregators.queue import (
    ENTRY_HEADER_SIZE,
    ENTRY_TIME,
    HEAD,
    QUEUE_SIZE,
    TAIL,
    expire_entries,
    free_entries,
    push_entry,
)
from fraud_core.utils.jit import jit_internal

_ENTRY_VALUE, _ENTRY_PREVIOUS = range(ENTRY_HEADER_SIZE, ENTRY_HEADER_SIZE + 2)
_ENTRY_SIZE = ENTRY_HEADER_SIZE + 2


@jit_internal
def read(heap: np.ndarray, context: Context) -> Outputs:
    expire_entries(heap, context.state, context.free_list, context.time - context.parameter)
    head = int(heap[context.state + HEAD])
    return heap[head + _ENTRY_VALUE] if head else np.nan, 0.0, 0.0


@jit_internal
def update(heap: np.ndarray, context: Context, value: float) -> None:
    if np.isnan(value):
        return
    state, time = context.state, context.time
    head, tail = int(heap[state + HEAD]), int(heap[state + TAIL])
    previous, first_dominated = tail if head else 0, 0
    while previous and heap[previous + _ENTRY_VALUE] <= value:
        first_dominated = previous
        previous = 0 if previous == head else int(heap[previous + _ENTRY_PREVIOUS])
    if first_dominated:
        time = max(time, heap[tail + ENTRY_TIME])
        free_entries(heap, context.free_list, first_dominated, tail)
        heap[state + (TAIL if previous else HEAD)] = previous
    entry = push_entry(heap, state, context.free_list, _ENTRY_SIZE, time)
    heap[entry + _ENTRY_VALUE] = value
    heap[entry + _ENTRY_PREVIOUS] = previous


AGGREGATOR = Aggregator(("maximum",), read, update, QUEUE_SIZE, entry_size=_ENTRY_SIZE)
