"""The one loop: read, reconcile, save, wait. For any number of maps, in any store, on any executors."""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from weakref import WeakValueDictionary

from attrs import evolve, frozen

from arraynode.background import Again, Background, Chore
from arraynode.core.events import Event
from arraynode.core.spec import ArraySpec, Rows
from arraynode.core.status import Status
from arraynode.core.stopwatch import RunningItem, longest_running
from arraynode.executors import Executor, traits_of
from arraynode.hosting.chains.sources import Sources
from arraynode.hosting.loop.driver import Driver
from arraynode.hosting.loop.hooks import Hooks
from arraynode.hosting.loop.named_executors import NamedExecutors
from arraynode.hosting.loop.rounds import MapRounds
from arraynode.hosting.places.place import Place
from arraynode.hosting.stores.pending import PendingMaps
from arraynode.hosting.stores.store import (
    LOOK_SECONDS,
    Conflict,
    NotYet,
    SavedMap,
    Store,
    read_existing,
    unfinished_uids,
)
from arraynode.node import ArrayNode, Round
from arraynode.sinks import Sink
from arraynode.storage.surroundings import Surroundings
from copilot.limits.backoff import backoff_seconds
from copilot.storage import fence, is_full_or_failing

CLOSE_SECONDS = 10.0
_MAX_BACKOFF_SECONDS = 64.0
_SLOW_SECONDS = 0.5
"""Simulated time goes on without a map whose turn has waited this long for a sink or for storage."""


