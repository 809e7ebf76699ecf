"""The values of the three latest events, null ones included."""

import numpy as np

from fraud_core.features.aggregators.base import Aggregator, Context, Outputs
from fraud_core.utils.jit import jit_internal

_COUNT = 0  # Followed by the values, latest first.


@jit_internal
def read(heap: np.ndarray, context: Context) -> Outputs:
    state = context.state
    count = heap[state + _COUNT]
    return (
        heap[state + 1] if count >= 1 else np.nan,
        heap[state + 2] if count >= 2 else np.nan,
        heap[state + 3] if count >= 3 else np.nan,
    )


@jit_internal
def update(heap: np.ndarray, context: Context, value: float) -> None:
    state = context.state
    heap[state + _COUNT] += 1
    heap[state + 3] = heap[state + 2]
    heap[state + 2] = heap[state + 1]
    heap[state + 1] = value


AGGREGATOR = Aggregator(("lag_1", "lag_2", "lag_3"), read, update, 4)
