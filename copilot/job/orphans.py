"""Finds and ends the processes of tasks that nobody looks after any more.

A task is born with a mark in its environment, so there is no moment at which it cannot be found.
For one that wipes its environment, its scratch folder also holds a note of its session.

The watchdog runs this file as a script, so it imports nothing of arraynode.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

MARK = "ARRAYNODE_OWNER"
NOTE_NAME = "session"
KILL_SECONDS = 10.0
"""A process that is stuck in the kernel outlasts SIGKILL for longer, but runs no more code."""

_BIRTH_SECONDS = 1.5  # The system tells a process's time of birth only to the second.


class Watchdog:
    """Ends the marked tasks if this process dies. Until then it is a shell that waits on a pipe."""

    def __init__(self) -> None:
        self.mark = os.urandom(8).hex()
        """Goes into the mark of each task that it is to end."""
        self._folders: set[str] = set()
        self._lock = threading.Lock()
        self._listing = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 - see close
        python = [sys.executable, "-P", f"-Xutf8={sys.flags.utf8_mode}"]
        script = [*python, __file__, self.mark, str(self._listing.fileno())]
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", 'read -r _ || exec "$@"', "sh", *script],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[self._listing.fileno()],
            start_new_session=True,
            # If this map is a task of another, the outer map's clean-up must spare our watchdog.
            env={name: value for name, value in os.environ.items() if name != MARK},
        )

    @contextlib.contextmanager
    def watching(self, folder: str) -> Iterator[None]:
        """Meanwhile, also end the tasks that have a note in this scratch folder."""
        self._list(self._folders.add, folder)
        try:
            yield
        finally:
            self._list(self._folders.discard, folder)

    def end_tasks(self) -> None:
        end_orphans(self.mark, list(self._folders))

    def close(self) -> None:
        self._process.communicate(b"\n")
        self._listing.close()

    def _list(self, change: Callable[[str], None], folder: str) -> None:
        with self._lock:
            change(folder)
            if not self._listing.closed:
                # Only the first line is read, so one write replaces the list.
                os.pwrite(self._listing.fileno(), json.dumps(list(self._folders)).encode() + b"\n", 0)


def note(pid: int) -> bytes:
    """Say that the process was just born. Notes have one length, so that each covers the last."""
    return b"%10d %20.3f" % (pid, time.time())


def end_orphans(mark: str, folders: Iterable[str], *, sparing: str | None = None) -> None:
    """End each task that has a note in one of the folders, or whose mark holds `mark` and not `sparing`."""
    notes = [path for folder in folders for path in Path(folder).glob(f"*/{NOTE_NAME}")]
    sessions = {session for path in notes if (session := _noted_session(path))}
    sessions |= _marked_sessions(mark, sparing)
    deadline = time.monotonic() + KILL_SECONDS
    while sessions and signal_sessions(sessions, signal.SIGKILL) and time.monotonic() < deadline:
        time.sleep(0.005)  # They are not our children, so there is nothing to wait on.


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


if __name__ == "__main__":
    with open(int(sys.argv[2]), "rb") as listing:
        end_orphans(sys.argv[1], json.loads(listing.readline() or "[]"))
