"""`arraynode.Pool`: a `concurrent.futures.Executor` whose workers last from one call to the next."""

import concurrent.futures.thread  # noqa: F401 - see the end of this file
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Executor, Future
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack
from contextvars import copy_context
from functools import partial
from typing import Any, ParamSpec, TypeVar, Unpack

from arraynode.core.spec import MAX_ITEMS
from arraynode.functions.driver import MapCall
from arraynode.functions.items import ArrivingItems, Unsendable
from arraynode.functions.options import MapOptions, check_options, is_local
from arraynode.functions.worker.errors import describe
from arraynode.functions.worker.settings import Packed, Submitted

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_open_pools: "set[_Submissions]" = set()


class Pool(Executor):
    """Runs calls on `max_workers` workers, which last until `shutdown` or the end of a `with` block.

    It takes the options of `arraynode.map`, but for `errors`. The result of `setup` is the first argument of
    each call. `initializer(*initargs)` runs once in each worker, as in a `ProcessPoolExecutor`.

    A worker that dies fails only its own call. If workers cannot be started or set up, the pool is broken,
    and its futures and `submit` raise `BrokenProcessPool`.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        *,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        **options: Unpack[MapOptions],
    ) -> None:
        if max_workers is not None:
            if max_workers <= 0:
                raise ValueError("max_workers must be greater than 0")
            if options.get("parallelism") not in (None, max_workers):
                raise ValueError("give max_workers or parallelism, not both")
            options["parallelism"] = max_workers
        if initializer is not None:
            if options.get("setup") or not callable(initializer):
                raise TypeError("initializer must be a callable, and cannot be given with setup")
            options["setup"] = partial(initializer, *initargs)
        options.setdefault("progress", False)
        check_options(id, "return", options)
        self._submissions = _Submissions(options, hides_setup=initializer is not None)
        weakref.finalize(self, self._submissions.end, wait=False).atexit = False

    def submit(
        self, fn: Callable[_Arguments, _Result], /, *args: _Arguments.args, **kwargs: _Arguments.kwargs
    ) -> "Future[_Result]":
        """Submit a call and return its future. The function and its arguments are taken as they are now."""
        return self._submissions.submitter(fn)(fn, *args, **kwargs)

    def map(
        self, fn: Callable[..., _Result], *iterables: Iterable[Any], chunksize: int = 1, **keywords: Any
    ) -> Iterator[_Result]:
        """Map as any `Executor` does. Up to `chunksize` quick calls go to a local worker at once."""
        if chunksize < 1:
            raise ValueError("chunksize must be >= 1.")
        if keywords.get("buffersize") is not None:
            return super().map(fn, *iterables, **keywords)
        # This executor's calls share one pickle of the function.
        for_function = Executor()
        for_function.submit = self._submissions.submitter(fn, chunksize)  # type: ignore[method-assign]
        return for_function.map(fn, *iterables, **keywords)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more calls. With `wait`, return once the workers have made them and exited."""
        self._submissions.end(wait=wait, cancels=cancel_futures)

    def terminate_workers(self) -> None:
        """Cancel the calls that wait, interrupt those that run, and return once the workers are gone."""
        self._submissions.end(wait=True, interrupts=True)

    @property
    def _has_generators(self) -> bool:
        """Whether a function that was submitted has captured a random generator."""
        return self._submissions._call.packer.has_generators

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: object) -> None:
        """Shut the pool down. Workers do not hear the terminal's Ctrl-C, so the pool passes it on."""
        self._submissions.end(wait=True, interrupts=isinstance(error, KeyboardInterrupt))


