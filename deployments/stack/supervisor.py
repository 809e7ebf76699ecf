"""The local stack: Prefect, MLflow, workers and deployments, for as long as the command runs."""

import contextlib
import functools
import importlib
import os
from pathlib import Path

from deployments.stack.connection import require_prefect_connection
from deployments.stack.environment import (
    LOOPBACK,
    SHARED_STORAGE_VARIABLES,
    ensure_prefect_secret,
    get_external_prefect_url,
    lock_stack,
    publish_connection,
    use_embedded_prefect,
)
from deployments.stack.servers import (
    create_mlflow_service,
    create_prefect_service,
    get_loopback_url,
    is_healthy,
    require_free_port,
)
from deployments.stack.services import Service, handle_interrupts, supervise_services
from deployments.stack.workers import create_worker_service
from fraud_core.errors import InputError
from fraud_core.settings import get_settings
from fraud_core.utils.redaction import redact_url
from tasks import RUN_HEARTBEAT_SECONDS
from tasks.gpu import has_gpu
from tasks.tracking.locations import TRACKING_URI_VARIABLE, get_external_tracking_uri


def run_stack(
    prefect_port: int, mlflow_port: int, *, nightly: list[Path], demo: bool, workers: bool
) -> None:
    """Start and supervise the workers, and each server for which the user has named none.

    Ctrl-C stops them in reverse order: workers first, servers last.
    """
    prefect_url, mlflow_url = get_loopback_url(prefect_port), get_loopback_url(mlflow_port)
    # A variable may name the very server that is about to start, as the manual suggests.
    if _is_same_server(get_external_prefect_url(), f"{prefect_url}/api"):
        use_embedded_prefect()
    if _is_same_server(get_external_tracking_uri(), mlflow_url):
        os.environ.pop(TRACKING_URI_VARIABLE, None)
    starts_prefect, starts_mlflow = not get_external_prefect_url(), not get_external_tracking_uri()
    if starts_prefect and starts_mlflow and prefect_port == mlflow_port:
        raise InputError(f"Both servers would use port {mlflow_port}: give --mlflow-port another")
    home = get_settings().home
    with lock_stack(), handle_interrupts() as cleanup:
        connection = {k: v for k in SHARED_STORAGE_VARIABLES if (v := os.environ.get(k))}
        if starts_prefect:
            require_free_port(prefect_port, "--prefect-port")
            connection |= {
                "PREFECT_API_URL": f"{prefect_url}/api",
                "PREFECT_API_AUTH_STRING": ensure_prefect_secret(),
                "PREFECT_FLOWS_HEARTBEAT_FREQUENCY": str(RUN_HEARTBEAT_SECONDS),
            }
        if starts_mlflow:
            require_free_port(mlflow_port, "--mlflow-port")
            connection["FRAUDFLOW_MLFLOW_URL"] = mlflow_url
        os.environ.update(connection)
        print("Starting the stack.", flush=True)
        services = _start_servers(
            cleanup,
            prefect_port if starts_prefect else None,
            mlflow_port if starts_mlflow else None,
        )

        from deployments.definitions import (
            list_flow_names,
            register_deployments,
            require_unshared_pools,
        )
        from deployments.stack.stale_runs import watch_stale_runs

        pools = ["cpu", *["gpu"] * has_gpu()] if workers else []
        if pools and not starts_prefect:
            require_unshared_pools(pools)
        schedules = register_deployments(nightly, schedule_demo=starts_prefect and starts_mlflow)
        if starts_prefect:  # On the user's server, other teams' flows may have the same names.
            cleanup.enter_context(watch_stale_runs(list_flow_names()))
        services += [cleanup.enter_context(create_worker_service(pool)) for pool in pools]

        cleanup.enter_context(publish_connection(connection, home / "stack.env"))
        env_directory = Path.cwd() if os.access(Path.cwd(), os.W_OK) else home
        cleanup.enter_context(publish_connection(connection, env_directory / ".env"))
        summary = _format_summary(prefect_url, mlflow_url, schedules, env_directory)
        print(f"The stack is up.\n{summary}", flush=True)
        if demo:
            _run_demo(services)
            print(f"\nThe stack is still up.\n{summary}", flush=True)
        supervise_services(services)


def _is_same_server(url: str | None, loopback_url: str) -> bool:
    return url is not None and url.replace("://localhost:", f"://{LOOPBACK}:") == loopback_url


def _start_servers(
    cleanup: contextlib.ExitStack, prefect_port: int | None, mlflow_port: int | None
) -> list[Service]:
    """Start each server that has a port, and return when all are healthy."""
    servers: list[tuple[Service, str]] = []
    if prefect_port:
        prefect = create_prefect_service(prefect_port, ensure_prefect_secret())
        servers.append((cleanup.enter_context(prefect), f"{get_loopback_url(prefect_port)}/api"))
    else:
        require_prefect_connection()
    if mlflow_port:
        from tasks.tracking.database import prepare_database

        prepare_database()
        mlflow = create_mlflow_service(mlflow_port)
        servers.append((cleanup.enter_context(mlflow), get_loopback_url(mlflow_port)))
    # Prefect reads its settings at import, so not earlier. The servers start meanwhile.
    importlib.import_module("deployments.definitions")
    for server, url in servers:
        server.wait_until(functools.partial(is_healthy, f"{url}/health"))
    return [server for server, _ in servers]


def _format_summary(
    prefect_url: str, mlflow_url: str, schedules: list[str], env_directory: Path
) -> str:
    if uri := get_external_tracking_uri():
        mlflow_url = f"{redact_url(uri)}  (from {TRACKING_URI_VARIABLE})"
    else:  # Without the workflow type, MLflow opens in its layout for generative models.
        mlflow_url = (
            f"{mlflow_url}/#/experiments?workflowType=machine_learning"
            f"  (tracking URI: {mlflow_url})"
        )
    if api_url := get_external_prefect_url():
        prefect_line = f"{api_url}  (from PREFECT_API_URL)"
    else:
        prefect_line = f"{prefect_url}  (sign in with the line in {get_settings().home / 'secret'})"
    return (
        f"  MLflow   {mlflow_url}\n"
        f"  Prefect  {prefect_line}\n"
        + "".join(f"  {line}\n" for line in schedules)
        + f"In {env_directory}, run: prefect deployment run benchmark/full --watch\n"
        "Ctrl-C stops everything."
    )


def _run_demo(services: list[Service]) -> None:
    from prefect import get_client

    with get_client(sync_client=True) as client:
        deployment = client.read_deployment_by_name("benchmark/quick")
        run = client.create_flow_run_from_deployment(deployment.id)
        print("\nRunning benchmark/quick.", flush=True)

        def has_ended() -> bool:
            state = client.read_flow_run(run.id).state
            if state is None or not state.is_final():
                return False
            print(f"benchmark/quick: {state.name}. {state.message or ''}", flush=True)
            return True

        supervise_services(services, until=has_ended)
