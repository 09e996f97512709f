"""A limit on how often attempts start."""

import threading
import time
from collections.abc import Callable

_BURST_SECONDS = 0.04
"""The time within which late starts may be made up for, so that a second holds at most 4% too many."""


class RateLimiter:
    """Spaces starts evenly. Threads may share it."""

    def __init__(self, per_second: float, clock: Callable[[], float] = time.monotonic) -> None:
        self.per_second, self._clock = per_second, clock
        self._allowed, self._counted_at = 1.0, clock()
        self._lock = threading.Lock()

    def take(self, wanted: int = 1) -> int:
        """Return how many of the `wanted` starts may happen now, and count them as made."""
        with self._lock:
            self._count()
            taken = min(wanted, max(int(self._allowed), 0))
            self._allowed -= taken
            return taken

    def allowance(self) -> int:
        """Return how many may start now. Whoever starts them calls `spend`."""
        with self._lock:
            self._count()
            return max(int(self._allowed), 0)

    def spend(self, starts: int) -> None:
        """Count some starts. If they exceed the allowance, later starts wait for the excess."""
        with self._lock:
            self._allowed -= starts

    def seconds_to_next(self) -> float:
        with self._lock:
            self._count()
            return max(1 - self._allowed, 0) / self.per_second

    def _count(self) -> None:
        now, most = self._clock(), max(1, self.per_second * _BURST_SECONDS)
        self._allowed = min(self._allowed + max(now - self._counted_at, 0) * self.per_second, most)
        self._counted_at = now
