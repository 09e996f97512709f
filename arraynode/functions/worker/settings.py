"""What a worker is sent: how to make its calls, and the form that their items take."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from copilot.sources.stamps import Stamp

SCALARS = frozenset({type(None), bool, int, float, str, bytes})
"""Plain pickle is right for these, and several times as fast."""


class Pickled(NamedTuple):
    """A pickle. Each `str` here names a shared file, which a worker maps and does not copy."""

    data: bytes | str
    buffers: list[str]
    modules: tuple[str, str] | None = None
    """A token for the user's modules as the caller has them now, and the file that describes them."""


class Submitted(NamedTuple):
    """An item of a `Pool`, which brings its own function."""

    function: Pickled
    arguments: Any
    """The positional arguments, and pairs for the keywords, packed as one item."""


Packed = Any
"""An item for a worker: a small scalar or a tuple of them, a `Pickled`, or a `Submitted`."""


class Watching(NamedTuple):
    """How a worker observes the sources of its results."""

    ours: tuple[str, ...] = ()
    """Folders that hold no source."""
    home: str = ""
    """The function's own package, whose reads of variables count even if it is installed."""
    given: tuple[tuple[str, Stamp], ...] = ()
    """The caller's stamps of `depends_on`."""
    only_variables: tuple[str, ...] | None = None
    """Set where the caller cannot see the worker's files or packages: the variables that it gave."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    function: bytes
    """The packed function, which `Unpacker` reads."""
    folder: str = ""
    """Where the shared files are, unless their names are whole paths."""
    spreads: bool = False
    """Each item is a tuple of arguments."""
    passes_setup: bool = True
    """The result of `setup` is each call's first argument."""
    is_kept: bool = False
    """Answers go into a folder, so results are shown and prints are told apart by item."""
    watching: Watching | None = None
    """Set if a later call may use the results."""
    processes: int = 1
    concurrency: int = 1
    chunk_size: int | None = None
    """How many items go to a worker at once. None: more while they are quick."""
    timeout_seconds: float | None = None
    per_second: float | None = None
    env: tuple[tuple[str, str], ...] = ()
    """Variables that each worker starts with, beside those of its pool's process."""
    authkey: bytes = b""
    """The caller's `multiprocessing` key, without which a manager refuses proxies. Only local maps set it."""
    gpus: tuple[str, ...] = ()
    library_threads: int | None = None
    """How many threads BLAS and OpenMP may take in each worker."""
