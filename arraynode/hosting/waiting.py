"""How a thread or a coroutine waits for a map: it looks, sleeps until there is news, and looks again."""

import asyncio
import logging
import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

from arraynode.background import in_background
from arraynode.hosting.loop.driver import Driver
from arraynode.hosting.stores.store import LOOK_SECONDS, PASSING_ERRORS

log = logging.getLogger(__name__)

_T = TypeVar("_T")

_LOOKS_AT_ONCE = 16
_turns: WeakValueDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore] = WeakValueDictionary()
"""A semaphore for each event loop, which bounds its threads. An entry lasts while some coroutine waits."""


class Lookout(Generic[_T]):
    """Calls `look` until it gives anything but None."""

    def __init__(self, driver: Driver, uid: str, look: Callable[[], _T | None]) -> None:
        self._driver, self._uid, self._look = driver, uid, look
        self._outage: Exception | None = None

    def blocking(self, timeout: float | None = None) -> _T:
        deadline, news = time.monotonic() + (math.inf if timeout is None else timeout), threading.Event()
        with self._driver.watching(self._uid, news.set):
            while (found := self._look_once()) is None:
                if (seconds_left := deadline - time.monotonic()) <= 0:
                    why = f": {self._outage}" if self._outage else ""
                    raise TimeoutError(f"the map {self._uid} is not done after {timeout:g} s{why}")
                news.wait(min(seconds_left, LOOK_SECONDS))
                news.clear()
        return found

    async def awaiting(self) -> _T:
        """Await the answer. Looks are made on our own threads, so the loop's default executor stays free."""
        loop, news = asyncio.get_running_loop(), asyncio.Event()
        turns = _turns.setdefault(loop, asyncio.Semaphore(_LOOKS_AT_ONCE))

        def tell() -> None:
            # A loop that was closed under a waiting coroutine must not fail the host's round.
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(news.set)

        with self._driver.watching(self._uid, tell):
            while True:
                async with turns:
                    if (found := await asyncio.wrap_future(in_background(self._look_once))) is not None:
                        return found
                with suppress(TimeoutError):
                    async with asyncio.timeout(LOOK_SECONDS):
                        await news.wait()
                news.clear()

    def _look_once(self) -> _T | None:
        try:
            found = self._look()
        except PASSING_ERRORS as error:
            if self._outage is None:
                log.warning("waiting for the map %s, which cannot be read now: %s", self._uid, error)
            self._outage = error
            return None
        self._outage = None
        return found
