"""Registration of the work pools and deployments on a Prefect server."""

from pathlib import Path
from typing import Any

from prefect import Flow, get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import WorkPoolFilter
from prefect.exceptions import ObjectNotFound

from deployments.pools import (
    CPU_POOL_DESCRIPTION,
    GPU_POOL_DESCRIPTION,
    ensure_pool,
    get_run_options,
)
from deployments.schedules import register_nightly
from flows.backtest import backtest
from flows.benchmark import benchmark
from flows.retrain import retrain
from flows.score import score
from flows.train import train
from fraud_core.errors import InputError
from fraud_core.models.catalog import FAMILIES

_QUICK_MODELS = [
    name
    for name, family in FAMILIES.items()
    if not (name.startswith("system_one") or family.plugin)
]
# Each flow with a deployment's name and further arguments of `to_deployment`.
_DEPLOYMENTS: list[tuple[Flow[..., Any], str, dict[str, Any]]] = [
    (
        benchmark,
        "quick",
        {
            "description": "Every model that needs no download, on a small generated table.",
            "parameters": {"datasets": ["ato-small"], "models": _QUICK_MODELS},
        },
    ),
    (
        benchmark,
        "full",
        {
            "description": "Every model, on the generated takeover data and each local FDB set.",
            "parameters": {"datasets": ["all"], "models": ["all"]},
        },
    ),
    (
        backtest,
        "walk-forward",
        {
            "description": "Retrain and test period by period. Set `data` to your dataset file.",
            "parameters": {"data": "ato-small"},
        },
    ),
    (retrain, "nightly", {}),
    (score, "batch", {}),
    (train, "gpu", {}),
]


def list_flow_names() -> list[str]:
    return sorted({flow.name for flow, _, _ in _DEPLOYMENTS})


def list_deployment_names() -> list[str]:
    return [f"{flow.name}/{name}" for flow, name, _ in _DEPLOYMENTS]


def register_deployments(
    nightly: list[Path], cpu_pool: str = "cpu", gpu_pool: str = "gpu", *, schedule_demo: bool
) -> list[str]:
    """Create or update the pools and deployments, and return a line for each nightly schedule.

    Raises InputError, before any change, if another project has a deployment of the same name.
    """
    with get_client(sync_client=True) as client:
        for flow, name, _ in _DEPLOYMENTS:
            _require_no_name_conflict(client, flow, name)
        ensure_pool(client, cpu_pool, CPU_POOL_DESCRIPTION)
        ensure_pool(client, gpu_pool, GPU_POOL_DESCRIPTION)
    for flow, name, options in _DEPLOYMENTS:
        if flow is not retrain:
            pool = gpu_pool if flow is train else cpu_pool
            deployment: Any = flow.to_deployment(name, **get_run_options(pool), **options)
            deployment.apply()
    return register_nightly(nightly, cpu_pool, schedule_demo=schedule_demo)


def require_unshared_pools(pools: list[str]) -> None:
    """Raise InputError if a worker of one of `pools` would run another project's deployment."""
    entrypoints = {_format_entrypoint(flow) for flow, _, _ in _DEPLOYMENTS}
    pool_filter = WorkPoolFilter.model_validate({"name": {"any_": pools}})
    with get_client(sync_client=True) as client:
        deployments = client.read_deployments(work_pool_filter=pool_filter)
    for deployment in deployments:
        if deployment.work_pool_name in pools and deployment.entrypoint not in entrypoints:
            raise InputError(
                f"The work pool {deployment.work_pool_name} has another project's deployment, "
                "which a worker on this machine would run: use `fraudflow deploy --cpu-pool NAME "
                "--gpu-pool NAME` and `prefect worker start`"
            )


def _format_entrypoint(flow: Flow[..., Any]) -> str:
    return f"{flow.fn.__module__}.{flow.fn.__name__}"


def _require_no_name_conflict(client: SyncPrefectClient, flow: Flow[..., Any], name: str) -> None:
    try:
        entrypoint = client.read_deployment_by_name(f"{flow.name}/{name}").entrypoint
    except ObjectNotFound:
        return
    if entrypoint != _format_entrypoint(flow):
        raise InputError(
            f"The Prefect server has a deployment {flow.name}/{name} that is not fraudflow's, so "
            "nothing was registered: rename it, or use another server or workspace"
        )
