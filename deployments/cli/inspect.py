"""`fraudflow inspect`."""

import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from deployments.cli.options import add_dataset_options
from fraud_core.errors import InputError
from fraud_core.utils.redaction import redact_urls


def register_commands(app: typer.Typer) -> None:
    app.command()(inspect)


@add_dataset_options
def inspect(
    data: Annotated[str, typer.Argument(help="A table, a dataset file or a built-in name.")],
    options: dict[str, Any],
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Dataset file to write. Default: NAME.toml, here."),
    ] = None,
) -> None:
    """Show a table's columns, fraud rate and leaks, and write a dataset file to edit."""
    from fraud_core.data.dataset_file import render_dataset_file
    from fraud_core.data.describe import load_dataset
    from fraud_core.inspection import inspect_dataset
    from fraud_core.models.catalog import validate_model_settings
    from fraud_core.report.inspection import print_inspection

    dataset = load_dataset(data, **options)
    validate_model_settings(dataset)
    path = out or Path(f"{dataset.name}.toml")
    if path.suffix.lower() != ".toml":
        raise InputError(f"{path} is not a dataset file name: end `--out` in .toml")

    inspection = inspect_dataset(dataset)
    print_inspection(inspection)
    if path.exists():
        typer.echo(f"{path} exists and was not overwritten: give --out another name.")
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    text = render_dataset_file(
        inspection.dataset, path.parent, inspection.column_names, inspection.guessed_options
    )
    if text != redact_urls(text):
        path.touch(0o600)  # The file may hold a URL's secret.
    path.write_text(text, encoding="utf-8")
    typer.echo(f"Wrote {path}. Check it, then run: fraudflow benchmark {shlex.quote(str(path))}")
