"""The work pools: one for flows, and one for the child runs that need a GPU."""

import logging
from typing import Any

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import WorkPoolCreate
from prefect.exceptions import ObjectNotFound
from prefect.types.entrypoint import EntrypointType
from prefect.workers.process import ProcessWorker

from tasks import RUN_HEARTBEAT_SECONDS
from tasks.tracking.locations import (
    DEFAULT_TRACKING_URI_VARIABLE,
    get_external_tracking_uri,
    is_http_url,
)

logger = logging.getLogger(__name__)

CPU_POOL_DESCRIPTION = "Benchmarks, retraining and scoring."
GPU_POOL_DESCRIPTION = "Fine-tuning, as child runs, one at a time on each worker."


def ensure_pool(client: SyncPrefectClient, name: str, description: str) -> None:
    """Create the process pool `name` if it is missing. An existing pool is never changed."""
    try:
        pool = client.read_work_pool(name)
    except ObjectNotFound:
        # `prefect work-pool create` would make the server fetch a template from the internet.
        template = ProcessWorker.get_default_base_job_template()
        client.create_work_pool(
            WorkPoolCreate(
                name=name, type="process", description=description, base_job_template=template
            )
        )
        return
    if pool.description != description:
        logger.info(f"Using the existing {pool.type} pool {name}: its workers need fraudflow")


def get_run_options(pool: str) -> dict[str, Any]:
    """Return the arguments of `to_deployment` that run a flow from the installed package."""
    environment = {"PREFECT_FLOWS_HEARTBEAT_FREQUENCY": str(RUN_HEARTBEAT_SECONDS)}
    # Only a server's URL, which has no credentials: Prefect stores these variables.
    if (uri := get_external_tracking_uri()) and is_http_url(uri) and "?" not in uri:
        environment[DEFAULT_TRACKING_URI_VARIABLE] = uri
    return {
        "work_pool_name": pool,
        "entrypoint_type": EntrypointType.MODULE_PATH,
        "job_variables": {"env": environment},
    }
