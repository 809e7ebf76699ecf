"""Workers, on the stack's machine or on another."""

import os
import socket
from pathlib import Path

import httpx

from deployments.stack.connection import log_prefect_location, require_prefect_connection
from deployments.stack.environment import (
    get_external_prefect_url,
    prepare_home,
    read_connection,
    use_embedded_prefect,
)
from deployments.stack.services import Service, handle_interrupts, supervise_services
from fraud_core.errors import InputError, TransientError


def create_worker_service(pool: str) -> Service:
    # A parent waits for its child, so only the pool of leaf runs may have a limit.
    limit = ["--limit", "1"] if pool == "gpu" else []
    name = f"{socket.gethostname()}-{os.getpid()}"
    options = ["--pool", pool, "--name", name, "--type", "process", "--install-policy", "never"]
    return Service(
        f"{pool}-worker",
        ["prefect", "worker", "start", *options, *limit],
        {
            "PREFECT_WORKER_QUERY_SECONDS": "1",
            "PREFECT_WORKER_HEARTBEAT_SECONDS": "5",
            "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "INFO",
        },
        inherits_stdout=True,
    )


def run_worker(pool: str, env_file: Path | None) -> None:
    """Run a worker until interrupted.

    It joins the stack of `env_file` if given, else PREFECT_API_URL if set, else the stack of .env.
    """
    prepare_home()
    if env_file or not get_external_prefect_url():
        connection = read_connection(env_file := env_file or Path(".env"))
        if "PREFECT_API_AUTH_STRING" not in connection or "PREFECT_API_URL" not in connection:
            raise InputError(
                f"{env_file} names no stack: copy the .env that `fraudflow up` has written, "
                "or set PREFECT_API_URL"
            )
        use_embedded_prefect()
        os.environ.update(connection)
        _require_stack_connection(env_file, pool)
    else:
        require_prefect_connection()
    log_prefect_location()
    with handle_interrupts() as cleanup:
        supervise_services([cleanup.enter_context(create_worker_service(pool))])


def _require_stack_connection(env_file: Path, pool: str) -> None:
    url = os.environ["PREFECT_API_URL"]
    user, _, password = os.environ["PREFECT_API_AUTH_STRING"].partition(":")
    try:
        httpx.get(f"{url}/work_pools/{pool}", auth=(user, password), timeout=30).raise_for_status()
    except httpx.TransportError as error:
        raise TransientError(f"Cannot connect to {url}: start the stack and the tunnel") from error
    except httpx.HTTPStatusError as error:
        raise InputError(f"{url} refuses the secret in {env_file}: copy the file again") from error
