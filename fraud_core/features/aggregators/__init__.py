"""The stateful parts of features. A new aggregator also needs a branch in `engine.kernel`."""

from fraud_core.features.aggregators import (
    change_point,
    decay,
    distinct,
    fraud_run,
    lag,
    maximum,
    value_count,
    window,
)

AGGREGATORS = {
    "window": window.AGGREGATOR,
    "decay": decay.AGGREGATOR,
    "lag": lag.AGGREGATOR,
    "value_count": value_count.AGGREGATOR,
    "change_point": change_point.AGGREGATOR,
    "fraud_run": fraud_run.AGGREGATOR,
    "distinct": distinct.AGGREGATOR,
    "maximum": maximum.AGGREGATOR,
}
