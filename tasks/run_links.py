"""The link from an MLflow run to the Prefect run that logged it."""

from prefect.runtime import flow_run
from prefect.settings import get_current_settings

from fraud_core.utils.redaction import split_credentials


def is_server_temporary() -> bool:
    """Return whether Prefect's server ends with this command. Only that one is sent no logs."""
    return not get_current_settings().logging.to_api.enabled


def get_flow_run_url() -> str | None:
    """Return the URL of the current flow run's page, or None on a temporary server."""
    if is_server_temporary() or not (url := flow_run.ui_url):
        return None
    return split_credentials(url)[0]
