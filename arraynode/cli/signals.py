"""Ctrl-C, SIGTERM and SIGHUP all mean the same: stop, so that the run can be resumed."""

import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from types import FrameType
from typing import Any


def interrupt_on_signals() -> None:
    _handle(signal.default_int_handler)


@contextmanager
def interruptions_deferred() -> Iterator[Callable[[float], None]]:
    """Yield a `sleep`. KeyboardInterrupt is raised only from it or at the end, never while tasks end."""
    asked = False

    def note(_number: int, _frame: FrameType | None) -> None:
        nonlocal asked
        asked = True

    def sleep(seconds: float) -> None:
        time.sleep(seconds)
        if asked:
            raise KeyboardInterrupt

    _handle(note)
    try:
        yield sleep
    finally:
        interrupt_on_signals()
    sleep(0)


class HeldEnd:
    """A stream whose end counts only once it is known that no signal came with it.

    Ctrl-C also kills the writer of a pipe, and must not seal the map as if the writer had finished.
    """

    def __init__(self, rows: Iterable[Mapping[str, Any]]) -> None:
        self._rows, self._has_ended, self._released = rows, False, threading.Event()

    def __iter__(self) -> Iterator[Mapping[str, Any]]:
        yield from self._rows
        self._has_ended = True
        self._released.wait()

    def release_after(self, check_interrupted: Callable[[], None]) -> None:
        had_ended = self._has_ended
        check_interrupted()
        if had_ended:
            self._released.set()


def _handle(handler: Callable[[int, FrameType | None], None]) -> None:
    signal.signal(signal.SIGINT, handler)
    signal.signal(signal.SIGTERM, handler)
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # nohup ignores SIGHUP, and that must stay.
        signal.signal(signal.SIGHUP, handler)
