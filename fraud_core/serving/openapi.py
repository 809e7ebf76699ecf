"""Descriptions of the endpoints' bodies. Events are validated by the model's own schema."""

from typing import Any

from fraud_core.score.files import VERSION_COLUMN
from fraud_core.score.results import DECISION, get_result_schema

MAX_BODY_BYTES = 4_000_000
MAX_BATCH_SIZE = 1000

_ERRORS = {
    "400": "The body is not JSON.",
    "413": f"The body exceeds {MAX_BODY_BYTES:,} bytes or {MAX_BATCH_SIZE:,} items.",
    "415": "The content type is not application/json.",
    "422": "A field is invalid; `detail` and `field` name it. Nothing was logged.",
    "503": "The service is starting, or its event log is unavailable. Retry with the same ids.",
}


def _describe_operation(request: dict[str, Any], response: dict[str, Any]) -> dict[str, Any]:
    responses: dict[str, Any] = {code: {"description": text} for code, text in _ERRORS.items()}
    responses["200"] = {"content": {"application/json": {"schema": response}}}
    body = {"required": True, "content": {"application/json": {"schema": request}}}
    return {"requestBody": body, "responses": responses}


def _allow_array(schema: dict[str, Any]) -> dict[str, Any]:
    return {"oneOf": [schema, {"type": "array", "items": schema, "maxItems": MAX_BATCH_SIZE}]}


_RESULT_PROPERTIES = {
    name: {"type": "number" if dtype.is_float() else ["string", "null"]}
    for name, dtype in get_result_schema().items()
} | {DECISION: {"enum": ["approve", "review", "decline"]}, VERSION_COLUMN: {"type": "string"}}
SCORE_OPERATION = _describe_operation(
    _allow_array(
        {"type": "object", "description": "The raw columns that the model was trained on."}
    ),
    _allow_array({"type": "object", "properties": _RESULT_PROPERTIES}),
)
_LABEL = {
    "type": "object",
    "required": ["id", "label", "time"],
    "properties": {
        "id": {"type": ["string", "integer"], "description": "The id of a transaction."},
        "label": {"type": ["integer", "boolean", "string"], "description": "1 is fraud."},
        "time": {"type": ["string", "number"], "description": "When the label became known."},
    },
}
LABELS_OPERATION = _describe_operation(
    {"type": "array", "items": _LABEL, "maxItems": MAX_BATCH_SIZE},
    {
        "type": "object",
        "properties": {"matched": {"type": "integer"}, "unmatched": {"type": "integer"}},
    },
)
