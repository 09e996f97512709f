"""The one loop: read, reconcile, save, wait. For any number of maps, in any store, on any executor."""

import errno
import logging
import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from attrs import Factory, define, evolve

from arraynode.executors import Executor, traits_of
from arraynode.hosting.pace import MAX_AHEAD, Pace, count_ended
from arraynode.hosting.store import Conflict, SavedMap, Store
from arraynode.hosting.workqueue import WorkQueue
from arraynode.node import ArrayNode, Round
from arraynode.sinks import Sink

log = logging.getLogger(__name__)

DISK_TROUBLE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO)
_POLL_SECONDS = 0.05
"""The time between rounds on an executor that wakes nobody."""
_CLOSE_SECONDS = 10.0


@define
class _ActiveMap:
    node: ArrayNode
    pace: Pace = Factory(Pace)


class Loop:
    """Runs on threads of its own from `start` to `close`. With one worker, one thread calls the executor."""

    def __init__(
        self, executor: Executor, store: Store, *, sink: Sink | None = None, workers: int = 1
    ) -> None:
        self.store = store
        self.traits = traits_of(executor)
        self.poll_seconds = math.inf if self.traits.subscribe else _POLL_SECONDS
        """The longest wait between rounds. Lower it for a store that others change without a `wake`."""
        self._executor, self._sink = executor, sink
        self._queue: WorkQueue[str] = WorkQueue()
        self._active: dict[str, _ActiveMap] = {}
        self._errors: dict[str, Exception] = {}
        self._watchers: defaultdict[str, list[Callable[[], None]]] = defaultdict(list)
        self._watchers_lock = threading.Lock()
        self._is_closed = False
        self._unsubscribe: Callable[[], None] = lambda: None
        self._workers = [
            threading.Thread(target=self._work, name="arraynode-host", daemon=True) for _ in range(workers)
        ]

    def start(self) -> None:
        for uid in self.store.uids():
            self._queue.add(uid)
        if self.traits.subscribe:
            self._unsubscribe = self.traits.subscribe(self._queue.add)
        for worker in self._workers:
            worker.start()

    def close(self, patience_seconds: float = _CLOSE_SECONDS) -> None:
        """Let the rounds that have begun end. A save that comes later still has to win its swap."""
        if self._is_closed:
            return
        self._is_closed = True
        self._queue.close()
        self._unsubscribe()
        deadline = time.monotonic() + patience_seconds
        for worker in self._workers:
            worker.join(max(0, deadline - time.monotonic()))
        for uid in list(self._watchers):
            self._tell(uid)

    def wake(self, uid: str) -> None:
        """Run a round at once, as the store has changed."""
        self._errors.pop(uid, None)
        self._queue.add(uid, urgent=True)

    def check(self, uid: str) -> None:
        """Raise what keeps the map from going on, if waiting is not likely to mend it."""
        if error := self._errors.get(uid):
            raise error
        if self._is_closed:
            raise RuntimeError(f"the host is closed, and the map {uid} is not done")

    @contextmanager
    def watching(self, uid: str, callback: Callable[[], None]) -> Iterator[None]:
        """`callback` is called from the loop's threads when a read or a `check` may answer differently."""
        with self._watchers_lock:
            self._watchers[uid].append(callback)
        try:
            yield
        finally:
            with self._watchers_lock:
                self._watchers[uid].remove(callback)
                if not self._watchers[uid]:
                    del self._watchers[uid]

    def _work(self) -> None:
        while (uid := self._queue.take()) is not None:
            try:
                wait_seconds = self._turn(uid)
            except Conflict:
                self._queue.done(uid, 0)
            except Exception as error:
                self._failed(uid, error)
            else:
                self._errors.pop(uid, None)
                active = self._active.get(uid)
                self._queue.done(uid, wait_seconds, pause_seconds=active.pace.pause_seconds if active else 0)

    def _turn(self, uid: str) -> float | None:
        """Returns the seconds until the map's next turn, if nothing wakes it. None: nothing is left to do."""
        saved = self.store.read(uid)
        if saved is None or (saved.status.done and uid not in self._active):
            self._active.pop(uid, None)
            self._tell(uid)
            return None
        try:
            result = self._round(saved)
        except Exception as error:
            self._errors[uid] = error
            raise
        if result.status.revision != saved.status.revision:
            self.store.write(evolve(saved, status=result.status), replacing=saved)
            self._tell(uid)
        if result.requeue_after is None:
            del self._active[uid]
            self._tell(uid)
            return None
        return min(result.requeue_after, self.poll_seconds)

    def _round(self, saved: SavedMap) -> Round:
        spec, status = saved.spec, saved.status
        if (active := self._active.get(spec.uid)) is None:
            node = ArrayNode(
                spec,
                executor=self._executor,
                sink=self._sink,
                clock=self.traits.clock,
                on_change=self._queue.add,
            )
            active = self._active[spec.uid] = _ActiveMap(node)
        active.node.spec = spec
        if saved.abort_reason is not None:
            return active.node.abort(status, saved.abort_reason)
        if not self.traits.queues:
            return active.node.reconcile(status)
        pace, live = active.pace, status.live
        pace.processes, pace.batch = spec.parallelism, spec.batch
        result = active.node.reconcile(status, max(pace.window - live, 0), ahead=MAX_AHEAD)
        pace.note(time.monotonic(), launched=live, ended=count_ended(result.status) - count_ended(status))
        return result

    def _failed(self, uid: str, error: Exception) -> None:
        """A store that is away comes back. One that is damaged or full needs a person."""
        if isinstance(error, ValueError) or (isinstance(error, OSError) and error.errno in DISK_TROUBLE):
            self._errors[uid] = error
        seconds = self._queue.failed(uid)
        if not (uid in self._errors and uid in self._watchers):
            log.warning("the map %s is tried again in %g s: %s", uid, seconds, error)
        self._tell(uid)

    def _tell(self, uid: str) -> None:
        with self._watchers_lock:
            for callback in self._watchers.get(uid, ()):
                callback()
