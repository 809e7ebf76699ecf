"""Options that several commands share, among them the plain keys of a dataset file."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from fraud_core.config.dataset import DatasetConfig
from fraud_core.config.section import is_table_valued
from fraud_core.errors import InputError

ModelsOption = Annotated[
    str, typer.Option(metavar="A,B", help="Models to train, or all. Default: the quick ones.")
]
OutputDirectoryOption = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Directory for a copy of the results.")
]
SeedOption = Annotated[int, typer.Option(min=0, help="Seed of every model.")]
ThreadsOption = Annotated[
    int | None, typer.Option(min=1, help="Threads for a model. Default: every core.")
]


def parse_model_names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def resolve_output_directory(path: Path | None) -> str | None:
    """Return `--out` as the absolute path that a flow takes. Raises InputError if it is a file."""
    if path and path.exists() and not path.is_dir():
        raise InputError(f"{path} is a file: give --out a directory")
    return str(path.resolve()) if path else None


def add_dataset_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace a command's `options` parameter by one option per key of `DatasetConfig`."""
    declared = inspect.signature(command).parameters
    added = [
        _build_parameter(key, field)
        for key, field in DatasetConfig.model_fields.items()
        if key not in declared and not is_table_valued(field.annotation)
    ]

    @functools.wraps(command)
    def call_with_options(**arguments: Any) -> None:
        given = {option.name: arguments.pop(option.name) for option in added}
        command(
            **arguments, options={key: value for key, value in given.items() if value is not None}
        )

    parameters = [*(parameter for name, parameter in declared.items() if name != "options"), *added]
    call_with_options.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    call_with_options.__annotations__ = {
        parameter.name: parameter.annotation for parameter in parameters
    }
    return call_with_options


def _build_parameter(key: str, field: FieldInfo) -> inspect.Parameter:
    """Values stay text: `DatasetConfig` parses them, as it does a file's."""
    flag = f"--{key.replace('_', '-')}"
    is_list = tuple in map(get_origin, (field.annotation, *get_args(field.annotation)))
    if field.annotation is bool:
        annotation: Any = Annotated[bool | None, typer.Option(flag, help=field.description)]
    else:
        option = typer.Option(flag, help=field.description, metavar="A,B" if is_list else "VALUE")
        annotation = Annotated[str | None, option]
    return inspect.Parameter(
        key, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )
