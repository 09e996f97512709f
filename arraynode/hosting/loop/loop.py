"""The one loop: read, reconcile, save, wait. For any number of maps, in any store, on any executor."""

import logging
import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from weakref import WeakValueDictionary

from attrs import Factory, define, evolve

from arraynode.background import Again, Background, Chore, in_background
from arraynode.core.draft import Draft
from arraynode.core.intake import Intake
from arraynode.core.phases import MapPhase
from arraynode.core.spec import ArraySpec, Rows
from arraynode.core.status import Status
from arraynode.executors import Executor, Traits, traits_of
from arraynode.executors.traits import surroundings_of
from arraynode.hosting.chains.reducing import Reduction, Unresolved
from arraynode.hosting.chains.sources import Sources
from arraynode.hosting.loop.driver import Driver
from arraynode.hosting.loop.pace import MAX_AHEAD, Pace
from arraynode.hosting.loop.simulated_time import SimulatedTime
from arraynode.hosting.stores.store import LOOK_SECONDS, Conflict, NotYet, SavedMap, Store, read_existing
from arraynode.node import BUSY_SECONDS, ArrayNode, Round
from arraynode.sinks import Sink
from arraynode.storage.prefix.final_status import write_final_status
from arraynode.storage.results.following import count_ended
from arraynode.storage.surroundings import Surroundings
from copilot.limits.backoff import backoff_seconds
from copilot.storage import StorageUnavailable, is_full_or_failing

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
"""The time between rounds on an executor that wakes nobody."""
_CLOSE_SECONDS = 10.0
_MAX_BACKOFF_SECONDS = 64.0


class Hooks:
    """Where a host can add to what its loop does. As they stand, they add nothing."""

    gather_seconds = 0.0
    """How long wake-ups pile up before a turn, so that jobs that end together share a write."""
    first_backoff_seconds = 0.125
    serves_requests = True
    """Whether a map may be asked to be brought up to date, for which its sources must be recorded."""

    def around_turn(self, uid: str, turn: Callable[[], float | None]) -> float | None:
        """`turn` reads the map and makes its round. It returns the seconds to the next turn, if any."""
        return turn()

    def around_round(self, saved: SavedMap, make_round: Callable[[int | None], Round]) -> Round:
        """`make_round` admits at most that many more jobs, and saves the status."""
        return make_round(None)

    def executor_for(self, spec: ArraySpec, default: Executor) -> Executor:
        """Any other than the loop's own must call `wake_soon` when it has news."""
        return default

    def surroundings_of(self, traits: Traits) -> Surroundings:
        return surroundings_of(traits, serves_requests=self.serves_requests)

    def log_failure(self, uid: str, error: Exception, seconds: float) -> None:
        log.warning("the map %s is tried again in %g s: %s", uid, seconds, error)


@define
class _ActiveMap:
    node: ArrayNode
    executor_name: str
    renewal: str
    """A node serves one table."""
    pace: Pace = Factory(Pace)
    reduction: Reduction | None = None
    generation: int = 0
    stored_spec: ArraySpec | None = None
    """What the node's spec was made from, once that is whole."""
    ending: tuple[Round, Future[None]] | None = None
    """The round that makes the map done, which is saved only after this write of its final status."""


