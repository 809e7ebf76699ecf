"""Run a flow from a command, with or without a stack."""

import contextlib
import importlib
import logging
import os
import secrets
import socket
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from deployments.stack.connection import log_prefect_location, require_prefect_connection
from deployments.stack.environment import LOOPBACK, get_external_prefect_url, prepare_home
from deployments.stack.services import Service
from fraud_core.errors import FraudflowError
from tasks.tracking.locations import log_tracking_location

if TYPE_CHECKING:
    from prefect import Flow

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def ensure_prefect_server() -> Iterator[None]:
    """Provide the user's Prefect server, else that of this home's stack, else a temporary one.

    The caller's imports overlap a temporary server's start-up: requests queue on its socket.
    """
    prepare_home()
    log_tracking_location()
    if "PREFECT_API_URL" in os.environ:
        log_prefect_location()
        if get_external_prefect_url():
            require_prefect_connection()
        yield
        return
    logger.info("Prefect: a temporary server, for this command only")
    secret = f"fraudflow:{secrets.token_urlsafe(24)}"
    with contextlib.ExitStack() as cleanup:
        with socket.create_server((LOOPBACK, 0)) as listener:
            server = Service(
                "temporary-prefect",
                ["deployments.stack.temporary_server", str(listener.fileno())],
                {
                    "PREFECT_SERVER_API_AUTH_STRING": secret,
                    "PREFECT_SERVER_DATABASE_CONNECTION_URL": "sqlite+aiosqlite:///:memory:",
                    "PREFECT_SERVER_DATABASE_MIGRATE_ON_START": "false",
                    "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
                },
                inherited_descriptors=[listener.fileno()],
            )
            cleanup.enter_context(server)
            cleanup.callback(server.stop, timeout=0)
            cleanup.callback(_flush_events)
            os.environ.update(
                PREFECT_API_URL=f"http://{LOOPBACK}:{listener.getsockname()[1]}/api",
                PREFECT_API_AUTH_STRING=secret,
                PREFECT_LOGGING_TO_API_ENABLED="false",
            )
        yield


def run_flow(flow: "Flow[..., Any]", **parameters: Any) -> Any:
    """Run a flow in this process and return its result. A failed run raises its cause."""
    from prefect.exceptions import CancelledRun, FailedRun

    from tasks.run_links import is_server_temporary

    if is_server_temporary():  # It is still starting, so this import costs no time now.
        importlib.import_module("tasks.tracking.client")
    try:
        return flow(**parameters)
    except (FailedRun, CancelledRun) as error:  # The flow returned this state, with its reason.
        raise FraudflowError(str(error)) from None


def _flush_events() -> None:
    """Flush Prefect's event queue, which it would otherwise do at exit, after the server stops."""
    if events := sys.modules.get("prefect.events.worker"):
        events.EventsWorker.drain_all(timeout=5)
