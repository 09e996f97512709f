"""Work on a map's results that keeps up with its status."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import islice
from typing import Self

from bitarray import bitarray

from arraynode.background import Again, Chore, shared
from arraynode.core.status import Status, Subtask
from arraynode.storage.records.archive import LostResult
from copilot.storage import StorageUnavailable

_LEAVE_SECONDS = 0.5
_LOOK_SECONDS = 0.2
_RETRY_SECONDS = 1.0
_SLICE_LENGTH = 256


class Cursor:
    """A reader's place in a map, over its successive statuses. The map may grow.

    An item has ended when its phase is final, or the map is done.
    """

    def __init__(self, ordered: bool = True) -> None:
        self.count = 0
        """How many items have been passed."""
        self._ordered = ordered
        self._passed = bitarray()

    def take(self, status: Status) -> Iterator[Subtask]:
        """Yield and pass the newly ended items, ascending. An ordered cursor stops at a live item."""
        for subtask in self.peek(status):
            self.mark_passed(subtask.index)
            yield subtask

    def peek(self, status: Status) -> Iterator[Subtask]:
        """Yield what `take` would. The reader calls `mark_passed` once it has dealt with an item."""
        self._passed += bitarray(max(status.size - len(self._passed), 0))
        # The lowest items run first, so counting those left to find stops the search before the pending
        # items.
        left = (status.size if status.done else count_ended(status)) - self.count
        indexes = self._passed.search(0, 0, status.size)
        while left > 0 and (some := list(islice(indexes, _SLICE_LENGTH))):
            for subtask in status.subtasks_at(some):
                if subtask.phase.final or status.done:
                    left -= 1
                    yield subtask
                elif self._ordered:
                    return

    def has_passed(self, index: int) -> bool:
        return index < len(self._passed) and bool(self._passed[index])

    def mark_passed(self, index: int) -> None:
        self._passed[index] = True
        self.count += 1


def count_ended(status: Status) -> int:
    return sum(count for phase, count in status.counts().items() if phase.final)


class StatusFollower(ABC):
    """Works in the background, so that a large copy, a slow reader or slow storage holds up no round."""

    def __init__(self, status: Status, *, ordered: bool) -> None:
        self._status, self._cursor = status, Cursor(ordered)
        self._chore, self._ended = Chore(shared, self._take_turn), threading.Event()
        self._error: Exception | None = None
        self._is_leaving = False
        self._held = ExitStack()
        """The resources of a subclass. The last turn closes them, so closing never overlaps `_catch_up`."""

    def __enter__(self) -> Self:
        self._chore.wake()
        return self

    def __exit__(self, *_exception: object) -> None:
        self._is_leaving = True
        self._chore.wake(urgent=True)
        self._ended.wait(_LEAVE_SECONDS)

    def show(self, status: Status) -> None:
        """Take the newest saved status. Raises whatever stopped the work, such as a closed pipe."""
        self._status = status
        self._chore.wake()
        # A lost result waits for `finish`: only a map that has ended can run that item again.
        if self._error and not isinstance(self._error, LostResult):
            raise self._error

    def finish(self, sleep: Callable[[float], None] = lambda seconds: None) -> None:
        """Once the map is done, wait for the work to end. `sleep(0)` is called often, and may raise."""
        # A signal that lands on another thread is noticed only between waits.
        while not self._ended.wait(_LOOK_SECONDS):
            sleep(0)
        if self._error:
            raise self._error

    @abstractmethod
    def _catch_up(self, status: Status) -> None:
        """Do what is left to do for this status. The call is repeated if storage is out of reach."""

    def _take_turn(self) -> Again:
        if self._ended.is_set():
            return Again()
        status = self._status
        try:
            if not self._is_leaving:
                self._catch_up(status)
            if not (status.done or self._is_leaving):
                return Again()
        except StorageUnavailable:
            if not self._is_leaving:
                return Again(_RETRY_SECONDS, pause_seconds=_RETRY_SECONDS)
        except Exception as error:
            self._error = error
        try:
            self._held.close()
        finally:
            self._ended.set()
        return Again()
