"""Progress of a long step, in the terminal and on the Prefect run's page."""

import contextlib
import contextvars
import logging
import time
from collections.abc import Iterator
from typing import cast
from uuid import UUID

from prefect.artifacts import create_progress_artifact, update_progress_artifact
from prefect.context import FlowRunContext
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from fraud_core.utils.progress import ProgressCallback

logger = logging.getLogger(__name__)


ARTIFACT_INTERVAL_SECONDS = 3
LOG_INTERVAL_SECONDS = 20


@contextlib.contextmanager
def show_progress(title: str) -> Iterator[ProgressCallback]:
    """Yield `progress(fraction_done, message)`, which is cheap to call often, from any thread."""
    console = Console()
    label = TextColumn("{task.description}", markup=False)
    columns = (label, BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    bar_task = bar.add_task(title, total=1)
    run_context = contextvars.copy_context()
    artifact_id: UUID | None = None
    last_artifact_time = last_log_time = time.monotonic()

    def report_progress(fraction_done: float, message: str) -> None:
        nonlocal artifact_id, last_artifact_time, last_log_time
        now, text = time.monotonic(), f"{title}: {message}"
        bar.update(bar_task, completed=fraction_done, description=text)
        if now > last_artifact_time + ARTIFACT_INTERVAL_SECONDS and FlowRunContext.get():
            last_artifact_time = now
            artifact_id = _update_artifact(artifact_id, fraction_done, text)
        if now > last_log_time + LOG_INTERVAL_SECONDS and not console.is_terminal:
            last_log_time = now
            logger.info(f"{text} ({fraction_done:.0%})")

    with bar if console.is_terminal else contextlib.nullcontext():
        yield lambda fraction_done, message: run_context.copy().run(
            report_progress, fraction_done, message
        )
    if artifact_id:
        _update_artifact(artifact_id, 1, title)


def _update_artifact(artifact_id: UUID | None, fraction_done: float, text: str) -> UUID | None:
    # Progress is optional, so an unavailable server must not fail the training.
    with contextlib.suppress(Exception):
        if artifact_id is None:
            return cast(UUID, create_progress_artifact(100 * fraction_done, description=text))
        update_progress_artifact(artifact_id, 100 * fraction_done, description=text)
    return artifact_id
