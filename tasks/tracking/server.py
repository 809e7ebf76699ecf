"""An app plug-in for `mlflow server --app-name fraudflow` that displays HTML artifacts in full.

MLflow sends artifacts as attachments, so that none can run a script in the server's origin, and
its UI previews a page in a narrow frame. The sandbox policy gives the same protection inline.
"""

from typing import Any

INLINE_PARAMETER = "inline"
_SANDBOX_POLICY = "sandbox; default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def create_app() -> Any:
    """Return MLflow's ASGI app, in which /get-artifact?inline=true displays an HTML file."""
    from flask import Response, request
    from mlflow.server import app as flask_app
    from mlflow.server.fastapi_app import create_fastapi_app

    @flask_app.after_request
    def display_inline(response: Response) -> Response:
        is_requested = request.path.endswith("/get-artifact") and INLINE_PARAMETER in request.args
        if is_requested and response.mimetype == "text/html":
            response.headers["Content-Disposition"] = "inline"
            response.headers["Content-Security-Policy"] = _SANDBOX_POLICY
        return response

    return create_fastapi_app(flask_app)
