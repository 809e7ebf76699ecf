"""Notes and warnings that accompany a result."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Diagnostic:
    """One sentence for the terminal and the report. A warning needs the user's action."""

    text: str
    is_warning: bool = False
