"""Progress on stderr: a bar on a terminal, and a line now and then anywhere else."""

import os
import time
from collections import deque
from typing import Protocol

from arraynode.cli.estimate import Estimate
from arraynode.cli.exits import say
from arraynode.cli.summary import describe_counts, visible_counts
from arraynode.core.status import Status
from arraynode.hosting.pace import count_ended

_STDERR = 2
_ERASE_LINE = "\r\x1b[2K"
_RATE_SECONDS = 30.0
_FIRST_LINE_SECONDS = 2.0
_MAX_LINE_GAP_SECONDS = 60.0


class Progress(Protocol):
    def update(self, status: Status) -> None: ...

    def make_way(self, *, ends_line: bool) -> None:
        """An item's output is about to be written to the terminal."""

    def close(self) -> None: ...


def choose_progress(status: Status) -> Progress:
    meter = Meter(time.monotonic(), count_ended(status))
    return _Bar(meter) if os.isatty(_STDERR) and os.environ.get("TERM") != "dumb" else _Lines(meter)


class Meter:
    """The recent rate, and the time left at that rate. What an earlier runner did counts for neither."""

    def __init__(self, now: float, ended: int) -> None:
        self._samples = deque([(now, ended)])

    def read(self, now: float, ended: int, size: int) -> str:
        if ended != self._samples[-1][1]:
            self._samples.append((now, ended))
        # Slow items end less often than the window is long: keep a few of them whatever their age.
        while len(self._samples) > 10 and self._samples[0][0] < now - _RATE_SECONDS:
            self._samples.popleft()
        since, ended_then = self._samples[0]
        if ended <= ended_then or now <= since:
            return ""
        return str(Estimate((ended - ended_then) / (now - since), size - ended))


def _line(meter: Meter, status: Status) -> str:
    ended = count_ended(status)
    counts = visible_counts(status, tasks_live=True)
    parts = [
        f"{ended:,}/{status.size:,} done",
        describe_counts({label: counts[label] for label in ("failed", "retrying", "running")}),
        meter.read(time.monotonic(), ended, status.size),
        status.waiting and f"waiting: {status.waiting}",
    ]
    return ", ".join(part for part in parts if part)


class _Lines:
    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._gap_seconds = _FIRST_LINE_SECONDS
        self._due = time.monotonic() + self._gap_seconds

    def update(self, status: Status) -> None:
        if (now := time.monotonic()) >= self._due:
            self._gap_seconds = min(self._gap_seconds * 2, _MAX_LINE_GAP_SECONDS)
            self._due = now + self._gap_seconds
            say(_line(self._meter, status))

    def make_way(self, *, ends_line: bool) -> None:
        """A whole line is in nobody's way."""

    def close(self) -> None:
        """Lines stay."""


class _Bar:
    """One line, redrawn in place. rich's live display would erase an item's unfinished line."""

    def __init__(self, meter: Meter) -> None:
        from rich.console import Console

        self._console = Console(stderr=True, force_terminal=True)
        self._meter = meter
        self._drawn = False
        self._mid_line = False

    def update(self, status: Status) -> None:
        from rich.progress_bar import ProgressBar

        if self._mid_line:
            return
        # The last column stays free: a line that wraps cannot be erased.
        columns = self._console.width - 1
        width = min(columns // 4, 40)
        with self._console.capture() as capture:
            bar = ProgressBar(total=status.size, completed=count_ended(status), width=width)
            self._console.print(bar, end="")
        text = f" {_line(self._meter, status)}"[: columns - width]
        say(_ERASE_LINE + capture.get() + text, end="")
        self._drawn = True

    def make_way(self, *, ends_line: bool) -> None:
        self._erase()
        self._mid_line = not ends_line

    def close(self) -> None:
        self._erase()
        if self._mid_line:
            say("")

    def _erase(self) -> None:
        if self._drawn:
            say(_ERASE_LINE, end="")
            self._drawn = False
