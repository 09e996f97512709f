"""Background work on storage that a map's rounds start again and again, one piece at a time."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

from arraynode.background import InBackground
from copilot.storage import StorageUnavailable

RETRY_SECONDS = 2.0

_T = TypeVar("_T")


class RepeatedWork(Generic[_T]):
    def __init__(self, background: InBackground) -> None:
        self._background = background
        self._future: Future[_T] | None = None
        self._purpose: object = None
        self._is_wanted = False
        self._started_at = 0.0
        self.error = ""
        """Why the last piece failed. No more starts until the purpose changes."""
        self.waiting = ""
        """Why storage is out of reach."""

    @property
    def is_running(self) -> bool:
        """True until `result` has seen the end."""
        return self._future is not None

    def begin(self, purpose: object) -> bool:
        """Returns whether the purpose is new. If so, a piece that still runs is waited for, and ignored."""
        if is_new := purpose != self._purpose:
            self._purpose, self._is_wanted, self.error, self.waiting = purpose, False, "", ""
        return is_new

    def start(self, work: Callable[[], _T], now: float) -> None:
        """Does nothing while a piece runs, after an error, or too soon after an outage."""
        if self._future or self.error or (self.waiting and 0 <= now - self._started_at < RETRY_SECONDS):
            return
        self._future, self._started_at, self._is_wanted = self._background(work), now, True

    def result(self) -> _T | None:
        """What a piece returned, once. A full disk, say, is raised for the host to report."""
        if self._future is None or not self._future.done():
            return None
        future, self._future = self._future, None
        if not self._is_wanted:
            return None
        try:
            value, self.waiting = future.result(), ""
            return value
        except StorageUnavailable as error:
            self.waiting = str(error)
        except (ValueError, FileNotFoundError, PermissionError) as error:
            self.error, self.waiting = str(error), ""
        return None
