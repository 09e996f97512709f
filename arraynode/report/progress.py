"""ProgressLine on stderr: a bar on a terminal or in a notebook, and a line now and then anywhere else."""

import io
import os
import sys
import time
from collections import deque
from collections.abc import Callable
from typing import Self, TextIO

from arraynode.core.status import Status
from arraynode.core.stopwatch import longest_running
from arraynode.report.counts import Estimate, describe_counts, is_held_up, visible_counts
from arraynode.report.streams import escaped
from arraynode.storage.results.following import count_ended

_ERASE_LINE = "\r\x1b[2K"
_REDRAW_SECONDS = 0.1
_RATE_SECONDS = 30.0
_FIRST_LINE_SECONDS = 2.0
_MAX_LINE_GAP_SECONDS = 60.0


def write_text(stream: TextIO | None, text: str) -> None:
    """Write at once, whatever the stream can encode. Under pythonw there is no stream."""
    if stream:
        encoding = getattr(stream, "encoding", None) or "utf-8"
        stream.write(text.encode(encoding, "replace").decode(encoding))
        stream.flush()


class ProgressLine:
    """Shows progress as a bar, by default if someone is watching. With no bar, `lines` asks for lines.

    With `stays`, the last bar is left standing. Text goes to `write`, which by default is `sys.stderr` as it
    is at that moment.
    """

    def __init__(
        self,
        *,
        bar: bool | None = None,
        lines: bool = False,
        stays: bool = False,
        write: Callable[[str], None] = lambda text: write_text(sys.stderr, text),
    ) -> None:
        # A replacement for stderr may have only `write` and `flush`.
        is_terminal = getattr(sys.stderr, "isatty", bool)() and os.environ.get("TERM") != "dumb"
        is_watched = is_terminal or type(sys.stderr).__module__.startswith("ipykernel")
        self._bar = _Bar(write, is_terminal=is_terminal) if (is_watched if bar is None else bar) else None
        self._lines, self._stays, self._write = lines, stays, write
        self._gap_seconds = 0 if self._bar else _FIRST_LINE_SECONDS
        self._due = time.monotonic() + self._gap_seconds
        self._meter: Meter | None = None
        self._status: Status | None = None
        self._is_mid_line = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        if self._bar is None:
            return
        self._bar.erase()
        if self._is_mid_line:
            self._write("\n")
        if self._stays and self._status:
            self._show(self._status)
            self._write("\n")

    def update(self, status: Status) -> None:
        """Show the status if a redraw is due. This is cheap enough for every round."""
        self._status, now = status, time.monotonic()
        self._meter = self._meter or Meter(now, count_ended(status))
        if now >= self._due and (not self._is_mid_line if self._bar else self._lines):
            longer = min(self._gap_seconds * 2, _MAX_LINE_GAP_SECONDS)
            self._gap_seconds = _REDRAW_SECONDS if self._bar else longer
            self._due = now + self._gap_seconds
            self._show(status)

    def make_way(self, *, ends_line: bool = True) -> None:
        """Call before printing to the same screen. The bar stays away until the printed line has ended."""
        if self._bar:
            self._bar.erase()
            self._is_mid_line = not ends_line

    def _show(self, status: Status) -> None:
        ended, counts = count_ended(status), visible_counts(status, tasks_live=True)
        done, total, size = ended, status.size, None if status.open or is_held_up(status) else status.size
        oldest_seconds = max((each.seconds for each in longest_running(status, time.time())), default=0)
        parts = [
            f"{done:,}/{total:,} done{' so far' if status.open else ''}",
            describe_counts({label: counts[label] for label in ("failed", "retrying", "running")}),
            self._meter.read(time.monotonic(), ended, size, oldest_seconds) if self._meter else "",
            status.waiting and f"waiting: {status.waiting}",
        ]
        text = escaped(", ".join(filter(None, parts)), keep="")
        if self._bar:
            self._bar.draw(done, total, text)
        else:
            self._write(text + "\n")


class Meter:
    """The recent rate, and the time left at that rate. What an earlier runner did counts for neither."""

    def __init__(self, now: float, ended: int) -> None:
        self._samples = deque([(now, ended)])

    def read(self, now: float, ended: int, size: int | None, oldest_seconds: float = 0) -> str:
        if ended != self._samples[-1][1]:
            self._samples.append((now, ended))
        # Slow items end less often than the window is long: keep a few of them whatever their age.
        while len(self._samples) > 10 and self._samples[0][0] < now - _RATE_SECONDS:
            self._samples.popleft()
        since, ended_then = self._samples[0]
        if ended <= ended_then or now <= since:
            return ""
        return str(
            Estimate(
                (ended - ended_then) / (now - since), None if size is None else size - ended, oldest_seconds
            )
        )


class _Bar:
    """One line, redrawn in place. rich's live display would erase an item's unfinished line.

    A notebook understands a carriage return and no other cursor move, so there spaces erase the line.
    """

    def __init__(self, write: Callable[[str], None], *, is_terminal: bool) -> None:
        from rich.console import Console

        self._console = Console(
            file=sys.stderr or io.StringIO(), force_terminal=is_terminal, force_jupyter=False
        )
        self._write, self._is_terminal = write, is_terminal
        self._drawn_columns = 0

    def draw(self, done: int, total: int, text: str) -> None:
        from rich.progress_bar import ProgressBar

        # The last column stays free: a line that wraps cannot be erased.
        columns = self._console.width - 1
        width = min(columns // 4, 40)
        with self._console.capture() as capture:
            self._console.print(ProgressBar(total=total, completed=done, width=width), end="")
        text = f" {text}"[: columns - width]
        line = (capture.get().ljust(width) + text).ljust(self._drawn_columns)
        self._write((_ERASE_LINE if self._is_terminal else "\r") + line)
        self._drawn_columns = width + len(text)

    def erase(self) -> None:
        if self._drawn_columns:
            self._write(_ERASE_LINE if self._is_terminal else f"\r{' ' * self._drawn_columns}\r")
            self._drawn_columns = 0
