"""System One's routing between real workers of both pools. No GPU is needed.

The tests share one worker, which the last but one kills.
"""

import contextlib
import contextvars
import logging
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_URL, temporary_settings

from fraud_core.train import Job
from tasks import heartbeats, training
from tests.support.plain_table import write_plain_dataset
from tests.support.stack import Terminal, is_alive, wait_until

pytestmark = pytest.mark.integration

BASE_VARIABLE = "FRAUDFLOW_SYSTEM_ONE_BASE"


@pytest.fixture(scope="module")
def dataset(stack):
    return write_plain_dataset(stack.directory, "routed")


@pytest.fixture(scope="module")
def gpu_worker(stack, tiny_checkpoint, tmp_path_factory):
    """A worker with its own home, and with a base that the parent's machine does not have."""
    directory = tmp_path_factory.mktemp("gpu-worker")
    base = shutil.copytree(tiny_checkpoint, directory / "gpu-base")
    shutil.copy(stack.directory / ".env", directory)
    terminal = Terminal(directory, {BASE_VARIABLE: str(base)})
    with terminal.run_in_background("worker", "--pool", "gpu") as worker:
        wait_until(lambda: has_gpu_worker(stack))
        yield worker


def has_gpu_worker(stack):
    workers = stack.call_api("POST", "/work_pools/gpu/workers/filter")
    return any(worker["status"] == "ONLINE" for worker in workers)


def list_child_runs(stack, state_type):
    runs = stack.call_api("POST", "/flow_runs/filter", {"flows": {"name": {"any_": ["train"]}}})
    return [run for run in runs if run["state_type"] == state_type]


def suspend_training(worker):
    """Send SIGSTOP to the worker's training process as soon as it starts, and return it."""

    def find_processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            return [p for p in worker.list_process_tree() if "fraud_core.process" in p.cmdline()]

    (process,) = wait_until(find_processes)
    process.send_signal(signal.SIGSTOP)
    return process


def test_with_no_worker_it_trains_locally_and_says_so(stack, dataset, tiny_checkpoint):
    terminal = Terminal(stack.directory, {BASE_VARIABLE: str(tiny_checkpoint)})

    result = terminal.run_fraudflow("benchmark", dataset, "--models", "system_one")

    assert result.returncode == 0, result.stderr
    assert "no gpu worker is alive, so it trains on this machine's CPU" in result.stdout
    assert "cpu preset" in result.stdout.lower()


def test_cancelling_the_parent_ends_the_child(stack, dataset, gpu_worker):
    parent = stack.start_run("benchmark/quick", datasets=[dataset], models=["system_one"])
    process = suspend_training(gpu_worker)
    (child,) = list_child_runs(stack, "RUNNING")

    stack.call_api("POST", f"/flow_runs/{parent}/set_state", {"state": {"type": "CANCELLING"}})

    stack.wait_for_state(parent, "CANCELLED")
    stack.wait_for_state(child["id"], "CANCELLED")
    wait_until(lambda: not is_alive(process), timeout=60)


def test_a_live_worker_gets_it_as_a_child_run(stack, dataset, gpu_worker):
    parent = stack.start_run("benchmark/quick", datasets=[dataset], models=["system_one"])
    stack.wait_for_state(parent, "COMPLETED")

    parent_filter = {"flow_runs": {"parent_flow_run_id": {"any_": [parent]}}}
    (child,) = stack.call_api("POST", "/flow_runs/filter", parent_filter)
    assert (child["work_pool_name"], child["state_type"]) == ("gpu", "COMPLETED")
    assert "system_one: trained" in gpu_worker.output
    assert "gpu-base" in stack.read_run_log(parent)
    for run_id in (parent, child["id"]):
        assert "finetune_system_one system_one" in stack.read_task_graph(run_id)


def test_running_and_queued_jobs_of_a_dead_worker_train_locally(
    stack, gpu_worker, monkeypatch, caplog
):
    """The parents run in this process, where the heartbeat timeout can be shortened."""
    parameters = list_child_runs(stack, "CANCELLED")[0]["parameters"]
    job = Job.model_validate(parameters["job"] | {"device": "cpu", "seed": 1})
    monkeypatch.setattr(training, "has_gpu", lambda: False)
    monkeypatch.setattr(training, "_train_locally", lambda job: job.device)
    caplog.set_level(logging.INFO, "tasks")
    settings = {PREFECT_API_URL: f"{stack.prefect_url}/api", PREFECT_API_AUTH_STRING: stack.secret}
    with temporary_settings(settings), ThreadPoolExecutor(2) as pool:

        def start_parent():
            return pool.submit(contextvars.copy_context().run, training.finetune_system_one.fn, job)

        parents = [start_parent()]
        try:
            suspend_training(gpu_worker)
            parents.append(start_parent())  # The worker takes one job at a time.
            (queued,) = wait_until(lambda: list_child_runs(stack, "SCHEDULED"))
            (running,) = list_child_runs(stack, "RUNNING")
        finally:
            gpu_worker.kill_process_tree()
        wait_until(lambda: not has_gpu_worker(stack))
        monkeypatch.setitem(heartbeats.HEARTBEAT_TIMEOUT_SECONDS, "RUNNING", 1)

        assert [parent.result() for parent in parents] == ["cpu", "cpu"]

    assert "the gpu worker died, so it trains on this machine's CPU" in caplog.text
    assert "the gpu worker died before it began" in caplog.text
    assert stack.read_flow_run(running["id"])["state_type"] == "CRASHED"
    assert stack.read_flow_run(queued["id"])["state_type"] == "CANCELLED"


def test_the_stack_ends_a_run_without_heartbeats(stack):
    run = stack.wait_for_state(stack.abandoned_run_id, "CRASHED")
    assert run["total_run_time"] >= heartbeats.HEARTBEAT_TIMEOUT_SECONDS["RUNNING"]
