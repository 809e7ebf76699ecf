"""Formatting of unexpected exceptions without data values or URL secrets.

Polars, NumPy and scikit-learn quote the offending values in their messages, so an exception is
reported by its type and stack frames.
"""

import contextlib
import traceback
from collections.abc import Iterator

from fraud_core.errors import InputError
from fraud_core.settings import DEBUG_VARIABLE, get_settings
from fraud_core.utils.redaction import redact_urls

OMISSION_NOTICE = f"omitted because it may contain data (set {DEBUG_VARIABLE}=1 to include it)"
# Types whose messages hold no data value. By name, so that XGBoost and torch are not imported.
_SAFE_TYPE_NAMES = frozenset(
    {"FraudflowError", "UnexpectedError"}
    | {"OSError", "ImportError", "MemoryError", "OutOfMemoryError", "XGBoostError"}
)


class UnexpectedError(RuntimeError):
    """Replaces an exception whose message may contain data. Its note has the original's frames."""


def format_error(error: BaseException) -> str:
    """Return one line: the exception's type, and its message if that cannot contain data."""
    return _format_message(error).splitlines()[0]


def format_traceback(error: BaseException) -> str:
    """Return the traceback of `error` and of its causes, with unsafe messages omitted."""
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in chain:
        chain.append(link)
        link = link.__cause__ if link.__suppress_context__ else link.__context__
    return "\n\nThe exception above led to:\n\n".join(
        "Traceback (most recent call last):\n"
        + "".join(traceback.format_tb(link.__traceback__))
        + _format_message(link)
        for link in reversed(chain)
    )


@contextlib.contextmanager
def redact_errors() -> Iterator[None]:
    """Convert exceptions other than InputError and OSError to UnexpectedError.

    Use it in a Prefect task that handles rows: Prefect stores the message of a failure.
    """
    try:
        yield
    except (InputError, OSError):
        raise
    except Exception as error:
        replacement = UnexpectedError(format_error(error))
        replacement.add_note(format_traceback(error))
        raise replacement from None


def _format_message(error: BaseException) -> str:
    type_names = [base.__name__ for base in type(error).__mro__]
    if _SAFE_TYPE_NAMES.isdisjoint(type_names) and not get_settings().is_debug:
        return f"{type_names[0]}: message {OMISSION_NOTICE}"
    return redact_urls("\n".join([f"{type_names[0]}: {error}", *getattr(error, "__notes__", ())]))
