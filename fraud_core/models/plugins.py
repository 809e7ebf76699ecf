"""Model families that other packages register as entry points."""

import importlib.util
from dataclasses import dataclass
from importlib.metadata import entry_points
from pathlib import Path

from fraud_core.utils.manifest import compute_file_sha256

ENTRY_POINT_GROUP = "fraudflow.models"


@dataclass(frozen=True)
class Plugin:
    name: str
    location: str  # module:class
    requirement: str  # Of the package that registers it, such as "fraudflow-lightgbm==0.1.0".

    def get_fingerprint(self) -> list[str]:
        """Return the version and the module's digest: an editable install keeps its version."""
        try:
            spec = importlib.util.find_spec(self.location.partition(":")[0])
        except ImportError:  # Training reports it.
            spec = None
        files = [Path(spec.origin)] if spec and spec.origin else []
        return [self.requirement, *(compute_file_sha256(file) for file in files if file.is_file())]


def find_plugins() -> list[Plugin]:
    """Return the installed plug-ins by name, without importing them."""
    plugins = [
        Plugin(
            entry.name.lower(),
            f"{entry.module}:{entry.attr}",
            f"{entry.dist.name}=={entry.dist.version}",
        )
        for entry in entry_points(group=ENTRY_POINT_GROUP)
        if entry.dist is not None
    ]
    return sorted(plugins, key=lambda plugin: (plugin.name, plugin.requirement))
