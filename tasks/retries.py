"""The retry policy: exponential backoff, on `TransientError` only."""

import logging
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from fraud_core.errors import TransientError

if TYPE_CHECKING:
    from prefect.client.schemas.objects import State, TaskRun

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

TASK_RETRY_DELAYS_SECONDS = [1, 3, 9]
CALL_RETRY_DELAYS_SECONDS = [1, 2, 4, 8, 16, 32]  # Their sum covers the restart of a server.


def _is_transient(task: object, task_run: "TaskRun", state: "State") -> bool:
    if not isinstance(state.data, TransientError):
        return False
    logger.warning(f"Retrying {task_run.name}: {state.data}")
    return True


# Keyword arguments of `@task`, for a task that is safe to run again from its start.
RETRY_OPTIONS: dict[str, Any] = {
    "retries": len(TASK_RETRY_DELAYS_SECONDS),
    "retry_delay_seconds": TASK_RETRY_DELAYS_SECONDS,
    "retry_condition_fn": _is_transient,
}


def call_with_retries(function: Callable[[], Result]) -> Result:
    """Retry one request, where its task is not safe to repeat or there is no task."""
    for delay in CALL_RETRY_DELAYS_SECONDS:
        try:
            return function()
        except TransientError as error:
            logger.warning(f"Retrying in {delay} s: {error}")
            time.sleep(delay)
    return function()
