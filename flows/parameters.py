"""Validation of the parameters that several flows share."""

from pathlib import Path

from fraud_core.errors import InputError


def require_absolute_paths(**paths: str | None) -> None:
    """Raise `InputError` for a relative path. Keywords are parameter names; None is allowed.

    A worker runs each flow in a temporary directory, and deletes it with everything written there.
    """
    for parameter, path in paths.items():
        if path is not None and not Path(path).is_absolute():
            raise InputError(
                f"`{parameter}` is a relative path, and a worker runs each flow in a temporary "
                "directory: give a full path"
            )
