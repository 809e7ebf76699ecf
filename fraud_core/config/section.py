"""The base class of the dataset file's sections."""

from collections.abc import Mapping
from typing import Any, get_args, get_origin

from pydantic import BaseModel, Field


class ConfigSection(
    BaseModel, frozen=True, extra="forbid", hide_input_in_errors=True, defer_build=True
):
    """A group of options. A field's name is its key in dataset files and in saved models.

    `DatasetConfig` inherits from every section, so validators need distinct names across them.
    """


def define_option(description: str, default: object = None, **constraints: Any) -> Any:
    """Return a field whose `description` is also its command-line help."""
    return Field(default, description=description, **constraints)


def to_option_text(value: object) -> object:
    """Convert a TOML number or list to the text that a command-line option would give."""
    if isinstance(value, list):
        return ",".join(map(str, value))
    return str(value) if isinstance(value, int | float) else value


def is_table_valued(annotation: Any) -> bool:
    """Return whether a field of this type is a TOML table, or an array of tables."""
    base = get_origin(annotation) or annotation
    if isinstance(base, type) and issubclass(base, Mapping | BaseModel):
        return True
    return any(map(is_table_valued, get_args(annotation)))
