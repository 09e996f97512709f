"""A pass over many items that another thread can stop, and a limit on the failures that it meets."""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, islice
from typing import TypeVar

from arraynode.background import overlapped
from copilot import storage

log = logging.getLogger(__name__)

_T = TypeVar("_T")
_R = TypeVar("_R")
_AT_ONCE = 8
_FAILURES_IN_A_ROW = 8
_QUICK_ITEMS_PER_CALL = 256


class ScanStopped(Exception):
    pass


class Scan:
    def __init__(self) -> None:
        self.stopped = False
        self.ticks = 0
        """A count that rises for as long as work gets done."""

    def tick(self) -> None:
        if self.stopped:
            raise ScanStopped
        self.ticks += 1

    def run(self, work: Callable[[_T], None], items: Iterable[_T], url: str) -> None:
        """Do a small piece of work under `url` for each item."""
        deque(self.each(work, items, is_quick=storage.is_local(url)), maxlen=0)

    def each(self, work: Callable[[_T], _R], items: Iterable[_T], *, is_quick: bool = False) -> Iterator[_R]:
        """Yield the results in order. Quick work, such as a small local read, is handed over in groups."""

        def run(group: list[_T]) -> list[_R]:
            self.tick()
            return [work(item) for item in group]

        rest = iter(items)
        groups = iter(lambda: list(islice(rest, _QUICK_ITEMS_PER_CALL if is_quick else 1)), [])
        return chain.from_iterable(overlapped((partial(run, group) for group in groups), _AT_ONCE))


class FailureLimit:
    """Warns of the first failure, and is reached after several in a row, since each may cost a timeout."""

    def __init__(self, warning: str) -> None:
        self._warnings = iter([warning])
        self._failures = 0

    @property
    def is_reached(self) -> bool:
        return self._failures >= _FAILURES_IN_A_ROW

    def reset(self) -> None:
        self._failures = 0

    def fail(self, error: object) -> None:
        self._failures += 1
        self.warn(error)

    def warn(self, error: object) -> None:
        if warning := next(self._warnings, None):
            log.warning("%s: %s", warning, error)
