"""Measures a running task from outside, by samples of all the processes in its session.

The kernel keeps the peak of each process, but not that of several together, so only samples can show what a
pipeline holds. The slot's own thread takes them, and takes none of a task that ends at once.
"""

import os
import resource
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from copilot.formats.records import Span
from copilot.job.call_meter import bytes_in

TICKS_A_SECOND = os.sysconf("SC_CLK_TCK")
_SHORTEST_GAP_SECONDS, _USUAL_GAP_SECONDS = 0.05, 1.0
# A sample costs more the more processes there are, and the more pages they hold.
_GAP_SECONDS_A_TASK, _GAP_SECONDS_A_BYTE = 0.02, 0.25 / (1 << 30)


class SessionSample(NamedTuple):
    held_bytes: int
    """What the processes hold together. A page that several share counts once."""
    largest_peak_bytes: int
    """The most that any one of the processes has ever held."""
    cpu_seconds: float


class TaskMeter:
    """Samples one task. `take` gives a sample or None. `tasks` is how many are measured at once."""

    def __init__(self, take: Callable[[], SessionSample | None], tasks: int) -> None:
        self._take, self._tasks = take, tasks
        self._began = time.monotonic()
        self._due = self._began + _SHORTEST_GAP_SECONDS
        self._first: SessionSample | None = None
        self._most = SessionSample(0, 0, 0.0)

    def look(self) -> float:
        """Take a sample if one is due, and return the seconds until the next."""
        if (now := time.monotonic()) >= self._due:
            self.sample()
            self._due = now + max(
                _SHORTEST_GAP_SECONDS,
                min((now - self._began) / 20, _USUAL_GAP_SECONDS),
                self._tasks * _GAP_SECONDS_A_TASK,
                self._most.held_bytes * _GAP_SECONDS_A_BYTE,
            )
        return self._due - now

    def during(self, follow: Callable[[float], None]) -> Callable[[float], None]:
        """Return a `follow` that also takes the samples."""
        return lambda seconds: follow(min(seconds, self.look()))

    def sample(self) -> None:
        if found := self._take():
            self._first, self._most = self._first or found, SessionSample._make(map(max, self._most, found))

    def of_command(self, span: Span, cpu_seconds: float | None, peak_bytes: int | None) -> Span:
        """Join the samples to what the task's exit told. Each may have missed what the other saw."""
        held, largest, sampled_cpu = self._most
        return _with_most(span, (cpu_seconds, sampled_cpu or None), (peak_bytes, held, largest))

    def of_call(self, span: Span, cpu_seconds: float | None, peak_bytes: int | None) -> Span:
        """As `of_command`, for a resident, whose processes' own peaks and times include earlier calls."""
        sampled_cpu = self._first and self._most.cpu_seconds - self._first.cpu_seconds
        return _with_most(span, (cpu_seconds, sampled_cpu or None), (peak_bytes, self._most.held_bytes))


def _with_most(span: Span, times: tuple[float | None, ...], peaks: tuple[int | None, ...]) -> Span:
    cpu_seconds = max((round(each, 4) for each in times if each is not None), default=None)
    return Span(span.started_at, span.seconds, cpu_seconds, max(filter(None, peaks), default=None))


class SessionSampler:
    """Reads Linux's /proc, and finds nothing on other systems. `copilot/pod/meter.sh` does this in a pod."""

    def __init__(self, leader: int) -> None:
        self._leader = leader
        self.strays: dict[int, float] = {}
        """The CPU seconds of each process that has lost its parent. The task's exit does not count these."""

    def take(self) -> SessionSample | None:
        if not (members := self._members()):
            return None
        held, largest, cpu_seconds = 0, 0, 0.0
        for pid, fields in members.items():
            seconds = sum(map(int, fields[11:15])) / TICKS_A_SECOND
            if pid == self._leader or int(fields[1]) in members:
                cpu_seconds += seconds
            else:
                self.strays[pid] = seconds
            status = _read(pid, "status")
            share = bytes_in(_read(pid, "smaps_rollup"), b"Pss") if len(members) > 1 else 0
            held += share or bytes_in(status, b"VmRSS")
            largest = max(largest, bytes_in(status, b"VmHWM"))
        return SessionSample(held, largest, cpu_seconds + sum(self.strays.values()))

    def _members(self) -> dict[int, list[bytes]]:
        """Return the fields of each process's `stat`, from the one after its name."""
        members = {}
        with suppress(OSError):
            for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
                with suppress(OSError):
                    if os.getsid(pid) == self._leader:
                        members[pid] = _read(pid, "stat").rpartition(b")")[2].split()
        return {pid: fields for pid, fields in members.items() if fields}


_own_peak_bytes = 0


def peak_at_exit(usage: resource.struct_rusage) -> int | None:
    """Return the peak of a task's largest process, if its exit tells that.

    Linux starts a child's `ru_maxrss` at the peak of the process that spawned it, and counts pages only
    roughly. So a figure that is not well above our own peak says nothing about the task.
    """
    global _own_peak_bytes
    if (peak := usage.ru_maxrss << 10) > 1.1 * _own_peak_bytes:
        _own_peak_bytes = max(_own_peak_bytes, bytes_in(_read(os.getpid(), "status"), b"VmHWM"))
    return peak if 0 < 1.1 * _own_peak_bytes < peak else None


def _read(pid: int, name: str) -> bytes:
    """Return a file under /proc, or nothing if the process has ended or hides the file."""
    with suppress(OSError), open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
        return file.read()
    return b""
