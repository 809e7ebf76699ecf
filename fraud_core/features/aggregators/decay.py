"""Count and sum of all non-null values, multiplied by `parameter` at each event."""

import numpy as np

from fraud_core.features.aggregators.base import Aggregator, Context, Outputs
from fraud_core.utils.jit import jit_internal

_COUNT, _SUM = range(2)


@jit_internal
def read(heap: np.ndarray, context: Context) -> Outputs:
    return heap[context.state + _COUNT], heap[context.state + _SUM], 0.0


@jit_internal
def update(heap: np.ndarray, context: Context, value: float) -> None:
    state, decay, is_null = context.state, context.parameter, np.isnan(value)
    heap[state + _COUNT] = heap[state + _COUNT] * decay + (0.0 if is_null else 1.0)
    heap[state + _SUM] = heap[state + _SUM] * decay + (0.0 if is_null else value)


AGGREGATOR = Aggregator(("count", "sum"), read, update, 2)
