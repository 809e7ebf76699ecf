"""The stack's background thread that ends the runs whose heartbeats have stopped."""

import contextlib
import threading
from collections.abc import Iterator, Sequence

import httpx
from prefect import get_client
from prefect.client.schemas.filters import FlowFilter, FlowRunFilter
from prefect.exceptions import ObjectNotFound

from tasks.heartbeats import HEARTBEAT_TIMEOUT_SECONDS, HeartbeatMonitor

POLL_INTERVAL_SECONDS = 5


@contextlib.contextmanager
def watch_stale_runs(flow_names: Sequence[str]) -> Iterator[None]:
    """Monitor the unfinished runs of the flows `flow_names` for the duration of the block."""
    stop_event, monitor = threading.Event(), HeartbeatMonitor()
    flow_filter = FlowFilter.model_validate({"name": {"any_": flow_names}})
    run_filter = FlowRunFilter.model_validate(
        {"state": {"type": {"any_": list(HEARTBEAT_TIMEOUT_SECONDS)}}}
    )

    def poll_runs() -> None:
        while not stop_event.wait(POLL_INTERVAL_SECONDS):
            try:
                with get_client(sync_client=True) as client:
                    runs = client.read_flow_runs(
                        flow_filter=flow_filter, flow_run_filter=run_filter
                    )
                    monitor.end_stale_runs(client, runs, POLL_INTERVAL_SECONDS)
            except (httpx.HTTPError, ObjectNotFound):
                monitor.reset()

    threading.Thread(target=poll_runs, daemon=True).start()
    try:
        yield
    finally:
        stop_event.set()
