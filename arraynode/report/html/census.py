"""One pass over a status, a page at a time: the data of the map, and the failures by cause."""

import zlib
from collections import Counter

from attrs import Factory, define

from arraynode.core.errors import RANGES_SHOWN, ErrorGroup
from arraynode.core.phases import SubtaskPhase
from arraynode.core.selection import PAGE_LENGTH
from arraynode.core.status import Status
from arraynode.report.counts import visible_label

STATES = ("succeeded", "recovered", "failed", "aborted", "running", "retrying", "pending")
"""The states that `status` counts, and "recovered" for a success after a failed attempt."""

_HAS_ENDED = (SubtaskPhase.SUCCEEDED, SubtaskPhase.FAILED, SubtaskPhase.ABORTED, SubtaskPhase.RETRYING)


@define
class Cause:
    text: str
    count: int = 0
    ranges: list[range] = Factory(list)
    """The first few ranges of items that failed for this cause."""

    def add(self, index: int) -> None:
        self.count += 1
        if self.ranges and self.ranges[-1].stop == index:
            self.ranges[-1] = range(self.ranges[-1].start, index + 1)
        elif len(self.ranges) < RANGES_SHOWN:
            self.ranges.append(range(index, index + 1))

    @property
    def items(self) -> str:
        shown = ErrorGroup("", tuple(self.ranges))
        hidden = self.count - shown.count
        return str(shown).removeprefix(": ") + (f" and {hidden:,} more" if hidden else "")


@define
class Census:
    cells: bytes
    """A deflated byte for each subtask: its position in STATES, or len(STATES) plus its cause's number."""
    counts: dict[str, int]
    causes: list[Cause]
    """The causes of failure, the most common first."""
    ended_attempts: int


def take_census(status: Status, *, tasks_live: bool) -> Census:
    codes = [STATES.index(visible_label(phase, tasks_live=tasks_live)) for phase in SubtaskPhase]
    succeeded, recovered, failed = map(STATES.index, ("succeeded", "recovered", "failed"))
    causes = [Cause(text) for text in status.causes]
    columns, packer, packed = status.columns, zlib.compressobj(), []
    tally: Counter[int] = Counter()
    ended_attempts = sum(columns.phase.count(phase.value) for phase in _HAS_ENDED)
    for start in range(0, status.size, PAGE_LENGTH):
        indexes = range(start, min(start + PAGE_LENGTH, status.size))
        cells = bytearray(map(codes.__getitem__, columns.phase.take(indexes)))
        attempts = columns.attempt.take(indexes)
        ended_attempts += sum(attempts)
        for offset, (attempt, cause) in enumerate(zip(attempts, columns.cause.take(indexes), strict=True)):
            if cells[offset] == failed:
                cells[offset] = len(STATES) + cause
                causes[cause].add(start + offset)
            elif attempt and cells[offset] == succeeded:
                cells[offset] = recovered
        tally.update(cells)
        packed.append(packer.compress(cells))
    tally[failed] = sum(cause.count for cause in causes)
    return Census(
        b"".join([*packed, packer.flush()]),
        {state: tally[code] for code, state in enumerate(STATES)},
        sorted((cause for cause in causes if cause.count), key=lambda cause: -cause.count),
        ended_attempts,
    )
