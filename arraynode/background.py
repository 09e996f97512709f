"""The one way to work in the background: a pool of threads with timers, and two ways to call it.

`in_background` and `overlapped` make single calls on a pool that the process shares. A `Chore` is a call
that is made again whenever someone asks for it. All threads are daemons, so a long transfer does not hold
up Ctrl-C as it would in a ThreadPoolExecutor. docs/internals/architecture.md lists every thread.
"""

import heapq
import itertools
import logging
import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar

from copilot.limits.capacity import start_thread
from copilot.storage import fence

log = logging.getLogger(__name__)

_T = TypeVar("_T")
_IDLE_SECONDS = 0.5
_LONGEST_WAIT_SECONDS = 3600.0

InBackground = Callable[[Callable[[], Any]], "Future[Any]"]
"""The type of `in_background`. Calls that wait for each other are handed to it in order."""


class Background:
    """Runs calls now or later, on threads that are reused, and that leave when they have been idle.

    A pool with a `limit` runs nothing until `start`, and then keeps one thread until `close`. If it is never
    started, its owner can step it with `run_due`, on any clock. A pool with no limit gives each call a thread
    at once, so its calls may wait for each other.
    """

    def __init__(self, name: str, limit: int | None, clock: Callable[[], float] = time.monotonic) -> None:
        self.clock = clock
        self._name, self._limit = f"arraynode-{name}", limit
        self._is_started, self._is_closed = limit is None, False
        self._threads: set[threading.Thread] = set()
        self._idle = 0
        self._calls: list[tuple[float, int, Callable[[], object]]] = []
        self._order = itertools.count()
        # Callers take the bare lock, because a Ctrl-C inside Condition.__enter__ would leave it held.
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)

    def start(self) -> None:
        self._is_started = True
        self._find_thread()

    def submit(self, call: Callable[[], object], after_seconds: float = 0) -> None:
        with self._lock:
            if self._is_closed:
                return
            heapq.heappush(self._calls, (self.clock() + after_seconds, next(self._order), call))
        if self._is_started:
            self._find_thread()

    @contextmanager
    def one_more_thread(self) -> Iterator[None]:
        """Raise the limit by one thread while a call of this pool waits, so that other calls go on."""
        self._change_limit(1)
        try:
            if self._is_started and self._calls:
                self._find_thread(may_wait=False)
            yield
        finally:
            self._change_limit(-1)

    @property
    def next_due(self) -> float:
        return self._calls[0][0] if self._calls else math.inf

    def run_due(self) -> None:
        """Make the calls that are due, in the caller's thread, including any that become due meanwhile."""
        while self._calls and self._calls[0][0] <= self.clock():
            heapq.heappop(self._calls)[2]()

    def close(self, wait_seconds: float = 1) -> None:
        """Drop the calls that have not begun, and wait up to `wait_seconds` for the others to end."""
        with self._lock:
            self._is_closed, threads = True, list(self._threads)
            self._calls.clear()
            self._changed.notify_all()
        deadline = time.monotonic() + wait_seconds
        for thread in threads:
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join(max(0, deadline - time.monotonic()))

    def _change_limit(self, change: int) -> None:
        with self._lock:
            self._limit = self._limit and self._limit + change

    def _find_thread(self, *, may_wait: bool = True) -> None:
        with self._lock:
            if self._idle or len(self._threads) >= (self._limit or math.inf):
                self._changed.notify()
                return
            is_needed = may_wait and (self._limit is None or not self._threads)
            thread = threading.Thread(target=self._work, name=self._name, daemon=True)
            self._threads.add(thread)
        try:
            start_thread(thread) if is_needed else thread.start()
        except RuntimeError:
            # If the system has no thread to spare, the call waits for a thread that already runs.
            self._threads.discard(thread)
            if is_needed:
                raise

    def _work(self) -> None:
        while call := self._take():
            try:
                if self._calls:
                    self._find_thread(may_wait=False)
                call()
            except Exception:
                log.exception("a background call failed")
            # An idle thread must not keep alive what its last call worked on.
            del call

    def _take(self) -> Callable[[], object] | None:
        with self._lock:
            leave_at = self.clock() + _IDLE_SECONDS
            while not self._is_closed:
                now = self.clock()
                if self.next_due <= now:
                    return heapq.heappop(self._calls)[2]
                # One thread watches the timers, and a pool with a limit keeps its last thread.
                stays = (self._calls and not self._idle) or (self._limit and len(self._threads) == 1)
                if not stays and now >= leave_at:
                    break
                until = min(self.next_due, math.inf if stays else leave_at)
                self._idle += 1
                self._changed.wait(min(until - now, _LONGEST_WAIT_SECONDS))
                self._idle -= 1
            self._threads.discard(threading.current_thread())
            self._changed.notify()  # A thread that stays may not know of the earliest timer.
            return None


class Again(NamedTuple):
    """When a chore's next call comes, if nobody asks for an earlier one."""

    after_seconds: float = math.inf
    pause_seconds: float = 0
    """How long requests pile up before the next call. Only an urgent request cuts the pause short."""


class Chore:
    """A call that is made when it is asked for, never twice at once. Asking twice does no harm."""

    def __init__(self, background: Background, work: Callable[[], Again]) -> None:
        self._background, self._work = background, work
        self._lock = threading.Lock()
        self._due, self._not_before, self._is_running = math.inf, -math.inf, False

    def wake(self, after_seconds: float = 0, *, urgent: bool = False) -> None:
        """Ask for a call. The earliest request wins, and a request during a call brings another call."""
        due = self._background.clock() + after_seconds
        with self._lock:
            due = due if urgent else max(due, self._not_before)
            if due >= self._due:
                return
            # In this order, a Ctrl-C between the two lines loses this request alone, and no later one.
            if not self._is_running:
                self._submit(due)
            self._due = due

    def _submit(self, due: float) -> None:
        self._background.submit(partial(self._run, due), due - self._background.clock())

    def _run(self, due: float) -> None:
        with self._lock:
            if self._is_running or due != self._due:
                return  # An earlier call has already served this request.
            self._due, self._not_before, self._is_running = math.inf, -math.inf, True
        again = Again()
        try:
            again = self._work()
        finally:
            now = self._background.clock()
            with self._lock:
                self._is_running, self._not_before = False, now + again.pause_seconds
                due = self._due = max(min(self._due, now + again.after_seconds), self._not_before)
                if due < math.inf:
                    self._submit(due)


shared = Background("background", None)
# A child has none of its parent's threads, and may have inherited a lock that one of them held.
os.register_at_fork(after_in_child=partial(Background.__init__, shared, "background", None))


def in_background(call: Callable[[], _T]) -> "Future[_T]":
    """Start the call on the shared pool, behind the caller's fence, and return its future."""
    future: Future[_T] = Future()
    applied = fence.current().applied
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            with applied():
                result = call()
        except Exception as error:
            future.set_exception(error)
        else:
            future.set_result(result)

    shared.submit(run)
    return future


def overlapped(calls: Iterable[Callable[[], _T]], width: int = 16) -> Generator[_T, None, None]:
    """Yield the calls' results in order, with at most `width` of them begun and not yet yielded.

    An error is raised only once the calls that have begun are over, so that whoever tries again or tidies up
    does not race with them.
    """
    pending: deque[Future[_T]] = deque()
    try:
        for call in calls:
            pending.append(in_background(call))
            if len(pending) >= width:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except Exception:
        wait(pending)
        raise
