"""Runs `EncoderBackend` in a subprocess.

On macOS, torch and XGBoost each bundle an OpenMP runtime, and loading both crashes the process.
multiprocessing is not used, because it would import the user's script and therefore XGBoost.
Pickles pass only between a process and its own child.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from functools import partial
from typing import IO, TYPE_CHECKING, Any, cast

from fraud_core.errors import FraudflowError
from fraud_core.models.neural.openmp import limit_openmp_spinning
from fraud_core.settings import get_settings
from fraud_core.utils.subprocesses import reserve_stdout, start_module

if TYPE_CHECKING:
    from fraud_core.models.system_one.backend import EncoderBackend


def create_backend() -> "EncoderBackend":
    """Return a backend: in a child process if `Settings.uses_torch_helper`, else in this one."""
    if get_settings().uses_torch_helper:
        return cast("EncoderBackend", _BackendProxy())
    return _create_local_backend()


def _create_local_backend() -> "EncoderBackend":
    with limit_openmp_spinning():
        from fraud_core.models.system_one.backend import EncoderBackend

    return EncoderBackend()


class _BackendProxy:
    """Forwards method calls to an `EncoderBackend` in a child process that ends with this one."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process = start_module(
            [__name__],
            {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self._finalizer = weakref.finalize(self, _stop_process, self._process)

    def __getattr__(self, method: str) -> Callable[..., Any]:
        if method.startswith("_"):
            raise AttributeError(method)
        return partial(self._call_method, method)

    def _call_method(self, method: str, *arguments: Any, progress: Callable | None = None) -> Any:
        assert self._process.stdin and self._process.stdout
        with self._lock:
            try:
                _send_message(self._process.stdin, (method, arguments, progress is not None))
                message_type, value = pickle.load(self._process.stdout)
                while progress and message_type == "progress":
                    progress(*value)
                    message_type, value = pickle.load(self._process.stdout)
            except BaseException as error:
                # An unread response would be returned to the next call, so stop the process.
                was_running = self._finalizer() is not None
                if was_running and not isinstance(error, EOFError | BrokenPipeError):
                    raise
                raise RuntimeError(
                    f"System One's helper process ended with code {self._process.returncode}: "
                    "load the model again"
                ) from error
        if message_type == "error":
            raise value
        return value


def _stop_process(process: subprocess.Popen) -> int:
    process.kill()
    process.communicate()
    return process.returncode


def _send_message(pipe: IO[bytes], message: object) -> None:
    pipe.write(pickle.dumps(message))
    pipe.flush()


def _serve_calls() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    response_pipe = reserve_stdout()
    backend = _create_local_backend()
    progress_options = {
        "progress": lambda *report: _send_message(response_pipe, ("progress", report))
    }
    request_pipe = os.fdopen(0, "rb")
    while request_pipe.peek(1):
        method, arguments, has_progress = pickle.load(request_pipe)
        try:
            result = getattr(backend, method)(
                *arguments, **(progress_options if has_progress else {})
            )
            _send_message(response_pipe, ("result", result))
        except FraudflowError as error:
            _send_message(response_pipe, ("error", error))
        except Exception:  # As text: unpickling one of torch's errors would import torch.
            _send_message(response_pipe, ("error", RuntimeError(traceback.format_exc())))


if __name__ == "__main__":
    _serve_calls()
