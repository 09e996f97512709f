"""Decides who gets a pool's free slots. This module has no I/O, clock or threads."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import groupby, islice
from typing import NamedTuple

from arraynode.core.phases import MapPhase
from arraynode.core.spec import ArraySpec
from arraynode.core.status import Status
from arraynode.core.step import MAX_ADMISSIONS


class Demand(NamedTuple):
    held: int
    wants: int
    """How many slots the map could use in all, counting those that it holds."""


def share_out(free: int, demands: Sequence[Demand]) -> list[int]:
    """Return how many more slots each demand gets. The shares are max-min fair, and no slot is taken away.

    Each free slot goes to whoever holds the fewest and can use another. Among equals the earliest wins, so
    a caller that lists the longest wait first starves nobody.
    """

    def raised_to(level: int) -> list[int]:
        return [max(0, min(level, wants) - held) for held, wants in demands]

    levels = range(1, max((demand.wants for demand in demands), default=0) + 1)
    level = bisect_right(levels, free, key=lambda level: sum(raised_to(level)))
    grants = raised_to(level)
    could_use_one = (place for place, more in enumerate(raised_to(level + 1)) if more > grants[place])
    for place in list(islice(could_use_one, max(0, free - sum(grants)))):
        grants[place] += 1
    return grants


def admissible(spec: ArraySpec, status: Status) -> int:
    """Return how many more jobs the map's next round would admit, if it had the slots."""
    if status.phase is not MapPhase.RUNNING:
        return 0
    backing_off = {batch for _, batches in status.backoffs for batch in batches}
    due = (
        batch for batch, _ in groupby(status.columns.due.nonzero(), lambda index: index // spec.batch_size)
    )
    room = max(0, min(spec.parallelism - status.live, MAX_ADMISSIONS))
    ready = sum(1 for _ in islice((batch for batch in due if batch not in backing_off), room))
    if spec.batch == "auto":
        # Workers are admitted more items than they can run, and a new worker would take some of those.
        return max(0, min(ready + status.columns.held.count(1) - status.live, room))
    return ready
