"""The real stack, on free ports in a temporary directory, started by the real commands."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import psutil
import pytest

from deployments.stack.environment import read_connection
from deployments.stack.servers import is_healthy
from tasks import TELEMETRY_OFF

PROGRAMS = Path(sys.executable).parent
TIMEOUT_SECONDS = 600
SERVICE_COMMANDS = {
    "prefect": "prefect server start",
    "mlflow": "mlflow server",
    "cpu-worker": "--pool cpu",
    "gpu-worker": "--pool gpu",
}


def find_free_ports(count):
    with contextlib.ExitStack() as cleanup:
        servers = [
            cleanup.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]


def wait_until(condition, timeout=TIMEOUT_SECONDS, interval=0.2):
    """Return the first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out after {timeout} s"
        time.sleep(interval)
    return value


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Terminal:
    """A user's shell in `directory`, with a temporary home and Prefect profile."""

    def __init__(self, directory, env=None):
        self.directory = Path(directory)
        self.directory.mkdir(parents=True, exist_ok=True)
        prefixes = ("FRAUDFLOW_", "PREFECT_", "MLFLOW_")
        self.env = {
            **{name: value for name, value in os.environ.items() if not name.startswith(prefixes)},
            **TELEMETRY_OFF,
            "FRAUDFLOW_HOME": str(self.directory / "home"),
            "PREFECT_HOME": str(self.directory / "users-prefect"),
            "PREFECT_SERVER_EPHEMERAL_ENABLED": "false",
            "CUDA_VISIBLE_DEVICES": "",
            "COLUMNS": "160",
            **(env or {}),
        }
        self.home = Path(self.env["FRAUDFLOW_HOME"])

    def run(self, program, *arguments):
        return subprocess.run(
            [PROGRAMS / program, *map(str, arguments)],
            cwd=self.directory,
            env=self.env,
            capture_output=True,
            text=True,
            timeout=TIMEOUT_SECONDS,
        )

    def run_fraudflow(self, *arguments):
        return self.run("fraudflow", *arguments)

    def run_prefect(self, *arguments):
        return self.run("prefect", *arguments)

    @contextlib.contextmanager
    def run_in_background(self, *arguments, program="fraudflow"):
        """Yield a running command, and stop it with SIGINT."""
        log = self.directory / f"{arguments[0]}.log"
        with log.open("w") as file:
            command = [PROGRAMS / program, *map(str, arguments)]
            process = subprocess.Popen(
                command, cwd=self.directory, env=self.env, stdout=file, stderr=file
            )
        try:
            yield BackgroundCommand(process, log)
        finally:
            process.send_signal(signal.SIGINT)
            try:
                process.wait(120)
            finally:
                process.kill()


class BackgroundCommand:
    def __init__(self, process, log):
        self.popen, self._log = process, log

    @property
    def output(self):
        return self._log.read_text()

    def wait_for_output(self, text):
        wait_until(lambda: text in self.output or self.popen.poll() is not None)
        assert text in self.output, self.output

    def list_process_tree(self):
        """Return the command's process and all its descendants."""
        process = psutil.Process(self.popen.pid)
        return [process, *process.children(recursive=True)]

    def kill_process_tree(self):
        """Kill all the processes at once, which simulates a power failure."""
        processes = self.list_process_tree()
        for signal_number in (signal.SIGSTOP, signal.SIGKILL):
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(signal_number)


