"""A run folder's runner: the one loop, with the folder's own executor, for one generation of its map."""

import atexit
import logging
import threading
import time
import weakref
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing, suppress
from typing import TypeVar

from arraynode.core.spec import Rows
from arraynode.core.status import Status
from arraynode.hosting.loop.loop import Hooks, Loop
from arraynode.hosting.places.folder import RunFolder
from arraynode.hosting.run import LOOK_SECONDS
from arraynode.hosting.stores.lock import Busy
from arraynode.hosting.stores.store import Conflict, SavedMap
from arraynode.node import Round
from copilot.limits.backoff import Backoff
from copilot.storage import DiskError, StorageUnavailable

log = logging.getLogger(__name__)

_T = TypeVar("_T")
_STOP_SECONDS = 30.0


def drive(folder: RunFolder, rows: Rows | None = None) -> Generator[Status, None, None]:
    """Drive the map until it is done, and yield its saved status several times a second.

    The caller holds the folder's lock. Closing the generator ends local tasks, leaves others running and
    records nothing against either, so the map can be resumed. A stream with no `rows` is cut short.
    """
    generation = _OneGeneration(folder.status)
    if generation.status.done:
        return
    with (
        folder.open_sink() as sink,
        folder.kind.open(folder.plan, folder.work_dir) as executor,
        # A loop is freed only by the garbage collector, and must not keep the store open until then.
        closing(Loop(executor, weakref.proxy(folder.store), sink=sink, hooks=generation)) as loop,
    ):
        folder.is_driven_here = True
        loop.poll_seconds = min(loop.poll_seconds, LOOK_SECONDS)  # Another process's write wakes nobody.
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

    def __init__(self, status: Status) -> None:
        self.status = status
        self.error: Exception | None = None
        self.is_over = False
        self.news = threading.Event()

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
        # A node waits for its sink to come back. A folder's is a file on a disk that is full or failing.
        if result.sink_error is not None:
            if isinstance(cause := result.sink_error.__cause__, DiskError):
                raise cause
            raise OSError(f"events cannot be recorded: {cause}") from cause
        return result


def when_storage_answers(
    call: Callable[[], _T], say: Callable[[str], None], sleep: Callable[[float], None] = time.sleep
) -> _T:
    """Storage that is out of reach is waited for, and never ends a run."""
    backoff = Backoff(first=0.5)
    while True:
        try:
            return call()
        except StorageUnavailable as error:
            if not backoff.failures:
                say(f"waiting: {error}")
        sleep(backoff.next())


class _Stopped(Exception):
    """Unwinds a background runner that was told to stop."""


class BackgroundRunner:
    """Takes the folder, unless another runner comes first, and drives it on a thread of its own."""

    def __init__(self, folder: RunFolder) -> None:
        self.error: Exception | None = None
        self.stopping = threading.Event()
        self.thread = threading.Thread(target=self._work, args=[folder], name="arraynode-runner", daemon=True)
        atexit.register(self.stop)
        self.thread.start()

    def stop(self) -> None:
        """Return once local tasks are gone. The map can be resumed."""
        self.stopping.set()
        self.thread.join(_STOP_SECONDS)

    def _work(self, folder: RunFolder) -> None:
        try:
            with suppress(Busy, _Stopped), ExitStack() as held:
                when_storage_answers(lambda: held.enter_context(folder.taken()), log.warning, self._sleep)
                with folder.publisher() as publisher, closing(drive(folder)) as statuses:
                    for status in statuses:
                        publisher.show(status)
                        self._sleep(0)
                    publisher.finish()
        except Exception as error:
            self.error = error
        finally:
            atexit.unregister(self.stop)

    def _sleep(self, seconds: float) -> None:
        if self.stopping.wait(seconds):
            raise _Stopped
