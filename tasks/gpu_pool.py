"""Training as a child run on the GPU work pool, with a timeout for every wait."""

import logging
import time
from typing import Any
from uuid import UUID

import httpx
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import FlowRun, State, WorkerStatus
from prefect.deployments import run_deployment
from prefect.exceptions import ObjectNotFound
from prefect.states import Cancelled

from fraud_core.errors import DoesNotApply, TrainingError
from fraud_core.store import ArtifactRef
from fraud_core.train import Job
from fraud_core.utils.cache_keys import get_code_version
from tasks.heartbeats import HeartbeatMonitor, cancel_child_runs
from tasks.tracking.locations import require_public_url

logger = logging.getLogger(__name__)

DEPLOYMENT, ENTRYPOINT = "train/gpu", "flows.train.train"
NOT_APPLICABLE = "NotApplicable"  # The name of a child run's final state.
MAX_ATTEMPTS = 2  # The second resumes from the first one's checkpoint.
POLL_INTERVAL_SECONDS = 1
OUTAGE_TIMEOUT_SECONDS = 300


class NoGpuWorkerError(Exception):
    """No worker can take the job. The message gives the cause."""


def train_on_gpu_pool(job: Job) -> ArtifactRef:
    with get_client(sync_client=True) as client:
        for attempt in range(MAX_ATTEMPTS):
            if not _has_live_worker(client):
                raise NoGpuWorkerError(
                    "the gpu worker died" if attempt else "no gpu worker is alive"
                )
            require_public_url(job.store, "FRAUDFLOW_STORE")
            logger.info(f"{job.model.name}: submitted to the gpu pool")
            child: Any = run_deployment(
                DEPLOYMENT,
                parameters={"job": job.model_dump(mode="json"), "version": get_code_version()},
                flow_run_name=f"train {job.model.name}",
                timeout=0,
            )
            state = _wait_for_final_state(client, child.id)
            if state.name == NOT_APPLICABLE:
                raise DoesNotApply(state.message)
            if state.is_completed():
                # Unlike a persisted result, a message needs no storage that both machines share.
                return ArtifactRef.model_validate_json(state.message or "")
            if not state.is_crashed():
                raise TrainingError(f"Its run on the gpu pool was {state.name}: {state.message}")
    raise TrainingError(f"Its run on the gpu pool crashed {MAX_ATTEMPTS} times: {state.message}")


def cancel_children(flow: object, flow_run: FlowRun, state: State) -> None:
    """A flow's `on_cancellation` and `on_crashed` hook."""
    with get_client(sync_client=True) as client:
        cancel_child_runs(client, flow_run.id)


def _has_live_worker(client: SyncPrefectClient) -> bool:
    try:
        deployment = client.read_deployment_by_name(DEPLOYMENT)
        # On a shared server, another project may have a deployment of this name.
        if deployment.entrypoint != ENTRYPOINT or not (pool := deployment.work_pool_name):
            return False
        if client.read_work_pool(pool).is_paused:
            return False
    except ObjectNotFound:
        return False
    workers = client.read_workers_for_work_pool(pool)
    return any(worker.status == WorkerStatus.ONLINE for worker in workers)


def _wait_for_final_state(client: SyncPrefectClient, child_id: UUID) -> State:
    monitor, last_response_time = HeartbeatMonitor(), time.monotonic()
    while True:
        time.sleep(POLL_INTERVAL_SECONDS)
        try:
            child = client.read_flow_run(child_id)
            assert child.state is not None
            # A user's own Prefect server has no stack that would end a dead run.
            monitor.end_stale_runs(client, [child], POLL_INTERVAL_SECONDS)
            has_worker = child.state.is_running() or _has_live_worker(client)
        except httpx.TransportError:
            if time.monotonic() > last_response_time + OUTAGE_TIMEOUT_SECONDS:
                raise
            monitor.reset()
            continue
        last_response_time = time.monotonic()
        if child.state.is_final():
            return child.state
        if not has_worker:
            cause = "the gpu worker died before it began"
            client.set_flow_run_state(child_id, Cancelled(message=cause), force=True)
            raise NoGpuWorkerError(cause)
