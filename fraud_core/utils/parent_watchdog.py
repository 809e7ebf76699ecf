"""Runs a module as `python -m` does, and ends it when its parent is gone. See `start_module`.

The first argument is a pipe's read end. The parent's write end closes even on `kill -9`.
"""

import gc
import os
import runpy
import signal
import sys
import threading


def _exit_with_parent(descriptor: int) -> None:
    os.read(descriptor, 1)
    if os.getpgrp() == os.getpid():  # A server, which must shut down with its own children.
        os.killpg(0, signal.SIGTERM)
    else:
        os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_exit_with_parent, args=[int(sys.argv[1])], daemon=True).start()
    gc.set_threshold(50_000)  # Imports create many long-lived objects, and collections scan them.
    sys.argv = sys.argv[2:]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
