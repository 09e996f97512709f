"""Work on a map's results that keeps up with its status."""

import threading
from abc import ABC, abstractmethod
from typing import Self

from arraynode.core.status import Status
from arraynode.storage.overlap import in_background
from copilot.storage import StorageUnavailable

_LEAVE_SECONDS = 0.5
_RETRY_SECONDS = 1.0


class StatusFollower(ABC):
    """Works in a thread of its own, so that a large copy, a slow reader or slow storage holds up no round."""

    def __init__(self, status: Status) -> None:
        self._status = status
        self._news, self._leaving, self._ended = threading.Event(), threading.Event(), threading.Event()

    def __enter__(self) -> Self:
        self._work = in_background(self._follow)
        self._work.add_done_callback(lambda _: self._ended.set())
        return self

    def __exit__(self, *_exception: object) -> None:
        self._leaving.set()
        self._news.set()
        self._ended.wait(_LEAVE_SECONDS)

    def show(self, status: Status) -> None:
        """Take the newest saved status. Raises whatever stopped the work, such as a closed pipe."""
        self._status = status
        self._news.set()
        if self._work.done():
            self._work.result()

    def finish(self) -> None:
        """Once the map is done, wait until the work is."""
        while not self._ended.wait(_LEAVE_SECONDS):
            pass  # A signal that lands on another thread is noticed only between waits.
        self._work.result()

    @abstractmethod
    def _catch_up(self, status: Status) -> None:
        """Do what is left to do for this status. It is called again if storage is out of reach."""

    def _follow(self) -> None:
        while not self._leaving.is_set():
            status = self._status
            try:
                self._catch_up(status)
            except StorageUnavailable:
                self._leaving.wait(_RETRY_SECONDS)
                continue
            if status.done:
                return
            self._news.wait()
            self._news.clear()
