"""A queue of keys. It says only what to look at, so a wake-up that is doubled does no harm."""

import heapq
import itertools
import math
import threading
import time
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from copilot.limits.backoff import backoff_seconds

MAX_BACKOFF_SECONDS = 64.0

Key = TypeVar("Key", bound=Hashable)


class WorkQueue(Generic[Key]):
    """Holds each key once, and gives it to one worker at a time. That worker calls `done` or `failed`."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        # Callers take the bare lock: a Ctrl-C inside Condition.__enter__ would leave it held.
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._due: dict[Key, float] = {}
        self._heap: list[tuple[float, int, Key]] = []
        """An entry whose time is not the one in `_due` is out of date."""
        self._order = itertools.count()
        self._taken: set[Key] = set()
        self._not_before: dict[Key, float] = {}
        self._failures: dict[Key, int] = {}
        self._closed = False

    def add(self, key: Key, after_seconds: float = 0, *, urgent: bool = False) -> None:
        """The earliest request wins. Only an urgent one cuts a pause or a back-off short."""
        with self._lock:
            due = max(self._clock() + after_seconds, 0 if urgent else self._not_before.get(key, 0))
            if due < self._due.get(key, math.inf):
                self._schedule(key, due)

    def take(self, *, block: bool = True) -> Key | None:
        """The key that has been due longest. None once the queue is closed, or instead of blocking."""
        with self._lock:
            while not self._closed:
                wait_seconds = self._seconds_to_first()
                if wait_seconds is not None and wait_seconds <= 0:
                    key = heapq.heappop(self._heap)[2]
                    del self._due[key]
                    self._not_before.pop(key, None)
                    self._taken.add(key)
                    return key
                if not block:
                    break
                self._changed.wait(wait_seconds)
            return None

    def done(self, key: Key, requeue_after: float | None = None, *, pause_seconds: float = 0) -> None:
        """For `pause_seconds`, wake-ups pile up."""
        with self._lock:
            self._failures.pop(key, None)
            self._put_back(key, math.inf if requeue_after is None else requeue_after, pause_seconds)

    def failed(self, key: Key, first_seconds: float) -> float:
        """Returns the seconds until the key's next turn, which double with each failure in a row."""
        with self._lock:
            failures = self._failures[key] = self._failures.get(key, 0) + 1
            seconds = backoff_seconds(failures, first_seconds, MAX_BACKOFF_SECONDS)
            self._put_back(key, seconds, seconds)
            return seconds

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._changed.notify_all()

    def _put_back(self, key: Key, after_seconds: float, pause_seconds: float) -> None:
        self._taken.remove(key)
        now = self._clock()
        if (due := min(self._due.get(key, math.inf), now + after_seconds)) < math.inf:
            self._not_before[key] = now + pause_seconds
            self._schedule(key, max(due, now + pause_seconds))

    def _schedule(self, key: Key, due: float) -> None:
        self._due[key] = due
        if key not in self._taken:
            heapq.heappush(self._heap, (due, next(self._order), key))
            self._changed.notify_all()

    def _seconds_to_first(self) -> float | None:
        while self._heap:
            due, _, key = self._heap[0]
            if self._due.get(key) == due and key not in self._taken:
                return due - self._clock()
            heapq.heappop(self._heap)
        return None
