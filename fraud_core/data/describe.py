"""Building a `DatasetConfig` from a built-in name, a table or a dataset file."""

import contextlib
import difflib
import os
import re
import tomllib
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from fraud_core.config.dataset import DatasetConfig
from fraud_core.config.locations import is_sql_url, parse_sql_url
from fraud_core.config.section import is_table_valued
from fraud_core.data.enrichment.computed import list_referenced_columns
from fraud_core.data.frames import is_frame, save_frame
from fraud_core.data.sources import fdb, generated
from fraud_core.data.sources.factory import is_built_in
from fraud_core.errors import InputError
from fraud_core.utils.redaction import REDACTED, redact_url

BUILT_IN_DATASETS: dict[str, DatasetConfig] = generated.DATASETS | fdb.DATASETS
_DEFAULT_NAME = "table"
_PATH_OPTIONS = ("source", "reports")
_SPLIT_OPTIONS = ("split", "test_fraction", "test_from", "train_column")


def load_dataset(data: Any, **options: Any) -> DatasetConfig:
    """Return the description of a dataset. No row is read.

    Args:
        data: A built-in name; a file, directory, glob, URL or database URL; a dataset file; or a
            pandas, Polars or Arrow table, which is copied to a Parquet file in the home.
        **options: Keys of a dataset file. Those that are not None override the dataset's own.

    Returns:
        The dataset, with absolute paths.

    Raises:
        InputError: `data` names nothing, or a key is unknown or invalid.

    Example:
        >>> load_dataset("ato-small", test_fraction=0.3).entities
        ('account_id',)
    """
    if is_frame(data):
        options["name"] = options.get("name") or _DEFAULT_NAME
    data = _require_location(data, "The dataset")
    overrides = _resolve_paths({k: v for k, v in options.items() if v is not None}, Path.cwd())
    unused_split = None
    if built_in := BUILT_IN_DATASETS.get(data) or _find_generated_dataset(data):
        defaults = built_in.model_dump(exclude_defaults=True)
        if any(key in overrides for key in _SPLIT_OPTIONS):
            unused_split = defaults.pop("train_column", None)  # The options select another split.
    elif is_sql_url(data):
        defaults = _resolve_paths({"source": data}, Path.cwd()) | {"name": _derive_name(data)}
    elif data.lower().endswith(".toml"):
        if "://" in data:
            raise InputError(f"A dataset file must be a local path: download {redact_url(data)}")
        path = Path(data).expanduser().absolute()
        defaults = {"name": _derive_name(path.name)} | _resolve_paths(
            _read_dataset_file(path), path.parent
        )
    elif data.startswith(fdb.PREFIX) or not (re.search(r"[./*]", data) or Path(data).exists()):
        raise InputError(
            f"{data!r} is neither a file nor a built-in dataset: give a table, a dataset file, "
            f"or one of {', '.join(BUILT_IN_DATASETS)}"
        )
    else:
        defaults = _resolve_paths({"source": data}, Path.cwd())
        defaults["name"] = _derive_name(defaults["source"])
    try:
        dataset = DatasetConfig.model_validate(_fill_database_urls(defaults | overrides))
    except ValidationError as error:
        raise InputError(_describe_validation_error(error)) from None
    list_referenced_columns(dataset)  # It refuses an invalid expression.
    if unused_split:
        return dataset.model_copy(update={"ignore": (*dataset.ignore, unused_split)})
    return dataset


def _require_location(value: object, parameter: str) -> str:
    """Return `value` as a name, path or URL. The errors omit it, because it may be the rows."""
    if is_frame(value):
        return str(save_frame(value))
    if not isinstance(value, str | os.PathLike):
        raise InputError(
            f"{parameter} must be a name, path, URL or data frame, not of type "
            f"{type(value).__name__}: convert the rows to a pandas or Polars frame"
        )
    location = str(os.fspath(value))
    if "\n" in location:
        raise InputError(f"{parameter} has several lines: give a file's path, not its content")
    # `Path` removes a URL's second slash, after which `redact_url` does not recognize it.
    if re.match(r"[a-z][a-z\d]+:/[^/]", location):
        raise InputError(
            f"{parameter} is a URL with one slash after its scheme: write it with ://, "
            "and pass it as a string. A dataset file must be a local path"
        )
    return location


