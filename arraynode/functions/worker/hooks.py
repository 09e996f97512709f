"""Tells listeners of this process's audit events, and of the variables that it reads."""

import functools
import os
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

VARIABLE = "variable"
"""Our own event. Python has none for the read of a variable."""
STARTS = frozenset({"subprocess.Popen", "os.system", "os.posix_spawn", "os.fork"})
LOADS = frozenset({"exec", "import", "ctypes.dlopen"})
_EVENTS = STARTS | LOADS | {"open", "os.rename", "tempfile.mkdtemp"}

listeners: list[Callable[[str, tuple[Any, ...], FrameType | None], None]] = []
"""Each is given the event, its arguments, and the frame that caused it."""
_listed: dict[int, str] = {}
"""The very strings that the latest listing of the environment gave."""


@functools.cache
def install() -> None:
    """Install the process's one audit hook, which cannot be removed and is idle while nothing listens."""
    kind = type(os.environ)
    read, names = kind.__getitem__, kind.__iter__

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _EVENTS and listeners:
            _tell(event, arguments)

    def heard_read(environment: Any, name: Any) -> Any:
        # A copy of the whole environment, as for a subprocess, must not make a source of every variable.
        if listeners and isinstance(name, str | bytes) and not _listed.pop(id(name), None):
            _tell(VARIABLE, (os.fsdecode(name),))
        return read(environment, name)

    def heard_names(environment: Any) -> Iterator[Any]:
        listed = list(names(environment))
        _listed.clear()
        _listed.update({id(name): name for name in listed})
        return iter(listed)

    sys.addaudithook(hook)
    kind.__getitem__, kind.__iter__ = heard_read, heard_names  # type: ignore[method-assign]


def _tell(event: str, arguments: tuple[Any, ...]) -> None:
    frame = sys._getframe(1).f_back
    for listener in listeners.copy():
        listener(event, arguments, frame)
