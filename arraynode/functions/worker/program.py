"""What a worker runs.

Each call is answered, or its result is held, before the next of its thread begins. So whatever kills a
worker that makes one call at a time, the first item with no answer is the one that ran.
"""

import inspect
import json
import marshal
import os
import pickle
import signal
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from contextvars import copy_context
from functools import cached_property, partial
from itertools import islice
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

from arraynode.functions.worker.errors import describe
from arraynode.functions.worker.failures import trace_of
from arraynode.functions.worker.forwarding import all_handlers, forward_to_caller
from arraynode.functions.worker.generators import CapturedGenerator, Loaded, begin_call, call_on_trial
from arraynode.functions.worker.held_results import MARSHAL_VERSION, PLAIN, HeldResults
from arraynode.functions.worker.imports import ImportWatcher
from arraynode.functions.worker.named_files import names_a_file
from arraynode.functions.worker.outbox import NO_CALL, Outbox, current_call
from arraynode.functions.worker.settings import SCALARS, Packed, Pickled, Settings, Submitted
from arraynode.functions.worker.surroundings import after_import
from arraynode.functions.worker.unpacking import Unpacker
from arraynode.functions.worker.watcher import SourceWatcher
from copilot.formats.calls import Kind
from copilot.formats.shown import show
from copilot.job.call_meter import CallMeter
from copilot.limits.capacity import threads_within_limit
from copilot.limits.rate import RateLimiter

if TYPE_CHECKING:
    from concurrent.futures import Future

    from arraynode.functions.worker.awaiting import LoopThread

_MAX_SHOWN_BYTES = 4 << 20
_TRIVIAL_SECONDS = 0.00005
"""A call this quick may have its result held, and the next is marked only if it prints through `sys`."""


class _Dismissed(KeyboardInterrupt):
    """The pool is closed while a call runs."""


class _Call(NamedTuple):
    index: int  # type: ignore[assignment]  # hides tuple.index
    attempt: int
    make: Callable[[], Any]
    generators: Sequence[CapturedGenerator] = ()
    reads_state: bool = False
    is_async: bool = False
    item: object = None


