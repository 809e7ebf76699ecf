"""Limits the busy-waiting of torch's OpenMP threads when fraudflow is used as a library."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from fraud_core.utils.threads import get_wait_policy_variables


@contextmanager
def limit_openmp_spinning() -> Iterator[None]:
    """Apply the wait policy to a runtime that is loaded in this block, as by `import torch`.

    The caller's environment is unchanged afterwards.
    """
    names = (variables := get_wait_policy_variables()).keys() - os.environ.keys()
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in names:
            os.environ.pop(name, None)
