"""Running independent work items on this machine's threads, or on a Dask cluster."""

import functools
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from itertools import chain, islice
from typing import TypeVar

import polars as pl

from fraud_core.errors import InputError, TransientError
from fraud_core.settings import get_settings

Item = TypeVar("Item")
Result = TypeVar("Result")


def get_core_count() -> int:
    return pl.thread_pool_size()  # It follows the cgroup quota and POLARS_MAX_THREADS.


def map_in_parallel(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int | None = None
) -> Iterator[Result]:
    """Yield a single-threaded function's results in order, with a bounded number of pending items.

    On a cluster the function and each item are sent to a worker, so neither should refer to
    more data than it needs.
    """
    items = iter(items)
    first_items = list(islice(items, 2))
    if len(first_items) < 2:  # Scoring one row must not pay for a thread or a network hop.
        yield from map(function, first_items)
        return
    address = get_settings().dask_address
    executor, worker_count = (
        _get_cluster_executor(address) if address else _get_thread_pool(threads or get_core_count())
    )
    pending: deque[Future[Result]] = deque()
    for item in chain(first_items, items):
        pending.append(executor.submit(function, item))
        if len(pending) > 2 * worker_count:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


@functools.cache  # XGBoost has thread-local caches, so the threads must be reused.
def _get_thread_pool(thread_count: int) -> tuple[Executor, int]:
    return ThreadPoolExecutor(thread_count), thread_count


@functools.cache
def _get_cluster_executor(address: str) -> tuple[Executor, int]:
    try:
        from distributed import Client

        client = Client(address, timeout=10, set_as_default=False)
        client.wait_for_workers(1, timeout=60)
    except ImportError:
        raise InputError("FRAUDFLOW_DASK needs Dask: install the `scale` extra") from None
    except (OSError, ValueError) as error:
        raise (TransientError if isinstance(error, OSError) else InputError)(
            "No Dask scheduler with a worker responds at FRAUDFLOW_DASK: start one, or unset it"
        ) from None
    # Items are embedded in their tasks, so that the scheduler can rerun those of a lost worker.
    warnings.filterwarnings("ignore", "Sending large graph")
    return client.get_executor(pure=False), sum(client.nthreads().values())
