"""What a task has left running when it exits, such as the compressor in `cmd > >(gzip > OUT)`.

Killing that at once would cut the result short, and waiting for its end would hang on a server. So it is
waited for while it is at work.
"""

import contextlib
import os
import time
from collections.abc import Iterator

import psutil

IDLE_SECONDS = 3.0
PATIENCE_SECONDS = 60.0
"""The least wait for busy leftovers that have no output open. A monitor's loop would be busy for ever."""
_WORK_CPU_SECONDS = 0.1
"""An idle server's timers use less than this in `IDLE_SECONDS`."""


class Leftovers:
    """The processes of the task's session, and any other that has one of its outputs open for writing.

    Make this before the task starts. `outputs` is the folder, or None if the task's stdout is its result.
    """

    def __init__(self, outputs: str | None) -> None:
        self._outputs = outputs and os.path.join(os.path.realpath(outputs), "")
        # Reading every process's open files would cost more than a short task, so older ones are passed over.
        self._older = set(psutil.pids() if outputs else ())
        self._started_at = time.monotonic()
        self._exited_at = self._worked_at = self._cpu_seconds = 0.0
        self._written: object = None
        self.would_cut_result = False
        """Whether, at the last look, ending them would have left a part of the result unwritten."""

    def are_at_work(self, session: int, printed_bytes: int | None) -> bool:
        """Take another look, and return whether to wait. `printed_bytes` is None once stdout has ended."""
        now, members, cpu_seconds = time.monotonic(), 0, 0.0
        positions: list[tuple[str, int]] = []
        for process, is_member in self._candidates(session):
            with contextlib.suppress(psutil.Error):
                writing = self._positions_in_outputs(process)
                if (is_member or writing) and process.status() != psutil.STATUS_ZOMBIE:
                    members, positions = members + 1, positions + writing
                    cpu_seconds += sum(process.cpu_times()[:4])
        written = positions if self._outputs else printed_bytes
        if not self._exited_at:
            self._exited_at, self._written, self._cpu_seconds = now, written, cpu_seconds
        elif written != self._written or abs(cpu_seconds - self._cpu_seconds) >= _WORK_CPU_SECONDS:
            self._worked_at, self._written, self._cpu_seconds = now, written, cpu_seconds
        may_print_result = not self._outputs and printed_bytes is not None
        self.would_cut_result = bool(positions) or (may_print_result and now < self._worked_at + IDLE_SECONDS)
        patience = max(PATIENCE_SECONDS, self._exited_at - self._started_at)
        return (
            bool(members or may_print_result)
            and now < max(self._exited_at, self._worked_at) + IDLE_SECONDS
            and (bool(positions) or now < self._exited_at + patience)
        )

    def _candidates(self, session: int) -> Iterator[tuple[psutil.Process, bool]]:
        for pid in set(psutil.pids()) - self._older:
            with contextlib.suppress(OSError, psutil.Error):
                if (is_member := os.getsid(pid) == session) or self._outputs:
                    yield psutil.Process(pid), is_member

    def _positions_in_outputs(self, process: psutil.Process) -> list[tuple[str, int]]:
        files = []
        # A program such as ssh-agent hides its files from its own user.
        with contextlib.suppress(psutil.AccessDenied):
            if self._outputs:
                files = [each for each in process.open_files() if each.path.startswith(self._outputs)]
        # Only Linux tells a file's mode and position.
        return [
            (each.path, getattr(each, "position", 0)) for each in files if getattr(each, "mode", "w") != "r"
        ]
