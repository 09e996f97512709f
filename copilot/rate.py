"""A limit on how often attempts start."""

import math
import re
import threading
import time

_RATE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*/\s*(s|sec|second|m|min|minute|h|hour)\s*")
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600}
_BURST_SECONDS = 0.04
"""Starts that came late may be made up for within this long, so a second holds at most 4% too many."""


def per_second(rate: object) -> float:
    match = _RATE.fullmatch(rate) if isinstance(rate, str) else None
    if not match or not 0 < float(match[1]) < math.inf:
        raise ValueError(f"rate must be a number above 0 and a unit, such as 50/s or 600/m, not {rate!r:.60}")
    return float(match[1]) / _UNIT_SECONDS[match[2][0]]


class RateLimiter:
    """Spaces starts evenly. Safe to share between threads."""

    def __init__(self, per_second: float) -> None:
        self.per_second = per_second
        self._allowed, self._counted_at = 1.0, time.monotonic()
        self._lock = threading.Lock()

    def take(self, wanted: int = 1) -> int:
        """Return how many of these may start now."""
        with self._lock:
            self._count()
            taken = min(wanted, int(self._allowed))
            self._allowed -= taken
            return taken

    def seconds_to_next(self) -> float:
        with self._lock:
            self._count()
            return max(1 - self._allowed, 0) / self.per_second

    def _count(self) -> None:
        now, most = time.monotonic(), max(1, self.per_second * _BURST_SECONDS)
        self._allowed = min(self._allowed + (now - self._counted_at) * self.per_second, most)
        self._counted_at = now
