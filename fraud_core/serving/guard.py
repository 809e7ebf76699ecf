"""Access control for the HTTP application."""

import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

# Probes send no token, and a browser cannot add one when it opens the API page.
_PUBLIC_PATHS = frozenset({"/health/live", "/health/ready", "/docs", "/openapi.json"})


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


class AccessGuard:
    """Requires `token`. With no token, it refuses what a page in a browser could send."""

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app, self._token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._find_refusal(scope) if scope["type"] == "http" else None
        await (refusal or self._app)(scope, receive, send)

    def _find_refusal(self, scope: Scope) -> JSONResponse | None:
        headers = Headers(scope=scope)
        if self._token:
            scheme, _, token = headers.get("authorization", "").partition(" ")
            is_valid = hmac.compare_digest(token.encode("latin-1"), self._token.encode())
            if (is_valid and scheme.lower() == "bearer") or scope["path"] in _PUBLIC_PATHS:
                return None
            detail = "Send the value of FRAUDFLOW_API_TOKEN as `Authorization: Bearer TOKEN`"
            return JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": "Bearer"})
        host = headers.get("host", "localhost")
        # A page can point its own domain at 127.0.0.1, and then passes the Origin check.
        if not is_loopback(_parse_hostname(host)):
            detail = "The Host header is not loopback: set FRAUDFLOW_API_TOKEN to serve other names"
        elif headers.get("origin", f"http://{host}") != f"http://{host}":
            detail = "Requests from a page of another origin are refused"
        else:
            return None
        return JSONResponse({"detail": detail}, 403)


def _parse_hostname(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""
