"""`fraudflow serve`."""

from typing import Annotated

import typer

DEFAULT_PORT = 8000


def register_commands(app: typer.Typer) -> None:
    app.command()(serve)


def serve(
    model: Annotated[str, typer.Argument(help="A model's directory, or models:/NAME@champion.")],
    port: Annotated[int, typer.Option(help="The port to listen on.")] = DEFAULT_PORT,
    host: Annotated[
        str, typer.Option(help="Any other than loopback needs FRAUDFLOW_API_TOKEN.")
    ] = "127.0.0.1",
    history: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Earlier rows. Default: the source trained on."),
    ] = None,
    no_history: Annotated[
        bool, typer.Option("--no-history", help="Start with no earlier rows.")
    ] = False,
    event_log: Annotated[
        str | None,
        typer.Option(metavar="URL", help="A file, or redis://... Default: a file in the home."),
    ] = None,
    retention: Annotated[
        str | None,
        typer.Option(help="How long events are logged. Default: label_delay + 14d, at least 30d."),
    ] = None,
    shadow: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="A second model, whose scores are only logged."),
    ] = None,
) -> None:
    """Score events over HTTP, and remember them."""
    from fraud_core.serving.server import run_server
    from fraud_core.serving.service import ServiceOptions
    from tasks.tracking.model_download import create_model_source

    options = ServiceOptions(
        model=create_model_source(model),
        shadow=create_model_source(shadow) if shadow else None,
        history=history,
        no_history=no_history,
        event_log_url=event_log,
        retention=retention,
    )
    run_server(options, host, port)
