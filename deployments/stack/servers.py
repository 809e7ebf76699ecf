"""The Prefect and MLflow servers of the stack."""

import errno
import os
import socket
from importlib.metadata import entry_points

import httpx

from deployments.stack.environment import LOOPBACK
from deployments.stack.services import Service
from fraud_core.errors import InputError, TransientError
from fraud_core.settings import PREFECT_DATABASE_VARIABLE, get_settings
from tasks.tracking.locations import get_artifacts_url, get_database_url, normalize_database_url


def get_loopback_url(port: int) -> str:
    return f"http://{LOOPBACK}:{port}"


def require_free_port(port: int, option: str) -> None:
    try:
        socket.create_server((LOOPBACK, port)).close()
    except OSError as error:
        cause = os.strerror(error.errno or 0).lower()
        error_type = TransientError if error.errno == errno.EADDRINUSE else InputError
        raise error_type(f"Port {port} is not free ({cause}): give {option} another") from error


def is_healthy(url: str) -> bool:
    try:
        return httpx.get(url).is_success
    except httpx.TransportError:
        return False


def create_prefect_service(port: int, secret: str) -> Service:
    settings = {
        # By Prefect's defaults, any page in the user's browser could start a run.
        "PREFECT_SERVER_API_AUTH_STRING": secret,
        "PREFECT_SERVER_API_CSRF_PROTECTION_ENABLED": "true",
        "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": get_loopback_url(port),
        "PREFECT_SERVER_UI_API_URL": "/api",  # Relative, so that it works through a tunnel.
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(get_settings().home / "prefect" / "ui"),
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
        # Leases in memory would make a restart crash healthy runs.
        "PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE": (
            "prefect.server.concurrency.lease_storage.filesystem"
        ),
        "PREFECT_SERVER_SERVICES_FOREMAN_LOOP_SECONDS": "5",
        "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "INFO",
    }
    if url := get_settings().prefect_database_url:
        url = normalize_database_url(url, PREFECT_DATABASE_VARIABLE, "asyncpg")
        settings["PREFECT_SERVER_DATABASE_CONNECTION_URL"] = url
    arguments = ["prefect", "server", "start", "--host", LOOPBACK, "--port", str(port)]
    return Service("prefect", ["deployments.stack.prefect_server", *arguments], settings)


def create_mlflow_service(port: int) -> Service:
    # Clients reach artifacts themselves, so runs logged with and without a server look alike.
    options = ["--host", LOOPBACK, "--port", str(port), "--workers", "1", "--no-serve-artifacts"]
    if entry_points(group="mlflow.app", name="fraudflow"):  # An editable install may predate it.
        options += ["--app-name", "fraudflow"]  # See tasks/tracking/server.py.
    return Service(
        "mlflow",
        ["mlflow", "server", *options],
        {
            "MLFLOW_BACKEND_STORE_URI": get_database_url(),  # `ps` would show an argument.
            "MLFLOW_DEFAULT_ARTIFACT_ROOT": get_artifacts_url(),
            "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",  # It starts 14 unused processes.
            "MLFLOW_ENABLE_AI_GATEWAY": "false",
        },
    )
