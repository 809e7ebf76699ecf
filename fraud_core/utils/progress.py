"""The callback through which a long step reports its progress."""

from collections.abc import Callable

# Called with the fraction done, from 0 to 1, and a message.
ProgressCallback = Callable[[float, str], None]