class _CallServer:
    def __init__(self, settings: Settings, answers: int, memory: int) -> None:
        self._settings, self._outbox, self._held = settings, Outbox(answers), HeldResults(memory)
        self._send = self._outbox.send
        self._limiter = RateLimiter(settings.per_second) if settings.per_second else None
        self._was_trivial = False
        self._drawn: set[int] = set()
        self._submitted: tuple[Pickled, Loaded] | None = None
        self._listeners: object = None
        self._handlers_of_setup: set[Any] = set()
        self._on_threads: set[Future[None]] = set()
        self._loop_thread: LoopThread | None = None
        self._starting_loop = threading.Lock()
        # Calls that overlap share one process, whose figures are those of no single call.
        self._meter = CallMeter() if settings.is_kept and settings.concurrency == 1 else None
        # An audit hook slows down quick calls.
        self._watcher = SourceWatcher(settings.watching) if settings.watching else None
        self._imports = ImportWatcher()

    def load(self) -> bool:
        if key := self._settings.authkey:
            after_import("multiprocessing", lambda module: setattr(module.current_process(), "authkey", key))
        if self._watcher:
            self._watcher.start()
        try:
            with warnings.catch_warnings(record=True) as warned:
                unpacker = self._unpacker = Unpacker(self._settings.function, self._settings.folder)
        except _Dismissed:
            raise
        except BaseException as cause:
            error = pickle.UnpicklingError(f"the function cannot be unpickled: {describe(cause)}")
            self._send(Kind.REFUSED, body=pickle.dumps(error), shown=trace_of(cause))
            return False
        if self._watcher:  # The caller's fingerprint covers the code that is loaded until now.
            self._watcher.on_load = self._imports.note
        self._follow_listeners()
        for each in warned:
            if each.category is RuntimeWarning:  # The caller's own imports have given the other warnings.
                warnings.showwarning(each.message, each.category, each.filename, each.lineno)
        before = all_handlers()
        try:
            made = [self._set_up(unpacker.setup)] if unpacker.setup else []
            unpacker.keep(made if self._settings.passes_setup else [])
        except BaseException as error:
            self._fail(Kind.REFUSED, 0, 0, 0.0, error)
            return False
        self._handlers_of_setup = all_handlers() - before
        self._end_call()
        self._send(Kind.READY)
        return True

    def serve(self, requests: BinaryIO) -> None:
        while request := pickle.load(requests):
            first, attempt, items, slice_seconds = request
            self._was_trivial = False
            if self._settings.concurrency == 1:
                self._call_in_turn(first, attempt, items, time.time() + slice_seconds)
                continue
            for index, item in enumerate(items, first):
                if call := self._loaded(index, attempt, item):
                    self._start(call).add_done_callback(_exit_on_error)

    def leave(self) -> None:
        """Tell the pool to wait for the exit, unless a call on a thread would hold that exit up."""
        self._submitted = None
        if not self._on_threads:
            self._send(Kind.EXITING)

    def _start(self, call: _Call) -> "Future[None]":
        if call.is_async:
            return self._loop.start(self._call_async(call))
        self._on_threads.add(future := self._on_thread(copy_context().run, self._call, call))
        future.add_done_callback(self._on_threads.discard)
        return future

    def _call_in_turn(self, first: int, attempt: int, items: list[Packed], deadline: float) -> None:
        """The loop of `_call`, with a short way for the plain items and results of very quick calls."""
        settings, done = self._settings, 0
        is_watched = attempt or self._limiter or settings.timeout_seconds or self._unpacker.generators()
        is_plain = not is_watched and set(map(type, items)).isdisjoint((Pickled, Submitted))
        is_plain = is_plain and not (self._watcher and names_a_file(items))
        while done < len(items):
            if done and time.time() > deadline:
                self._send(Kind.PAUSED)
                return
            if is_plain and self._was_trivial:
                done += self._call_quickly(first + done, islice(items, done, None))
            else:
                if call := self._loaded(first + done, attempt, items[done]):
                    self._call(call)
                done += 1

    def _call_quickly(self, first: int, items: Iterable[Any]) -> int:
        """Make calls until one is slow, fails, meets a new source or cannot be held. Return their count."""
        function, made, held = self._unpacker.function, self._unpacker.made, self._held
        function = partial(function, *made) if made else function
        write, header, dumps, clock = held.memory.write, held.header, marshal.dumps, time.time
        spreads, is_kept, count = self._settings.spreads, self._settings.is_kept, 0
        news = self._watcher.news if self._watcher else None
        held.begin(first)
        if self._meter:
            self._meter.begin()
        began = started_at = clock()
        try:
            for item in items:
                if is_kept:
                    current_call.set((first + count, 0))
                result = function(*item) if spreads else function(item)
                if (now := clock()) - started_at > _TRIVIAL_SECONDS or type(result) not in PLAIN or news:
                    break
                try:
                    write(dumps(result, MARSHAL_VERSION))
                except ValueError:  # The memory is full.
                    break
                header[1] = count = count + 1
                started_at = now
            else:
                self._send_held(began)
                return count
        except BaseException as error:
            self._send_held(began)
            self._fail(Kind.RAISED, first + count, 0, started_at, error)
        else:
            self._send_held(began)
            self._finish(_Call(first + count, 0, partial(_itself, result)), started_at)
        return count + 1

    def _loaded(self, index: int, attempt: int, item: Packed) -> _Call | None:
        """Return an item's call. If the item cannot be loaded, send that failure and return None."""
        unpacker, keywords = self._unpacker, ()
        self._mark(index, attempt)
        try:
            if type(item) is Submitted:
                function, given = self._function_of(item), self._value_of(item.arguments)
                call, (arguments, keywords) = function.value, given.value
                self._follow_listeners()
            else:
                function, given = unpacker.loaded, self._value_of(item)
                call, arguments = unpacker.function, given.value if self._settings.spreads else [given.value]
        except _Dismissed:
            raise
        except BaseException as cause:
            error = pickle.UnpicklingError(f"the item cannot be unpickled: {describe(cause)}")
            error.__cause__ = cause
            self._fail(Kind.UNSENDABLE, index, attempt, time.time(), error)
            return None
        make = partial(call, *unpacker.made, *arguments, **dict(keywords))
        is_async = self._settings.concurrency > 1 and _is_async(call)
        generators = unpacker.generators(function, given)
        return _Call(index, attempt, make, generators, function.reads_state, is_async, given.value)

    def _value_of(self, packed: Packed) -> Loaded:
        return self._unpacker.load(packed) if type(packed) is Pickled else Loaded(packed, [], False)

    def _function_of(self, item: Submitted) -> Loaded:
        """The calls of one request may share their function, which is then loaded once."""
        if not self._submitted or self._submitted[0] is not item.function:
            self._submitted = item.function, self._unpacker.load_function(item.function)
        return self._submitted[1]

    def _follow_listeners(self) -> None:
        if (now := (self._unpacker.listeners, len(sys.modules))) != self._listeners:
            self._listeners = now
            forward_to_caller(self._unpacker.listeners, self._outbox.forward, self._handlers_of_setup)

    def _call(self, call: _Call) -> None:
        while self._limiter and not self._limiter.take():
            time.sleep(self._limiter.seconds_to_next())
        # Code that reads a generator's state must see the caller's, unless it turns out to draw.
        is_alone = self._settings.concurrency == 1
        is_trial = call.reads_state and call.generators and is_alone and not self._drawn
        key = call.index, call.attempt
        self._begin(call, None if is_trial else key)
        if is_trial:
            make = call.make
            call = call._replace(
                make=lambda: call_on_trial(call.generators, key, lambda: self._awaited(make()))
            )
        if self._meter:
            self._meter.begin()
        self._finish(call, time.time())

    def _finish(self, call: _Call, started_at: float) -> None:
        try:
            try:
                result = self._awaited(call.make())
            finally:
                self._note_draws(call)
        except BaseException as error:
            self._fail(Kind.RAISED, call.index, call.attempt, started_at, error)
        else:
            self._return(call.index, call.attempt, started_at, result)

    def _awaited(self, result: Any) -> Any:
        is_coroutine = type(result) not in SCALARS and inspect.iscoroutine(result)
        return self._loop.wait_for(self._loop.limited(result)) if is_coroutine else result

    async def _call_async(self, call: _Call) -> None:
        await self._loop.take_turn(self._limiter)
        self._begin(call, (call.index, call.attempt))
        started_at = time.time()
        try:
            try:
                result = await self._loop.limited(call.make())
            finally:
                self._note_draws(call)
        except BaseException as error:
            self._fail(Kind.RAISED, call.index, call.attempt, started_at, error)
        else:
            self._return(call.index, call.attempt, started_at, result)

    def _set_up(self, setup: Callable[[], Any]) -> Any:
        async def on_the_loop() -> Any:
            # The clients that an async function uses often bind themselves to the running loop.
            return await made if inspect.iscoroutine(made := setup()) else made

        made = self._loop.wait_for(on_the_loop()) if _is_async(self._unpacker.function) else setup()
        return self._loop.wait_for(made) if inspect.iscoroutine(made) else made

    def _mark(self, index: int, attempt: int) -> None:
        if self._settings.is_kept:
            current_call.set((index, attempt))
            if not self._was_trivial:
                self._outbox.mark_prints()

    def _begin(self, call: _Call, key: tuple[int, int] | None) -> None:
        """Prepare a call, and start its timeout."""
        self._mark(call.index, call.attempt)
        if self._settings.concurrency > 1:
            self._note_draws(call)  # Note the draws of overlapping calls before the reseeding.
        if self._watcher:
            self._watcher.begin_call(call.item)
        begin_call(call.generators, key)
        if self._settings.timeout_seconds:
            self._send(Kind.STARTED, call.index)

    def _note_draws(self, call: _Call) -> None:
        for generator in call.generators:
            if generator.number not in self._drawn and generator.is_used:
                self._drawn.add(generator.number)
                self._send(Kind.DREW, generator.number)

    def _return(self, index: int, attempt: int, started_at: float, result: object) -> None:
        seconds = self._measure(index, attempt, started_at)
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
        self._end_call(seconds)
        self._report_sources(index)
        self._send(Kind.RETURNED, index, attempt, started_at, seconds, body, shown)

    def _fail(self, kind: Kind, index: int, attempt: int, started_at: float, error: BaseException) -> None:
        if type(error) is _Dismissed:
            raise error
        # Only the function's own exception ends a call. `_return` has measured a result that cannot be sent.
        seconds = (
            self._measure(index, attempt, started_at) if kind == Kind.RAISED else time.time() - started_at
        )
        shown = trace_of(error)
        self._send(Kind.FINISHED, index)
        if not isinstance(error, Exception):
            # Raised in the caller, a SystemExit would end the caller without a word.
            error = RuntimeError(f"the function raised {error!r}")
        body = self._unpacker.dump_error(error)
        self._end_call(seconds)
        if kind != Kind.REFUSED:
            self._report_sources(index)
        self._send(kind, index, attempt, started_at, seconds, body, shown)

    def _measure(self, index: int, attempt: int, started_at: float) -> float:
        """Send what the call has used, and return how long it took."""
        seconds = time.time() - started_at
        if self._meter and (figures := self._meter.end(seconds)):
            self._send(Kind.USED, index, attempt, started_at, body=json.dumps(figures).encode())
        return seconds

    def _report_sources(self, index: int) -> None:
        if self._watcher:
            self._watcher.report(index, lambda message: self._send(*message))

    def _send_held(self, started_at: float) -> None:
        self._end_call()
        if self._held.header[1]:
            self._send(*self._held.take(started_at))

    def _end_call(self, seconds: float = 0) -> None:
        """Send all that comes before an answer: what was printed, and which files were imported."""
        self._outbox.end_call()
        self._was_trivial = seconds <= _TRIVIAL_SECONDS
        if files := self._imports.take():
            self._send(Kind.IMPORTED, body=json.dumps(files).encode())

    @property
    def _loop(self) -> "LoopThread":
        with self._starting_loop:
            if self._loop_thread is None:
                from arraynode.functions.worker.awaiting import LoopThread

                self._loop_thread = LoopThread(self._outbox.clock, self._settings.timeout_seconds)
                self._send(Kind.AWAITS)
            return self._loop_thread

    @cached_property
    def _on_thread(self) -> Callable[..., "Future[None]"]:
        from concurrent.futures import ThreadPoolExecutor

        if seconds := self._settings.timeout_seconds:
            threading.Thread(target=self._show_life, args=(seconds / 8,), daemon=True).start()
        return ThreadPoolExecutor(
            threads_within_limit(self._settings.concurrency, self._settings.processes)
        ).submit

    def _show_life(self, every_seconds: float) -> None:
        """Send a heartbeat. Silence tells the pool that some call holds the interpreter's lock."""
        while True:
            time.sleep(every_seconds)
            self._send(Kind.FINISHED, NO_CALL[0])


