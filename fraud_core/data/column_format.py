"""One column's text format. Saved with models, so it holds no identifying value."""

import hashlib
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, SerializerFunctionWrapHandler, model_serializer

DecimalSeparator = Literal[".", ","]
DateOrder = Literal["dmy", "mdy"]
# "mixed": values that can be read in two ways are refused, because the evidence conflicts.
MIXED: Literal["mixed"] = "mixed"


class ColumnFormat(BaseModel, frozen=True, validate_by_name=True, serialize_by_alias=True):
    """Everything besides the value itself that decides its parsed value."""

    # Numbers and dates.
    decimal: DecimalSeparator | Literal["mixed"] | None = None
    date_order: DateOrder | Literal["mixed"] | None = None
    placeholders: tuple[str, ...] = ()  # Digests of words that stand for a missing value.
    is_flag: bool = False  # May be written as true and false.
    # A time of day, parsed to hours.
    is_time_of_day: Annotated[bool, Field(alias="is_clock")] = False
    is_duration: bool = False  # Parsed to seconds.
    is_serial_date: bool = False  # With time_unit="d", days count from Excel's epoch.
    unit: str | None = None  # May precede or follow each number, such as km.
    currencies: tuple[str, ...] = ()  # ISO codes that the amount's currency symbol may stand for.
    negative_marker: Literal["DR", "CR"] | None = None  # The other marker is positive.

    # Identifiers and categories.
    width: int | None = None  # Digit strings are zero-padded to it. None: 007 and 7 differ.
    group_separator: str | None = None  # Characters to remove from 12,345. "": 12,345 is literal.
    uuid_style: Literal["dashed", "compact"] | None = None
    is_uppercase: bool = False  # Of UUIDs.
    is_nested: bool = False  # Lists or objects, which JSON text and a nested dtype give alike.
    # Training values that pandas reads as NaN; "" is null.
    na_values: tuple[str, ...] | None = None
    lossy_type: Literal["float", "number"] | None = None  # Cannot represent every training value.

    # Labels.
    legitimate_values: tuple[str, ...] = ()  # Digests.

    # Migrated from format 1, which saved no text format and parsed placeholder dates as dates.
    is_legacy: bool = False

    @model_serializer(mode="wrap")
    def _omit_defaults(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        defaults = serialize(DEFAULT_FORMAT)
        return {key: value for key, value in serialize(self).items() if value != defaults[key]}

    def replace(self, **changes: Any) -> "ColumnFormat":
        return self.model_copy(update=changes)


DEFAULT_FORMAT = ColumnFormat()


def compute_word_digest(word: str) -> str:
    """Return what a format stores in place of a placeholder or a label value."""
    return hashlib.sha256(word.strip().casefold().encode()).hexdigest()[:16]
