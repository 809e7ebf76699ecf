"""Writing a `DatasetConfig` as a dataset file."""

import json
import os
import re
from collections.abc import Callable, Collection
from datetime import date
from pathlib import Path
from typing import Any

from fraud_core.config.dataset import DatasetConfig
from fraud_core.config.locations import is_sql_url, redact_location
from fraud_core.config.section import is_table_valued
from fraud_core.data.parsing.time_columns import find_time_columns

_EXAMPLE_OPTIONS: dict[str, Any] = {
    **dict.fromkeys(("label", "id", "time", "amount"), "COLUMN"),
    **dict.fromkeys(("entities", "ignore", "keep"), ("COLUMN",)),
    "label_delay": "30d",
}


def format_dataset_file(dataset: DatasetConfig) -> str:
    """Return `dataset` as TOML, without any password or signed query."""
    options = _map_locations(_dump_options(dataset), redact_location)
    return "\n".join(_format_option(key, options[key]) for key in _sort_keys(options)) + "\n"


def render_dataset_file(
    dataset: DatasetConfig, directory: Path, columns: list[str], guessed_options: Collection[str]
) -> str:
    """Return a commented dataset file to be saved in `directory`. A signed URL stays whole."""

    def format_location(location: str) -> str:
        if Path(location).is_absolute():
            return Path(os.path.relpath(location, directory.resolve())).as_posix()
        return redact_location(location) if is_sql_url(location) else location

    options = _map_locations(_dump_options(dataset), format_location)
    if "time" in options and options["time"] not in columns:
        time_columns = find_time_columns(options["time"], columns)
        options["time"] = time_columns if len(time_columns) > 1 else options["time"]

    lines = []
    for key in _sort_keys(options.keys() | _EXAMPLE_OPTIONS.keys()):
        if key in options:
            remark = "  # A guess: check it." * (key in guessed_options)
            text = _format_option(key, options[key]) + remark
        else:
            text = f"# {_format_option(key, _EXAMPLE_OPTIONS[key])}"
        lines += [f"# {DatasetConfig.model_fields[key].description}", text, ""]
    return "\n".join(lines)


def _dump_options(dataset: DatasetConfig) -> dict[str, Any]:
    return dataset.model_dump(exclude_defaults=True, exclude_none=True)


def _map_locations(options: dict[str, Any], convert: Callable[[str], str]) -> dict[str, Any]:
    changes: dict[str, Any] = {
        k: convert(options[k]) for k in ("source", "reports") if k in options
    }
    if "lookups" in options:
        changes["lookups"] = [_map_locations(lookup, convert) for lookup in options["lookups"]]
    return options | changes


def _sort_keys(keys: Collection[str]) -> list[str]:
    """Return `keys` in the order of the fields. In TOML, tables must follow the plain keys."""
    fields = DatasetConfig.model_fields
    ordered = [key for key in fields if key in keys]
    return sorted(ordered, key=lambda key: is_table_valued(fields[key].annotation))


def _format_option(key: str, value: Any) -> str:
    def format_table(header: str, table: dict[str, Any]) -> str:
        return "\n".join([header, *(_format_pair(*pair) for pair in table.items())])

    if not is_table_valued(DatasetConfig.model_fields[key].annotation):
        return _format_pair(key, value)
    if isinstance(value, dict):
        return format_table(f"[{key}]", value)
    return "\n\n".join(format_table(f"[[{key}]]", table) for table in value)


def _format_pair(key: str, value: object) -> str:
    name = key if re.fullmatch(r"[\w-]+", key, re.ASCII) else _format_toml(key)
    return f"{name} = {_format_toml(value)}"


def _format_toml(value: object) -> str:
    if isinstance(value, dict):
        return f"{{ {', '.join(_format_pair(*pair) for pair in value.items())} }}"
    return value.isoformat() if isinstance(value, date) else json.dumps(value, ensure_ascii=False)
