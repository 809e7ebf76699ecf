"""Deployments, the local stack and the `fraudflow` command."""

import tasks  # noqa: F401  Turns telemetry off before anything here imports Prefect.
