"""A backend whose jobs are detached processes. They outlive their host, and the next one adopts them.

Each job holds the lock on a file of its name for as long as it runs, and writes its process id there.
"""

import fcntl
import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

from arraynode.executors import Backend, JobState, Stage


class Detached(Backend):
    poll_seconds = 0.05

    def __init__(self, folder):
        self.folder = Path(folder).absolute()
        self.folder.mkdir(parents=True, exist_ok=True)
        self.children = []

    def submit(self, jobs):
        for job in jobs:
            with open(self.folder / job.name, "w") as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                command = ["sh", "-c", 'echo $$; exec "$@"', "sh", *job.command]
                self.children.append(
                    subprocess.Popen(command, stdout=file, stderr=subprocess.DEVNULL, start_new_session=True)
                )

    def poll(self):
        self.children = [child for child in self.children if child.poll() is None]
        return {path.name: JobState(Stage.RUNNING) for path in self.folder.iterdir() if is_running(path)}

    def cancel(self, jobs):
        for path in (self.folder / job.name for job in jobs):
            # A job that has not written its id yet stays listed, and is cancelled again.
            with suppress(FileNotFoundError, IndexError, ProcessLookupError):
                if is_running(path):
                    os.kill(int(path.read_text().split()[0]), signal.SIGTERM)


def is_running(path):
    """Removes the file of a job that has ended."""
    with open(path) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    path.unlink()
    return False
