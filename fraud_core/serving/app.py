"""The HTTP application."""

import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from fastapi import FastAPI, HTTPException, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic_core import from_json, to_json
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from fraud_core.errors import InputError, TransientError
from fraud_core.serving.guard import AccessGuard
from fraud_core.serving.maintenance import Maintenance
from fraud_core.serving.metrics import ServiceMetrics
from fraud_core.serving.openapi import (
    LABELS_OPERATION,
    MAX_BATCH_SIZE,
    MAX_BODY_BYTES,
    SCORE_OPERATION,
)
from fraud_core.serving.requests import FieldError
from fraud_core.serving.service import IdConflictError, ScoringService
from fraud_core.utils.tracebacks import format_traceback

logger = logging.getLogger(__name__)

# A hop to a worker thread costs about as much as scoring. So a single event is scored on the event
# loop, unless the last one took longer than this, as with a large network or a failing log.
_MAX_INLINE_SECONDS = 0.02

Handler = Callable[[ScoringService, Any], object]


@dataclass
class Runtime:
    """What the application serves. `service` is None while its state is being built."""

    metrics: ServiceMetrics = field(default_factory=ServiceMetrics)
    service: ScoringService | None = None
    maintenance: Maintenance | None = None
    last_duration: float = 0.0

    def get_service(self) -> ScoringService:
        if self.service is None:
            raise TransientError("The service is still loading its model and history")
        return self.service


def create_app(runtime: Runtime, token: str | None) -> ASGIApp:
    app = FastAPI(title="fraudflow", version="1", redoc_url=None)

    @app.post("/v1/score", openapi_extra=SCORE_OPERATION)
    async def score_events(request: Request) -> Response:
        """Score an event, or an array of events. Each then is history for later ones."""
        return await _handle_post(runtime, request, "/v1/score", _score_body)

    @app.post("/v1/labels", openapi_extra=LABELS_OPERATION)
    async def add_labels(request: Request) -> Response:
        """Add chargebacks and other labels, which the label features use from their `time` on."""
        return await _handle_post(runtime, request, "/v1/labels", _add_labels)

    @app.get("/health/live")
    async def check_liveness() -> Response:
        """200 while the process runs."""
        return _create_response({"status": "live"})

    @app.get("/health/ready")
    def check_readiness() -> Response:
        """200 once the state is built, and while the event log is available."""
        try:
            service = runtime.get_service()
            service.log.get_last_position()
        except (InputError, TransientError):
            return _create_response({"status": "unavailable"}, 503)
        return _create_response({"status": "ready"})

    @app.get("/metrics")
    async def export_metrics() -> Response:
        """Prometheus metrics."""
        if service := runtime.service:
            runtime.metrics.model.clear()
            for role, follower in (("champion", service.champion), ("shadow", service.shadow)):
                if follower:
                    runtime.metrics.model.labels(role, follower.state.model_version).set(1)
            runtime.metrics.history_end.set(max(service.champion.state.history_end, 0) / 1e6)
        return Response(generate_latest(runtime.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return AccessGuard(app, token)


async def _handle_post(runtime: Runtime, request: Request, path: str, handle: Handler) -> Response:
    started = time.perf_counter()
    try:
        body = await _read_json(request)
        service = runtime.get_service()
        if isinstance(body, dict) and runtime.last_duration < _MAX_INLINE_SECONDS:
            response = _create_response(handle(service, body))
        else:
            response = _create_response(await run_in_threadpool(handle, service, body))
    except Exception as error:
        response = _create_error_response(error)
    runtime.last_duration = duration = time.perf_counter() - started
    runtime.metrics.request_seconds.labels(path, response.status_code).observe(duration)
    return response


async def _read_json(request: Request) -> dict[str, Any] | list[dict[str, Any]]:
    media_type = request.headers.get("content-type", "application/json").partition(";")[0]
    if media_type.strip().lower() != "application/json":
        raise HTTPException(415, "Send the body with `Content-Type: application/json`")
    content = bytearray()
    declared_size = int(request.headers.get("content-length", 0))
    if declared_size <= MAX_BODY_BYTES:
        async for chunk in request.stream():
            content += chunk
            if len(content) > MAX_BODY_BYTES:
                break
    if max(declared_size, len(content)) > MAX_BODY_BYTES:
        raise HTTPException(413, f"The body exceeds the limit of {MAX_BODY_BYTES:,} bytes")
    try:
        body = from_json(content, cache_strings="keys")
    except ValueError as error:  # Its message has a line and a column, and no value.
        raise HTTPException(400, f"The body is not valid JSON: {error}") from None
    items = body if isinstance(body, list) else [body]
    if len(items) > MAX_BATCH_SIZE:
        raise HTTPException(413, f"The array exceeds the limit of {MAX_BATCH_SIZE:,} items")
    if not all(isinstance(item, dict) for item in items):
        raise InputError("The body must be a JSON object, or an array of objects")
    return body


def _score_body(service: ScoringService, body: Any) -> object:
    """Echo each event's id, so that a caller can match answers to events."""
    events = body if isinstance(body, list) else [body]
    id_field = service.champion.state.requests.id_field
    results = [
        {id_field: event[id_field], **result} if id_field in event else result
        for event, result in zip(events, service.score_events(events), strict=True)
    ]
    return results if isinstance(body, list) else results[0]


def _add_labels(service: ScoringService, body: Any) -> object:
    return service.add_labels(body if isinstance(body, list) else [body])


def _create_response(
    content: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(to_json(content, inf_nan_mode="null"), status, headers, "application/json")


def _create_error_response(error: Exception) -> Response:
    match error:
        case HTTPException():
            return _create_response({"detail": error.detail}, error.status_code)
        case ClientDisconnect():
            return _create_response({"detail": "The connection closed before the body ended"}, 400)
        case FieldError():
            status = 409 if isinstance(error, IdConflictError) else 422
            return _create_response({"detail": str(error), "field": error.field}, status)
        case InputError():
            return _create_response({"detail": str(error)}, 422)
        case TransientError():
            return _create_response({"detail": str(error)}, 503, {"Retry-After": "1"})
    logger.error("A request failed.\n%s", format_traceback(error))
    return _create_response({"detail": "Internal error: see the service's log"}, 500)
