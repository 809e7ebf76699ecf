"""An MLflow client whose requests retry with backoff and never create an entity twice."""

import contextlib
import functools
import os
import re
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, cast

from mlflow import MlflowClient, MlflowException
from mlflow.entities import LoggedModelOutput
from mlflow.exceptions import RestException

from fraud_core.errors import InputError, TransientError, classify_remote_error
from fraud_core.utils.redaction import redact_url
from tasks.retries import call_with_retries

Result = TypeVar("Result")

# Identifies the request that created an entity, in case its response is lost.
REQUEST_TAG = "fraudflow_request_id"
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_STATUS_PATTERN = re.compile(r"failed with error code (\d+)")


def create_retrying_client(tracking_uri: str) -> MlflowClient:
    # MLflow's own retries would repeat a request to create a run that the server has carried out.
    os.environ["MLFLOW_HTTP_REQUEST_MAX_RETRIES"] = "0"
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    try:
        client = call_mlflow(lambda: MlflowClient(tracking_uri), tracking_uri)
    except (MlflowException, ImportError) as error:
        raise InputError(
            f"MLflow cannot open {redact_url(tracking_uri)} ({type(error).__name__}): set "
            "MLFLOW_TRACKING_URI to a server's URL, such as https://mlflow.example, or unset it"
        ) from None
    return cast(MlflowClient, _RetryingClient(client))


def call_mlflow(function: Callable[[], Result], server_uri: str) -> Result:
    """Call an idempotent MLflow function, with retries while `server_uri` is unavailable.

    Raises:
        TransientError: The server is still unavailable after the last retry.
        InputError: The server refuses the credentials.
    """

    def call_once() -> Result:
        with _translate_errors(server_uri):
            return function()

    return call_with_retries(call_once)


@contextlib.contextmanager
def _translate_errors(server_uri: str) -> Iterator[None]:
    """Other errors pass unchanged: callers read `MlflowException.error_code`."""
    server = f"MLflow at {redact_url(server_uri)}"
    try:
        yield
    except Exception as error:  # Artifact stores raise their own libraries' types.
        code = error.error_code if isinstance(error, MlflowException) else None
        if code in ("UNAUTHENTICATED", "CUSTOMER_UNAUTHORIZED", "PERMISSION_DENIED"):
            raise InputError(
                f"{server} refuses the request ({code}): check MLFLOW_TRACKING_USERNAME and "
                "MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_TOKEN, and that user's permissions"
            ) from None
        if _is_transient(error):
            raise TransientError(
                f"{server} or its artifact store is unavailable ({code or type(error).__name__}): "
                "check the URL and the server"
            ) from None
        raise


def _is_transient(error: Exception) -> bool:
    if isinstance(error, RestException):
        return error.get_http_status_code() in _TRANSIENT_STATUSES
    # For a response that is not JSON, such as a proxy's, MLflow keeps the status only as text.
    if isinstance(error, MlflowException) and (match := _STATUS_PATTERN.search(error.message)):
        return int(match[1]) in _TRANSIENT_STATUSES
    is_database_down = getattr(error, "error_code", None) == "TEMPORARILY_UNAVAILABLE"
    return is_database_down or classify_remote_error(error) is TransientError


class _RetryingClient:
    """Has the methods of `MlflowClient`. Those that are not idempotent are defined below."""

    def __init__(self, client: MlflowClient) -> None:
        self._client = client

    def __getattr__(self, name: str) -> Any:
        if not callable(method := getattr(self._client, name)):
            return method

        def call_method(*arguments: Any, **options: Any) -> Any:
            request = functools.partial(method, *arguments, **options)
            if name.startswith("delete_"):
                return self._delete_once(request)
            return call_mlflow(request, self._client.tracking_uri)

        return call_method

    def create_run(self, experiment_id: str, *arguments: Any, **options: Any) -> Any:
        return self._create_tagged(
            functools.partial(self._client.create_run, experiment_id, *arguments, **options),
            functools.partial(self._client.search_runs, [experiment_id]),
        )

    def create_logged_model(self, experiment_id: str, *arguments: Any, **options: Any) -> Any:
        create = self._client.create_logged_model
        return self._create_tagged(
            functools.partial(create, experiment_id, *arguments, **options),
            functools.partial(self._client.search_logged_models, [experiment_id]),
        )

    def create_model_version(self, *arguments: Any, **options: Any) -> Any:
        return self._create_tagged(
            functools.partial(self._client.create_model_version, *arguments, **options),
            self._client.search_model_versions,
        )

    def create_registered_model(self, name: str, **options: Any) -> Any:
        return self._create_tagged(
            functools.partial(self._client.create_registered_model, name, **options),
            self._client.search_registered_models,
        )

    def log_outputs(self, run_id: str, models: list[LoggedModelOutput]) -> None:
        def find_outputs() -> list[LoggedModelOutput]:
            outputs = self._client.get_run(run_id).outputs
            model_ids = {model.model_id for model in models}
            return [o for o in outputs.model_outputs if o.model_id in model_ids] if outputs else []

        self._create_once(lambda: self._client.log_outputs(run_id, models), find_outputs)

    def _create_tagged(
        self, create: functools.partial[Result], search: Callable[..., Sequence[Result]]
    ) -> Result:
        request_id = uuid.uuid4().hex
        tags: Mapping[str, Any] = create.keywords.get("tags") or {}
        return self._create_once(
            lambda: create(tags={**tags, REQUEST_TAG: request_id}),
            lambda: search(filter_string=f"tags.{REQUEST_TAG} = '{request_id}'"),
        )

    def _create_once(self, create: Callable[[], Any], search: Callable[[], Sequence[Any]]) -> Any:
        """Call `create`. Before each retry, `search` for the result of an earlier attempt."""
        is_retry = False

        def send_request() -> Any:
            nonlocal is_retry
            if is_retry and (matches := search()):
                return matches[0]
            is_retry = True
            return create()

        return call_mlflow(send_request, self._client.tracking_uri)

    def _delete_once(self, delete: Callable[[], None]) -> None:
        attempt_count = 0

        def send_request() -> None:
            nonlocal attempt_count
            attempt_count += 1
            try:
                delete()
            except MlflowException as error:
                if attempt_count == 1 or error.error_code != "RESOURCE_DOES_NOT_EXIST":
                    raise

        call_mlflow(send_request, self._client.tracking_uri)
