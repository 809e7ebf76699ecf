"""Detection of flow runs that died with their worker, which Prefect leaves Running forever.

An automation on missed heartbeats would miss a run that dies in its first seconds, and would
crash healthy runs after an outage of the server or a suspend of the machine.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.objects import FlowRun, State
from prefect.states import Cancelled, Cancelling, Crashed

from tasks import RUN_HEARTBEAT_SECONDS

HEARTBEAT_TIMEOUT_SECONDS = {
    "PENDING": 300,  # Heartbeats begin once a flow's code has loaded.
    "RUNNING": 3 * RUN_HEARTBEAT_SECONDS,
    "CANCELLING": 3 * RUN_HEARTBEAT_SECONDS,
}


class HeartbeatMonitor:
    """Counts, for each run, the seconds of observation without a new state or heartbeat."""

    def __init__(self) -> None:
        self._idle_seconds: Counter[tuple[UUID, str | None]] = Counter()

    def reset(self) -> None:
        """Restart every count. Call it after an outage, during which no heartbeat can arrive."""
        self._idle_seconds.clear()

    def end_stale_runs(
        self, client: SyncPrefectClient, runs: Sequence[FlowRun], elapsed_seconds: int
    ) -> None:
        """Add `elapsed_seconds` to each idle run's count, and end the runs that time out."""
        previous, self._idle_seconds = self._idle_seconds, Counter()
        for run in runs:
            assert run.state is not None
            if (timeout := HEARTBEAT_TIMEOUT_SECONDS.get(run.state.type.value)) is None:
                continue
            activity = (run.state.id, _read_last_heartbeat_id(client, run))
            self._idle_seconds[activity] = previous[activity] + elapsed_seconds
            if self._idle_seconds[activity] > timeout:
                state_type = Cancelled if run.state.is_cancelling() else Crashed
                state: Any = state_type(message="The run's process is gone.")
                client.set_flow_run_state(run.id, state)
                cancel_child_runs(client, run.id)


def cancel_child_runs(client: SyncPrefectClient, parent_id: UUID) -> None:
    """Prefect itself lets a child run continue, or even start, after its parent has ended."""
    children = FlowRunFilter.model_validate({"parent_flow_run_id": {"any_": [parent_id]}})
    for child in client.read_flow_runs(flow_run_filter=children):
        if child.state and not child.state.is_final():
            state: State = Cancelling()
            client.set_flow_run_state(child.id, state)


def _read_last_heartbeat_id(client: SyncPrefectClient, run: FlowRun) -> str | None:
    event_filter = {
        "event": {"name": ["prefect.flow-run.heartbeat"]},
        "resource": {"id": [f"prefect.flow-run.{run.id}"]},
        "order": "DESC",
    }
    response = client.request("POST", "/events/filter", json={"filter": event_filter, "limit": 1})
    return next((event["id"] for event in response.json()["events"]), None)
