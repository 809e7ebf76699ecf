"""`fraudflow backtest`."""

from typing import Annotated, Any

import typer

from deployments.cli.options import (
    ModelsOption,
    OutputDirectoryOption,
    SeedOption,
    ThreadsOption,
    add_dataset_options,
    parse_model_names,
    resolve_output_directory,
)


def register_commands(app: typer.Typer) -> None:
    app.command()(backtest)


@add_dataset_options
def backtest(
    data: Annotated[str, typer.Argument(help="A built-in name, a table or a dataset file.")],
    options: dict[str, Any],
    period: Annotated[
        str, typer.Option(metavar="DURATION", help="Time between retrainings.")
    ] = "14d",
    models: ModelsOption = "",
    out: OutputDirectoryOption = None,
    seed: SeedOption = 0,
    threads: ThreadsOption = None,
) -> None:
    """Retrain and test models period by period, with the labels known at each point."""
    from deployments.cli.flow_runner import ensure_prefect_server, run_flow
    from fraud_core.backtest import validate_backtest_options
    from fraud_core.data.describe import load_dataset
    from fraud_core.data.header_check import validate_local_header
    from fraud_core.models.catalog import choose_models

    model_names = parse_model_names(models)
    choose_models(model_names)
    dataset = load_dataset(data, **options)
    validate_backtest_options(dataset, period)
    output_directory = resolve_output_directory(out)

    with ensure_prefect_server():
        validate_local_header(dataset)

        from flows.backtest import backtest as backtest_flow

        run_flow(
            backtest_flow,
            data=dataset,
            period=period,
            models=model_names,
            out=output_directory,
            seed=seed,
            threads=threads,
        )
