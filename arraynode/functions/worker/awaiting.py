"""A worker's event loop, on its own thread. It is imported only on demand, as asyncio is slow to load."""

import asyncio
import threading
from collections.abc import Awaitable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from arraynode.functions.worker.failures import timed_out
from arraynode.functions.worker.outbox import OwnClock
from copilot.limits.rate import RateLimiter


class LoopThread:
    def __init__(self, clock: OwnClock, timeout_seconds: float | None) -> None:
        self._loop, self._clock, self._timeout_seconds = asyncio.new_event_loop(), clock, timeout_seconds
        self._running: set[Future[Any]] = set()
        """References to the running calls, since the loop holds its tasks only weakly."""
        threading.Thread(target=self._keep_running, daemon=True).start()

    def start(self, coroutine: Coroutine[Any, Any, Any]) -> Future[Any]:
        self._running.add(future := asyncio.run_coroutine_threadsafe(coroutine, self._loop))
        future.add_done_callback(self._running.discard)
        return future

    def wait_for(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        async def caught() -> tuple[Any, BaseException | None]:
            # A SystemExit would stop the loop, and a CancelledError would lose its traceback.
            try:
                return await coroutine, None
            except BaseException as error:
                return None, error

        result, error = self.start(caught()).result()
        if error is not None:
            raise error
        return result

    async def take_turn(self, limiter: RateLimiter | None) -> None:
        while limiter and not limiter.take():
            await asyncio.sleep(limiter.seconds_to_next())

    async def limited(self, call: Awaitable[Any]) -> Any:
        """Cancel the call at the timeout, by the worker's own clock."""
        if (seconds := self._timeout_seconds) is None:
            return await call
        deadline, limit = self._clock.now() + seconds, asyncio.timeout(None)
        timer: asyncio.TimerHandle

        def check() -> None:
            nonlocal timer
            if (left := deadline - self._clock.now()) > 0:
                timer = self._loop.call_later(left, check)
            else:
                limit.reschedule(0)

        timer = self._loop.call_later(seconds, check)
        try:
            async with limit:
                return await call
        except TimeoutError:
            if not limit.expired():
                raise
        finally:
            timer.cancel()
        raise timed_out(seconds)

    def _keep_running(self) -> None:
        """Restart the loop whenever a task's exit stops it, so that the awaiting code gets the exception."""
        while True:
            with suppress(SystemExit, KeyboardInterrupt):
                self._loop.run_forever()
