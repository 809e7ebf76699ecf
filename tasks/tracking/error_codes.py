"""MLflow's error codes that are expected results, such as an entity that does not exist."""

import contextlib
from collections.abc import Iterator

from mlflow import MlflowException

NOT_FOUND = "RESOURCE_DOES_NOT_EXIST"


@contextlib.contextmanager
def suppress_error_codes(*error_codes: str) -> Iterator[None]:
    try:
        yield
    except MlflowException as error:
        if error.error_code not in error_codes:
            raise
