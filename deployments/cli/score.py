"""`fraudflow score`."""

from typing import Annotated, Any, Literal

import typer

from fraud_core.config.dataset import DatasetConfig
from fraud_core.utils.threads import limit_threads


def register_commands(app: typer.Typer) -> None:
    app.command()(score)


def _create_file_option(key: str) -> Any:
    return typer.Option(help=DatasetConfig.model_fields[key].description)


def score(
    model: Annotated[str, typer.Argument(help="A model's directory, or models:/NAME@champion.")],
    file: Annotated[str, typer.Argument(help="The rows to score: a file, directory, glob or URL.")],
    out: Annotated[str, typer.Option(metavar="FILE", help="The .csv or .parquet file to write.")],
    history: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Earlier rows. Default: the source trained on."),
    ] = None,
    no_history: Annotated[
        bool, typer.Option("--no-history", help="FILE is its own only history.")
    ] = False,
    allow_stale: Annotated[
        bool, typer.Option("--allow-stale", help="Score although recent history is missing.")
    ] = False,
    event_log: Annotated[
        str | None,
        typer.Option(metavar="URL", help="The service's log, which fills a gap in the history."),
    ] = None,
    reasons: Annotated[bool, typer.Option(help="Give reasons for each flagged row.")] = True,
    threads: Annotated[
        int | None, typer.Option(min=1, help="Most threads to use. Default: the CPU quota.")
    ] = None,
    date_order: Annotated[Literal["dmy", "mdy"] | None, _create_file_option("date_order")] = None,
    decimal: Annotated[Literal[".", ","] | None, _create_file_option("decimal")] = None,
    encoding: Annotated[str | None, _create_file_option("encoding")] = None,
    sheet: Annotated[str | None, _create_file_option("sheet")] = None,
    time_format: Annotated[str | None, _create_file_option("time_format")] = None,
    skip_rows: Annotated[int | None, _create_file_option("skip_rows")] = None,
    skip_footer: Annotated[int | None, _create_file_option("skip_footer")] = None,
) -> None:
    """Give every row a fraud probability and a decision."""
    if threads:
        limit_threads(threads)
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    from tasks.scoring import score_file_with_model

    # Not the flows' bar, which imports Prefect: that takes longer than most files take to score.
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task_id = bar.add_task("loading the model", total=1)

        def show_progress(fraction_done: float, message: str) -> None:
            bar.update(task_id, completed=fraction_done, description=escape(message))

        summary = score_file_with_model(
            model,
            file,
            out,
            reasons=reasons,
            progress=show_progress,
            history=history,
            no_history=no_history,
            allow_stale=allow_stale,
            event_log=event_log,
            date_order=date_order,
            decimal=decimal,
            encoding=encoding,
            sheet=sheet,
            time_format=time_format,
            skip_rows=skip_rows,
            skip_footer=skip_footer,
        )
    typer.echo(summary)
