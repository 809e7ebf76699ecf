"""`fraudflow benchmark`."""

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
    app.command("benchmark")(run_benchmark)


@add_dataset_options
def run_benchmark(
    data: Annotated[
        list[str], typer.Argument(help="Built-in names (such as ato), tables or dataset files.")
    ],
    options: dict[str, Any],
    models: ModelsOption = "",
    out: OutputDirectoryOption = None,
    seed: SeedOption = 0,
    threads: ThreadsOption = None,
) -> None:
    """Train and compare models on a table, and say which to trust."""
    from deployments.cli.flow_runner import ensure_prefect_server, run_flow

    with ensure_prefect_server():  # First, so that the imports overlap its start-up.
        from fraud_core.data.describe import load_dataset
        from fraud_core.data.header_check import validate_local_header
        from fraud_core.models.catalog import FAMILIES, choose_models, validate_model_settings
        from fraud_core.utils.imports import import_xgboost_without_sklearn
        from tasks.datasets import choose_datasets

        model_names = parse_model_names(models)
        specs = choose_models(model_names)
        datasets = choose_datasets([load_dataset(name, **options) for name in data])
        for dataset in datasets:
            validate_model_settings(dataset)
        output_directory = resolve_output_directory(out)
        if len(datasets) == 1:  # With several, the flow reports a failure and continues.
            validate_local_header(datasets[0])
        if not any(FAMILIES[spec.family].plugin for spec in specs):
            import_xgboost_without_sklearn()  # Feature selection uses it.

        from flows.benchmark import benchmark as benchmark_flow

        run_flow(
            benchmark_flow,
            datasets=datasets,
            models=model_names,
            out=output_directory,
            seed=seed,
            threads=threads,
        )
