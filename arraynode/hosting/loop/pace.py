"""How far ahead of its processes a host admits, and how often it makes a round.

Both follow the rate at which attempts end. Long tasks get a round as soon as one ends, and next to
nothing is queued, so a retry or a verdict takes effect at once. Short tasks share a round and a
save by the hundred, and enough is queued to keep the processes busy in between.
"""

import math
from collections import deque

MAX_AHEAD = 2000
# An attempt is launched a round after it is admitted, and seen to end a round later, so this spans pauses.
_AHEAD_SECONDS = 0.5
_MAX_PAUSE_SECONDS = 0.1
_SHORTEST_TASK_SECONDS = 0.0006


class Pace:
    def __init__(self, processes: int = 1, batch: int = 1) -> None:
        self.processes = processes
        self.batch = batch
        self._ends: deque[tuple[float, int]] = deque()
        self._queued = 0

    def note(self, now: float, *, launched: int, ended: int) -> None:
        """Record how many jobs the executor had in a round, and how many attempts were seen to end."""
        self._queued = max(launched - self._jobs(ended) - self.processes, 0)
        self._ends.append((now, ended))
        while self._ends[0][0] < now - _AHEAD_SECONDS:
            self._ends.popleft()

    @property
    def window(self) -> int:
        """How many jobs to keep admitted, running or queued."""
        return self.processes + self._jobs(min(sum(ended for _, ended in self._ends), MAX_AHEAD))

    @property
    def pause_seconds(self) -> float:
        """How long to let wake-ups pile up before the next round: no longer than the queue will last."""
        return min(self._queued / self.processes * _SHORTEST_TASK_SECONDS, _MAX_PAUSE_SECONDS)

    def _jobs(self, attempts: int) -> int:
        return math.ceil(attempts / self.batch)
