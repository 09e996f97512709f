"""`arraynode.Pool`: a `concurrent.futures.Executor` whose workers last from one call to the next."""

import atexit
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
from arraynode.functions.items import ArrivingItems, Described, Unsendable
from arraynode.functions.options import MapOptions, check_options
from arraynode.functions.worker.settings import Packed, Submitted

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_open_pools: "set[_Submissions]" = set()


class Pool(Executor):
    """Runs calls on `max_workers` workers, which last until `shutdown` or the end of a `with` block.

    It takes the options of `arraynode.map`, but for `errors`. The result of `setup` is the first argument of
    each call. `initializer(*initargs)` runs once in each worker, as in a `ProcessPoolExecutor`.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        *,
        initializer: Callable[..., object] | None = None,
        initargs: tuple[Any, ...] = (),
        **options: Unpack[MapOptions],
    ) -> None:
        if max_workers is not None and max_workers <= 0:
            raise ValueError("max_workers must be greater than 0")
        if max_workers and options.setdefault("parallelism", max_workers) != max_workers:
            raise ValueError("give max_workers or parallelism, not both")
        if initializer is not None and (options.get("setup") or not callable(initializer)):
            raise TypeError("initializer must be a callable, and cannot be given with setup")
        check_options(id, "return", options)
        options.setdefault("progress", False)
        if initializer:
            options["setup"] = partial(initializer, *initargs)
        self._submissions = _Submissions(options, has_initializer=initializer is not None)
        weakref.finalize(self, self._submissions.end, wait=False).atexit = False

    def submit(
        self, fn: Callable[_Arguments, _Result], /, *args: _Arguments.args, **kwargs: _Arguments.kwargs
    ) -> "Future[_Result]":
        """The function and its arguments are taken as they are now."""
        return self._submissions.submitter(fn)(fn, *args, **kwargs)

    def map(
        self, fn: Callable[..., _Result], *iterables: Iterable[Any], **keywords: Any
    ) -> Iterator[_Result]:
        """As for any `Executor`. Calls are grouped by their speed, so `chunksize` has no effect."""
        if keywords.get("chunksize", 1) < 1:
            raise ValueError("chunksize must be >= 1.")
        if keywords.get("buffersize") is not None:
            return super().map(fn, *iterables, **keywords)
        # The function is pickled once for all of its calls.
        once = Executor()
        once.submit = self._submissions.submitter(fn)  # type: ignore[method-assign]
        return once.map(fn, *iterables, **keywords)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more calls. With `wait`, return once the workers have made them and exited."""
        self._submissions.end(wait=wait, cancels=cancel_futures)

    def terminate_workers(self) -> None:
        """Cancel the calls that wait, interrupt those that run, and return once the workers are gone."""
        self._submissions.end(wait=True, cancels=True, interrupts=True)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Workers do not hear the terminal's Ctrl-C, so it is passed on."""
        if kind is not None and issubclass(kind, KeyboardInterrupt):
            self.terminate_workers()
        self.shutdown()


