"""How many of a map's submits may be under way at once."""

from collections.abc import Callable

from attrs import Factory, define

from copilot.limits.backoff import Backoff

MAX_SUBMITS_AT_ONCE = 8


@define
class SubmitPace:
    """Each round of submits that is answered doubles their number, and an error takes it back to 1."""

    clock: Callable[[], float]
    limit: int = MAX_SUBMITS_AT_ONCE
    out: int = 0
    trouble: str = ""
    _size: int = 1
    _paused_until: float = 0.0
    _backoff: Backoff = Factory(Backoff)

    @property
    def has_room(self) -> bool:
        return self.out < self._size and self.clock() >= self._paused_until

    def succeeded(self) -> None:
        if self.clock() >= self._paused_until:
            self._size, self.trouble = min(self._size + 1, self.limit), ""
            self._backoff.reset()

    def failed(self, trouble: str, at_least_seconds: float) -> float:
        """Pause after an error, and return for how long. Errors of overlapping submits count as one."""
        now = self.clock()
        seconds = self._paused_until - now if now < self._paused_until else self._backoff.next()
        seconds = max(seconds, at_least_seconds)
        self._size, self.trouble, self._paused_until = 1, trouble, now + seconds
        return seconds