class PrefectApi:
    """A signed-in client of the REST API at `prefect_url`."""

    def __init__(self, prefect_url, secret, *, uses_csrf):
        self.prefect_url, self.secret, self._uses_csrf = prefect_url, secret, uses_csrf
        auth = tuple(secret.split(":"))
        self._http = httpx.Client(base_url=f"{prefect_url}/api", auth=auth, timeout=60)

    def call_api(self, method, path, json=None):
        """Call Prefect's REST API, signed in, and return the response's JSON."""
        headers = {}
        if method != "GET" and self._uses_csrf:
            token = self.call_api("GET", "/csrf-token?client=tests")["token"]
            headers = {"Prefect-Csrf-Client": "tests", "Prefect-Csrf-Token": token}

        def send_request():
            response = self._http.request(method, path, json=json, headers=headers)
            return (
                response.status_code != 503 and response
            )  # SQLite is busy; Prefect's client retries.

        response = wait_until(send_request).raise_for_status()
        return response.json() if response.content else None

    def start_run(self, deployment, **parameters):
        deployment_id = self.call_api("GET", f"/deployments/name/{deployment}")["id"]
        path = f"/deployments/{deployment_id}/create_flow_run"
        return self.call_api("POST", path, {"parameters": parameters})["id"]

    def read_flow_run(self, run_id):
        return self.call_api("GET", f"/flow_runs/{run_id}")

    def wait_for_state(self, run_id, *state_types):
        """Return the run once it is in one of `state_types`. Another final state fails the test."""
        final_types = ("COMPLETED", "FAILED", "CRASHED", "CANCELLED")
        wait_until(lambda: self.read_flow_run(run_id)["state_type"] in (*state_types, *final_types))
        run = self.read_flow_run(run_id)
        assert run["state_type"] in state_types, (run["state"], self.read_run_log(run_id))
        return run

    def read_run_log(self, run_id):
        logs = self.call_api("POST", "/logs/filter", {"logs": {"flow_run_id": {"any_": [run_id]}}})
        return "\n".join(log["message"] for log in logs)

    def read_task_graph(self, run_id):
        """Return the names of each task run's upstream task runs, by its own name."""
        filters = {"flow_runs": {"id": {"any_": [run_id]}}}
        task_runs = self.call_api("POST", "/task_runs/filter", filters)
        names = {run["id"]: re.sub("-[0-9a-f]{3}$", "", run["name"]) for run in task_runs}
        return {
            names[run["id"]]: {
                names.get(item["id"]) for items in run["task_inputs"].values() for item in items
            }
            for run in task_runs
        }


class Stack(PrefectApi):
    def __init__(self, terminal, up):
        self.terminal, self.up = terminal, up
        self.directory, self.home = terminal.directory, terminal.home
        self.run_fraudflow, self.run_prefect = terminal.run_fraudflow, terminal.run_prefect
        connection = terminal.env | read_connection(self.directory / ".env")
        self.mlflow_url = connection["FRAUDFLOW_MLFLOW_URL"]
        super().__init__(
            connection["PREFECT_API_URL"].removesuffix("/api"),
            connection["PREFECT_API_AUTH_STRING"],
            uses_csrf=True,
        )

    @property
    def mlflow(self):
        from mlflow import MlflowClient

        return MlflowClient(self.mlflow_url, self.mlflow_url)

    def get_process(self, name):
        """Return the process of the service `name` once it is alive. `up` restarts a dead one."""

        def find_process():
            for child in psutil.Process(self.up.popen.pid).children():
                with contextlib.suppress(psutil.NoSuchProcess):
                    if SERVICE_COMMANDS[name] in " ".join(child.cmdline()):
                        return child
            return None

        return wait_until(find_process)

    def wait_until_healthy(self):
        urls = (f"{self.prefect_url}/api/health", f"{self.mlflow_url}/health")
        wait_until(lambda: all(map(is_healthy, urls)))


@contextlib.contextmanager
def run_test_stack(directory, *up_options, env=None):
    """Run `fraudflow up` in `directory`. The same directory again gives the same home."""
    terminal = Terminal(directory, env)
    prefect_port, mlflow_port = find_free_ports(2)
    ports = ("--prefect-port", prefect_port, "--mlflow-port", mlflow_port)
    with terminal.run_in_background("up", *ports, *up_options) as up:
        up.wait_for_output("The stack is up")
        yield Stack(terminal, up)


@pytest.fixture(scope="session")
def stack(tmp_path_factory):
    """One stack for all tests, in a directory with a space and with shadowing modules."""
    directory = tmp_path_factory.mktemp("stack") / "my work"
    (directory / "flows").mkdir(parents=True)
    for user_module in ("flows/__init__.py", "tasks.py", "deployments.py"):
        (directory / user_module).write_text(
            "raise SystemExit('the user has a module of this name')"
        )
    with run_test_stack(directory) as test_stack:
        # Its heartbeat timeout passes while other tests run.
        flow_id = test_stack.call_api("GET", "/flows/name/score")["id"]
        abandoned_run = {"flow_id": flow_id, "state": {"type": "RUNNING"}}
        test_stack.abandoned_run_id = test_stack.call_api("POST", "/flow_runs/", abandoned_run)[
            "id"
        ]
        yield test_stack
        processes = test_stack.up.list_process_tree()
    assert not list(filter(is_alive, processes)), "Ctrl-C must stop every server and worker"
