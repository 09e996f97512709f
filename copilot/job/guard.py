"""Splits a command that runs tasks into two processes, so that no task outlives a `kill -9` of either.

The first process only passes signals on and waits. The second does the work, in a session of its own.
"""

import atexit
import contextlib
import os
import select
import signal
import threading
from typing import NoReturn

from copilot.job import reaper
from copilot.limits.capacity import start_thread

MARK = os.urandom(8).hex()
"""The mark of this command's tasks."""


def continue_under_guard() -> None:
    """Return in the second process. Call this before any thread is started."""
    reaper.adopt_orphans()
    lifeline, held = os.pipe()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, reaper.STOP_SIGNALS)
    if pid := os.fork():
        for number in reaper.STOP_SIGNALS:
            signal.signal(number, lambda number, _frame: os.kill(pid, number))
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        _end_with(pid)
    os.close(held)
    os.setsid()
    # A descriptor that this command was given is not for its tasks.
    for descriptor in {*map(int, os.listdir("/dev/fd"))} - {0, 1, 2}:
        with contextlib.suppress(OSError):
            os.set_inheritable(descriptor, False)
    reaper.adopt_orphans()
    atexit.register(reaper.end_descendants, MARK)
    start_thread(threading.Thread(target=_watch, args=[lifeline], name="arraynode-guard", daemon=True))
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _end_with(pid: int) -> NoReturn:
    exit_code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    signal.pthread_sigmask(signal.SIG_BLOCK, reaper.STOP_SIGNALS)
    if exit_code < 0:
        reaper.end_descendants(MARK)
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset.
            signal.signal(-exit_code, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-exit_code])
        signal.raise_signal(-exit_code)
    os._exit(exit_code if exit_code >= 0 else 128 - exit_code)


def _watch(lifeline: int) -> NoReturn:
    while not select.select([lifeline], [], [], reaper.REAP_SECONDS)[0]:
        reaper.reap_orphans()
    reaper.end_descendants(MARK)
    os._exit(1)
