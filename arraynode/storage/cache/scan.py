"""One pass over some items in the background, which can be stopped, and gives up on what keeps failing."""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import TypeVar

from arraynode.background import overlapped
from copilot import storage

log = logging.getLogger(__name__)

_T = TypeVar("_T")
_R = TypeVar("_R")
_AT_ONCE = 8
_FAILURES_IN_A_ROW = 8
_QUICK_ITEMS_PER_THREAD = 256


def items_per_thread(url: str) -> int:
    """A request is worth a thread of its own, and a small local read is not."""
    return _QUICK_ITEMS_PER_THREAD if storage.is_local(url) else 1


class ScanStopped(Exception):
    pass


class Scan:
    def __init__(self) -> None:
        self.stopped = False
        self.ticks = 0
        """Rises for as long as work gets done."""

    def tick(self) -> None:
        if self.stopped:
            raise ScanStopped
        self.ticks += 1

    def run(self, work: Callable[[_T], None], items: Iterable[_T], url: str) -> None:
        """Do a small piece of work under `url` for each item."""
        deque(self.each(work, items, items_per_thread(url)), maxlen=0)

    def each(self, work: Callable[[_T], _R], items: Iterable[_T], per_thread: int = 1) -> Iterator[_R]:
        """Yield the results in order. When this raises, no work is still going on."""
        errors: list[Exception] = []
        items = iter(items)

        def run(group: list[_T]) -> list[_R]:
            try:
                self.tick()
                return [work(item) for item in group]
            except Exception as error:
                errors.append(error)
                return []

        def calls() -> Iterator[Callable[[], list[_R]]]:
            try:
                while not errors and (group := list(islice(items, per_thread))):
                    yield partial(run, group)
            except Exception as error:
                errors.append(error)

        for results in overlapped(calls(), _AT_ONCE):
            if not errors:
                yield from results
        if errors:
            raise errors[0]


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
