"""Thread counts and wait policies of the native libraries, which read them at import."""

import contextlib
import os
from pathlib import Path

THREAD_COUNT_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "TF_NUM_INTRAOP_THREADS",
)
# By default an idle thread spins for milliseconds, on a core that the thread it waits for needs if
# cores are shared. A spin of some microseconds still bridges consecutive parallel regions.
_WAIT_POLICY = {"OMP_WAIT_POLICY": "passive", "GOMP_SPINCOUNT": "1000"}
_CGROUP_ROOT = Path("/sys/fs/cgroup")


def get_wait_policy_variables() -> dict[str, str]:
    """Return the variables that stop idle threads from spinning, except where the user set one."""
    has_policy = any(name in os.environ for name in _WAIT_POLICY)
    timeout = os.environ.get("OPENBLAS_THREAD_TIMEOUT", "16")  # The log2 of CPU cycles.
    return {"OPENBLAS_THREAD_TIMEOUT": timeout, **({} if has_policy else _WAIT_POLICY)}


def get_thread_limit_variables(count: int) -> dict[str, str]:
    return dict.fromkeys((*THREAD_COUNT_VARIABLES, "POLARS_MAX_THREADS"), str(count))


def limit_threads(count: int) -> None:
    """Limit every native library to `count` threads. Call it before they are imported."""
    os.environ.update(get_thread_limit_variables(count))


def configure_thread_defaults() -> None:
    """Limit this process's threads to the CPU quota. Call it before NumPy is imported.

    Polars reads the quota itself. OpenMP, OpenBLAS and TensorFlow would use every core of the host.
    """
    os.environ.update(get_wait_policy_variables())
    quota = read_cpu_quota()
    if quota and quota < len(os.sched_getaffinity(0)):
        # OpenBLAS and MKL follow the user's OMP_NUM_THREADS unless their own variable is set.
        count = os.environ.get("OMP_NUM_THREADS", str(quota))
        os.environ.update({name: os.environ.get(name, count) for name in THREAD_COUNT_VARIABLES})


def read_cpu_quota() -> int | None:
    """Return the container's CPU quota in whole cores, at least 1, or None if it has none."""
    # cgroup v2, then v1. No limit is written as "max" and as -1.
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):
            text = " ".join((_CGROUP_ROOT / name).read_text() for name in names)
            quota, period = map(int, text.split())
            return max(quota // period, 1) if quota > 0 else None
    return None
