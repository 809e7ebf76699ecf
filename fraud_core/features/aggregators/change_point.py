"""The Shiryaev-Roberts statistic. Values are likelihood ratios of a change.

It sums, over every event at which the change may have begun, the product of the ratios since
then. `parameter` is the probability that a change lasts one more event.
"""

import numpy as np

from fraud_core.features.aggregators.base import Aggregator, Context, Outputs
from fraud_core.utils.jit import jit_internal

_MAX_STATISTIC = 1e6


@jit_internal
def read(heap: np.ndarray, context: Context) -> Outputs:
    statistic = heap[context.state]
    return statistic if statistic > 0 else np.nan, 0.0, 0.0


@jit_internal
def update(heap: np.ndarray, context: Context, value: float) -> None:
    statistic = (heap[context.state] * context.parameter + 1) * value
    heap[context.state] = min(statistic, _MAX_STATISTIC)


AGGREGATOR = Aggregator(("statistic",), read, update, 1)
