"""What a worker runs.

Each call is answered, or its result is held, before the next of its thread begins. So whatever kills a
worker that makes one call at a time, the first item with no answer is the one that ran.
"""

import inspect
import io
import json
import os
import pickle
import signal
import struct
import sys
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from contextvars import ContextVar
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, BinaryIO

from arraynode.functions.worker.errors import describe
from arraynode.functions.worker.failures import timed_out, trace_of
from arraynode.functions.worker.forwarding import forward_to_caller
from arraynode.functions.worker.held_results import PLAIN, HeldResults
from arraynode.functions.worker.settings import SCALARS, Packed, Settings
from arraynode.functions.worker.unpacking import Unpacker
from copilot.formats.calls import HEADER, Kind, encode, many
from copilot.formats.shown import show
from copilot.limits.capacity import threads_within_limit
from copilot.limits.rate import RateLimiter

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop
    from concurrent.futures import Future

PRINT_MARK = b"\0arraynode-call\0"
"""In stdout and stderr, this and a CALL say whose the following bytes are."""
CALL = struct.Struct("<II")
NO_CALL = (0xFFFFFFFF, 0)

_MAX_SHOWN_BYTES = 4 << 20
_TRIVIAL_SECONDS = 0.00005
"""Such a call's result may be held, and the next call is marked only if it prints through `sys`."""
_RETURNED = int(Kind.RETURNED)

_call: ContextVar[tuple[int, int] | None] = ContextVar("call", default=None)


class _OwnClock:
    """Stands still while a write waits for the pool, since that holds up every call on the event loop."""

    def __init__(self) -> None:
        self._waited = 0.0

    def now(self) -> float:
        return time.monotonic() - self._waited

    def pause_since(self, moment: float) -> None:
        self._waited = time.monotonic() - moment


_clock = _OwnClock()


class _MarkedOutput(io.FileIO):
    def __init__(self, descriptor: int) -> None:
        super().__init__(descriptor, "w", closefd=False)
        # A function may point the descriptor at a file of its own, where no mark belongs.
        self._pipe, self._marked = os.dup(descriptor), _call.get()

    def mark(self) -> None:
        if (call := _call.get()) and call != self._marked:
            self._marked = call
            os.write(self._pipe, PRINT_MARK + CALL.pack(*call))

    def write(self, data: Any) -> int:
        began = _clock.now()
        self.mark()
        written = super().write(data)
        _clock.pause_since(began)
        return written


