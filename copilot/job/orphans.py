"""Finds and ends the processes of tasks that nobody looks after any more.

A task is born with a mark in its environment, so there is no moment at which it cannot be found.
For one that wipes its environment, its scratch folder also holds a note of its session.
"""

import contextlib
import os
import signal
import time
from collections.abc import Collection, Iterable
from pathlib import Path

MARK = "ARRAYNODE_OWNER"
NOTE_NAME = "session"
KILL_SECONDS = 10.0
"""A process that is stuck in the kernel outlasts SIGKILL for longer, but runs no more code."""

_BIRTH_SECONDS = 1.5  # The system tells a process's time of birth only to the second.


def note(pid: int) -> bytes:
    """Return the note of a process that was just born. Notes have one length, so each overwrites the last."""
    return b"%10d %20.3f" % (pid, time.time())


def end_orphans(mark: str, folders: Iterable[str], *, sparing: str | None = None) -> None:
    """End each task that has a note in one of the folders, or whose mark holds `mark` and not `sparing`."""
    notes = [path for folder in folders for path in Path(folder).glob(f"*/{NOTE_NAME}")]
    sessions = {session for path in notes if (session := _noted_session(path))}
    kill_sessions(sessions | _marked_sessions(mark, sparing))


def kill_descendants() -> bool:
    """Kill the sessions of this process's descendants, apart from its own, and tell whether there was any."""
    import psutil

    sessions = set()
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(OSError):
            sessions.add(os.getsid(process.pid))
    kill_sessions(sessions := sessions - {os.getsid(0)})
    return bool(sessions)


def kill_sessions(sessions: Collection[int]) -> None:
    """Return once every process of these sessions is gone."""
    deadline = time.monotonic() + KILL_SECONDS
    while sessions and signal_sessions(sessions, signal.SIGKILL) and time.monotonic() < deadline:
        time.sleep(0.005)  # Most of the processes are not our children, so they cannot be waited on.


def signal_sessions(sessions: Collection[int], number: int) -> bool:
    """Signal each live process of these sessions, and tell whether there was any."""
    import psutil

    found = False
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            if os.getsid(pid) not in sessions:
                continue
            process = psutil.Process(pid)  # From here on, psutil refuses to signal a reused pid.
            if os.getsid(pid) in sessions and process.status() != psutil.STATUS_ZOMBIE:
                process.send_signal(number)
                found = True
    return found


def _marked_sessions(mark: str, sparing: str | None) -> set[int]:
    import psutil

    sessions = set()
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            found = psutil.Process(pid).environ().get(MARK, "")
            if mark in found and not (sparing and sparing in found):
                sessions.add(os.getsid(pid))
    return sessions - {os.getsid(0)}


def _noted_session(path: Path) -> int | None:
    import psutil

    with contextlib.suppress(OSError, ValueError, psutil.Error):
        pid, born = path.read_bytes().split()
        process = psutil.Process(int(pid))
        if abs(process.create_time() - float(born)) < _BIRTH_SECONDS:
            return process.pid
    return None
