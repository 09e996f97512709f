"""Makes a function's calls in the caller's own thread, on its own objects, as a debugger needs."""

import asyncio
import bdb
import inspect
import json
import pickle
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import cloudpickle

from arraynode.functions.calls import Calls
from arraynode.functions.worker.call_queue import CallQueue
from arraynode.functions.worker.failures import trace_of
from arraynode.functions.worker.generators import state_of
from arraynode.functions.worker.imports import ImportWatcher
from arraynode.functions.worker.settings import Packed, Settings
from arraynode.functions.worker.watcher import SourceWatcher
from copilot.formats.calls import Kind, Message
from copilot.formats.shown import show


class InlineCalls:
    """The venue for inline calls. With no `function`, each item is a `Submitted` that holds a function.

    The caller has loaded more packages than the function uses, so `reached` names those that count.
    """

    waiting = ""

    def __init__(
        self,
        function: Callable[..., Any] | None,
        setup: Callable[[], Any] | None,
        settings: Settings,
        pack: Callable[[range, int], list[Packed]],
        calls: Calls,
        generators_of: Callable[[object], list[Any]],
        reached: set[str],
    ) -> None:
        self._watcher = SourceWatcher(settings.watching, is_inline=True) if settings.watching else None
        self._imports, self._reached = ImportWatcher(), reached
        self._generators_of = generators_of
        self._traced: tuple[object, list[Any]] = None, []
        self._function, self._setup, self._settings = function, setup, settings
        self._pack, self._calls, self._made = pack, calls, list[Any]()
        self._runner, self._news = asyncio.Runner(), threading.Event()
        self.queue, self.wake = CallQueue(), self._news.set

    def running(self) -> list[int]:
        return []

    def interrupt(self, index: int) -> None:
        """Do nothing, since no call can be under way while the caller's thread is here."""

    def turn(self, seconds: float) -> list[Message]:
        if not self.queue:
            self._news.wait(seconds)
            self._news.clear()
            return []
        run, attempt = self.queue.first
        self.queue.drop(1)
        if not (items := self._pack(run[:1], attempt)):
            return []
        if not (watcher := self._watcher):
            return [self._call(items, run.start, attempt)]
        watcher.on_load, messages = self._imports.note, list[Message]()
        answer = self._call(items, run.start, attempt)
        watcher.note_packages(self._reached.copy())
        watcher.report(run.start, messages.append)
        if files := self._imports.take():
            messages.append(Message(Kind.IMPORTED, body=json.dumps(files).encode()))
        return [*messages, answer]

    def _call(self, items: list[Packed], index: int, attempt: int) -> Message:
        if setup := self._setup:
            self._setup, self._made = None, [self._watched(setup)][: self._settings.passes_setup]
        function: Any = self._function
        arguments, keywords = items[0] if self._settings.spreads else items, ()
        if function is None:
            function, (arguments, keywords) = items[0]
        states = self._states_of_generators(function)
        if self._watcher:
            self._watcher.begin_call((arguments, keywords))
        started_at = time.time()
        try:
            kind, value = (
                Kind.RETURNED,
                self._watched(partial(function, *self._made, *arguments, **dict(keywords))),
            )
        except bdb.BdbQuit:
            raise
        except Exception as error:
            kind, value = Kind.RAISED, error
        self._calls.live[index], message = (
            value,
            Message(kind, index, attempt, started_at, time.time() - started_at),
        )
        if kind == Kind.RAISED:
            return message._replace(shown=trace_of(value))
        if states != self._states_of_generators(function):
            # The call's random numbers follow from earlier calls, so a resumed map must repeat them all.
            message = message._replace(kind=Kind.BORROWED)
        return message._replace(body=_stored(value), shown=show(value)) if self._settings.is_kept else message

    def close(self) -> list[Message]:
        self._runner.close()
        self._made.clear()
        return []

    def _states_of_generators(self, function: object) -> list[bytes]:
        if self._settings.is_kept and self._traced[0] is not function:
            self._traced = function, self._generators_of(function)
        return list(map(state_of, self._traced[1]))

    def _watched(self, call: Callable[[], Any]) -> Any:
        """Make a call under the source watcher. What the caller reads between calls is not a source."""
        if self._watcher:
            self._watcher.start()
        try:
            return self._runner.run(value) if inspect.iscoroutine(value := call()) else value
        finally:
            if self._watcher:
                self._watcher.stop()


def _stored(value: object) -> bytes:
    """Pickle a result. The script's classes go by name where they can, as in a worker's results."""
    try:
        return pickle.dumps(value)
    except (pickle.PicklingError, AttributeError):
        return cloudpickle.dumps(value)  # type: ignore[no-any-return]
