"""Database failures as one-line errors that hold neither the password nor a value of a row."""

import re
from typing import TYPE_CHECKING

from fraud_core.errors import FraudflowError, InputError, TransientError

if TYPE_CHECKING:
    from sqlalchemy import URL

# SQLSTATE classes: connection failure, deadlock, insufficient resources and server shutdown.
_TRANSIENT_STATES = ("08", "40", "53", "57P")
_TRANSIENT_TEXT = re.compile(
    r"(?i)refused|timed? ?out|is locked|starting up|shutting down|too many|unreachable|no route"
    r"|closed the connection|lost connection|terminat|reset by|temporary|can't connect"
    r"|No such file or directory"  # Of a server's socket.
)
# Syntax, privileges, a write and an unsupported feature. Other errors may quote a row.
_STATEMENT_STATES = ("42", "25", "0A", "3F")
_STATEMENT_TEXT = re.compile(
    "no such|syntax error|readonly|one statement|ambiguous column|not a database|not return rows"
)


def describe_connection_error(url: "URL", error: BaseException) -> FraudflowError:
    cause = _format_cause(url, error)
    if _TRANSIENT_TEXT.search(cause) and "password" not in cause:
        return TransientError(f"Cannot reach {_format_database(url)} ({cause}): retry later")
    fix = (
        "check its path"
        if url.get_backend_name() == "sqlite"
        else "check the URL. No password is saved with a model, so give it to the driver, for "
        "example with PGPASSWORD or ~/.pgpass"
    )
    return InputError(f"Cannot open {_format_database(url)} ({cause}): {fix}")


def describe_query_error(url: "URL", error: BaseException) -> FraudflowError:
    cause, state = _format_cause(url, error), getattr(error, "sqlstate", None) or ""
    if state.startswith(_TRANSIENT_STATES) or (not state and _TRANSIENT_TEXT.search(cause)):
        return TransientError(f"The query on {_format_database(url)} was interrupted: retry later")
    if not (state.startswith(_STATEMENT_STATES) if state else _STATEMENT_TEXT.search(cause)):
        cause = f"SQLSTATE {state}" if state else type(error).__name__
    return InputError(f"The query on {_format_database(url)} failed ({cause}): correct it")


def _format_database(url: "URL") -> str:
    return f"the {url.get_backend_name()} database {url.database or ''!r}"


def _format_cause(url: "URL", error: BaseException) -> str:
    text = str(error)
    for secret in filter(None, (url.password, *url.normalized_query.get("password", ()))):
        text = text.replace(secret, "...")
    first_line = text.strip().partition("\n")[0]
    return " ".join(re.sub(r"^.*(?:ERROR|FATAL): +|^\w+: \[libpq\] ", "", first_line).split())[:300]
