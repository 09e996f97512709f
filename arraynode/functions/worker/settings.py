"""How a function's calls are to be made, wherever that is."""

from dataclasses import dataclass
from typing import Any

Packed = Any
"""An item for a worker: a small scalar or a tuple of them, `[its pickle]` or `[why it has none]`."""
SCALARS = frozenset({type(None), bool, int, float, str, bytes})
"""Plain pickle is right for these, and several times as fast."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    function: bytes
    """For `Unpacker`."""
    listeners: bytes
    """For `forward_to_caller`."""
    spreads: bool = False
    """Each item is a tuple of arguments."""
    is_kept: bool = False
    """Answers go into a folder, so results are shown and prints are told apart by item."""
    processes: int = 1
    concurrency: int = 1
    chunk_size: int | None = None
    """How many items go to a worker at once. None: more while they are quick."""
    timeout_seconds: float | None = None
    per_second: float | None = None
    gpus: tuple[str, ...] = ()
    library_threads: int | None = None
    """How many threads BLAS and OpenMP may take in each worker."""
