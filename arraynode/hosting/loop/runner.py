"""A run folder's runner: the one loop, with the folder's own executor, for one generation of its map."""

import atexit
import logging
import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from typing import TypeVar

from arraynode.background import in_background
from arraynode.core.spec import ArraySpec, Rows
from arraynode.core.status import Status
from arraynode.executors import Traits
from arraynode.hosting.chains.sources import Sources
from arraynode.hosting.loop.driver import Driver
from arraynode.hosting.loop.hooks import Hooks
from arraynode.hosting.loop.loop import Loop
from arraynode.hosting.places.folder import RunFolder
from arraynode.hosting.stores.lock import Busy
from arraynode.hosting.stores.store import LOOK_SECONDS, Conflict, SavedMap
from arraynode.node import Round
from arraynode.storage.results.publish import Publisher
from arraynode.storage.surroundings import Surroundings
from copilot.limits.backoff import Backoff
from copilot.storage import DiskError, StorageUnavailable

log = logging.getLogger(__name__)

_T = TypeVar("_T")
_STOP_SECONDS = 30.0


def drive(
    folder: RunFolder, sleep: Callable[[float], None], rows: Rows | None = None
) -> Generator[Status, None, None]:
    """Drive the map until it is done and published, and yield its saved status several times a second.

    The caller holds the folder's lock. `sleep(0)` is called often, and may raise to stop the run. Such a
    stop, or closing the generator, ends local tasks, leaves other jobs running and records no failure, so the
    map can be resumed. A stream with no `rows` is cut short.
    """
    settings = folder.settings
    with Publisher(settings.publication, folder.spec, folder.status, settings.surroundings()) as publisher:
        when_storage_answers(publisher.withdraw_forced, log.warning, sleep)
        with closing(_statuses(folder, rows)) as statuses:
            for status in statuses:
                publisher.show(status)
                yield status
                sleep(0)
        publisher.finish(sleep)


def _statuses(folder: RunFolder, rows: Rows | None) -> Generator[Status, None, None]:
    generation = _OneGeneration(folder.status, folder.settings.surroundings())
    if generation.status.done:
        yield generation.status
        return
    with (
        folder.open_sink() as sink,
        folder.settings.open(folder.spec, folder.work_dir) as executor,
        # A loop is freed only by the garbage collector, and must not keep the store open until then.
        closing(Loop(executor, weakref.proxy(folder.store), sink=sink, hooks=generation)) as loop,
    ):
        folder.is_driven_here = True
        loop.poll_seconds = LOOK_SECONDS  # Another process's write wakes nobody.
        loop.give_source(generation.status.uid, rows)
        loop.start()
        is_over = False
        while not is_over:
            generation.news.wait(LOOK_SECONDS)
            generation.news.clear()
            is_over = generation.is_over
            if generation.error:
                raise generation.error
            yield generation.status


class _OneGeneration(Hooks):
    """Ends the rounds with the generation, or at the first error: a runner stops where a host would wait."""

    def __init__(self, status: Status, surroundings: Surroundings) -> None:
        self.status, self._surroundings = status, surroundings
        self.error: Exception | None = None
        self.is_over = False
        self.news = threading.Event()

    def surroundings_of(self, traits: Traits) -> Surroundings:
        return self._surroundings

    def around_turn(self, uid: str, turn: Callable[[], float | None]) -> float | None:
        seconds = None
        try:
            seconds = None if self.is_over else turn()
        except Conflict:
            raise
        except Exception as error:
            self.error = error
        self.is_over = seconds is None
        self.news.set()
        return seconds

    def around_round(self, saved: SavedMap, make_round: Callable[[int | None], Round]) -> Round:
        if saved.status.generation != self.status.generation:
            return Round(self.status, requeue_after=None)
        result = make_round(None)
        self.status = result.status
        # A node would wait for its sink. A folder's sink is a file, so its disk is full or failing.
        if result.sink_error is not None:
            if isinstance(cause := result.sink_error.__cause__, DiskError):
                raise cause
            raise OSError(f"events cannot be recorded: {cause}") from cause
        return result


def when_storage_answers(
    call: Callable[[], _T], say: Callable[[str], None], sleep: Callable[[float], None] = time.sleep
) -> _T:
    """Return the result of `call`, which is repeated for as long as storage is out of reach."""
    backoff = Backoff(first=0.5)
    while True:
        try:
            return call()
        except StorageUnavailable as error:
            if not backoff.failures:
                say(f"waiting: {error}")
        sleep(backoff.next())


class _RunnerStopped(Exception):
    """Unwinds a run in the background that was told to stop."""


class Runner(Driver):
    """Drives a folder in the background once someone waits for it, unless another process does."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._lock, self._stopping = folder, threading.Lock(), threading.Event()
        self._work: Future[None] | None = None
        weakref.finalize(self, self._stopping.set)

    def check_change(self, before: SavedMap, after: SavedMap) -> None:
        after.settings.check(after.spec)
        if after.settings.launch(after.spec) != before.settings.launch(before.spec):
            after.settings.settled(after.spec, None)

    def reach(self, saved: SavedMap) -> tuple[ArraySpec, Surroundings]:
        return Sources(self._folder.store).with_references(saved), saved.settings.surroundings()

    @contextmanager
    def watching(self, uid: str, callback: Callable[[], object]) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            if work := self._work:
                _stop(work, self._stopping)
            raise

    def is_over(self, saved: SavedMap) -> bool:
        """Drive the folder if nobody does. Return True once all is published and the folder is free."""
        with self._lock:
            if self._work and self._work.done():
                work, self._work = self._work, None
                work.result()
            if not (self._work or self._folder.has_runner() or self._folder.status.done):
                self._folder.check_commands()
                self._stopping.clear()
                self._work = in_background(partial(_drive_alone, self._folder, self._stopping))
                atexit.register(stop := partial(_stop, self._work, self._stopping))
                self._work.add_done_callback(lambda _: atexit.unregister(stop))
            return saved.status.done and self._work is None


def _drive_alone(folder: RunFolder, stopping: threading.Event) -> None:
    def sleep(seconds: float) -> None:
        if stopping.wait(seconds):
            raise _RunnerStopped

    with suppress(Busy, _RunnerStopped), ExitStack() as held:
        when_storage_answers(lambda: held.enter_context(folder.taken()), log.warning, sleep)
        for _ in drive(folder, sleep):
            pass


def _stop(work: Future[None], stopping: threading.Event) -> None:
    """Stop the background run, and return once local tasks are gone. The map can be resumed."""
    stopping.set()
    wait([work], _STOP_SECONDS)
