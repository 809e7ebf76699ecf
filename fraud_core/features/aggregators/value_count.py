"""Number of events with this event's item and with the most frequent one, and of items."""

import numpy as np

from fraud_core.features.aggregators.base import Aggregator, Context, Outputs
from fraud_core.utils.jit import jit_internal

_MODE_COUNT, _DISTINCT_COUNT = range(2)


@jit_internal
def read(heap: np.ndarray, context: Context) -> Outputs:
    count = heap[context.item] if context.item else 0.0
    return count, heap[context.state + _MODE_COUNT], heap[context.state + _DISTINCT_COUNT]


@jit_internal
def update(heap: np.ndarray, context: Context, value: float) -> None:
    if context.item:
        state = context.state
        heap[state + _DISTINCT_COUNT] += heap[context.item] == 0
        heap[context.item] += 1
        heap[state + _MODE_COUNT] = max(heap[state + _MODE_COUNT], heap[context.item])


AGGREGATOR = Aggregator(("count", "mode_count", "distinct_count"), read, update, 2, item_size=1)
