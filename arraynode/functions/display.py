"""What the caller sees while a function is mapped: a bar, and what the workers print."""

import io
import os
import sys
import time
from typing import Self

from arraynode.core.phases import SubtaskPhase
from arraynode.core.status import Status

_REDRAW_SECONDS = 0.1
_MAX_COLUMNS = 80


class Display:
    """The bar is redrawn after a carriage return, which a notebook understands as well as a terminal."""

    def __init__(self, progress: bool | None, *, total: int, resumed: int) -> None:
        wanted = _is_watched() if progress is None else progress
        self._bar = _Bar(total, resumed) if wanted else None
        self._status: Status | None = None
        self._drawn = ""
        self._due = 0.0

    def update(self, status: Status) -> None:
        self._status = status
        if self._bar and time.monotonic() >= self._due:
            self._due = time.monotonic() + _REDRAW_SECONDS
            self._draw()

    def show(self, stream: str, text: str) -> None:
        if self._drawn:
            _write("stderr", f"\r{' ' * len(self._drawn)}\r")
            self._drawn = ""
        _write(stream, text)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self._draw(end="\n")

    def _draw(self, end: str = "") -> None:
        if self._bar and self._status:
            line = self._bar.line(self._status).ljust(len(self._drawn))
            if end or line != self._drawn:
                _write("stderr", f"\r{line}{end}")
            self._drawn = line


class _Bar:
    def __init__(self, total: int, resumed: int) -> None:
        from rich import console, progress

        # The last column stays free: a line that wraps cannot be redrawn.
        width = min(console.Console(stderr=True, force_jupyter=False).width - 1, _MAX_COLUMNS)
        self._console = console.Console(
            file=io.StringIO(), width=width, force_jupyter=False, color_system=None
        )
        self._progress = progress.Progress(
            progress.BarColumn(30),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            progress.TextColumn("{task.description}"),
            console=self._console,
        )
        self._task = self._progress.add_task("", total=total, completed=resumed)
        self._resumed = resumed

    def line(self, status: Status) -> str:
        counts = status.counts()
        failed = counts[SubtaskPhase.FAILED]
        self._progress.update(
            self._task,
            completed=self._resumed + counts[SubtaskPhase.SUCCEEDED] + failed,
            description=f"{failed:,} failed" if failed else "",
        )
        with self._console.capture() as capture:
            self._console.print(self._progress.get_renderable())
        return capture.get().rstrip()


def _is_watched() -> bool:
    in_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    return in_notebook or bool(sys.stderr and sys.stderr.isatty() and os.environ.get("TERM") != "dumb")


def _write(name: str, text: str) -> None:
    if stream := getattr(sys, name):
        encoding = getattr(stream, "encoding", None) or "utf-8"
        stream.write(text.encode(encoding, "replace").decode(encoding))
        stream.flush()
