"""Prefect tasks, which call the library and log its results to MLflow."""

import os

from fraud_core.utils.threads import configure_thread_defaults

RUN_HEARTBEAT_SECONDS = 30  # The minimum that Prefect allows.
TELEMETRY_OFF = {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}

# Prefect and MLflow start sending telemetry at import, so this must run first.
os.environ.update(TELEMETRY_OFF)
configure_thread_defaults()
