"""Background work on storage that a map's rounds start again and again, one piece at a time."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from arraynode.background import InBackground
from copilot.storage import StorageUnavailable

RETRY_SECONDS = 2.0

_T = TypeVar("_T")


class RepeatedWork:
    """Rounds drive this work on their own clock, so it needs no timer and a simulation can step it.

    Pieces serve a *purpose*, such as one generation. They never overlap, since they may write the same files.
    """

    def __init__(self, background: InBackground) -> None:
        self._background = background
        self._future: Future[Any] | None = None
        self._purpose: object = None
        self._first_result: Any = None
        self._is_wanted = False
        self._started_at = 0.0
        self.error = ""
        """Why the last piece failed. No other piece starts until the purpose changes."""
        self.waiting = ""
        """Why storage is out of reach."""

    @property
    def is_running(self) -> bool:
        """Whether a piece has started, and `result` has not yet seen its end."""
        return self._future is not None

    @property
    def is_under_way(self) -> bool:
        return self._future is not None and not self._future.done()

    def begin(self, purpose: object) -> bool:
        """Return whether the purpose is new. A piece for the old purpose is waited for, and ignored."""
        if is_new := purpose != self._purpose:
            self._purpose, self._first_result, self._is_wanted = purpose, None, False
            self.error = self.waiting = ""
        return is_new

    def once(self, work: Callable[[], _T], now: float) -> _T | None:
        """Start the purpose's first piece until it succeeds. From then on, return what that piece gave."""
        if self._first_result is None:
            self._first_result = self.result()
        if self._first_result is None:
            self.start(work, now)
            self._first_result = self.result()
        return self._first_result  # type: ignore[no-any-return]  # A purpose has one first piece.

    def start(self, work: Callable[[], object], now: float) -> None:
        """Start a piece, unless another runs, the last failed, or storage was out of reach a moment ago."""
        if self._future or self.error or (self.waiting and 0 <= now - self._started_at < RETRY_SECONDS):
            return
        self._future, self._started_at, self._is_wanted = self._background(work), now, True

    def result(self) -> Any:
        """Return an ended piece's result, only once. At any other time, return None.

        An error such as a full disk is raised for the host to report, and the next round tries again.
        """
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
