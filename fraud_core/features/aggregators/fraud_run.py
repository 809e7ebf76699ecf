"""The latest run of reported frauds with no other labelled event between them.

A labelled event stores its rank among the key's labelled events in its own item, where its fraud
report finds it later. Outputs are the rank of the last reported fraud, the length of its run, and
the value at the start of the run.
"""

import numpy as np

from fraud_core.features.aggregators.base import LABEL, Aggregator, Context, Outputs
from fraud_core.utils.jit import jit_internal

_LABELLED_COUNT, _RANK, _LENGTH, _FIRST_VALUE = range(4)


@jit_internal
def read(heap: np.ndarray, context: Context) -> Outputs:
    state = context.state
    if heap[state + _LENGTH] == 0:
        return np.nan, np.nan, np.nan
    return heap[state + _RANK], heap[state + _LENGTH], heap[state + _FIRST_VALUE]


@jit_internal
def update(heap: np.ndarray, context: Context, value: float) -> None:
    state = context.state
    if context.kind & LABEL:
        heap[state + _LABELLED_COUNT] += 1
        if context.item:
            heap[context.item] = heap[state + _LABELLED_COUNT]
        return
    rank = heap[context.item] if context.item else 0.0
    if heap[state + _LENGTH] > 0 and rank == heap[state + _RANK] + 1:
        heap[state + _LENGTH] += 1
    else:
        heap[state + _LENGTH] = 1
        heap[state + _FIRST_VALUE] = value
    heap[state + _RANK] = rank


AGGREGATOR = Aggregator(
    ("rank", "length", "first_value"), read, update, 4, item_size=1, extra_kinds=LABEL
)