class Loop(Driver):
    """The loop that makes maps' rounds, on threads of its own, from `start` to `close`.

    At most `workers` turns are under way, so with one worker, one thread at a time calls the executors. A
    turn that waits for a sink or a bucket does not count meanwhile, so it holds up no other map.
    """

    def __init__(
        self,
        executors: Executor | Mapping[str, Executor],
        store: Store,
        *,
        sink: Sink | None = None,
        workers: int = 1,
        hooks: Hooks | None = None,
        turns: Background | None = None,
    ) -> None:
        self.store, self.executors = store, NamedExecutors(executors)
        self.shown = PendingMaps(store)
        """The store as the maps' readers see it."""
        self.sources = Sources(self.shown)
        self.poll_seconds = math.inf
        """The longest wait between rounds. Lower it for a store that others change without a `wake`."""
        self._sink, self._hooks = sink, hooks or Hooks()
        self._background, self._floor = turns or Background("host", workers), threading.Semaphore(workers)
        self._turns: WeakValueDictionary[str, Chore] = WeakValueDictionary()
        """Each map's chore, which lasts for as long as a turn is due or under way."""
        self._this_turn = threading.local()
        self._waiting_since: dict[str, float] = {}
        self._failures: dict[str, int] = {}
        self._active: dict[str, MapRounds] = {}
        self._known_as_done: set[str] = set()
        """The maps that were seen to be done, kept only if the store cannot list its unfinished maps."""
        self._errors: dict[str, Exception] = {}
        self._watchers: defaultdict[str, list[Callable[[], object]]] = defaultdict(list)
        self._turns_lock, self._watchers_lock = threading.Lock(), threading.Lock()
        self._is_closed, self._subscriptions = False, ExitStack()

    def start(self) -> None:
        for uid in unfinished_uids(self.store):
            self._turns_of(uid).wake()
        for each in self.executors.all:
            if each.traits.subscribe:
                self._subscriptions.callback(each.traits.subscribe(self.wake_soon))
        self._background.start()

    def close(self, timeout_seconds: float = CLOSE_SECONDS) -> None:
        """Stop, and let the rounds that have begun end. A later save must still win its compare-and-swap."""
        if self._is_closed:
            return
        self._is_closed = True
        self._subscriptions.close()
        self._background.close(timeout_seconds)
        self.sources.pause()
        for uid in list(self._watchers):
            self._tell(uid)

    def wake(self, uid: str) -> None:
        """Run a round at once, as the store has changed."""
        self._errors.pop(uid, None)
        self._turns_of(uid).wake(urgent=True)
        self._tell(uid)

    def wake_soon(self, uid: str) -> None:
        """Ask for a round that may wait for more news, or for the end of a back-off."""
        self._note_idle(uid, None)
        self._turns_of(uid).wake(self._hooks.gather_seconds)

    def give_source(self, uid: str, rows: Rows | None) -> None:
        """Hand an open map its stream. With None, a map that was never given a stream fails as cut short."""
        if rows is not None:
            self.sources.give_stream(uid, rows)
        if rows is not None or self.sources.give_up(read_existing(self.store, uid)):
            self.wake(uid)

    def check_change(self, before: SavedMap, after: SavedMap) -> None:
        if self.executors.has_that_of(after):
            self.executors.of(after).traits.check(after.spec)

    def reach(self, saved: SavedMap) -> tuple[ArraySpec, Surroundings]:
        return self.sources.with_references(saved), self._hooks.surroundings_of(
            self.executors.of(saved).traits
        )

    def longest_running(self, place: Place) -> list[RunningItem]:
        if not self.executors.has_that_of(saved := place.saved):
            return super().longest_running(place)
        traits, rounds = self.executors.of(saved).traits, self._active.get(place.uid)
        if traits.outlives_host or self._follows(place.uid):
            return longest_running(saved.status, traits.clock())
        return longest_running(saved.status, traits.clock(), rounds.began_at if rounds else math.inf)

    def _follows(self, uid: str) -> bool:
        """Return whether another host drives the map."""
        return False

    def is_over(self, saved: SavedMap) -> bool:
        if saved.status.done:
            return True
        is_ending = saved.abort_reason is not None or saved.status.phase.final
        for each in [saved] if is_ending else self.sources.with_upstreams(saved):
            self.check(each.spec.uid)
            if self.shown.is_pending(each.spec.uid):
                continue
            if each.status.open:
                self.give_source(each.spec.uid, None)
            if each.abort_reason is None and (missing := self.sources.missing(each)):
                raise ValueError(missing)
        return False

    def check(self, uid: str) -> None:
        """Raise what keeps the map from going on, if waiting is not likely to mend it."""
        errors = (each.time.error for each in self.executors.all if each.time)
        if error := self._errors.get(uid) or next(filter(None, errors), None):
            raise error
        if self._is_closed:
            raise RuntimeError(f"the host is closed, and the map {uid} is not done")

    @contextmanager
    def watching(self, uid: str, callback: Callable[[], object]) -> Iterator[None]:
        with self._watchers_lock:
            self._watchers[uid].append(callback)
        if uid not in self._active:
            self._turns_of(uid).wake()  # Another host may have started the map again.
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
        with self._floor:
            self._this_turn.uid = uid
            again = self._turn_with_hooks(uid)
            self._move_simulated_time()
        return again

    def _turn_with_hooks(self, uid: str) -> Again:
        self._note_idle(uid, None)
        failures, gather_seconds = self._failures.pop(uid, 0), self._hooks.gather_seconds
        try:
            seconds = self._hooks.around_turn(uid, partial(self._turn, uid))
        except Conflict:
            return Again(gather_seconds)
        except Exception as error:
            return self._failed(uid, error, failures + 1)
        self._errors.pop(uid, None)
        pause_seconds = self._active[uid].pace.pause_seconds if uid in self._active else 0
        return Again(math.inf if seconds is None else max(seconds, gather_seconds), pause_seconds)

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        """Let other maps take their turns while the present turn waits."""
        self._waiting_since[uid := self._this_turn.uid] = time.monotonic()
        self._floor.release()
        try:
            with self._background.one_more_thread():
                yield
        finally:
            self._floor.acquire()
            del self._waiting_since[uid]

    def _move_simulated_time(self) -> None:
        for named in self.executors.all:
            if named.time:
                slow = {
                    uid
                    for uid, at in self._waiting_since.copy().items()
                    if time.monotonic() > at + _SLOW_SECONDS
                }
                uids = [
                    uid
                    for uid, each in self._active.copy().items()
                    if each.time is named.time and uid not in slow
                ]
                for uid in uids if named.time.move(uids) else ():
                    self._turns_of(uid).wake()
                    self._tell(uid)

    def _note_idle(self, uid: str, until: float | None) -> None:
        for named in self.executors.all:
            if named.time:
                named.time.note(uid, until)

    def _turn(self, uid: str) -> float | None:
        if self.shown.is_held(uid):
            return None
        try:
            saved = self.store.read(uid)
            if (
                saved
                and (uid in self._active or not saved.status.done)
                and (seconds := self._drive(saved)) is not None
            ):
                return seconds
        except NotYet as not_yet:
            return not_yet.seconds
        self._forget(uid)
        if saved:
            self.sources.let_go(saved)
            if not hasattr(self.store, "unfinished"):
                self._known_as_done.add(uid)
        self._tell(uid)
        return None

    def _drive(self, saved: SavedMap) -> float | None:
        """Make a round, and return the seconds until the next one, if any is needed."""
        result = self._hooks.around_round(saved, partial(self._round_and_save, saved))
        if result.requeue_after is None:
            return None
        seconds = min(result.requeue_after, self.poll_seconds, self.executors.of(saved).poll_seconds)
        return min(seconds, LOOK_SECONDS) if self.sources.is_polled(saved) else seconds

    def _forget(self, uid: str) -> None:
        self._active.pop(uid, None)

    def _round_and_save(self, saved: SavedMap, slots: int | None) -> Round:
        try:
            result = self._rounds_of(saved).make(saved, slots)
        except Exception as error:
            if not isinstance(error, fence.Fenced):
                self._errors[saved.spec.uid] = error
            self._note_idle(saved.spec.uid, math.inf)
            raise
        self._show(saved)
        if result.status.revision != saved.status.revision:
            self._save(saved, result.status)
        elif result.requeue_after is not None:
            self._note_idle(saved.spec.uid, result.idle_until)
        return result

    def _save(self, saved: SavedMap, status: Status) -> None:
        self._write(evolve(saved, status=status), replacing=saved)

    def _show(self, saved: SavedMap) -> None:
        if self._hooks.shows_status:
            self._active[saved.spec.uid].show(saved)

    def _write(self, saved: SavedMap, *, replacing: SavedMap) -> None:
        self.store.write(saved, replacing=replacing)
        self._tell(saved.spec.uid)
        for uid in self.sources.downstream(saved.spec.uid):
            self.wake_soon(uid)

    def _rounds_of(self, saved: SavedMap) -> MapRounds:
        spec, rounds = saved.spec, self._active.get(saved.spec.uid)
        if rounds is None or (rounds.renewal, rounds.fence) != (saved.status.renewal, fence.current()):
            named = self.executors.of(saved)
            node = ArrayNode(
                spec,
                executor=(executor := self._hooks.executor_for(spec, named.executor)),
                sink=None if self._sink is None else _SinkAside(self._sink, self._waiting),
                clock=named.traits.clock,
                on_change=self.wake_soon,
                _surroundings=self._hooks.surroundings_of(traits_of(executor)),
            )
            rounds = MapRounds(node, executor, self.sources, saved, partial(self.wake_soon, spec.uid))
            rounds.time, self._active[spec.uid] = named.time, rounds
        return rounds

    def _failed(self, uid: str, error: Exception, failures: int) -> Again:
        """Back off after a failed turn. An outage passes, but waiters are told of a damaged or full store."""
        if isinstance(error, ValueError) or is_full_or_failing(error):
            self._errors[uid] = error
        self._failures[uid] = failures
        seconds = backoff_seconds(failures, self._hooks.first_backoff_seconds, _MAX_BACKOFF_SECONDS)
        if not (uid in self._errors and uid in self._watchers):
            self._hooks.log_failure(uid, error, seconds)
        for each in uid, *self.sources.downstream(uid):
            self._tell(each)
        return Again(seconds, seconds)

    def _tell(self, uid: str) -> None:
        with self._watchers_lock:
            for callback in self._watchers.get(uid, ()):
                callback()


@frozen
class _SinkAside:
    _sink: Sink
    _waiting: Callable[[], AbstractContextManager[None]]

    def send(self, event: Event) -> None:
        with self._waiting():
            self._sink.send(event)
