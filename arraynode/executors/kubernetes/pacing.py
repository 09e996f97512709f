"""When background work runs: on which thread, after what wait, and how much at once."""

import heapq
import itertools
import logging
import threading
import time
from collections.abc import Callable

from attrs import Factory, define

from copilot.backoff import Backoff

log = logging.getLogger(__name__)

MAX_BURST = 8


@define
class Burst:
    """How many creates may be out. Each answered burst doubles it, and an error pauses and takes it to 1."""

    out: int = 0
    trouble: str = ""
    _size: int = 1
    _paused_until: float = 0.0
    _backoff: Backoff = Factory(Backoff)

    @property
    def has_room(self) -> bool:
        return self.out < self._size and time.monotonic() >= self._paused_until

    def succeeded(self) -> None:
        if time.monotonic() >= self._paused_until:
            self._size, self.trouble = min(self._size + 1, MAX_BURST), ""
            self._backoff.reset()

    def failed(self, trouble: str, at_least_seconds: float) -> float:
        """Returns the length of the pause. The errors of one burst count as one."""
        now = time.monotonic()
        seconds = max(
            at_least_seconds, self._paused_until - now if now < self._paused_until else self._backoff.next()
        )
        self._size, self.trouble, self._paused_until = 1, trouble, now + seconds
        return seconds


class Workers:
    """Daemon threads, started as they are needed, so that a request that hangs cannot hold up an exit."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._threads: list[threading.Thread] = []
        self._tasks: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self._changed = threading.Condition()
        self._idle = 0
        self._closed = False

    def submit(self, task: Callable[[], None], after_seconds: float = 0) -> None:
        with self._changed:
            if not self._closed:
                heapq.heappush(self._tasks, (time.monotonic() + after_seconds, next(self._order), task))
                self._call_one()

    def close(self, patience_seconds: float = 2) -> None:
        """Drop the tasks that have not begun, and give the others a moment to end."""
        with self._changed:
            self._closed = True
            self._tasks.clear()
            self._changed.notify_all()
        deadline = time.monotonic() + patience_seconds
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))

    def _call_one(self) -> None:
        if self._idle:
            self._changed.notify()
        elif len(self._threads) < self._limit:
            self._threads.append(threading.Thread(target=self._work, name="arraynode-pods", daemon=True))
            self._threads[-1].start()

    def _work(self) -> None:
        while task := self._take():
            try:
                task()
            except Exception:
                log.exception("a background task failed")

    def _take(self) -> Callable[[], None] | None:
        with self._changed:
            while not self._closed:
                wait_seconds = self._tasks[0][0] - time.monotonic() if self._tasks else None
                if wait_seconds is not None and wait_seconds <= 0:
                    task = heapq.heappop(self._tasks)[2]
                    if self._tasks:
                        self._call_one()
                    return task
                self._idle += 1
                self._changed.wait(wait_seconds)
                self._idle -= 1
            return None
