"""An event loop for coroutines that wait on descriptors.

asyncio would do, but its import slows the start of `arraynode-copilot run`, and its futures and system
calls for each descriptor are a large part of the cost of a short task.
"""

import contextlib
import math
import os
import select
import time
import types
from collections import deque
from collections.abc import Callable, Collection, Coroutine, Generator
from typing import Any, TypeVar

T = TypeVar("T")
Routine = Coroutine[Any, Any, None]
Events = dict[int, int]
"""What `poll` said of each descriptor that is ready."""

_LONGEST_POLL_SECONDS = 3600


@types.coroutine
def wait(seconds: float = math.inf, descriptors: Collection[int] = ()) -> Generator[Any, Events, Events]:
    """Until a descriptor can be read, the time is up, or `EventLoop.wake` is called for this coroutine."""
    return (yield seconds, descriptors)


class EventLoop:
    """Only `call_soon` is for other threads. `submit` runs a call on some other thread."""

    def __init__(self, submit: Callable[[Callable[[], None]], None]) -> None:
        self._submit = submit
        self.current: Routine
        self._ready: deque[tuple[Routine, Events | None]] = deque()
        self._waiting: dict[Routine, Collection[int]] = {}
        self._deadlines: dict[Routine, float] = {}
        self._readers: dict[int, Routine] = {}
        self._calls: deque[Callable[[], object]] = deque()
        # A file object, unlike a bare descriptor, refuses a thread that writes to it after `close`.
        self._wake_reader, writer = os.pipe()
        os.set_blocking(writer, False)
        self._wake_writer = open(writer, "wb", buffering=0)  # noqa: SIM115 - see close
        self._poll = select.poll()
        self._poll.register(self._wake_reader, select.POLLIN)

    def start(self, routine: Routine) -> Routine:
        self._ready.append((routine, None))
        return routine

    def wake(self, routine: Routine, events: Events | None = None) -> None:
        """End its `wait`, if it is in one."""
        if (descriptors := self._waiting.pop(routine, None)) is not None:
            self._deadlines.pop(routine, None)
            for descriptor in descriptors:
                self._poll.unregister(descriptor)
                del self._readers[descriptor]
            self._ready.append((routine, events or {}))

    def call_soon(self, call: Callable[[], object]) -> None:
        self._calls.append(call)
        with contextlib.suppress(ValueError):
            self._wake_writer.write(b"!")

    async def in_background(self, call: Callable[[], T]) -> T:
        """For a call that may block for long."""
        routine = self.current
        results: list[T] = []
        errors: list[Exception] = []

        def work() -> None:
            try:
                results.append(call())
            except Exception as error:
                errors.append(error)
            self.call_soon(lambda: self.wake(routine))

        self._submit(work)
        while not (results or errors):
            await wait()
        if errors:
            raise errors.pop()
        return results[0]

    def run_once(self, deadline: float = math.inf) -> None:
        """Wait for news, at most until `deadline` on the monotonic clock, and run all that is ready."""
        soonest = 0 if self._ready else min([deadline, *self._deadlines.values()])
        seconds = min(max(soonest - time.monotonic(), 0), _LONGEST_POLL_SECONDS)
        news: dict[Routine, Events] = {}
        for descriptor, event in self._poll.poll(seconds * 1000):
            if descriptor == self._wake_reader:
                os.read(descriptor, 4096)
            else:
                news.setdefault(self._readers[descriptor], {})[descriptor] = event
        for routine, events in news.items():
            self.wake(routine, events)
        if soonest <= (now := time.monotonic()):
            for routine in [routine for routine, due in self._deadlines.items() if due <= now]:
                self.wake(routine)
        while self._calls:
            self._calls.popleft()()
        for _ in range(len(self._ready)):
            self._resume(*self._ready.popleft())

    def close(self) -> None:
        for routine in [*self._waiting, *(routine for routine, _ in self._ready)]:
            routine.close()
        self._wake_writer.close()
        os.close(self._wake_reader)

    def _resume(self, routine: Routine, events: Events | None) -> None:
        self.current = routine
        try:
            seconds, descriptors = routine.send(events)
        except StopIteration:
            return
        self._waiting[routine] = descriptors
        if seconds < math.inf:
            self._deadlines[routine] = time.monotonic() + seconds
        for descriptor in descriptors:
            self._poll.register(descriptor, select.POLLIN)
            self._readers[descriptor] = routine
