"""Folds any number of attempts' times into a timeline, a spread and the slowest few, in fixed memory."""

import heapq
import math
from collections import Counter, defaultdict
from typing import NamedTuple

from attrs import define

from copilot.formats.records import Span

SLOWEST_SHOWN = 10
STEPS_PER_DECADE = 100
_MAX_SLICES = 120
_SHORTEST_SECONDS = 0.0001


class Timed(NamedTuple):
    seconds: float
    item: int
    attempt: int
    succeeded: bool


class Slice(NamedTuple):
    succeeded: int
    failed: int
    running: float
    """How many attempts ran at once, on average."""


@define
class _Bucket:
    succeeded: int = 0
    failed: int = 0
    opened: int = 0
    """The number of starts less the number of ends."""
    moments: float = 0.0
    """The times of the starts less those of the ends. With `opened`, it gives the time spent running."""


class Timing:
    def __init__(self) -> None:
        self.count = 0
        self.first, self.last = math.inf, -math.inf
        self.slice_seconds = 2.0**-10
        self.steps: Counter[tuple[int, bool]] = Counter()
        """The number of attempts, by the logarithm of their duration, and by whether they succeeded."""
        self._slowest: list[Timed] = []
        self._origin = 0.0
        self._buckets: defaultdict[int, _Bucket] = defaultdict(_Bucket)

    def add(self, item: int, attempt: int, span: Span, *, succeeded: bool) -> None:
        started_at, seconds = span.started_at, span.seconds
        if not self.count:
            self._origin = started_at
        self.count += 1
        self.steps[math.floor(math.log10(max(seconds, _SHORTEST_SECONDS)) * STEPS_PER_DECADE), succeeded] += 1
        if len(self._slowest) < SLOWEST_SHOWN:
            heapq.heappush(self._slowest, Timed(seconds, item, attempt, succeeded))
        elif seconds > self._slowest[0].seconds:
            heapq.heapreplace(self._slowest, Timed(seconds, item, attempt, succeeded))
        self.first, self.last = min(self.first, started_at), max(self.last, started_at + seconds)
        while self.last - self.first > self.slice_seconds * _MAX_SLICES:
            self._coarsen()
        self._mark(started_at - self._origin, +1)
        ending = self._mark(started_at - self._origin + seconds, -1)
        ending.succeeded += succeeded
        ending.failed += not succeeded

    def slowest(self) -> list[Timed]:
        return sorted(self._slowest, key=lambda timed: (-timed.seconds, timed.item))

    def quantile(self, share: float) -> float:
        """Return the duration that `share` of the attempts stayed within, to about 1%."""
        seen = 0
        for (step, _), count in sorted(self.steps.items()):
            if (seen := seen + count) >= share * self.count:
                return min(seconds_at(step + 0.5), max(self._slowest).seconds)
        raise ValueError("no attempt was timed")

    def slices(self) -> list[Slice]:
        slices, running = [], 0
        for key in range(min(self._buckets), max(self._buckets) + 1):
            bucket = self._buckets[key]
            change = bucket.opened * (key + 1) - bucket.moments / self.slice_seconds
            slices.append(Slice(bucket.succeeded, bucket.failed, max(running + change, 0)))
            running += bucket.opened
        return slices

    def _mark(self, moment: float, sign: int) -> _Bucket:
        bucket = self._buckets[math.floor(moment / self.slice_seconds)]
        bucket.opened += sign
        bucket.moments += sign * moment
        return bucket

    def _coarsen(self) -> None:
        fine, self._buckets = self._buckets, defaultdict(_Bucket)
        self.slice_seconds *= 2
        for key, half in fine.items():
            whole = self._buckets[key // 2]
            whole.succeeded += half.succeeded
            whole.failed += half.failed
            whole.opened += half.opened
            whole.moments += half.moments


def seconds_at(step: float) -> float:
    return math.pow(10, step / STEPS_PER_DECADE)
