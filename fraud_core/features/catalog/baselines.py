"""Behavioural baselines: how far an event is from its entity's usual numbers and categories."""

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fraud_core.features.catalog.entity import Entity
from fraud_core.features.expression import Constant, Expression, Key
from fraud_core.features.spec import Family, FeatureSpec
from fraud_core.features.units import format_window

HALF_LIVES = (2, 5, 15)  # In events.
LAG_COUNT = 3
NEW_VALUE_WINDOW = "30d"
PRIOR_EVENT_COUNT = 3  # The weight of a baseline's prior.
MAX_Z_SCORE = 4  # Clipping keeps one outlier from dominating the change-point statistic.
CHANGE_PERSISTENCE = 0.85  # The probability that a change lasts one more event.
_MIN_RELATIVE_VARIANCE = 1e-12  # Anything smaller is the rounding error of the subtraction.
_CONSTANT_HISTORY_DEVIATION = 0.01  # Stands for the deviation of equal values, relative to them.


class NumericBaseline:
    """An entity's mean and variance of a column."""

    def __init__(self, entity: Entity, column: str, value: Expression, is_log_scaled: bool) -> None:
        self._entity, self._column = entity, column
        self._value = value.apply("arcsinh") if is_log_scaled else value
        self._mean = entity.average_values(self._value)
        squared_mean = self._mean * self._mean
        variance = entity.average_values(self._value * self._value) - squared_mean
        self._variance = variance.keep_where(variance > squared_mean * _MIN_RELATIVE_VARIANCE, 0)

    def build_z_score_spec(self, scores_constant_history: bool) -> FeatureSpec:
        """With `scores_constant_history`, two or more equal values give a z-score, and not NaN."""
        entity, column = self._entity, self._column
        deviation = self._variance.apply("sqrt")
        if scores_constant_history:
            magnitude = self._mean.apply("abs")
            floor = magnitude.keep_where(magnitude, 1) * _CONSTANT_HISTORY_DEVIATION
            floor = floor.keep_where(entity.count_events(value=self._value) > 1)
            deviation = deviation.keep_where(deviation, floor)
        return entity.create_spec(
            f"{column}_z_score",
            f"{column} in deviations from usual",
            f"{column} is {{}} standard deviations from this {entity.name}'s usual",
            (self._value - self._mean) / deviation,
            column,
            family=Family.BASELINE,
        )

    def build_trend_specs(self) -> Iterator[FeatureSpec]:
        entity, column = self._entity, self._column
        against = f"against this {entity.name}'s usual"
        yield entity.create_spec(
            f"{column}_residual",
            f"{column} against usual",
            f"{column} is {{way}} {against}",
            self._value - self._mean,
            column,
            family=Family.BASELINE,
        )
        for lag in range(1, LAG_COUNT + 1):
            yield entity.create_spec(
                f"{column}_residual_lag_{lag}",
                f"{column} {lag} back against usual",
                f"{column} was {{way}} {lag} rows back, {against}",
                entity.get_lagged_value(self._value, lag) - self._mean,
                column,
                family=Family.BASELINE,
            )
        for half_life in HALF_LIVES:
            yield entity.create_spec(
                f"{column}_residual_decayed_{half_life}",
                f"recent {column} ({half_life}) against usual",
                f"{column} was {{way}} over the last {2 * half_life} rows or so, {against}",
                entity.average_recent_values(self._value, half_life) - self._mean,
                column,
                family=Family.BASELINE,
            )

    def standardize_value(self) -> Expression:
        """Return the z-score of a log-scaled value, with the variance shrunk towards 1."""
        count = self._entity.count_events()
        variance = (self._variance * count + PRIOR_EVENT_COUNT) / (count + PRIOR_EVENT_COUNT)
        return ((self._value - self._mean) / variance.apply("sqrt")).apply("coalesce", 0)


