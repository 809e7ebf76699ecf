"""The connection to the Prefect server that PREFECT_API_URL names."""

import logging
import os

from deployments.stack.environment import get_external_prefect_url
from fraud_core.errors import InputError, TransientError

logger = logging.getLogger(__name__)


def log_prefect_location() -> None:
    origin = "from PREFECT_API_URL" if get_external_prefect_url() else "embedded"
    logger.info(f"Prefect: {os.environ['PREFECT_API_URL']} ({origin})")


def require_prefect_connection() -> None:
    """Raise a one-line error unless the server responds and accepts the credentials."""
    import httpx
    from prefect import get_client

    server = f"Prefect at {os.environ['PREFECT_API_URL']}"
    try:
        with get_client(sync_client=True) as client:
            client.read_flows(limit=1)
    except httpx.TransportError as error:
        raise TransientError(
            f"Cannot connect to {server} ({type(error).__name__}): start the server, or correct "
            "or unset PREFECT_API_URL"
        ) from None
    except httpx.HTTPStatusError as error:
        if (status := error.response.status_code) in (401, 403):
            raise InputError(
                f"{server} refuses the credentials (HTTP {status}): set PREFECT_API_AUTH_STRING, "
                "or PREFECT_API_KEY for Prefect Cloud"
            ) from None
        raise (TransientError if status >= 500 else InputError)(
            f"{server} responds with HTTP {status}: check PREFECT_API_URL, which ends in /api on "
            "a self-hosted server"
        ) from None
    except ValueError:  # A web page, such as a proxy's sign-in form.
        raise InputError(f"{server} does not respond with JSON: check PREFECT_API_URL") from None
