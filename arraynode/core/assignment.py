"""What the engine gives an executor whose workers take items as ranges. It hears back a `Progress`.

There are no jobs here for the engine to follow. Each round says afresh all that its saved status admits,
and the executor says what has become of that. Each attempt carries its number, so a late report is harmless.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from attrs import field, frozen

from arraynode.core.sizes import NO_SIZE, Size
from copilot.formats.attempts import NO_ATTEMPTS, Attempt, Attempts


class Shape(NamedTuple):
    """The job that an attempt asks for."""

    spot: bool
    memory_doublings: int
    size: Size = NO_SIZE


@frozen(kw_only=True)
class Assignment:
    attempts: Attempts = NO_ATTEMPTS
    """All attempts in flight. If a later assignment omits an attempt, that attempt's end is saved."""
    shapes: Mapping[Attempt, Shape] = field(factory=dict)
    """The shapes of the attempts that need more than a worker has, or must keep off spot nodes."""
    slot_size: Size = field(factory=dict)
    """What a worker must have for each of its slots."""
    size_of: Callable[[Sequence[int]], Size] = field(default=lambda indexes: {}, eq=False)
    """As `ItemSizes.of`, for any attempt in flight that turns out to need a job of its own."""
    to_stop: Attempts = NO_ATTEMPTS
    """Those of `attempts` whose item a user has aborted. They are to be stopped, or never started."""
    workers: int = 0
    """How many jobs may be workers. Any beyond these are to finish what they run, and end."""
    expects_more: bool = False
    """Whether a later status may admit attempts that are not these, or their retries."""
    may_start: bool = True
    """False while the map is suspended or ending. What runs goes on, and no other attempt starts."""
    is_over: bool = False
    """The map's phase is final. What runs is to be stopped."""
    follows_success: bool = False
    """Whether an item of the map has run and succeeded, as in `Job`."""

    def wants(self, attempt: Attempt) -> bool:
        """Whether an attempt that has started may go on."""
        return not self.is_over and attempt in self.attempts and attempt not in self.to_stop
