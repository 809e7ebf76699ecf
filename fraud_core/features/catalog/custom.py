"""The features that a dataset file defines in `[[aggregates]]`."""

from fraud_core.config.aggregates import AggregateConfig
from fraud_core.config.times import MICROSECONDS
from fraud_core.features.catalog.entity import EVENT_TIME, Entity
from fraud_core.features.expression import ONE, Column, Expression, Key, KeyHash
from fraud_core.features.spec import FeatureSpec
from fraud_core.features.units import format_window

NUMERIC_FUNCTIONS = ("sum", "mean", "std", "min", "max")
_MIN_RELATIVE_VARIANCE = 1e-12  # Anything smaller is the rounding error of the subtraction.


def build_custom_spec(config: AggregateConfig, is_numeric: bool, is_money: bool) -> FeatureSpec:
    """`is_numeric` and `is_money` describe `config.column`."""
    placeholder = "{money}" if is_money and "count" not in config.function else "{}"
    description = f"{config.name} is {placeholder}"
    if config.function == "time_since_last":
        description = f"{config.name} is {{seconds}}"
    elif config.function == "last" and not is_numeric:
        description = f"{config.column} is {{not}}the same as in the last row of {config.name}"
    elif config.window:
        scope = " and ".join(config.by)
        description += f" for this {scope} in the last {format_window(config.window)}"
    return FeatureSpec(
        id=config.name,
        name=config.name,
        expression=_build_expression(config, is_numeric),
        description=description,
    )


def _build_expression(config: AggregateConfig, is_numeric: bool) -> Expression:
    entity, window = Entity(config.name, tuple(map(Key, config.by))), config.window
    where: Expression = Column(config.filter_column) if config.filter_column else ONE
    value: Expression = ONE
    if config.column:
        value = Column(config.column) if is_numeric else KeyHash(Key(config.column))
    count = entity.count_events(window, value, where=where)
    match config.function:
        case "count":
            return count
        case "count_distinct":
            return entity.count_distinct(Key(config.column or ""), window, where=where)
        case "sum":
            return entity.sum_values(value, window, where=where)
        case "mean":
            return entity.average_values(value, window, where=where)
        case "max":
            return entity.find_maximum(value, window, where=where)
        case "min":
            return 0 - entity.find_maximum(0 - value, window, where=where)
        case "std":
            mean = entity.average_values(value, window, where=where)
            variance = entity.average_values(value * value, window, where=where) - mean * mean
            variance = variance.keep_where(variance > mean * mean * _MIN_RELATIVE_VARIANCE, 0)
            return (variance * count / (count - 1)).apply("sqrt").keep_where(count > 1)
    where = where * value.is_present()
    if config.function == "time_since_last":
        elapsed = EVENT_TIME - entity.get_lagged_value(EVENT_TIME, where=where)
        return (elapsed.apply("maximum", 0) / MICROSECONDS["s"]).keep_where(count)
    last = entity.get_lagged_value(value, where=where)
    return (last if is_numeric else last.compare_to(value)).keep_where(count)
