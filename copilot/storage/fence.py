"""Keeps a host that has lost its lease from writing, however long it was paused.

Work that is done for a map runs behind that map's fence, and each write to storage checks the fence first.
"""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from copilot.storage.errors import StorageUnavailable


class Fenced(StorageUnavailable):
    reason = "this host has lost the map's lease"


class Fence:
    """A permit to write, which is open until its time is up or until `close`, and never opens again."""

    def __init__(
        self,
        until: float = math.inf,
        *,
        within: "Fence | None" = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.until, self._within, self._clock = until, within, clock
        self._is_closed = False

    @property
    def is_open(self) -> bool:
        self._is_closed = self._is_closed or self._clock() >= self.until
        return not self._is_closed and (self._within is None or self._within.is_open)

    def close(self) -> None:
        self._is_closed = True

    def check(self) -> None:
        if not self.is_open:
            raise Fenced(Fenced.reason)

    @contextmanager
    def applied(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


NO_FENCE = Fence()
_current = ContextVar("fence", default=NO_FENCE)


def current() -> Fence:
    return _current.get()


def check() -> None:
    _current.get().check()
