"""A runner that outlasts the shell that starts it."""

import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol


class DetachedRunner(Protocol):
    start_seconds: float
    """How long to wait for the runner to start."""

    def start(self, command: Sequence[str], log: Path) -> str:
        """Run the command in the current folder, with its stderr in `log`. Return the runner's name."""

    def why_not_started(self) -> str:
        """Say what a runner that has not yet locked its folder is doing, or "" if there is no runner."""

    def dismiss(self) -> None:
        """Withdraw a runner that is still to start, as its map has ended."""


class RunnerProcess:
    """A process in a session of its own, which no hang-up of a terminal reaches."""

    start_seconds = 60.0
    _process: subprocess.Popen[bytes] | None = None

    def start(self, command: Sequence[str], log: Path) -> str:
        with log.open("ab") as stderr:
            nothing = subprocess.DEVNULL
            self._process = subprocess.Popen(
                command, stdin=nothing, stdout=nothing, stderr=stderr, start_new_session=True
            )
        return f"process {self._process.pid}"

    def why_not_started(self) -> str:
        return "its runner is starting" if self._process and self._process.poll() is None else ""

    def dismiss(self) -> None:
        pass
