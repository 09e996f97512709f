"""Threads that run calls now or later."""

import heapq
import itertools
import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from copilot.limits.capacity import start_thread

log = logging.getLogger(__name__)

_IDLE_SECONDS = 0.5


class Scheduler:
    """One thread stays, and more come and go with the work. As daemons, they hold up no exit."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._threads: set[threading.Thread] = set()
        self._calls: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        # Callers take the bare lock: a Ctrl-C inside Condition.__enter__ would leave it held.
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._idle = 0
        self._closed = False

    def start(self) -> None:
        with self._lock:
            self._add_thread(start_thread)

    def submit(self, call: Callable[[], None], after_seconds: float = 0) -> None:
        with self._lock:
            if not self._closed:
                heapq.heappush(self._calls, (time.monotonic() + after_seconds, next(self._order), call))
                self._find_thread()

    def close(self, wait_seconds: float = 1) -> None:
        """Drop the calls that have not begun, and give the others a moment to end."""
        with self._lock:
            self._closed, threads = True, list(self._threads)
            self._calls.clear()
            self._changed.notify_all()
        deadline = time.monotonic() + wait_seconds
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))

    def _find_thread(self) -> None:
        if self._idle:
            self._changed.notify()
        elif len(self._threads) < self._limit:
            # With no thread to spare, the call waits for one of those that run.
            with suppress(RuntimeError):
                self._add_thread()

    def _add_thread(self, start: Callable[[threading.Thread], None] = threading.Thread.start) -> None:
        thread = threading.Thread(target=self._work, name="arraynode-jobs", daemon=True)
        start(thread)
        self._threads.add(thread)

    def _work(self) -> None:
        while call := self._take():
            try:
                call()
            except Exception:
                log.exception("a background call failed")
            # An idle thread must not keep alive what its last call worked on.
            del call

    def _take(self) -> Callable[[], None] | None:
        with self._lock:
            leave_at = time.monotonic() + _IDLE_SECONDS
            while not self._closed:
                wait_seconds = (self._calls[0][0] if self._calls else leave_at) - time.monotonic()
                stays = not self._calls and len(self._threads) == 1
                if stays or wait_seconds > 0:
                    self._idle += 1
                    self._changed.wait(None if stays else wait_seconds)
                    self._idle -= 1
                elif self._calls:
                    call = heapq.heappop(self._calls)[2]
                    if self._calls:
                        self._find_thread()
                    return call
                else:
                    break
            self._threads.discard(threading.current_thread())
            return None
