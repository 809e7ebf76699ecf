"""Servers and workers as child processes: start, restart, and stop with all descendants."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from fraud_core.errors import TransientError
from fraud_core.settings import get_settings
from fraud_core.utils.subprocesses import start_module

START_TIMEOUT_SECONDS = 300
STOP_TIMEOUT_SECONDS = 15
RESTART_DELAY_SECONDS = 5
MAX_LOG_BYTES = 20_000_000


@dataclass
class Service:
    """`python -m ARGUMENTS`, logging to a file. Use it in a `with` block."""

    name: str
    arguments: Sequence[str]
    environment: Mapping[str, str] = field(default_factory=dict)
    inherits_stdout: bool = False  # Its standard output is for the terminal.
    inherited_descriptors: Sequence[int] = ()

    @property
    def log_file(self) -> Path:
        return get_settings().log_directory / f"{self.name}.log"

    def __enter__(self) -> "Service":
        self._start_process()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def _start_process(self) -> None:
        self.log_file.parent.mkdir(exist_ok=True)
        if self.log_file.exists() and self.log_file.stat().st_size > MAX_LOG_BYTES:
            self.log_file.replace(self.log_file.with_suffix(".old.log"))
        # Only the server that needs a database's password gets it.
        environment = {k: v for k, v in os.environ.items() if not _is_database_variable(k)}
        with self.log_file.open("ab") as log_stream:
            self._process = start_module(
                self.arguments,
                {**environment, "PYTHONUNBUFFERED": "1", **self.environment},
                cwd=self.log_file.parent,  # Prefect reads settings from its working directory.
                stdout=None if self.inherits_stdout else log_stream,
                stderr=log_stream,
                pass_fds=self.inherited_descriptors,
                start_new_session=True,  # Only the supervisor gets Ctrl-C, and stops in order.
            )
        self._started = time.monotonic()

    def wait_until(self, is_ready: Callable[[], bool]) -> None:
        while not is_ready():
            if (
                self._process.poll() is not None
                or time.monotonic() > self._started + START_TIMEOUT_SECONDS
            ):
                raise TransientError(
                    f"{self.name} did not start: the cause is at the end of {self.log_file}"
                )
            time.sleep(0.2)

    def restart_if_dead(self) -> None:
        if (
            self._process.poll() is not None
            and time.monotonic() > self._started + RESTART_DELAY_SECONDS
        ):
            print(
                f"{self.name} stopped, and is being started again: see {self.log_file}", flush=True
            )
            self.stop()
            self._start_process()

    def stop(self, timeout: float = STOP_TIMEOUT_SECONDS) -> None:
        """Send SIGTERM, wait up to `timeout` seconds, then kill the service and its descendants."""
        descendants = []
        if self._process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                descendants = psutil.Process(self._process.pid).children(recursive=True)
            self._process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(timeout)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        for process in descendants:  # Flow runs have process groups of their own.
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._process.communicate()


@contextlib.contextmanager
def handle_interrupts() -> Iterator[contextlib.ExitStack]:
    """Yield an ExitStack that unwinds at Ctrl-C or SIGTERM. A second signal is ignored."""
    signals = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As it is under nohup.
        signals.append(signal.SIGHUP)
    for signal_number in signals:
        signal.signal(signal_number, signal.default_int_handler)
    with contextlib.ExitStack() as cleanup:
        try:
            yield cleanup
        except KeyboardInterrupt:
            print("Stopping.", flush=True)
        finally:
            for signal_number in signals:
                signal.signal(signal_number, signal.SIG_IGN)


def supervise_services(
    services: Sequence[Service], until: Callable[[], bool] = lambda: False
) -> None:
    while not until():
        time.sleep(1)
        for service in services:
            service.restart_if_dead()


def _is_database_variable(variable: str) -> bool:
    return variable.startswith("FRAUDFLOW_") and variable.endswith("_DATABASE")
