"""The definition of a feature. It is saved with a model, and holds no data."""

import math
import zlib
from collections.abc import Callable
from enum import StrEnum
from functools import cached_property
from typing import Annotated

from pydantic import BaseModel, PlainSerializer, PlainValidator

from fraud_core.features.expression import (
    Aggregate,
    Expression,
    Key,
    format_expression,
    parse_expression,
    walk_expression,
)
from fraud_core.features.units import format_duration, format_money, format_number

StoredExpression = Annotated[
    Expression,
    PlainValidator(lambda value: parse_expression(value) if isinstance(value, str) else value),
    PlainSerializer(format_expression),
]
_FORMATTERS: dict[str, Callable[[float], str]] = {
    "{}": format_number,
    "{%}": lambda value: f"{format_number(100 * value)}%",
    "{money}": format_money,
    "{duration}": format_duration,  # Of a value in days.
    "{seconds}": lambda value: format_duration(value / 86_400),
    "{way}": lambda value: "high" if value > 0 else "low",
    "{not}": lambda value: "" if value else "not ",
}


class Family(StrEnum):
    """The type of a feature. The value is the prefix of its reason code."""

    CALENDAR = "CAL"
    VELOCITY = "VEL"
    AMOUNT = "AMT"
    AGE = "AGE"
    BASELINE = "BEH"
    CHANGE_POINT = "CHG"
    LINK = "LNK"
    DECLINE = "DCL"
    GEOGRAPHY = "GEO"
    COUNTERPARTY = "CPY"
    LABEL = "FRD"
    TWO_HOP = "HOP"
    RATIO = "RAT"
    PEER_GROUP = "GRP"
    CODE = "COD"
    KEY = "KEY"  # The value is a hash bucket, which the encoder replaces with its fraud rate.
    CUSTOM = "USR"


def build_reason_code(prefix: str, identifier: str) -> str:
    """Return a short code that depends on its arguments alone, such as `VEL-3F2A9`."""
    return f"{prefix}-{zlib.crc32(identifier.encode()) >> 12:05X}"


class FeatureSpec(BaseModel, frozen=True):
    """A point-in-time feature, computed by the same functions in training and in serving.

    Attributes:
        id: Stable identifier, such as `card__count_1h`.
        name: Display name, such as `card: rows in 1h`. Models refer to their inputs by it.
        expression: The computation, with its key columns, filters, aggregators and windows.
        description: Template for a reason; see `describe_value`.
        subject: Input column that the feature is about. They count as one reason.
        family: Type of the feature. Selection tests the features of one family and key together.
    """

    id: str
    name: str
    expression: StoredExpression
    description: str
    subject: str | None = None
    family: Family = Family.CUSTOM

    @cached_property
    def code(self) -> str:
        """The reason code. It is the same in every model that has this feature."""
        return build_reason_code(self.family, self.id)

    @cached_property
    def aggregates(self) -> list[Aggregate]:
        return [node for node in walk_expression(self.expression) if isinstance(node, Aggregate)]

    @cached_property
    def partition_key(self) -> Key | None:
        """A key whose values have independent histories for this feature, if there is one."""
        if any(aggregate.lookup for aggregate in self.aggregates):
            return None
        keys = {aggregate.by[0] for aggregate in self.aggregates}
        return key if len(keys) == 1 and (key := keys.pop()).match == "exact" else None

    @property
    def partition_column(self) -> str | None:
        """The column of `partition_key`, if that is a whole column."""
        return key.column if (key := self.partition_key) and not key.part else None

    def describe_value(self, value: float) -> str:
        """Return the reason for `value`. `_FORMATTERS` lists the placeholders of a template."""
        if math.isnan(value):
            cause = "history" if self.aggregates else "value"
            return f"there is no {cause} for {self.name}"
        text = self.description
        for placeholder, format_value in _FORMATTERS.items():
            if placeholder in text:
                text = text.replace(placeholder, format_value(value))
        return text