def _find_generated_dataset(source: str) -> DatasetConfig | None:
    """Return the built-in dataset with the size and constants that `source` specifies."""
    if not source.startswith(generated.PREFIX):
        return None
    name = source.removeprefix(generated.PREFIX).partition("?")[0]
    return BUILT_IN_DATASETS.get(name, BUILT_IN_DATASETS["ato"]).model_copy(
        update={"source": source}
    )


def _read_dataset_file(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"{path} cannot be opened ({error.strerror}): check the path") from None
    except ValueError as error:
        raise InputError(f"{path.name} is not valid TOML in UTF-8: {error}") from None


def _resolve_paths(options: dict[str, Any], directory: Path) -> dict[str, Any]:
    """Return `options` with each location, also those of lookups, relative to `directory`."""
    resolved: dict[str, Any] = {
        key: _resolve_path(_require_location(options[key], f"`{key}`"), directory)
        for key in _PATH_OPTIONS
        if key in options
    }
    if isinstance(lookups := options.get("lookups"), list | tuple):
        resolved["lookups"] = [
            _resolve_paths(lookup, directory) if isinstance(lookup, dict) else lookup
            for lookup in lookups
        ]
    return options | resolved


def _resolve_path(location: str, directory: Path) -> str:
    if location.startswith("sqlite") and is_sql_url(location):
        with contextlib.suppress(ValueError):  # Validation reports it.
            url = parse_sql_url(location)
            path = _resolve_path(url.database or "", directory)
            return url.set(database=path).render_as_string()
    if "://" in location or is_built_in(location):
        return location
    return os.path.normpath(directory / Path(location).expanduser())


def _fill_database_urls(options: dict[str, Any]) -> dict[str, Any]:
    """A query with no location of its own runs on the database of `source`."""
    if not is_sql_url(source := options.get("source", "")):
        return options
    if options.get("report_query"):
        options = {"reports": source} | options
    if isinstance(lookups := options.get("lookups"), list | tuple):
        options["lookups"] = [
            {"source": source} | each if isinstance(each, dict) and "query" in each else each
            for each in lookups
        ]
    return options


def _derive_name(source: str) -> str:
    """Return the last part of a path that is not a glob, without its suffixes."""
    path = source
    if "://" in source:  # The name is public, so it comes from the path of the redacted URL.
        location = re.split("[?#]", redact_url(source).partition("://")[2])[0]
        path = location.partition("/")[2].replace(REDACTED, "")
    parts = [part for part in path.split("/") if part and "*" not in part]
    stem = re.sub(r"(\.[A-Za-z][A-Za-z0-9]{1,6}){1,2}$", "", parts[-1]) if parts else ""
    return re.sub(r"[^\w.-]+", "-", stem).strip("-.")[:100] or _DEFAULT_NAME


def _describe_validation_error(error: ValidationError) -> str:
    first = error.errors()[0]
    problem = first["msg"].removeprefix("Value error, ")
    if not first["loc"]:
        return problem
    # Inside a table, the path is written as in lookups[0].on. An item of a list is not named.
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in first["loc"])
    key = str(first["loc"][0])
    if key in DatasetConfig.model_fields and is_table_valued(
        DatasetConfig.model_fields[key].annotation
    ):
        key = path.removeprefix(".")
    if first["type"] == "extra_forbidden":
        close = difflib.get_close_matches(key, DatasetConfig.model_fields, n=1)
        close = close if len(first["loc"]) == 1 else []
        fix = f"did you mean `{close[0]}`?" if close else "remove it"
        return f"A dataset has no key `{key}`: {fix}"
    if first["type"] == "tuple_type" and isinstance(first["input"], dict):
        return f"The key `{key}` is a list of tables: write [[{key}]], with double brackets"
    if first["type"] == "missing":
        return f"The dataset file has no `{key}`: add it"
    return f"The key `{key}` is wrong: {problem}"