class _Submissions(ArrivingItems):
    """A pool's calls, and the thread that sees them made. Both outlast a pool that is dropped.

    An inline pool has no thread: whoever submits a call makes it, and holds the lock meanwhile.
    """

    def __init__(self, options: MapOptions, *, hides_setup: bool) -> None:
        super().__init__()
        self._waiting: dict[int, tuple[Future[Any], int]] = {}
        """By index, each future that can still be cancelled, with its `chunksize`."""
        self._running: dict[int, Future[Any]] = {}
        self._count, self._pid = 0, os.getpid()
        self._lock, self._closed = threading.RLock(), threading.Event()
        self._is_interrupted = False
        self._starts_at_once = is_local(options) and not options.get("rate")
        self._broken_by: BaseException | None = None
        # A call in a chunk cannot be cancelled and waits for earlier calls, so chunks are used only on
        # request.
        self._obeys_chunksize = is_local(options) and "batch" not in options
        self._folder = (folder := options.get("dir")) and os.path.realpath(folder)
        for earlier in list(_open_pools):  # A pool that was dropped a moment ago may still hold the folder.
            if earlier.has_ended and self._folder and earlier._folder == self._folder:
                earlier.end(wait=True)
        with ExitStack() as stack:
            self._call = MapCall(None, options, stack, hides_setup=hides_setup)
            self._call.start(self, keep_going=True)
            self._stack = stack.pop_all()
        _open_pools.add(self)
        serve = partial(copy_context().run, self._serve)
        self._thread = threading.Thread(target=serve, name="arraynode-pool", daemon=True)
        if not self._call.is_inline:
            self._thread.start()

    def submitter(self, function: Callable[..., Any], chunksize: int = 1) -> "Callable[..., Future[Any]]":
        """Return a `submit` for calls of the function as it is now."""
        try:
            packed: Packed = function if self._call.is_inline else self._call.packer.dump_function(function)
        except Exception as error:
            packed = Unsendable(error)
        return partial(self._submit, packed, chunksize)

    def end(self, *, wait: bool, cancels: bool = False, interrupts: bool = False) -> None:
        if os.getpid() != self._pid:  # A child that the user forks must not end its parent's pool.
            return
        with self._lock:
            was_open, self.has_ended = not self.has_ended, True
            if self._call.is_inline:
                if was_open:
                    self._serve()
                return
        try:
            # As in the standard library's pools, a call that found the workers idle counts as begun.
            spared = int(self._starts_at_once and not (interrupts or self._running))
            for future, _ in list(self._waiting.values())[spared:] if cancels or interrupts else ():
                future.cancel()
            self._is_interrupted |= interrupts
            self.on_news()
            if wait and self._thread is not threading.current_thread():
                self._closed.wait()  # Before Python 3.13, a `join` that Ctrl-C ends marks the thread as gone.
                self._thread.join()
        except KeyboardInterrupt:
            self.end(wait=not interrupts, interrupts=True)
            raise

    def pack(self, indexes: range) -> list[Packed]:
        """Pack calls and mark them as running. A cancelled call is packed alone, and fails unseen."""
        if self._obeys_chunksize:
            _, chunksize = self._waiting.get(indexes.start, (None, 1))
            indexes = indexes[:chunksize]
        items = super().pack(indexes)
        for count, index in enumerate(indexes[: len(items)]):
            if not self._stop_waiting(index):
                return items[:count] or [Unsendable(CancelledError())]
        return items

    def _submit(
        self, packed: Packed, chunksize: int, function: Any, /, *args: Any, **kwargs: Any
    ) -> "Future[Any]":
        if os.getpid() != self._pid:
            raise RuntimeError("a pool takes calls only from the process that made it")
        encoder, future = self._call.encoder, Future[Any]()
        item = Submitted(packed, encoder.pack((args, tuple(kwargs.items()))))
        described = encoder.describe([(function, args, kwargs)])
        with self._lock:
            if self._broken_by:
                raise _broken(self._broken_by)
            if self.has_ended or self._count == MAX_ITEMS:
                when = "shutdown" if self.has_ended else f"a pool's {MAX_ITEMS:,} calls"
                raise RuntimeError(f"cannot schedule new futures after {when}")
            index, self._count = self._count, self._count + 1
            self._waiting[index] = future, chunksize
            future.add_done_callback(lambda _: self._stop_waiting(index))
            self.put(next((part for part in item if type(part) is Unsendable), item), described)
            try:
                while self._call.is_inline and not future.done():
                    self._advance()
            except BaseException as cause:
                self._close(cause)
                raise
        return future

    def _stop_waiting(self, index: int) -> bool:
        """Mark a future as running, or tell those who wait that it is cancelled. Returns whether it runs.

        Only the first thread to come here finds the future, so the future changes state only once.
        """
        future, _ = self._waiting.pop(index, (None, 1))
        if future and future.set_running_or_notify_cancel():
            self._running[index] = future
        return index in self._running

    def _serve(self) -> None:
        try:
            while not self._call.status.done:
                if self._is_interrupted:
                    raise RuntimeError("its workers were terminated")
                if self.has_ended and self._packed and not (self._waiting or self._running):
                    break  # Only cancelled calls are left.
                self._advance()
        except BaseException as cause:
            self._close(cause)
        else:
            self._close(None)

    def _advance(self) -> None:
        self._call.advance()
        self._settle_ended_calls()
        if self._call.status.done and (self._waiting or self._running or not self.has_ended):
            raise self._call.why_it_ended()

    def _settle_ended_calls(self) -> None:
        calls = self._call.calls
        for index in list(calls.ended):
            value, has_failed = calls.ended.pop(index), index in calls.failed
            calls.failed.discard(index)
            self.forget(index)
            if self._stop_waiting(index):
                future = self._running.pop(index)
                (future.set_exception if has_failed else future.set_result)(value)

    def _close(self, cause: BaseException | None) -> None:
        """Let the workers go. The calls that have no result by then fail because of `cause`."""
        with self._lock:
            self._broken_by, self.has_ended = cause, True
        try:
            self._stack.close()
            self._settle_ended_calls()
        finally:
            for index in filter(self._stop_waiting, [*self._running, *list(self._waiting)]):
                self._running.pop(index).set_exception(_broken(cause or RuntimeError("it has ended")))
            self._packed.clear()
            self._new.clear()
            _open_pools.discard(self)
            self._closed.set()


def _broken(cause: BaseException) -> BrokenProcessPool:
    error = BrokenProcessPool(f"the pool cannot make calls: {describe(cause)}")
    error.__cause__ = cause
    return error


def _finish_open_pools() -> None:
    """Make a program wait for its pools' calls, as the standard library does, unless Ctrl-C ended it."""
    is_interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    for submissions in list(_open_pools):
        submissions.end(wait=True, interrupts=is_interrupted)


# The clients of stores need thread pools, which refuse work by the time of `atexit`. The standard library
# closes its pools with this same hook, which runs the latest registration first.
threading._register_atexit(_finish_open_pools)  # type: ignore[attr-defined]
