"""Gives each map that runs on workers a pool, and takes that pool's turns in the background."""

import math
import threading
from collections.abc import Callable
from contextlib import suppress

from attrs import evolve

from arraynode.background import Again, Background, Chore
from arraynode.core.assignment import Assignment
from arraynode.core.jobs import Observation, Outcome, Progress, Verdict
from arraynode.core.spec import ArraySpec
from arraynode.executors.pool import crew
from arraynode.executors.pool.pool import MapPool, first_window
from arraynode.executors.table.actions import wait_for
from arraynode.executors.table.records import storage_failure
from arraynode.executors.table.table import JobTable
from copilot.limits.backoff import Backoff
from copilot.storage import fence
from copilot.storage.fence import Fenced

_LONGEST_LOOK_SECONDS = 1.0
_QUIET_SECONDS = 10.0
"""After this long with no news, the reports are listed only once in `_LONGEST_LOOK_SECONDS`."""
_PAUSE_SECONDS = 0.02
_PAUSE_SECONDS_A_WORKER = 0.0005
"""A turn walks all the workers, so the turns of many are spaced out."""


class WorkerPools:
    """The pools of all maps. This class has no thread or clock of its own, so a simulation can step it."""

    def __init__(self, table: JobTable, lane: Background) -> None:
        self._table, self._lane, self._lock = table, lane, threading.Lock()
        self._turns: dict[tuple[str, str | None], _PoolTurns] = {}

    def assign(self, spec: ArraySpec, assignment: Assignment) -> Observation:
        key = spec.uid, spec.output_prefix
        with self._lock:
            if key in self._turns and not self._turns[key].fence.is_open:
                del self._turns[key]
            # Until a status admits something, the prefix may be another map's.
            if key not in self._turns and (assignment.attempts or assignment.workers):
                pool = MapPool(self._table, spec, assignment)
                self._turns[key] = _PoolTurns(pool, self._lane, self._table.wake_host)
            if turns := self._turns.get(key):
                seen = turns.assign(spec, assignment)
                if assignment.is_over and seen.ready and seen.is_clear:
                    self._turns.pop(key).is_dropped = True
                return seen
        seen = self._table.observe(spec)
        for job in seen.jobs:
            self._table.release(spec, job)
        return evolve(seen, jobs={}, progress=Progress(is_clear=not seen.jobs, window=first_window(spec)))

    def let_go(self, spec: ArraySpec) -> None:
        with self._lock:
            if turns := self._turns.pop((spec.uid, spec.output_prefix), None):
                turns.is_dropped = True

    def close(self) -> None:
        for turns in self._turns.values():
            turns.pool.mailbox.close()


class _PoolTurns:
    """The node and the pool's thread share only `_latest` and `_seen`, and each is replaced whole."""

    def __init__(self, pool: MapPool, lane: Background, wake_host: Callable[[str], None]) -> None:
        self.pool, self._clock, self._wake_host = pool, lane.clock, wake_host
        self._latest = pool.spec, pool.ledger.assignment
        self._seen = Observation(ready=False, progress=Progress(is_clear=False))
        self._chore, self._backoff = Chore(lane, self._take_turn), Backoff()
        self._read_due, self._news_at = -math.inf, self._clock()
        self.fence, self.is_dropped = fence.current(), False
        """`is_dropped` ends the turns, which would otherwise remove the next generation's workers."""

    def assign(self, spec: ArraySpec, assignment: Assignment) -> Observation:
        self._latest, seen = (spec, assignment), self._seen
        self._chore.wake()
        return seen

    def _take_turn(self) -> Again:
        if self.is_dropped or not self.fence.is_open:
            self.pool.mailbox.close()
            return Again()
        with self.fence.applied(), suppress(Fenced):
            return self._turn()
        return Again(0)

    def _turn(self) -> Again:
        pool, now, trouble = self.pool, self._clock(), ""
        pool.spec, assignment = self._latest
        pool.ledger.follow(assignment)
        pause_seconds = _PAUSE_SECONDS + _PAUSE_SECONDS_A_WORKER * len(pool.workers)
        if reads_reports := now >= self._read_due:
            interval = (
                crew.interval_seconds(len(pool.workers), is_on_disk=pool.mailbox.is_on_disk)
                if now < self._news_at + _QUIET_SECONDS
                else math.inf
            )
            self._read_due = now + min(interval, _LONGEST_LOOK_SECONDS)
        try:
            pool.turn(now, reads_reports=reads_reports)
            self._backoff.reset()
        except Exception as error:
            pause_seconds = self._backoff.next()
            if failure := storage_failure(error, pool.spec.output_prefix):
                pool.give_up(Outcome(Verdict.FATAL, failure.cause))
            else:
                trouble = wait_for(error, "the workers cannot be reached").reason
        seen = pool.observation()
        if seen.is_clear:
            pool.mailbox.close()
        if (seen := evolve(seen, blocked=trouble or seen.blocked)) != self._seen:
            self._seen, self._news_at = seen, now
            self._wake_host(pool.spec.uid)
        return Again(math.inf if seen.is_clear else self._read_due - self._clock(), pause_seconds)
