"""The process that serves the HTTP application."""

import contextlib
import gc
import logging
import signal
import socket
import sys
import threading
from concurrent.futures import Future

import uvicorn

from fraud_core.errors import InputError, TransientError
from fraud_core.serving.app import Runtime, create_app
from fraud_core.serving.guard import is_loopback
from fraud_core.serving.maintenance import Maintenance
from fraud_core.serving.service import ScoringService, ServiceOptions
from fraud_core.settings import get_settings

logger = logging.getLogger(__name__)

# A request releases the GIL many times. With the default of 5 ms, a background build would add
# that much each time.
_SWITCH_INTERVAL_SECONDS = 0.0002
_KEEP_ALIVE_SECONDS = 75  # Longer than the idle timeout of common load balancers.


def run_server(options: ServiceOptions, host: str, port: int) -> None:
    """Serve until SIGINT or SIGTERM. The port answers probes while the state is being built."""
    token = get_settings().api_token
    if not token and not is_loopback(host):
        raise InputError(
            f"--host {host} is reachable from other machines: set FRAUDFLOW_API_TOKEN, which "
            "callers then send as a bearer token"
        )
    listener, runtime = _create_listener(host, port), Runtime()
    config = uvicorn.Config(
        create_app(runtime, token),
        log_level="warning",
        access_log=False,
        lifespan="off",
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=10,
    )
    server, startup = uvicorn.Server(config), Future[None]()
    address = f"[{host}]" if ":" in host else host
    url = f"http://{address}:{listener.getsockname()[1]}"

    def start_service() -> None:
        try:
            service = ScoringService(options, runtime.metrics)
        except BaseException as error:
            startup.set_exception(error)
            server.should_exit = True
            return
        gc.freeze()  # A full collection of the imported libraries would stall a request.
        runtime.maintenance = Maintenance(service)
        runtime.maintenance.start()
        runtime.service = service
        logger.info(
            "Serving %s at %s (API: %s/docs)", service.champion.state.model_version, url, url
        )

    sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
    threading.Thread(target=start_service, daemon=True).start()
    # uvicorn raises the signal again after its shutdown, which must not skip the snapshot.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with listener, contextlib.suppress(KeyboardInterrupt):
        server.run([listener])
    if startup.done():
        startup.result()
    if runtime.service and runtime.maintenance:
        runtime.maintenance.stop()
        runtime.service.close()


def _create_listener(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise TransientError(
            f"Cannot listen on {host}:{port} ({error}): give another --port"
        ) from None
