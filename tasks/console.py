"""Sends fraudflow's log records to the terminal, and to the Prefect run if there is one."""

import contextlib
import logging
import sys

_PACKAGES = ("fraud_core", "tasks", "flows", "deployments")


class _RunHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        print(message, flush=True)
        log_to_prefect(message, record.levelno)


_HANDLER = _RunHandler()


def configure_logging() -> None:
    """Show records from INFO up. Calling it again changes nothing."""
    for package in _PACKAGES:
        logging.getLogger(package).setLevel(logging.INFO)
        logging.getLogger(package).addHandler(_HANDLER)


def log_to_prefect(message: str, level: int = logging.INFO) -> None:
    """Add `message` to the log of the current Prefect run, if there is one."""
    if "prefect.context" not in sys.modules:  # No run can exist, and the import takes a second.
        return
    from prefect import get_run_logger
    from prefect.exceptions import MissingContextError

    with contextlib.suppress(MissingContextError):
        get_run_logger().log(level, "%s", message)
