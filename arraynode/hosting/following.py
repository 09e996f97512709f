"""The iterator of `Run.follow`. Another map may be built on it, so it gives all of one table or raises."""

import threading
import time
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import islice
from typing import Self

from arraynode.core.phases import MapPhase, SubtaskPhase
from arraynode.core.status import Status
from arraynode.hosting.loop.driver import Driver
from arraynode.hosting.places.place import Place, ReadResults
from arraynode.hosting.stores.store import SavedMap
from arraynode.hosting.waiting import Lookout
from arraynode.storage.results.following import Cursor
from arraynode.storage.results.reading import Result

_RESULTS_AT_ONCE = 1024
_READ_SECONDS = 0.25
"""A read ends after this long, which bounds the delay and the memory of slow or large results."""


class Following:
    """The results of a map as its items end, for `for`, `next` and `async for`. One reader uses it at a time.

    A reader that is cancelled or interrupted while it waits loses no result, and may go on.
    """

    def __init__(self, place: Place, driver: Driver, ordered: bool) -> None:
        self._place, self._driver, self._cursor = place, driver, Cursor(ordered)
        self._unread: deque[Result] = deque()
        self._lock = threading.Lock()
        """The lock for looks, since a cancelled coroutine's look may still run when the next begins."""
        self._saved: SavedMap | None = None
        self._read: ReadResults | None = None
        self._opened = ExitStack()
        self._closing = weakref.finalize(self, self._opened.close)

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> Result:
        if not (self._unread or Lookout(self._driver, self._place.uid, self._look).blocking()):
            raise StopIteration
        return self._unread.popleft()

    async def __anext__(self) -> Result:
        if not (self._unread or await Lookout(self._driver, self._place.uid, self._look).awaiting()):
            raise StopAsyncIteration
        return self._unread.popleft()

    def close(self) -> None:
        """Give no more results. The map goes on."""
        with self._lock:
            self._unread.clear()
            self._end()

    def _end(self) -> None:
        self._closing()
        self._saved = self._read = None

    def _look(self) -> bool | None:
        """Return True if there are results to give, False at the end, and None while the reader must wait."""
        with self._lock:
            if self._unread or not self._closing.alive:
                return bool(self._unread)
            saved = self._place.saved
            if saved.spec.task is None and (saved.status.size or saved.status.done):
                saved = self._place.saved_with_task()
            if self._cursor.count and not saved.status.revision:
                # While a repeated submit is settled, the host shows the map as new, though nothing may
                # change.
                self._driver.is_over(saved)
                return None
            self._check_sequel(saved)
            self._saved = saved
            if indexes := [each.index for each in islice(self._cursor.peek(saved.status), _RESULTS_AT_ONCE)]:
                self._take(saved, indexes)
                return bool(self._unread) or None
            if not self._driver.is_over(saved):
                return None
            _check_whole(saved)
            self._end()
            return False

    def _take(self, saved: SavedMap, indexes: list[int]) -> None:
        results, deadline = [], time.monotonic() + _READ_SECONDS
        try:
            self._read = self._read or self._opened.enter_context(self._place.open_results())
            for result in self._read(saved.spec, saved.status, indexes):
                results.append(result)
                if time.monotonic() > deadline:
                    break
        except (OSError, ValueError):
            # The results before a bad result are given first, and the next look meets the error again.
            if not results and _has_same_table(saved.status, self._place.status):
                raise
        # A refresh saves its status before it touches the table, so the same status proves the read sound.
        if not _has_same_table(saved.status, self._place.status):
            return
        for result in results:
            self._cursor.mark_passed(result.index)
        self._unread += results

    def _check_sequel(self, saved: SavedMap) -> None:
        """Raise ValueError unless the results that were given so far are still the map's."""
        if self._saved is None:
            return
        before, now = self._saved.status, saved.status
        is_retried = now.generation != before.generation
        if not _has_same_table(before, now) or (is_retried and saved.settings.function):
            if self._cursor.count:
                raise ValueError(f"the map {now.uid} was refreshed while it was followed: follow it again")
            self._opened.close()
            self._read = None
        elif is_retried and any(map(self._cursor.has_passed, _run_again(before, now))):
            raise ValueError(f"the map {now.uid} was retried while it was followed: follow it again")


def _has_same_table(before: Status, now: Status) -> bool:
    has_same_claim = now.renewal == before.renewal and (now.claim == before.claim or not before.has_begun)
    return has_same_claim and now.generation >= before.generation and now.size >= before.size


def _run_again(before: Status, now: Status) -> Iterator[int]:
    """Yield the items that a later generation runs, including any success whose stored result was lost."""
    for generation in range(before.generation + 1, now.generation + 1):
        yield from now.columns.generation.find(generation)
    yield from now.columns.due.nonzero()


def _check_whole(saved: SavedMap) -> None:
    """Raise ValueError if a map that is done has stopped short. Failures that its spec allows are fine."""
    status, counts = saved.status, saved.status.counts()
    if status.open:
        raise ValueError(f"the map {status.uid} ended before its source did: {status.reason}")
    judged = counts[SubtaskPhase.SUCCEEDED] + (counts[SubtaskPhase.FAILED] if saved.spec.keep_going else 0)
    if status.phase is not MapPhase.SUCCEEDED and (judged < status.size or not status.size):
        have = f"{counts[SubtaskPhase.SUCCEEDED]:,} of {status.size:,} results"
        raise ValueError(f"the map {status.uid} ended with {have}: {status.reason}")
