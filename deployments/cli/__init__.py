"""The `fraudflow` command. Each module has a group of commands, and imports slow modules lazily."""

import atexit
import gc
import sys

import typer

from deployments.cli import backtest, benchmark, inspect, nightly, score, serve, up
from fraud_core.errors import FraudflowError
from fraud_core.utils.redaction import redact_urls
from fraud_core.utils.tracebacks import format_traceback

app = typer.Typer(
    help="Train, compare and retrain fraud models without a leak, on Prefect and MLflow.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # Plain help starts faster.
    pretty_exceptions_enable=False,  # Pretty tracebacks show local values, such as rows.
)

for commands in (inspect, benchmark, backtest, score, serve, nightly, up):
    commands.register_commands(app)


@app.callback()
def _configure_process() -> None:
    from deployments.stack.environment import configure_environment
    from tasks.console import configure_logging

    configure_environment()
    configure_logging()


def main() -> None:
    """Run a command. An error that the user can fix ends it with one line and no traceback."""
    # Importing Prefect and MLflow makes many lasting objects: searching them for garbage is slow.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    try:
        app()
    except (FraudflowError, OSError) as error:
        sys.exit(redact_urls(f"Error: {error}"))
    except Exception as error:
        sys.exit(format_traceback(error))
