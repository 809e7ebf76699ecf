"""The text formats of the table's files. Scoring may override them for its input files."""

import codecs
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, Literal
from zoneinfo import ZoneInfo

from pydantic import (
    ValidationError,
    field_validator,
)

from fraud_core.config.section import ConfigSection, define_option, to_option_text
from fraud_core.errors import InputError

EXAMPLE_TIME = datetime(2026, 12, 28, 22, 33, 44, 555666, tzinfo=UTC)  # No field needs padding.


class FileFormatConfig(ConfigSection, frozen=True):
    time_unit: Literal["us", "ms", "s", "m", "h", "d"] | None = define_option(
        "Unit of a numeric time."
    )
    time_format: str | None = define_option("strptime format of `time`, such as %Y-%m-%d-%H.%M.%S.")
    time_zone: str = define_option(
        "Zone of times that state none, and of calendar features.", "UTC"
    )
    date_order: Literal["dmy", "mdy"] | None = define_option(
        "How to read a date such as 03/04/2026."
    )
    decimal: Literal[".", ","] | None = define_option(
        "The decimal separator, where 1,234 is ambiguous."
    )
    encoding: str = define_option("Text encoding of the files.", "utf-8")
    sheet: str | None = define_option("Sheet of an Excel workbook.")
    skip_rows: int | None = define_option("Number of lines above the header.", ge=0)
    skip_footer: int | None = define_option("Number of lines below the last row.", ge=0)

    _convert_sheet = field_validator("sheet", mode="before")(to_option_text)

    @field_validator("time_format")
    @classmethod
    def _validate_time_format(cls, time_format: str | None) -> str | None:
        if time_format is not None:
            try:
                datetime.strptime(EXAMPLE_TIME.strftime(time_format), time_format)
            except (ValueError, re.error):
                raise ValueError(
                    f"{time_format!r} is not a valid format for Python's strptime"
                ) from None
            if not (re.search("%[Yycx]", time_format) and re.search("%[djcx]", time_format)):
                raise ValueError("it needs a year and a day, as in %Y-%m-%d-%H.%M.%S")
        return time_format

    @field_validator("time_zone")
    @classmethod
    def _check_zone(cls, zone: str) -> str:
        try:
            return zone if zone == "UTC" else ZoneInfo(zone).key
        except (KeyError, ValueError, OSError):
            raise ValueError(
                f"{zone!r} is not an IANA time zone: write it like Europe/Paris"
            ) from None

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, encoding: str) -> str:
        try:
            return codecs.lookup(encoding).name
        except LookupError:
            raise ValueError(
                f"{encoding!r} is not a known encoding: write it like cp1252"
            ) from None


FILE_OPTIONS = tuple(FileFormatConfig.model_fields)


def validate_file_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the given `FILE_OPTIONS`, parsed, without those that are None or empty."""
    if unknown := [key for key in options if key not in FILE_OPTIONS]:
        known = ", ".join(("history", "no_history", "allow_stale", *FILE_OPTIONS))
        raise InputError(f"Scoring has no option `{unknown[0]}`: use one of {known}")
    given = {key: value for key, value in options.items() if value not in (None, "")}
    try:
        config = FileFormatConfig(**given)
    except ValidationError as error:
        first = error.errors()[0]
        problem = first["msg"].removeprefix("Value error, ")
        raise InputError(f"The key `{first['loc'][0]}` is wrong: {problem}") from None
    return {key: getattr(config, key) for key in given}
