"""Work on a map's results that keeps up with its status."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import islice
from typing import Self

from bitarray import bitarray

from arraynode.background import in_background
from arraynode.core.status import Status, Subtask
from arraynode.storage.records.archive import LostResult
from copilot.storage import StorageUnavailable

_LEAVE_SECONDS = 0.5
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
        """Yield and pass the items that have ended since, ascending. In order, stop at one that has not."""
        for subtask in self.peek(status):
            self.mark_passed(subtask.index)
            yield subtask

    def peek(self, status: Status) -> Iterator[Subtask]:
        """As `take`, for a reader that calls `mark_passed` once it has dealt with an item."""
        self._passed += bitarray(max(status.size - len(self._passed), 0))
        # The lowest items run first, so knowing how many to find ends the search among those in flight.
        left = (status.size if status.done else count_ended(status)) - self.count
        indexes = self._passed.search(0, 0, status.size)
        while left > 0 and (some := list(islice(indexes, _SLICE_LENGTH))):
            for subtask in status.subtasks_at(some):
                if subtask.phase.final or status.done:
                    left -= 1
                    yield subtask
                elif self._ordered:
                    return

    def mark_passed(self, index: int) -> None:
        self._passed[index] = True
        self.count += 1


def count_ended(status: Status) -> int:
    return sum(count for phase, count in status.counts().items() if phase.final)


class StatusFollower(ABC):
    """Works in a thread of its own, so that a large copy, a slow reader or slow storage holds up no round."""

    def __init__(self, status: Status, *, ordered: bool) -> None:
        self._status, self._cursor = status, Cursor(ordered)
        self._news, self._leaving, self._ended = threading.Event(), threading.Event(), threading.Event()

    def __enter__(self) -> Self:
        self._work = in_background(self._follow)
        self._work.add_done_callback(lambda _: self._ended.set())
        return self

    def __exit__(self, *_exception: object) -> None:
        self._leaving.set()
        self._news.set()
        self._ended.wait(_LEAVE_SECONDS)

    def show(self, status: Status) -> None:
        """Take the newest saved status. Raises whatever stopped the work, such as a closed pipe."""
        self._status = status
        self._news.set()
        # A lost result waits for `finish`: only a map that has ended can run that item again.
        if self._work.done() and not isinstance(self._work.exception(), LostResult):
            self._work.result()

    def finish(self) -> None:
        """Once the map is done, wait until the work is."""
        while not self._ended.wait(_LEAVE_SECONDS):
            pass  # A signal that lands on another thread is noticed only between waits.
        self._work.result()

    @abstractmethod
    def _catch_up(self, status: Status) -> None:
        """Do what is left to do for this status. It is called again if storage is out of reach."""

    def _follow(self) -> None:
        while not self._leaving.is_set():
            status = self._status
            try:
                self._catch_up(status)
            except StorageUnavailable:
                self._leaving.wait(_RETRY_SECONDS)
                continue
            if status.done:
                return
            self._news.wait()
            self._news.clear()
