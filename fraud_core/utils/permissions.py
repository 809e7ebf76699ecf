"""Directory permissions that keep rows from the machine's other users."""

import stat
from collections.abc import Iterable
from pathlib import Path

PRIVATE_MODE = 0o700


def is_world_accessible(directory: Path) -> bool:
    """Return whether every user has access. Access for a group alone is the owner's choice."""
    return bool(directory.stat().st_mode & stat.S_IRWXO)


def create_private_directory(directory: Path, subdirectory_names: Iterable[str] = ()) -> None:
    """Create `directory` with PRIVATE_MODE if it is missing.

    An existing directory keeps its mode, because it may hold the user's other files. If it is
    world-accessible, the named subdirectories are created or changed to be private instead.
    """
    directory.mkdir(PRIVATE_MODE, parents=True, exist_ok=True)
    if is_world_accessible(directory):
        for subdirectory in (directory / name for name in subdirectory_names):
            subdirectory.mkdir(PRIVATE_MODE, exist_ok=True)
            if is_world_accessible(subdirectory):
                subdirectory.chmod(PRIVATE_MODE)
