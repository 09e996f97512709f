"""Overlaps calls that mostly wait for storage."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future
from typing import Any, TypeVar

from copilot.limits.capacity import start_thread

_T = TypeVar("_T")

Background = Callable[[Callable[[], Any]], "Future[Any]"]
"""Has a call made later. Calls that wait for each other are handed over in order."""


def in_background(call: Callable[[], _T]) -> "Future[_T]":
    """A pool's threads are joined at exit, so Ctrl-C would wait for a long transfer. This one is not."""
    future: Future[_T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    start_thread(threading.Thread(target=run, name="arraynode-background", daemon=True))
    return future


def overlapped(calls: Iterable[Callable[[], _T]], width: int = 16) -> Generator[_T, None, None]:
    """Yield the calls' results in order, with at most `width` of them begun and not yet yielded."""
    pending: deque[Future[_T]] = deque()
    for call in calls:
        pending.append(in_background(call))
        if len(pending) >= width:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()
