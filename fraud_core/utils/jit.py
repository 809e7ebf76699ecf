"""The numba decorator that every compiled function uses."""

from collections.abc import Callable
from typing import Any

import numba


def jit(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Return `numba.njit(**options)`, releasing the GIL and caching on disk where possible."""

    def compile_function(function: Callable[..., Any]) -> Any:
        try:
            return numba.njit(cache=True, nogil=True, **options)(function)
        except RuntimeError:  # No cache directory is writable, as in a read-only container.
            return numba.njit(nogil=True, **options)(function)

    return compile_function


# For functions that only compiled code calls. They allocate nothing, so they need no reference
# counting, and they are inlined into their caller and cached with it.
jit_internal = numba.njit(
    _nrt=False, error_model="numpy", no_cpython_wrapper=True, forceinline=True
)