class CategoricalBaseline:
    """How often an entity has had this event's value of a column."""

    def __init__(self, entity: Entity, key: Key) -> None:
        self._entity, self._column = entity, key.column
        self._count = entity.aggregate("value_count", "count", item=(key,))
        is_mode = self._count.apply("equal", replace(self._count, output="mode_count"))
        self._is_mode = is_mode.keep_where(entity.count_events())

    def build_frequency_spec(self) -> FeatureSpec:
        entity, column = self._entity, self._column
        return entity.create_spec(
            f"{column}_frequency",
            f"share of rows with this {column}",
            f"{{%}} of this {entity.name}'s earlier rows had this {column}",
            self._count / entity.count_events(),
            column,
            family=Family.BASELINE,
        )

    def build_new_value_spec(self) -> FeatureSpec:
        entity, column, window = self._entity, self._column, NEW_VALUE_WINDOW
        return entity.create_spec(
            f"new_{column}_count_{window}",
            f"rows with a new {column} in {window}",
            f"this {entity.name} was seen with a new {column} {{}} times in the last "
            + format_window(window),
            entity.count_events(window, where=self._count.apply("equal", 0)),
            column,
            family=Family.LINK,
        )

    def build_trend_specs(self) -> Iterator[FeatureSpec]:
        entity, column = self._entity, self._column
        mode = f"this {entity.name}'s usual {column}"
        yield entity.create_spec(
            f"{column}_is_mode",
            f"usual {column}",
            f"this is {{not}}{mode}",
            self._is_mode,
            column,
            family=Family.BASELINE,
        )
        for lag in range(1, LAG_COUNT):
            yield entity.create_spec(
                f"{column}_is_mode_lag_{lag}",
                f"usual {column} {lag} back",
                f"{lag} rows back, it was {{not}}{mode}",
                entity.get_lagged_value(self._is_mode, lag),
                column,
                family=Family.BASELINE,
            )
        for half_life in HALF_LIVES[:2]:
            yield entity.create_spec(
                f"{column}_is_mode_decayed_{half_life}",
                f"recent share of usual {column} ({half_life})",
                f"{{%}} of the last {2 * half_life} rows or so had {mode}",
                entity.average_recent_values(self._is_mode, half_life),
                column,
                family=Family.BASELINE,
            )

    def standardize_value(self) -> Expression:
        """Return a z-score: positive for the entity's most frequent value, else negative."""
        count = self._entity.count_events()
        mode_count = self._entity.average_values(self._is_mode).apply("coalesce", 0) * count
        probability = (mode_count + PRIOR_EVENT_COUNT / 2) / (count + PRIOR_EVENT_COUNT)
        deviation = (probability * (1 - probability)).apply("sqrt")
        return ((self._is_mode - probability) / deviation).apply("coalesce", 0)


def build_change_point_specs(
    entity: Entity, column: str, amount: NumericBaseline, categories: Sequence[CategoricalBaseline]
) -> Iterator[FeatureSpec]:
    """Yield the evidence that the latest events have shifted, for each direction of shift.

    A takeover shows as several weak signals over several events, which a tree cannot sum itself.
    """
    amount_score = _clip_z_score(amount.standardize_value())
    category_score: Expression = Constant(0.0)
    shifts = [(1.0, 0.0, "")]
    if categories:
        total = functools.reduce(operator.add, (c.standardize_value() for c in categories))
        category_score = _clip_z_score(total / math.sqrt(len(categories)))
        shifts += [(0.5, -0.5, " and unusual choices"), (0.5, 0.5, " and usual choices")]
    for (amount_shift, category_shift, suffix), sign in itertools.product(shifts, (-1, 1)):
        log_ratio = amount_score * (sign * amount_shift) + category_score * category_shift
        ratio = (log_ratio - (amount_shift**2 + category_shift**2) / 2).apply("exp")
        statistic = entity.aggregate(
            "change_point", "statistic", ratio, parameter=CHANGE_PERSISTENCE
        )
        shift = f"{'higher' if sign > 0 else 'lower'} {column}{suffix}"
        yield entity.create_spec(
            f"shift_to_{shift}",
            f"shift to a {shift}",
            f"the signs that this {entity.name} had shifted to a {shift} were {{way}}",
            statistic.apply("log"),
            column,
            family=Family.CHANGE_POINT,
        )


def _clip_z_score(score: Expression) -> Expression:
    return score.apply("maximum", -MAX_Z_SCORE).apply("minimum", MAX_Z_SCORE)


def build_running_statistics(
    group: Entity, value: Expression, prior_deviation: float
) -> tuple[Expression, Expression]:
    """Return the winsorised mean of the group's earlier values, and their shrunk deviation."""
    mean = group.average_values(value)
    limit = MAX_Z_SCORE * prior_deviation
    clipped = value.apply("maximum", mean - limit).apply("minimum", mean + limit)
    clipped = clipped.apply("coalesce", value)
    level = group.average_values(clipped)
    residual = (value - level).apply("abs").apply("minimum", 2 * limit)
    total = group.sum_values(residual) + PRIOR_EVENT_COUNT * prior_deviation
    return level, total / (group.count_events(value=residual) + PRIOR_EVENT_COUNT)
