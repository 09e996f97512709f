"""Processes whose threads are greenlets, so that a seed decides where each stops and when it goes on."""

import heapq
import itertools

from greenlet import GreenletExit, getcurrent, greenlet

from arraynode.background import Background

_POLL_SECONDS = 0.1
_LATE_SECONDS = 0.001
"""A timer is a little late, so that no rounding leaves its clock short."""
_FIRST = -1
"""The rank of a thread that was stopped with its whole process, and may hold any lock."""


class Scheduler:
    """Keeps the true time, which no process can read. What is due at one time runs in any order."""

    def __init__(self, random):
        self.now, self._random = 0.0, random
        self._due, self._order, self._stopped = [], itertools.count(), {}

    @property
    def next_due(self):
        return self._due[0][0] if self._due else float("inf")

    @property
    def is_calm(self):
        """Whether no live process has a thread that is stopped in the middle of its call."""
        return all(thread.process.is_dead for thread in self._stopped)

    def add(self, at, process, work, rank=None):
        """`work` is a thread to go on with, or a call for a new thread."""
        rank = self._random.random() if rank is None else rank
        heapq.heappush(self._due, (at, rank, next(self._order), process, work))

    def run_next(self):
        _, rank, _, process, work = heapq.heappop(self._due)
        if process.is_dead:
            return
        if process.paused_until > self.now:
            self.add(process.paused_until, process, work, rank if rank == _FIRST else None)
            return
        thread = work if isinstance(work, greenlet) else greenlet(work)
        thread.process = process
        self._stopped.pop(thread, None)
        thread.switch()

    def sleep(self, seconds, rank=None):
        thread = getcurrent()
        if thread.process.is_dead:
            raise GreenletExit
        self.add(self.now + seconds, thread.process, thread, rank)
        self._stopped[thread] = None
        thread.parent.switch()

    def end_threads(self):
        """The thread that stopped last goes first, as the others may need a lock that it holds."""
        for thread in reversed(list(self._stopped)):
            thread.process.is_dead = True
            thread.throw()


class SimulatedProcess:
    def __init__(self, scheduler, offset, rate):
        self.scheduler, self._offset, self._rate = scheduler, offset, rate
        self.is_dead, self.paused_until = False, 0.0

    def clock(self):
        return self._offset + self._rate * self.scheduler.now

    def submit(self, call, after_seconds=0):
        seconds = after_seconds / self._rate + _LATE_SECONDS if after_seconds > 0 else 0
        self.scheduler.add(self.scheduler.now + seconds, self, call)

    def pause(self, seconds):
        """Stop every thread. One of the process's own stops in this call."""
        self.paused_until = max(self.paused_until, self.scheduler.now + seconds)
        if current_process() is self:
            self.scheduler.sleep(seconds, _FIRST)

    def die(self):
        self.is_dead = True
        if current_process() is self:
            raise GreenletExit


def current_process():
    """None outside the hosts, as in a pod or a check."""
    return getattr(getcurrent(), "process", None)


def wait_until(holds, timeout_seconds=None):
    process = current_process()
    deadline = process.clock() + (float("inf") if timeout_seconds is None else timeout_seconds)
    while not holds() and process.clock() < deadline:
        process.scheduler.sleep(_POLL_SECONDS)


def wait_for_futures(futures, timeout_seconds=None):
    wait_until(lambda: all(each.done() for each in futures), timeout_seconds)


class YieldingLock:
    """For a lock that is held across a request."""

    _is_held = False

    def __enter__(self):
        if self._is_held:
            wait_until(lambda: not self._is_held)
        self._is_held = True

    def __exit__(self, *_):
        self._is_held = False


class SimulatedPool(Background):
    """Each call gets a thread of its process. `after_call` is called whenever one has ended."""

    def __init__(self, process, clock=None, after_call=lambda: None):
        self.clock, self._process, self._after_call = clock or process.clock, process, after_call
        self._is_started, self._is_closed, self._under_way = False, False, 0

    def start(self):
        pass

    def submit(self, call, after_seconds=0):
        def run():
            if not self._is_closed:
                self._under_way += 1
                call()
                self._under_way -= 1
                self._after_call()

        self._process.submit(run, after_seconds)

    def close(self, wait_seconds=1):
        self._is_closed = True
        wait_until(lambda: not self._under_way, wait_seconds)

    def _change_limit(self, change):
        pass
