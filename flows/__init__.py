"""The Prefect flows."""

# Importing `tasks` also turns telemetry off, which must happen before Prefect is imported.
from tasks.console import configure_logging

configure_logging()