class _CallServer:
    def __init__(self, settings: Settings, answers: int, memory: int) -> None:
        self._held, self._chunk_began = HeldResults(memory), 0.0
        self._settings, self._answers, self._lock = settings, answers, threading.RLock()
        self._limiter = RateLimiter(settings.per_second) if settings.per_second else None
        self._is_fork, self._marks_next = False, True
        os.register_at_fork(after_in_child=partial(setattr, self, "_is_fork", True))
        self._outputs = [_MarkedOutput(1), _MarkedOutput(2)]
        self._streams = sys.stdout, sys.stderr = [
            io.TextIOWrapper(io.BufferedWriter(raw), "utf-8", "backslashreplace", line_buffering=True)
            for raw in self._outputs
        ]

    def load(self) -> bool:
        try:
            unpacker = self._unpacker = Unpacker(self._settings.function)
        except BaseException as cause:
            error = pickle.UnpicklingError(f"the function cannot be unpickled: {describe(cause)}")
            self._send(Kind.REFUSED, body=pickle.dumps(error), shown=trace_of(cause))
            return False
        forward_to_caller(self._settings.listeners, self._forward)
        function = self._function = unpacker.function
        self._is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        try:
            if unpacker.setup:
                self._function = partial(function, self._set_up(unpacker.setup))
        except BaseException as error:
            self._fail(Kind.REFUSED, 0, 0, 0.0, error)
            return False
        self._answer(Kind.READY, 0, 0, 0.0, 0.0, b"", b"")
        return True

    def serve(self, requests: BinaryIO) -> None:
        running: set[Future[None]] = set()
        while True:
            first, attempt, items, slice_seconds = pickle.load(requests)
            self._marks_next = True
            if self._settings.concurrency > 1:
                for index, item in enumerate(items, first):
                    # The event loop holds its tasks only weakly.
                    running.add(call := self._start(index, attempt, item))
                    call.add_done_callback(_exit_on_error)
                    call.add_done_callback(running.discard)
            else:
                self._call_in_turn(first, attempt, items, time.time() + slice_seconds)

    def _call_in_turn(self, first: int, attempt: int, items: list[Packed], deadline: float) -> None:
        """The loop of `_call`, with a short way for the plain items and results of very quick calls."""
        settings, function, clock, hold = self._settings, self._function, time.time, self._held.hold
        is_plain = not (attempt or self._limiter or settings.timeout_seconds)
        spreads, is_kept, now = settings.spreads, settings.is_kept, clock()
        self._chunk_began = now
        for index, item in enumerate(items, first):
            if now > deadline and index > first:
                self._send_held()
                self._send(Kind.PAUSED)
                return
            if not is_plain or self._marks_next or type(item) is list:
                self._call(index, attempt, item)
                now = clock()
                continue
            if is_kept:
                _call.set((index, attempt))
            started_at = now
            try:
                result = function(*item) if spreads else function(item)
            except BaseException as error:
                self._fail(Kind.RAISED, index, attempt, started_at, error)
            else:
                now = clock()
                if now - started_at < _TRIVIAL_SECONDS and type(result) in PLAIN and hold(index, result):
                    continue
                self._finish(index, attempt, started_at, lambda: result)  # noqa: B023 - called at once
            now = clock()
        self._send_held()

    def _start(self, index: int, attempt: int, item: Packed) -> "Future[None]":
        if self._is_async:
            return self._on_loop(self._call_async(index, attempt, item))
        return self._on_thread(self._call, index, attempt, item)

    def _call(self, index: int, attempt: int, item: Packed) -> None:
        while self._limiter and not self._limiter.take():
            time.sleep(self._limiter.seconds_to_next())
        if (arguments := self._begin(index, attempt, item)) is None:
            return
        self._finish(index, attempt, time.time(), lambda: self._function(*arguments))

    def _finish(self, index: int, attempt: int, started_at: float, call: Callable[[], Any]) -> None:
        try:
            result = call()
            if type(result) not in SCALARS and inspect.iscoroutine(result):
                result = self._wait_for(self._limited(result))
        except BaseException as error:
            self._fail(Kind.RAISED, index, attempt, started_at, error)
        else:
            self._return(index, attempt, started_at, result)

    async def _call_async(self, index: int, attempt: int, item: Packed) -> None:
        import asyncio

        while self._limiter and not self._limiter.take():
            await asyncio.sleep(self._limiter.seconds_to_next())
        if (arguments := self._begin(index, attempt, item)) is None:
            return
        started_at = time.time()
        try:
            result = await self._limited(self._function(*arguments))
        except BaseException as error:
            self._fail(Kind.RAISED, index, attempt, started_at, error)
        else:
            self._return(index, attempt, started_at, result)

    async def _limited(self, call: Awaitable[Any]) -> Any:
        import asyncio

        if (seconds := self._settings.timeout_seconds) is None:
            return await call
        deadline, limit = _clock.now() + seconds, asyncio.timeout(None)
        timer: asyncio.TimerHandle

        def check() -> None:
            nonlocal timer
            if (left := deadline - _clock.now()) > 0:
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

    def _set_up(self, setup: Callable[[], Any]) -> Any:
        async def on_the_loop() -> Any:
            # The clients that an async function uses often bind themselves to the running loop.
            return await made if inspect.iscoroutine(made := setup()) else made

        made = self._wait_for(on_the_loop()) if self._is_async else setup()
        return self._wait_for(made) if inspect.iscoroutine(made) else made

    def _begin(self, index: int, attempt: int, item: Packed) -> Any:
        """The call's arguments, or None if it is answered already. Its time runs from here."""
        if self._settings.is_kept:
            _call.set((index, attempt))
            for output in self._outputs if self._marks_next else ():
                output.mark()
        if type(item) is list:
            try:
                item = self._loaded(item[0])
            except pickle.PickleError as error:
                self._fail(Kind.UNSENDABLE, index, attempt, time.time(), error)
                return None
        if self._settings.timeout_seconds:
            self._send(Kind.STARTED, index)
        return item if self._settings.spreads else (item,)

    def _loaded(self, pickled: bytes | str) -> Any:
        if isinstance(pickled, str):
            raise pickle.PicklingError(f"the item cannot be pickled: {pickled}")
        try:
            return self._unpacker.load_item(pickled)
        except BaseException as cause:
            raise pickle.UnpicklingError(f"the item cannot be unpickled: {describe(cause)}") from cause

    def _return(self, index: int, attempt: int, started_at: float, result: object) -> None:
        seconds = time.time() - started_at
        if self._settings.timeout_seconds:
            self._send(Kind.FINISHED, index)
        try:
            body = pickle.dumps(result) if type(result) in SCALARS else self._unpacker.dump_result(result)
        except BaseException as cause:
            error = pickle.PicklingError(f"the result cannot be pickled: {describe(cause)}")
            error.__cause__ = cause
            self._fail(Kind.UNSENDABLE, index, attempt, started_at, error)
            return
        shown = show(result, abridged=len(body) > _MAX_SHOWN_BYTES) if self._settings.is_kept else b""
        self._answer(_RETURNED, index, attempt, started_at, seconds, body, shown)

    def _fail(self, kind: Kind, index: int, attempt: int, started_at: float, error: BaseException) -> None:
        seconds, shown = time.time() - started_at, trace_of(error)
        self._send(Kind.FINISHED, index)
        if not isinstance(error, Exception):
            # Raised in the caller, a SystemExit would end it without a word.
            error = RuntimeError(f"the function raised {error!r}")
        self._answer(kind, index, attempt, started_at, seconds, self._unpacker.dump_error(error), shown)

    def _answer(
        self,
        kind: int,
        index: int,
        attempt: int,
        started_at: float,
        seconds: float,
        body: bytes,
        shown: bytes,
    ) -> None:
        self._send_held()
        if self._settings.is_kept and (files := self._unpacker.new_imports()):
            self._send(Kind.IMPORTED, body=json.dumps(files).encode())
        self._marks_next = seconds > _TRIVIAL_SECONDS
        header = HEADER.pack(kind, index, attempt, started_at, seconds, len(body), len(shown))
        self._write(header + body + shown)

    def _send_held(self) -> None:
        """All that comes before an answer: what was printed, and the results of earlier calls."""
        try:
            self._streams[0].flush()
            self._streams[1].flush()
        except (ValueError, OSError):
            pass  # The function has closed one.
        if self._is_fork:
            os._exit(0)  # The function forked, and returned twice.
        if self._held.values:
            self._write(encode([many(*self._held.take(), self._chunk_began)]))

    def _forward(self, kind: Kind, body: bytes, line: str) -> None:
        if self._is_fork:
            self._streams[1].write(line)
        else:
            self._send(kind, body=body)

    def _send(self, kind: Kind, index: int = 0, *, body: bytes = b"", shown: bytes = b"") -> None:
        if not self._is_fork:
            self._write(HEADER.pack(kind, index, 0, 0, 0, len(body), len(shown)) + body + shown)

    def _write(self, data: bytes) -> None:
        began = _clock.now()
        with self._lock:
            written = os.write(self._answers, data)
            while written < len(data):
                written += os.write(self._answers, memoryview(data)[written:])
        _clock.pause_since(began)

    def _wait_for(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        async def caught() -> tuple[Any, BaseException | None]:
            # A SystemExit would stop the loop, and a CancelledError would lose its traceback.
            try:
                return await coroutine, None
            except BaseException as error:
                return None, error

        result, error = self._on_loop(caught()).result()
        if error is not None:
            raise error
        return result

    def _on_loop(self, coroutine: Coroutine[Any, Any, Any]) -> "Future[Any]":
        import asyncio

        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    @cached_property
    def _loop(self) -> "AbstractEventLoop":
        import asyncio

        with self._lock:
            if "_loop" not in vars(self):
                loop = vars(self)["_loop"] = asyncio.new_event_loop()
                threading.Thread(target=_keep_running, args=(loop,), daemon=True).start()
                self._send(Kind.AWAITS)
            return self._loop

    @cached_property
    def _on_thread(self) -> Callable[..., "Future[None]"]:
        from concurrent.futures import ThreadPoolExecutor

        if seconds := self._settings.timeout_seconds:
            threading.Thread(target=self._show_life, args=(seconds / 8,), daemon=True).start()
        return ThreadPoolExecutor(
            threads_within_limit(self._settings.concurrency, self._settings.processes)
        ).submit

    def _show_life(self, every_seconds: float) -> None:
        """Silence tells the pool that some call keeps the interpreter's lock from the others."""
        while True:
            time.sleep(every_seconds)
            self._send(Kind.FINISHED, NO_CALL[0])


def _keep_running(loop: "AbstractEventLoop") -> None:
    """A task that exits stops the loop. Whoever awaits that task gets the exception once the loop goes on."""
    while True:
        with suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()


def _exit_on_error(call: "Future[None]") -> None:
    """A call that could not be answered would be waited for for ever."""
    if call.cancelled() or call.exception():
        os._exit(1)


def main() -> None:
    requests, answers, memory = map(int, sys.argv[-3:])
    for descriptor in (requests, answers, memory):
        os.set_inheritable(descriptor, False)
    # A worker is in the terminal's background, where a prompt would stop it for ever. Now the read fails.
    signal.signal(signal.SIGTTIN, signal.SIG_IGN)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    try:
        with suppress(EOFError, BrokenPipeError), open(requests, "rb") as reader:
            worker = _CallServer(pickle.load(reader), answers, memory)
            if worker.load():
                worker.serve(reader)
    except BaseException:
        try:
            traceback.print_exc()
        finally:
            os._exit(1)  # An ordinary exit waits for the function's threads, and the pool would wait too.