class _Submissions(ArrivingItems):
    """A pool's calls, and the thread that sees them made. It outlasts a pool that is dropped."""

    def __init__(self, options: MapOptions, *, has_initializer: bool) -> None:
        super().__init__()
        self._futures: dict[int, Future[Any]] = {}
        self._count, self._lock, self._pid = 0, threading.RLock(), os.getpid()
        self._has_initializer, self._is_interrupted = has_initializer, False
        self._broken: BaseException | None = None
        self._thread: threading.Thread | None = None
        with ExitStack() as stack:
            self._call = MapCall(None, options, stack, hides_setup=has_initializer)
            self._call.start(self, keep_going=True)
            self._stack = stack.pop_all()
        if not self._call.is_inline:
            self._thread = threading.Thread(
                target=copy_context().run, args=(self._serve,), name="arraynode-pool"
            )
            self._thread.daemon = True
            self._thread.start()
        _open_pools.add(self)

    def submitter(self, function: Callable[..., Any]) -> "Callable[..., Future[Any]]":
        packed: Any = function
        try:
            packed = function if self._call.is_inline else self._call.packer.dump_function(function)
        except Exception as error:
            packed = Unsendable(error)
        return partial(self._submit, packed)

    def end(self, *, wait: bool, cancels: bool = False, interrupts: bool = False) -> None:
        if os.getpid() != self._pid:  # A child that the user forks must not end its parent's pool.
            return
        with self._lock:
            self.has_ended, self._is_interrupted = True, self._is_interrupted or interrupts
        for future in list(self._futures.values()) if cancels else ():
            future.cancel()
        self.on_news()
        if self._thread is None:
            self._serve()
        elif wait and self._thread is not threading.current_thread():
            try:
                self._thread.join()
            except KeyboardInterrupt:
                self.end(wait=not interrupts, cancels=True, interrupts=True)
                raise

    def pack(self, indexes: range) -> list[Packed]:
        items = super().pack(indexes)
        for position, future in enumerate(map(self._futures.__getitem__, indexes[: len(items)])):
            if not (future.running() or self._begin(indexes[position], future)):
                return items[:position] or [Unsendable(CancelledError())]
        return items

    def _begin(self, index: int, future: "Future[Any]") -> bool:
        """Those who wait for a cancelled future are told once."""
        if self._packed[index] is None or not future.set_running_or_notify_cancel():
            self._packed[index] = None
        return future.running()

    def _submit(self, packed: Packed, function: Any, /, *args: Any, **kwargs: Any) -> "Future[Any]":
        encoder, future = self._call.encoder, Future[Any]()
        arguments = encoder.pack((args, tuple(kwargs.items())))
        item = next(
            (each for each in (packed, arguments) if type(each) is Unsendable), Submitted(packed, arguments)
        )
        described = encoder.describe([(function, args, kwargs)]) if encoder.digest else Described([], [])
        with self._lock:
            if self._broken:
                raise BrokenProcessPool(f"the pool is broken: {self._broken}") from self._broken
            if self.has_ended or self._count == MAX_ITEMS:
                why = "after shutdown" if self.has_ended else f"after a pool's {MAX_ITEMS:,} calls"
                raise RuntimeError(f"cannot schedule new futures {why}")
            self._futures[self._count], self._count = future, self._count + 1
            self.put(item, described)
            if self._thread is None:
                self._serve(until=future.done)
        return future

    def _serve(self, until: Callable[[], bool] | None = None) -> None:
        call, ended = self._call, self._call.calls.ended
        try:
            while not (call.status.done or self._is_interrupted or (until and until())):
                call.advance()
                for index in list(ended):
                    self._settle(index, ended.pop(index), is_failed=index in call.calls.failed)
            if until and until():
                return
            error = (
                BrokenProcessPool("the pool's workers were terminated")
                if self._is_interrupted
                else call.why_it_ended()
            )
        except BaseException as cause:
            error = cause
            if self._has_initializer:
                (error := BrokenProcessPool(f"a worker could not be set up: {cause!r}")).__cause__ = cause
        with self._lock:
            self._broken, self._is_interrupted = None if self.has_ended else error, True
            self.take_new()
        try:
            self._stack.close()
        finally:
            for index in list(self._futures):
                is_kept = index in ended and index not in call.calls.failed
                self._settle(index, ended.pop(index) if is_kept else error, is_failed=not is_kept)
            _open_pools.discard(self)

    def _settle(self, index: int, value: Any, *, is_failed: bool) -> None:
        future = self._futures.pop(index)
        is_wanted = future.running() or self._begin(index, future)
        self.forget(index)
        self._call.calls.failed.discard(index)
        if is_wanted:
            (future.set_exception if is_failed else future.set_result)(value)


@atexit.register
def _finish_open_pools() -> None:
    """As with the standard library's pools, a program ends only when its calls have, unless by Ctrl-C."""
    is_interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    for submissions in list(_open_pools):
        submissions.end(wait=True, cancels=is_interrupted, interrupts=is_interrupted)