class Loop(Driver):
    """Runs on threads of its own from `start` to `close`. With one worker, one thread calls the executor."""

    def __init__(
        self,
        executor: Executor,
        store: Store,
        *,
        sink: Sink | None = None,
        workers: int = 1,
        hooks: Hooks | None = None,
        intake: Callable[[], Intake] | None = None,
    ) -> None:
        self.store = store
        self.sources = Sources(store)
        self.traits = traits_of(executor)
        self.poll_seconds = math.inf if self.traits.subscribe else _POLL_SECONDS
        """The longest wait between rounds. Lower it for a store that others change without a `wake`."""
        self._executor, self._sink, self._hooks = executor, sink, hooks or Hooks()
        self._intake = intake
        self._time = SimulatedTime(self.traits.clock, self.traits.advance) if self.traits.advance else None
        self._background = Background("host", workers)
        self._turns: WeakValueDictionary[str, Chore] = WeakValueDictionary()
        """A map's chore lasts for as long as a turn is due or under way."""
        self._failures: dict[str, int] = {}
        self._active: dict[str, _ActiveMap] = {}
        self._errors: dict[str, Exception] = {}
        self._watchers: defaultdict[str, list[Callable[[], object]]] = defaultdict(list)
        self._turns_lock, self._watchers_lock = threading.Lock(), threading.Lock()
        self._is_closed = False
        self._unsubscribe: Callable[[], None] = lambda: None

    def start(self) -> None:
        for uid in self.store.uids():
            self._turns_of(uid).wake()
        if self.traits.subscribe:
            self._unsubscribe = self.traits.subscribe(self.wake_soon)
        self._background.start()

    def close(self, timeout_seconds: float = _CLOSE_SECONDS) -> None:
        """Let the rounds that have begun end. A save that comes later still has to win its swap."""
        if self._is_closed:
            return
        self._is_closed = True
        self._unsubscribe()
        self._background.close(timeout_seconds)
        self.sources.pause()
        for uid in list(self._watchers):
            self._tell(uid)

    def wake(self, uid: str) -> None:
        """Run a round at once, as the store has changed."""
        self._errors.pop(uid, None)
        self._turns_of(uid).wake(urgent=True)

    def wake_soon(self, uid: str) -> None:
        """Ask for a round that may wait for more news, or for the end of a back-off."""
        self._note_idle(uid, None)
        self._turns_of(uid).wake(self._hooks.gather_seconds)

    def give_source(self, uid: str, rows: Rows | None) -> None:
        """Hand an open map its stream. With None, one that has been given none fails as cut short."""
        if rows is not None:
            self.sources.give_stream(uid, rows)
        if rows is not None or self.sources.give_up(read_existing(self.store, uid)):
            self.wake(uid)

    def check_change(self, before: SavedMap, after: SavedMap) -> None:
        self.traits.check(after.spec)

    def reach(self, saved: SavedMap) -> tuple[ArraySpec, Surroundings]:
        return self.sources.with_references(saved), self._hooks.surroundings_of(self.traits)

    def is_over(self, saved: SavedMap) -> bool:
        if saved.status.done:
            return True
        is_ending = saved.abort_reason is not None or saved.status.phase.final
        for each in [saved] if is_ending else self.sources.with_upstreams(saved):
            self.check(each.spec.uid)
            if each.status.open:
                self.give_source(each.spec.uid, None)
            if each.abort_reason is None and (missing := self.sources.missing(each)):
                raise ValueError(missing)
        return False

    def check(self, uid: str) -> None:
        """Raise what keeps the map from going on, if waiting is not likely to mend it."""
        if error := self._errors.get(uid) or (self._time and self._time.error):
            raise error
        if self._is_closed:
            raise RuntimeError(f"the host is closed, and the map {uid} is not done")

    @contextmanager
    def watching(self, uid: str, callback: Callable[[], object]) -> Iterator[None]:
        with self._watchers_lock:
            self._watchers[uid].append(callback)
        try:
            yield
        finally:
            with self._watchers_lock:
                self._watchers[uid].remove(callback)
                if not self._watchers[uid]:
                    del self._watchers[uid]

    def _turns_of(self, uid: str) -> Chore:
        with self._turns_lock:
            if (turns := self._turns.get(uid)) is None:
                turns = self._turns[uid] = Chore(self._background, partial(self._take_turn, uid))
            return turns

    def _take_turn(self, uid: str) -> Again:
        self._note_idle(uid, None)
        failures, gather_seconds = self._failures.pop(uid, 0), self._hooks.gather_seconds
        try:
            seconds = self._hooks.around_turn(uid, partial(self._turn, uid))
        except Conflict:
            again = Again(gather_seconds)
        except Exception as error:
            again = self._failed(uid, error, failures + 1)
        else:
            self._errors.pop(uid, None)
            pause_seconds = self._active[uid].pace.pause_seconds if uid in self._active else 0
            again = Again(math.inf if seconds is None else max(seconds, gather_seconds), pause_seconds)
        if self._time and self._time.move(self._active):
            for each in list(self._active):
                self._turns_of(each).wake()
                self._tell(each)
        return again

    def _note_idle(self, uid: str, until: float | None) -> None:
        if self._time:
            self._time.note(uid, until)

    def _turn(self, uid: str) -> float | None:
        try:
            saved = self.store.read(uid)
            if saved and (uid in self._active or not saved.status.done):
                result = self._hooks.around_round(saved, partial(self._round_and_save, saved))
                if result.requeue_after is not None:
                    look_seconds = LOOK_SECONDS if self.sources.is_polled(saved) else math.inf
                    return min(result.requeue_after, self.poll_seconds, look_seconds)
        except NotYet as not_yet:
            return not_yet.seconds
        self._active.pop(uid, None)
        if saved:
            self.sources.let_go(saved)
        self._tell(uid)
        return None

    def _round_and_save(self, saved: SavedMap, slots: int | None) -> Round:
        try:
            result = self._round_with_final_status(saved, slots)
        except Exception as error:
            self._errors[saved.spec.uid] = error
            self._note_idle(saved.spec.uid, math.inf)
            raise
        if result.status.revision != saved.status.revision:
            self.store.write(evolve(saved, status=result.status), replacing=saved)
            self._tell(saved.spec.uid)
            for uid in self.sources.downstream(saved.spec.uid):
                self.wake_soon(uid)
        elif result.requeue_after is not None:
            self._note_idle(saved.spec.uid, result.idle_until)
        return result

    def _round_with_final_status(self, saved: SavedMap, slots: int | None) -> Round:
        """Storage that is out of reach is waited for, except by an abort."""
        spec, status, active = saved.spec, saved.status, self._active.get(saved.spec.uid)
        if not (active and active.ending and active.ending[0].status.revision == status.revision + 1):
            result = self._round(saved, slots)
            if status.done or not (result.status.done and spec.task):
                return result
            active = self._active[spec.uid]
            active.ending = (
                result,
                in_background(partial(write_final_status, spec, result.status, active.executor_name)),
            )
            active.ending[1].add_done_callback(
                lambda write: None if write.exception() else self.wake_soon(spec.uid)
            )
        result, write = active.ending
        if not write.done():
            return Round(status, BUSY_SECONDS)
        active.ending = None
        if isinstance(error := write.exception(), StorageUnavailable) and saved.abort_reason is None:
            return _held_up(status, Unresolved(str(error)), is_reading=True)
        if error:
            log.warning("the map %s leaves no final status under its prefix: %s", spec.uid, error)
        return result

    def _round(self, saved: SavedMap, slots: int | None) -> Round:
        spec, status = saved.spec, saved.status
        if (active := self._active.get(spec.uid)) is None or active.renewal != status.renewal:
            node = ArrayNode(
                spec,
                executor=(executor := self._hooks.executor_for(spec, self._executor)),
                sink=self._sink,
                clock=self.traits.clock,
                on_change=self.wake_soon,
                _intake=self._intake,
                _surroundings=self._hooks.surroundings_of(traits_of(executor)),
            )
            active = self._active[spec.uid] = _ActiveMap(node, traits_of(executor).name, status.renewal)
        try:
            self._give_spec(active, saved)
        except (Unresolved, ValueError) as why:
            is_reading = isinstance(why, Unresolved) and why.is_reading
            if saved.abort_reason is None and (is_reading or not status.phase.final):
                return _held_up(status, why, is_reading)
        if saved.abort_reason is not None:
            return active.node.abort(status, saved.abort_reason)
        if slots is not None or not self.traits.queues:
            return active.node.reconcile(status, slots)
        pace, live = active.pace, status.live
        pace.processes, pace.batch = spec.parallelism, spec.batch_size
        result = active.node.reconcile(status, max(pace.window - live, 0), ahead=MAX_AHEAD)
        pace.note(time.monotonic(), launched=live, ended=count_ended(result.status) - count_ended(status))
        return result

    def _give_spec(self, active: _ActiveMap, saved: SavedMap) -> None:
        """Give the node the spec with its sources, and with the values of its constants."""
        if active.reduction is None or active.generation != saved.status.generation:
            active.reduction = Reduction(partial(self.wake_soon, saved.spec.uid))
            active.generation, active.stored_spec = saved.status.generation, None
        if active.stored_spec is not saved.spec:
            # Even a spec that is not whole serves to end the map.
            active.node.spec = saved.spec
            if missing := self.sources.missing(saved):
                raise Unresolved(missing)
            active.node.spec = self.sources.bound(saved)
            active.node.spec = active.reduction.resolved(active.node.spec, saved.status)
            active.stored_spec = saved.spec

    def _failed(self, uid: str, error: Exception, failures: int) -> Again:
        """A store that is away comes back. One that is damaged or full needs a person."""
        if isinstance(error, ValueError) or is_full_or_failing(error):
            self._errors[uid] = error
        self._failures[uid] = failures
        seconds = backoff_seconds(failures, self._hooks.first_backoff_seconds, _MAX_BACKOFF_SECONDS)
        if not (uid in self._errors and uid in self._watchers):
            self._hooks.log_failure(uid, error, seconds)
        self._tell(uid)
        return Again(seconds, seconds)

    def _tell(self, uid: str) -> None:
        with self._watchers_lock:
            for callback in self._watchers.get(uid, ()):
                callback()


def _held_up(status: Status, why: Exception, is_reading: bool) -> Round:
    """In place of the round of a map whose spec is not whole: it waits, or it fails."""
    draft = Draft(status)
    if isinstance(why, Unresolved):
        draft.waiting = str(why)
    else:
        draft.move_map(MapPhase.FAILED, str(why))
    if (following := draft.freeze()) != status:
        return Round(evolve(following, revision=status.revision + 1), 0)
    return Round(status, BUSY_SECONDS, idle_until=None if is_reading else math.inf)
