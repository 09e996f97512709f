"""Keeps the status's list of the attempts that have run the longest, and says how old those are."""

import math
from itertools import islice
from operator import itemgetter
from typing import NamedTuple

from attrs import evolve

from arraynode.core.jobs import Observation, Stage
from arraynode.core.phases import SubtaskPhase
from arraynode.core.selection import Selection
from arraynode.core.status import Status

LONGEST_KEPT = 10


class RunningItem(NamedTuple):
    """An item whose attempt runs now, and for how long it has."""

    index: int  # type: ignore[assignment]  # hides tuple.index
    attempt: int
    seconds: float


def longest_running(status: Status, now: float, not_before: float = -math.inf) -> list[RunningItem]:
    """Return the oldest attempt first. An attempt that began before `not_before` has died with its host."""
    return [
        RunningItem(index, attempt, round(max(now - since_ms / 1000, 0), 1))
        for index, attempt, since_ms in status.running_since
        if status.subtask(index)[1:3] == (SubtaskPhase.RUNNING, attempt) and since_ms + 1 > not_before * 1000
    ]


class Stopwatch:
    """Knows when each running attempt of one map began. A status has room only for the oldest few.

    A start counts from when the node first sees it, unless the executor or an earlier host has timed it.
    """

    def __init__(self, *, jobs_outlive_host: bool) -> None:
        self._trusts_saved = jobs_outlive_host
        self._running = Selection()
        self._since_ms: dict[int, int] = {}
        """When each running attempt began, by index, the oldest first."""

    def stamped(self, saved: Status, following: Status, seen: Observation, now: float) -> Status:
        columns = following.columns
        running = columns.phase.where(columns.held.selected(), SubtaskPhase.RUNNING.value)
        before, self._running = self._running.resized(following.size), running
        for index in before - running:
            del self._since_ms[index]
        if started := running - before:
            known = self._known_starts(saved, seen)
            starts = ((index, known.get(index, int(now * 1000))) for index in started)
            self._since_ms.update(sorted(starts, key=itemgetter(1)))
        if not (self._since_ms or following.running_since):
            return following
        oldest = sorted(islice(self._since_ms, LONGEST_KEPT))
        starts_ms = map(self._since_ms.__getitem__, oldest)
        kept = zip(oldest, columns.attempt.take(oldest), starts_ms, strict=True)
        if (running_since := tuple(sorted(kept, key=itemgetter(2)))) == following.running_since:
            return following
        return evolve(following, running_since=running_since, revision=saved.revision + 1)

    def _known_starts(self, saved: Status, seen: Observation) -> dict[int, int]:
        # A job that enforces the timeout itself reports an infinite `since`.
        timed = (job for job in seen.jobs.values() if job.stage is Stage.RUNNING and 0 < job.since < math.inf)
        known = {job.current: int(job.since * 1000) for job in timed if job.current is not None}
        return known | {index: since_ms for index, _, since_ms in saved.running_since if self._trusts_saved}