def _itself(value: object) -> object:
    return value


def _is_async(function: object) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


def _dismiss(*_: object) -> None:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    raise _Dismissed


def _exit_on_error(call: "Future[None]") -> None:
    """Exit if a call could not be answered, since the pool would wait for the answer for ever."""
    if call.cancelled() or call.exception():
        os._exit(1)


def main() -> None:
    requests, answers, memory = map(int, sys.argv[-3:])
    for descriptor in (requests, answers, memory):
        os.set_inheritable(descriptor, False)
    # A worker is in the terminal's background, where a prompt would stop it for ever. Now the read fails.
    signal.signal(signal.SIGTTIN, signal.SIG_IGN)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    signal.signal(signal.SIGHUP, _dismiss)
    try:
        worker = None
        # The signal follows the closing of the pipe, so it may come at any moment until it is ignored.
        with suppress(_Dismissed):
            with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
                reader = open(requests, "rb", closefd=False)  # noqa: SIM115 - it goes with the process
                if (worker := _CallServer(pickle.load(reader), answers, memory)).load():
                    worker.serve(reader)
            signal.signal(signal.SIGHUP, signal.SIG_IGN)
        if worker:
            worker.leave()
    except BaseException:
        try:
            traceback.print_exc()
        finally:
            os._exit(1)  # An ordinary exit waits for the function's threads, and the pool would wait too.
