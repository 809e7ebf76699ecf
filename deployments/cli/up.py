"""`fraudflow up`, `fraudflow deploy` and `fraudflow worker`."""

import os
from pathlib import Path
from typing import Annotated, Literal

import typer

from fraud_core.errors import InputError
from fraud_core.settings import MLFLOW_PORT_VARIABLE, PREFECT_PORT_VARIABLE

NightlyFiles = Annotated[
    list[Path] | None,
    typer.Option(metavar="FILE", help="Dataset file to retrain on its schedule; repeatable."),
]


def register_commands(app: typer.Typer) -> None:
    app.command("up")(start_stack)
    app.command("deploy")(deploy_flows)
    app.command("worker")(start_worker)


def start_stack(
    prefect_port: Annotated[
        int, typer.Option(min=1, max=65535, envvar=PREFECT_PORT_VARIABLE, help="Prefect's port.")
    ] = 4200,
    mlflow_port: Annotated[
        int, typer.Option(min=1, max=65535, envvar=MLFLOW_PORT_VARIABLE, help="MLflow's port.")
    ] = 5050,
    nightly: NightlyFiles = None,
    demo: Annotated[bool, typer.Option("--demo", help="Run benchmark/quick at once.")] = False,
    workers: Annotated[bool, typer.Option(help="Start workers on this machine.")] = True,
) -> None:
    """Start Prefect, MLflow and workers. Ctrl-C stops them all."""
    from deployments.stack.supervisor import run_stack

    _validate_nightly_files(nightly)
    run_stack(prefect_port, mlflow_port, nightly=nightly or [], demo=demo, workers=workers)


def deploy_flows(
    nightly: NightlyFiles = None,
    cpu_pool: Annotated[str, typer.Option(metavar="NAME", help="Work pool for flows.")] = "cpu",
    gpu_pool: Annotated[
        str, typer.Option(metavar="NAME", help="Work pool for fine-tuning.")
    ] = "gpu",
) -> None:
    """Register work pools and deployments on the Prefect server of PREFECT_API_URL."""
    from deployments.stack.connection import log_prefect_location, require_prefect_connection
    from deployments.stack.environment import get_external_prefect_url
    from tasks.tracking.locations import get_mlflow_ui_url, log_tracking_location

    if "PREFECT_API_URL" not in os.environ:
        raise InputError(
            "No Prefect server is configured: set PREFECT_API_URL, or run `fraudflow up`"
        )
    if cpu_pool == gpu_pool:
        raise InputError("--cpu-pool and --gpu-pool must differ: a flow waits for its child run")
    _validate_nightly_files(nightly)
    log_prefect_location()
    if get_mlflow_ui_url():
        log_tracking_location()
    else:
        typer.echo("MLflow: each worker's MLFLOW_TRACKING_URI, or else the database in its home")
    require_prefect_connection()

    from deployments.definitions import list_deployment_names, register_deployments

    schedules = register_deployments(
        nightly or [], cpu_pool, gpu_pool, schedule_demo=not get_external_prefect_url()
    )
    typer.echo("\n".join([f"Registered {', '.join(list_deployment_names())}.", *schedules]))
    typer.echo(f"Where fraudflow is installed, run: prefect worker start --pool {cpu_pool}")


def start_worker(
    pool: Annotated[Literal["cpu", "gpu"], typer.Option(help="Pool to take runs from.")] = "gpu",
    env_file: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The file that `fraudflow up` wrote. Default: .env"),
    ] = None,
) -> None:
    """Join a running stack as a worker, from any machine."""
    from deployments.stack.workers import run_worker

    run_worker(pool, env_file)


def _validate_nightly_files(files: list[Path] | None) -> None:
    from fraud_core.data.describe import load_dataset
    from fraud_core.models.catalog import validate_model_settings
    from fraud_core.nightly.night import require_retrainable

    for dataset in map(load_dataset, files or ()):
        require_retrainable(dataset)
        validate_model_settings(dataset)
