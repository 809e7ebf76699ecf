"""Errors whose message is written for the user: one line, with the cause and then the fix."""

from fraud_core.utils.redaction import redact_urls

# Base classes of network failures in the standard library, aiohttp, httpx, requests and botocore.
# By name, so that those libraries are not imported.
_NETWORK_ERROR_NAMES = frozenset(
    {"ConnectionError", "TimeoutError", "gaierror", "error_temp", "IncompleteRead"}
    | {"ClientConnectionError", "ClientPayloadError", "NetworkError", "TimeoutException"}
    | {"RemoteProtocolError", "Timeout", "ChunkedEncodingError", "HTTPClientError"}
    | {"RetryError"}  # From requests, for an HTTP status that urllib3 was told to retry.
)


class FraudflowError(Exception):
    """The base class. URLs in the message are redacted: it is copied to logs and responses."""

    def __init__(self, message: object = "") -> None:
        super().__init__(redact_urls(str(message)))


class InputError(FraudflowError, ValueError):
    """The data or a setting is invalid. The same call will fail again.

    Example:
        >>> str(InputError("Cannot parse https://user:password@example.com/rows.csv"))
        'Cannot parse https://-withheld-@example.com/rows.csv'
    """


class DoesNotApply(InputError):
    """A model cannot be trained on a dataset that is otherwise valid. It is skipped, not failed."""


class ChecksumError(InputError):
    """A stored directory differs from its manifest."""


class TransientError(FraudflowError, OSError):
    """A lock, port, server or download is unavailable. The same call may succeed later."""


class TrainingError(FraudflowError, RuntimeError):
    """A model's training ended without a result."""


def classify_remote_error(error: BaseException) -> type[InputError] | type[TransientError]:
    """Return the type with which to report another library's failure to reach a URL.

    A network failure, or an HTTP status that invites a retry, is transient. A missing file or
    refused credentials are bad input. Libraries wrap the original error, so causes count too.
    """
    seen: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and cause not in seen:
        response = getattr(cause, "response", None)
        status = getattr(cause, "status", None) or getattr(response, "status_code", None)
        if isinstance(status, int) and status >= 400:
            return TransientError if status >= 500 or status in (408, 429) else InputError
        if not _NETWORK_ERROR_NAMES.isdisjoint(base.__name__ for base in type(cause).__mro__):
            return TransientError
        seen.append(cause)
        cause = cause.__cause__ or cause.__context__
    return InputError
