"""How many tasks or workers the system's limits on descriptors and processes leave room for."""

import contextlib
import errno
import logging
import math
import os
import resource
import threading
import time

log = logging.getLogger(__name__)

_SHORTAGES = (errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE)
_SPARE_DESCRIPTORS = 48
_SPARE_PROCESSES = 16
"""The processes that are kept for the runner itself, whose threads count as processes."""
_PROCESSES_EACH = 4
"""A guess at each task's processes, such as a shell and a pipeline. `cut` makes up for a wrong guess."""
_RECOVERY_SECONDS = 20.0
_FEW_PROCESSES = "the limit on processes (ulimit -u) is low"

_users_limits: dict[int, int] = {}
"""For each limit on descriptors that was set here, the limit that the user had before."""


class Capacity:
    """Decides how many tasks may run. With `may_raise`, it first raises the soft limit on descriptors."""

    def __init__(self, descriptors_each: int, *, may_raise: bool) -> None:
        self._descriptors_each, self._may_raise = descriptors_each, may_raise
        self._other_descriptors = len(os.listdir("/dev/fd")) + _SPARE_DESCRIPTORS
        self._most, self._changed_at, self._has_said = math.inf, 0.0, False
        self.cuts = 0

    def allows_more(self, running: int) -> bool:
        """Return whether another may start. Ask only if another is wanted, since the first no is logged."""
        if not running:
            return True
        if not self._has_descriptors(self._other_descriptors + (running + 1) * self._descriptors_each):
            return self._refuse(running, "the limit on open files (ulimit -n) is low")
        if (running + 1) * _PROCESSES_EACH > _processes_left():
            return self._refuse(running, _FEW_PROCESSES)
        return running < self._most

    def cut(self, running: int) -> None:
        """Halve the number that may run, since the system ran short with `running` of them."""
        self._most, self._changed_at = max(min(self._most, running) // 2, 1), time.monotonic()
        self.cuts += 1
        self._refuse(int(self._most), "the system has no more processes or descriptors to spare")

    def recover(self) -> None:
        """Double a limit that was cut, after a while. Call this when a task has finished, so that work gets
        done between two shortages.
        """
        if time.monotonic() > self._changed_at + _RECOVERY_SECONDS:
            self._most, self._changed_at = self._most * 2.0, time.monotonic()

    def _has_descriptors(self, needed: int) -> bool:
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if not 0 <= soft < needed:
            return True
        raised = needed * 2 if hard == resource.RLIM_INFINITY else min(needed * 2, hard)
        if self._may_raise and raised >= needed:
            with contextlib.suppress(OSError, ValueError):  # macOS has a ceiling below the hard limit.
                resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
                _users_limits[raised] = _users_limits.get(soft, soft)
                return True
        return False

    def _refuse(self, running: int, reason: str) -> bool:
        if not self._has_said:
            self._has_said = True
            log.warning("running %d at once, as %s", running, reason)
        return False


def is_shortage(error: Exception) -> bool:
    """Whether the machine has no process or descriptor to spare for the moment."""
    return isinstance(error, OSError) and error.errno in _SHORTAGES


def threads_within_limit(wanted: int, workers: int) -> int:
    """Return how many threads each worker may have. A worker also takes two processes."""
    threads = int(min(wanted, max(_processes_left() / workers - 2, 1)))
    if threads < wanted:
        log.warning("a worker runs %d at once, as %s", threads, _FEW_PROCESSES)
    return threads


def _processes_left() -> float:
    """Return how many processes tasks may have. The system's limit does not bind root."""
    soft, _ = resource.getrlimit(resource.RLIMIT_NPROC)
    return soft - _SPARE_PROCESSES if os.getuid() and soft >= 0 else math.inf


def descriptor_limits() -> tuple[int, int]:
    """Return the soft limit on descriptors that a task is to get, and this process's soft limit."""
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return _users_limits.get(soft, soft), soft


def start_thread(thread: threading.Thread) -> None:
    """Start a thread, after waiting until the system has one to spare."""
    pauses = 0
    while True:
        try:
            return thread.start()
        except RuntimeError as error:
            if "can't start new thread" not in str(error):
                raise
        if (pauses := pauses + 1) == 20:
            log.warning("waiting: no thread can be started")
        time.sleep(0.1)
