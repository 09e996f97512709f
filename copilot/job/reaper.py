"""Keeps every descendant of a process that runs tasks within reach, and ends them all in the end.

On Linux the process becomes a subreaper, so a daemon stays its descendant whatever the daemon does.
"""

import contextlib
import ctypes
import os
import signal
import sys
import threading
import time

from copilot.job import orphans

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
REAP_SECONDS = 0.5
TASKS: set[int] = set()
"""The children whose exits their own slots collect."""
SPAWNING = threading.Lock()
"""Held from before a task is started until it is in `TASKS`, and for good once the tasks are ended."""

_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    # If SIGCHLD is ignored, as a parent may have left it, the system discards every exit code.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def reap_orphans() -> None:
    """Collect the adopted processes that have exited. Call this about every `REAP_SECONDS`."""
    if sys.platform != "linux":
        return
    with SPAWNING, contextlib.suppress(ChildProcessError, ProcessLookupError):
        while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            # A child in our own session is a library's, such as a program that fetches a login.
            if ended.si_pid in TASKS or os.getsid(ended.si_pid) == os.getsid(0):
                return
            os.waitpid(ended.si_pid, 0)


def end_descendants(mark: str) -> None:
    """Kill every task and daemon. The process must then exit, as no thread can start or collect a task."""
    SPAWNING.acquire()
    deadline = time.monotonic() + orphans.KILL_SECONDS
    with contextlib.suppress(ChildProcessError):
        while time.monotonic() < deadline:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
            if not orphans.kill_descendants():
                break
    if sys.platform != "linux":
        orphans.end_orphans(mark, [])
