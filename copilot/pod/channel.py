"""The copilot's end of the named pipes that it shares with the wrapper of one container.

    presence       from the wrapper: `hello` once its slots are ready. The pipe ends when they have all gone
    lifeline       to it: a line makes its slots look for marks, and the end of the pipe stops their tasks.
                   The line `sample N` asks for a sample of slot N's task instead
    log-1, log-2   to it: what tasks printed, which it copies to the container's stdout and stderr
    N.orders       to slot N: the folder of each attempt
    N.reports      from slot N: how each attempt ended, with its exit status. `lingers` comes before that
                   if the slot waits for what the task left running. `used`, with CPU ticks, comes with it
    N.samples      from the wrapper: one line for each `sample N`, which is empty if the slot had no task

A pipe ends when its writer dies, so each side learns of the other's death at once. A pipe whose writer
has not come yet looks the same, so each leaves a mark on arrival. Whoever finds no mark waits for a line.
"""

import os
import re
import select
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from copilot.job.meter import TICKS_A_SECOND, SessionSample
from copilot.pod.plan import PodPlan

_REPORT = re.compile(rb"(exited|not-found|out-of-memory|still-writing|stopped|lingers) ([0-9]{1,3})")
_USED = re.compile(rb"used ([0-9]{1,12})")
_SAMPLE = re.compile(rb"([0-9]{1,15}) ([0-9]{1,15}) ([0-9]{1,12}) ([0-9]{1,12})\n")
_READ = os.O_RDONLY | os.O_NONBLOCK
_WRITE = os.O_WRONLY | os.O_NONBLOCK
_BOTH = os.O_RDWR | os.O_NONBLOCK


class WrapperLost(Exception):
    def __init__(self, container: str, fate: str = "ended early") -> None:
        super().__init__(f"the container {container!r} {fate}")


class SlotReport(NamedTuple):
    how: str
    code: int


def pipe_names(slots: int) -> list[str]:
    of_slots = (f"{slot}.{pipe}" for slot in range(slots) for pipe in ("orders", "reports", "samples"))
    return ["presence", "lifeline", "log-1", "log-2", *of_slots]


class Channel:
    """The pipes to one wrapper, open for the process's life. A slot's pipes are for one thread at a time."""

    def __init__(self, plan: PodPlan, container: str) -> None:
        self.container, self._start_seconds = container, plan.start_seconds
        self.has_come = False
        folder = self._folder = Path(plan.folder, "wrappers", container)
        self.reports = [os.open(folder / f"{slot}.reports", _READ) for slot in range(plan.slots)]
        self._orders = [os.open(folder / f"{slot}.orders", os.O_RDWR) for slot in range(plan.slots)]
        # These hold, by slot, the CPU time of all the slot's tasks before and after the present task.
        self._ticks_before, self._ticks_after = dict[int, int](), dict[int, int]()
        self._askers: dict[int, object] = {}
        self._presence = os.open(folder / "presence", _READ)
        # An earlier release's wrapper takes no samples, and has no such pipes.
        paths = {slot: folder / f"{slot}.samples" for slot in range(plan.slots)}
        self._samples = {slot: os.open(path, _BOTH) for slot, path in paths.items() if path.exists()}
        self._lifeline = os.open(folder / "lifeline", os.O_RDWR)
        # A pipe cannot be opened for writing alone until it has a reader, so these stand in for the wrapper.
        self._stand_ins = [os.open(folder / name, _READ) for name in ("log-1", "log-2")]
        self._logs = [os.open(folder / name, _WRITE) for name in ("log-1", "log-2")]
        (folder / "copilot-came").touch()
        self.nudge()

    def watch(self, on_arrival: Callable[[], None]) -> WrapperLost:
        """Block until the wrapper is gone, and say what became of it."""
        has_mark = (self._folder / "wrapper-came").exists()
        if not (has_mark or _is_ready(self._presence, select.POLLIN, self._start_seconds)):
            return WrapperLost(self.container, "did not start")
        os.set_blocking(self._presence, True)
        if os.read(self._presence, 4096):
            for stand_in in self._stand_ins:
                os.close(stand_in)
            self.has_come = True
            on_arrival()
            os.read(self._presence, 4096)
        return WrapperLost(self.container)

    def order(self, slot: int, folder: str) -> None:
        """Have a slot run the attempt that is in this folder."""
        self._ticks_before.pop(slot, None)
        self._ticks_after.pop(slot, None)
        os.write(self._orders[slot], os.fsencode(folder) + b"\n")

    def nudge(self) -> None:
        """Have the slots look for the marks `stop` and `kill` in their attempts' folders."""
        os.write(self._lifeline, b"look\n")

    def sample(self, slot: int, asker: object) -> SessionSample | None:
        """Return the sample that `asker` asked for last time, if it has come, and ask for the next one."""
        if slot not in self._samples:
            return None
        try:
            line = os.read(self._samples[slot], 4096) if slot in self._askers else b""
        except BlockingIOError:
            return None
        found = _SAMPLE.fullmatch(line) if self._askers.get(slot) is asker else None
        self._askers[slot] = asker
        os.write(self._lifeline, b"sample %d\n" % slot)
        if not found:
            return None
        held, largest, ticks, before = map(int, found.groups())
        self._ticks_before.setdefault(slot, before)
        return SessionSample(held << 10, largest << 10, ticks / TICKS_A_SECOND)

    def cpu_seconds(self, slot: int) -> float | None:
        """Return what the slot's task used, if that task was sampled and its end was reported."""
        if slot in self._ticks_before and slot in self._ticks_after:
            return (self._ticks_after[slot] - self._ticks_before[slot]) / TICKS_A_SECOND
        return None

    def receive(self, slot: int) -> SlotReport:
        """Return the slot's latest report, once its pipe can be read. Raises WrapperLost."""
        # A line is one short write, so it never arrives in parts.
        if not (lines := os.read(self.reports[slot], 4096).splitlines()):
            raise WrapperLost(self.container)
        if not (report := _REPORT.fullmatch(lines[-1])):
            raise WrapperLost(self.container, "sent a report that cannot be read")
        if len(lines) > 1 and (used := _USED.fullmatch(lines[-2])):
            self._ticks_after[slot] = int(used[1])
        return SlotReport(report[1].decode(), int(report[2]))

    def show(self, stream: int, data: bytes, is_in_a_hurry: Callable[[], bool]) -> None:
        """Pass output on to the container's stdout (0) or stderr (1), as fast as the runtime takes it."""
        with suppress(BrokenPipeError):
            while data:
                try:
                    data = data[os.write(self._logs[stream], data) :]
                except BlockingIOError:
                    if not _is_ready(self._logs[stream], select.POLLOUT, 0.2) and is_in_a_hurry():
                        return


def _is_ready(pipe: int, event: int, seconds: float) -> bool:
    poll = select.poll()
    poll.register(pipe, event)
    # The system takes a wait of at most 24 days.
    return bool(poll.poll(min(seconds, 2_000_000) * 1000))
