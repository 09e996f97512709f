"""One task's process: its start, its output and its end."""

import os
import select
import signal
import time
from collections.abc import Callable, Sequence

from copilot.job import orphans
from copilot.job.launcher import read_exit_code, read_pid
from copilot.job.loop import wait
from copilot.limits.backoff import Backoff

GRACE_SECONDS = 2.0
_READ_BYTES = 1 << 16
_READS_AFTER_EXIT = 32


class Process:
    """A task in a session of its own."""

    pid: int

    def __init__(self) -> None:
        self._pipes: dict[int, Callable[[bytes], None]] = {}
        self._reports: int | None = None
        self.exit_code: int | None = None
        """Below 0, it is minus the signal that killed the task."""

    async def start(
        self, launch: Callable[[Sequence[int]], int], sinks: Sequence[Callable[[bytes], None]]
    ) -> None:
        """`launch` is the rest of a call of `Launcher.start`. `sinks` take the stdout and the stderr."""
        ends = []
        try:
            try:
                for sink in sinks:
                    ours, theirs = os.pipe()
                    self._pipes[ours] = sink
                    ends.append(theirs)
                self._stdout, self._reports = next(iter(self._pipes)), launch(ends)
            finally:
                for end in ends:
                    os.close(end)
            # A stop, too, has to wait for the pid.
            while not await wait(descriptors=[self._reports]):
                pass
            self.pid = read_pid(self._reports)
        except BaseException:
            self.close()
            raise

    async def follow(self, seconds: float) -> None:
        """Wait at most that long for output or the exit, and take it in."""
        descriptors = list(self._pipes)
        if self.exit_code is None and self._reports is not None:
            descriptors.append(self._reports)
        for pipe, event in (await wait(seconds, descriptors)).items():
            if pipe == self._reports:
                self.exit_code = read_exit_code(pipe)
            else:
                self._read(pipe, event)

    async def terminate(self) -> None:
        """Ask the session to end, and give all of it the grace: a shell dies before its children."""
        deadline = time.monotonic() + GRACE_SECONDS
        orphans.signal_sessions({self.pid}, signal.SIGTERM)
        while (self.exit_code is None or self._pipes) and (left := deadline - time.monotonic()) > 0:
            await self.follow(left)
        await self.finish()

    async def kill(self) -> None:
        """Kill the whole session, and return once it is gone."""
        deadline, pause = time.monotonic() + orphans.KILL_SECONDS, Backoff(first=0.002, longest=0.1)
        while orphans.signal_sessions({self.pid}, signal.SIGKILL) and time.monotonic() < deadline:
            await wait(pause.next())

    def may_have_leftovers(self) -> bool:
        """Read what the task printed before its exit, and tell whether a pipe or its group lives on."""
        self._drain()
        return bool(self._pipes) or self._has_group()

    @property
    def is_stdout_open(self) -> bool:
        return self._stdout in self._pipes

    async def finish(self) -> None:
        """End all that is left of the session, and read the rest of its output."""
        await self.kill()
        self._drain()

    def close(self) -> None:
        for pipe in self._pipes:
            os.close(pipe)
        if self._reports is not None:
            os.close(self._reports)

    def _read(self, pipe: int, event: int) -> None:
        if event & select.POLLIN and (data := os.read(pipe, _READ_BYTES)):
            self._pipes[pipe](data)
        else:
            del self._pipes[pipe]
            os.close(pipe)

    def _drain(self) -> None:
        """Read what the pipes hold, and no more: a daemon that left the session may write for ever."""
        for pipe in list(self._pipes):
            poll = select.poll()
            poll.register(pipe, select.POLLIN)
            for _ in range(_READS_AFTER_EXIT):
                if pipe not in self._pipes or not (events := poll.poll(0)):
                    break
                self._read(*events[0])

    def _has_group(self) -> bool:
        try:
            os.killpg(self.pid, 0)
        except (ProcessLookupError, PermissionError):
            return False
        return True
