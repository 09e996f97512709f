"""The rounds of one map under one host, for one table and one lease."""

import logging
import math
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial

from attrs import evolve

from arraynode.background import in_background
from arraynode.core.draft import Draft
from arraynode.core.phases import MapPhase
from arraynode.core.spec import ArraySpec
from arraynode.core.status import Status
from arraynode.executors import Executor, traits_of
from arraynode.hosting.chains.reducing import Reduction, Unresolved
from arraynode.hosting.chains.sources import Sources
from arraynode.hosting.loop.pace import MAX_AHEAD, Pace
from arraynode.hosting.loop.simulated_time import SimulatedTime
from arraynode.hosting.stores.store import SavedMap
from arraynode.node import BUSY_SECONDS, ArrayNode, Round
from arraynode.storage.prefix.owner import REFUSED
from arraynode.storage.prefix.statuses import PrefixStatus, write_final_status, write_recent_status
from arraynode.storage.results.following import count_ended
from copilot.storage import StorageUnavailable, fence

log = logging.getLogger(__name__)

_RECENT_SECONDS = 2.0
"""How often a map with no lease shows its status under its prefix."""


class MapRounds:
    def __init__(
        self, node: ArrayNode, executor: Executor, sources: Sources, saved: SavedMap, wake: Callable[[], None]
    ) -> None:
        self._node, self._executor, self._sources, self._wake = node, executor, sources, wake
        self.traits, self.pace = traits_of(executor), Pace()
        self.began_at = self.traits.clock()
        self.time: SimulatedTime | None = None
        self.renewal, self.fence = saved.status.renewal, fence.current()
        self._reduction, self._generation = Reduction(wake), saved.status.generation
        self._stored_spec: ArraySpec | None = None
        """The stored spec from which the node's spec was made, once its sources and constants are in."""
        self._ending: tuple[Round, Future[None]] | None = None
        """The round that makes the map done, and the write of the final status that precedes its save."""
        self._showing: list[Future[None]] = []
        self._shown = -1, -math.inf
        """The revision that was last shown under the prefix, and when."""

    def make(self, saved: SavedMap, slots: int | None) -> Round:
        """Make a round. The map waits for storage that is out of reach, unless it is being aborted."""
        status = saved.status
        if not (self._ending and self._ending[0].status.revision == status.revision + 1):
            result = self._round(saved, slots)
            if status.done or not (result.status.done and saved.spec.task):
                return result
            self._ending = result, in_background(partial(self._write_final, saved, result.status))
            self._ending[1].add_done_callback(lambda write: None if write.exception() else self._wake())
        result, write = self._ending
        if not write.done():
            return Round(status, BUSY_SECONDS)
        self._ending = None
        if isinstance(error := write.exception(), StorageUnavailable) and saved.abort_reason is None:
            return held_up(status, Unresolved(str(error)), is_reading=True)
        if error:
            log.warning("the map %s leaves no final status under its prefix: %s", saved.spec.uid, error)
        return result

    def show(self, saved: SavedMap) -> None:
        """Write the status under the prefix now and then, for a map with no lease. Failures are ignored."""
        status, (revision, shown_at), now = saved.status, self._shown, time.monotonic()
        is_due = status.revision != revision and now >= shown_at + _RECENT_SECONDS
        is_running = status.phase is MapPhase.RUNNING and status.claim not in ("", REFUSED)
        if is_due and is_running and all(each.done() for each in self._showing):
            self._shown = status.revision, now
            self._showing = [in_background(partial(write_recent_status, self._record(saved, status)))]

    def let_go(self) -> None:
        """Have the executor forget the map. Local tasks end, and any other job runs on."""
        if let_go := getattr(self._executor, "let_go", None):
            let_go(self._node.spec)

    def await_writes(self, timeout_seconds: float) -> None:
        wait([*self._node._writes, *self._showing, *(self._ending or ())[1:]], timeout_seconds)

    def _write_final(self, saved: SavedMap, status: Status) -> None:
        wait(self._showing)
        write_final_status(self._record(saved, status))

    def _record(self, saved: SavedMap, status: Status) -> PrefixStatus:
        return PrefixStatus(saved.spec, status, self.traits.name, saved.submitted, saved.abort_reason)

    def _round(self, saved: SavedMap, slots: int | None) -> Round:
        spec, status, node = saved.spec, saved.status, self._node
        try:
            self._give_spec(saved)
        except (Unresolved, ValueError) as why:
            is_reading = isinstance(why, Unresolved) and why.is_reading
            if saved.abort_reason is None and (is_reading or not status.phase.final):
                return held_up(status, why, is_reading=is_reading)
        if saved.abort_reason is not None:
            return node.abort(status, saved.abort_reason)
        if slots is not None or not self.traits.queues:
            return node.reconcile(status, slots)
        pace, live = self.pace, status.live
        pace.processes, pace.batch = spec.parallelism, spec.batch_size
        result = node.reconcile(status, max(pace.window - live, 0), ahead=MAX_AHEAD)
        pace.note(time.monotonic(), launched=live, ended=count_ended(result.status) - count_ended(status))
        return result

    def _give_spec(self, saved: SavedMap) -> None:
        """Give the node the spec with its sources, and with the values of its constants."""
        if self._generation != saved.status.generation:
            self._reduction, self._generation = Reduction(self._wake), saved.status.generation
            self._stored_spec = None
        if self._stored_spec is not saved.spec:
            # The stored spec is enough to end the map, should a step below raise.
            self._node.spec = saved.spec
            if missing := self._sources.missing(saved):
                raise Unresolved(missing)
            self._node.spec = self._sources.bound(saved)
            self._node.spec = self._reduction.resolved(self._node.spec, saved.status)
            self._stored_spec = saved.spec


def held_up(status: Status, why: Exception, *, is_reading: bool) -> Round:
    """Return a stand-in round for a map that cannot have a real one: the map waits, or it fails."""
    draft = Draft(status)
    if isinstance(why, Unresolved):
        draft.waiting = str(why)
    else:
        draft.move_map(MapPhase.FAILED, str(why))
    if (following := draft.freeze()) != status:
        return Round(evolve(following, revision=status.revision + 1), 0)
    return Round(status, BUSY_SECONDS, idle_until=None if is_reading else math.inf)
