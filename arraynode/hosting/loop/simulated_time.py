"""Moves the clock of an executor whose time is simulated, whenever every map waits for nothing but time."""

import time
from collections.abc import Callable, Collection

_SHORTEST_STEP_SECONDS = 0.001
"""The least that the clock moves, since rounding can leave it just short of a deadline."""


class SimulatedTime:
    def __init__(self, clock: Callable[[], float], advance: Callable[[float], None]) -> None:
        self.error: Exception | None = None
        """What `advance` raised. The clock stands still from then on."""
        self._clock, self._advance = clock, advance
        self._idle_until: dict[str, float] = {}
        self._moved_at = time.monotonic()

    def note(self, uid: str, idle_until: float | None) -> None:
        """Record until when a map is idle. None means that it has more to do now, or has ended."""
        if idle_until is None:
            self._idle_until.pop(uid, None)
        else:
            self._idle_until[uid] = idle_until

    def move(self, uids: Collection[str]) -> bool:
        """Go to the next event or deadline if all these maps are idle. Returns whether they need a round."""
        idle_until = self._idle_until.copy()
        if (
            self.error
            or not uids
            or len(idle_until) < len(uids)
            or not all(map(idle_until.__contains__, uids))
        ):
            return False
        before, deadline = self._clock(), min(idle_until[uid] for uid in uids)
        real_seconds, self._moved_at = time.monotonic() - self._moved_at, time.monotonic()
        try:
            self._advance(max(deadline - before, _SHORTEST_STEP_SECONDS))
            if self._clock() > before:
                self._idle_until.clear()
                return True
            # No event is ahead. The clock follows real time, so that a sink or storage is still retried.
            self._advance(real_seconds)
        except Exception as error:
            self.error = error
        return self.error is not None
