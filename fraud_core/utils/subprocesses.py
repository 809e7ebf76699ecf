"""The one way to start another Python process."""

import os
import subprocess
import sys
import weakref
from collections.abc import Mapping, Sequence
from typing import IO, Any


def start_module(
    arguments: Sequence[str],
    environment: Mapping[str, str] | None = None,
    *,
    pass_fds: Sequence[int] = (),
    **options: Any,
) -> subprocess.Popen[bytes]:
    """Start `python -m ARGUMENTS` as a child that ends when this process does, however it dies.

    The child also ends if the returned object is garbage-collected. `options` go to `Popen`.
    """
    read_end, write_end = os.pipe()
    # -P keeps the user's working directory off the import path.
    command = [sys.executable, "-P", "-m", "fraud_core.utils.parent_watchdog", str(read_end)]
    try:
        process = subprocess.Popen(
            [*command, *arguments],
            env=environment,
            pass_fds=(read_end, *pass_fds),
            **{"stdin": subprocess.DEVNULL, **options},
        )
    except BaseException:
        os.close(write_end)
        raise
    finally:
        os.close(read_end)
    weakref.finalize(process, os.close, write_end)
    return process


def run_module(arguments: Sequence[str]) -> tuple[int, str]:
    """Run `python -m ARGUMENTS` to its end, and return its exit code and standard error."""
    with start_module(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        _, error_output = process.communicate()
    return process.returncode, error_output.decode(errors="replace")


def reserve_stdout() -> IO[bytes]:
    """In a child, return the pipe to the parent, and send what libraries print to stderr."""
    pipe = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    return pipe
