"""The state of every subtask: one packed column for each field, and rows for the few that a round touches."""

import enum
from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Self

from attrs import define, evolve, field, fields, frozen

from arraynode.core.jobs import Attempt, LazyAttempts
from arraynode.core.packed import MAX_WIDTH, PackedArray
from arraynode.core.phases import SubtaskPhase
from arraynode.core.selection import Selection
from copilot.formats.attempts import Attempts

ORIGINS = ("generation", "cached")
"""The columns that say where a result came from."""

_PHASES = tuple(SubtaskPhase)


class Overdue(enum.IntEnum):
    """Why an attempt is being stopped: for one of three timeouts, or because a user has aborted its item."""

    NO = 0
    RUNNING = 1
    UNSCHEDULABLE = 2
    STARTING = 3
    ABORTED = 4


@define
class Row:
    """One subtask, unpacked. Its fields are those of `Columns` up to `overdue`, in the same order."""

    index: int
    phase: SubtaskPhase
    attempt: int
    user_failures: int
    system_failures: int
    cause: int
    off_spot: int
    memory_doublings: int
    due: int
    held: int
    overdue: int


@frozen
class Columns:
    phase: PackedArray = field(metadata={"bits": 3})
    attempt: PackedArray = field(metadata={"bits": MAX_WIDTH})
    """The number of the subtask's latest attempt."""
    user_failures: PackedArray = field(metadata={"bits": 20})
    system_failures: PackedArray = field(metadata={"bits": 20})
    cause: PackedArray = field(metadata={"bits": 6})
    """While the subtask is retrying or failed, a position in the status's list of causes."""
    off_spot: PackedArray = field(metadata={"bits": 1})
    memory_doublings: PackedArray = field(metadata={"bits": 6})
    due: PackedArray = field(metadata={"bits": 1})
    """The subtask wants a job, once its batch's back-off is over and there is a slot."""
    held: PackedArray = field(metadata={"bits": 1})
    """The subtask is part of a job that has not been seen to end."""
    overdue: PackedArray = field(metadata={"bits": 3})
    unreported: PackedArray = field(metadata={"bits": 1})
    """The sink has not taken the subtask's present state."""
    generation: PackedArray = field(metadata={"bits": MAX_WIDTH})
    """The generation that admitted the subtask's latest attempt."""
    cached: PackedArray = field(metadata={"bits": 1})
    """The subtask's latest attempt was a hit in the cache."""

    @classmethod
    def initial(cls, size: int) -> Self:
        blank = dict.fromkeys(_WIDTHS, PackedArray.flags(size))
        return cls(**blank | {"due": PackedArray.flags(size, True)})

    @classmethod
    def decode(cls, stored: Mapping[str, object], size: int) -> Self:
        columns = cls(*[PackedArray.decode(stored.get(name), size, bits) for name, bits in _WIDTHS.items()])
        if columns.phase.largest() >= len(_PHASES):
            raise ValueError("a subtask has an unknown phase")
        return columns

    def encode(self) -> dict[str, list[str]]:
        return {name: getattr(self, name).encode() for name in _WIDTHS}

    def grown(self, size: int) -> Self:
        return evolve(self, **{name: getattr(self, name).grown(size, name == "due") for name in _WIDTHS})

    def due_retries(self) -> Selection:
        return self.phase.where(self.due.selected(), SubtaskPhase.RETRYING.value)

    def job_keys(self, batch: int) -> list[Attempt]:
        """Return the key of each job that holds a slot, ascending."""
        firsts = list(self.held.firsts(batch))
        return list(map(Attempt, firsts, self.attempt.take(firsts)))

    def members_of(self, key: Attempt, batch: int) -> Sequence[int]:
        span = rest_of_batch(key.index, batch)
        return span if batch == 1 else self.held.members(span)

    def attempts_of(self, key: Attempt, batch: int) -> tuple[Attempt] | LazyAttempts:
        if batch == 1:
            return (key,)
        span = Selection.of_runs(self.held.size, [rest_of_batch(key.index, batch)])
        retried = list(self.attempt.where_nonzero(self.held.where_nonzero(span)))
        numbers = dict(zip(retried, self.attempt.take(retried), strict=True))
        return LazyAttempts(self.members_of(key, batch), numbers)

    def attempts_at(self, subtasks: Selection) -> Attempts:
        """Return the latest attempt of each of the subtasks."""
        indexes = list(retried := self.attempt.where_nonzero(subtasks))
        first_tries = Attempts.of_runs((run.start, run.stop, 0) for run in (subtasks - retried).runs())
        return first_tries | Attempts.of(zip(indexes, self.attempt.take(indexes), strict=True))

    def phases(self, indexes: Sequence[int]) -> list[SubtaskPhase]:
        return [_PHASES[value] for value in self.phase.take(indexes)]

    def rows(self, indexes: Sequence[int]) -> Iterator[Row]:
        """Return copies of the rows at `indexes`, which must ascend."""
        if not indexes:
            return iter(())
        numbers = (getattr(self, name).take(indexes) for name in _NUMBERS)
        return map(Row, indexes, self.phases(indexes), *numbers)

    def with_rows(self, changed: Iterable[Row]) -> Self:
        rows = sorted(changed, key=attrgetter("index"))
        indexes = [row.index for row in rows]
        columns = {}
        for name in ("phase", *_NUMBERS):
            column = getattr(self, name)
            values = list(map(attrgetter("phase._value_" if name == "phase" else name), rows))
            if values != column.take(indexes):
                columns[name] = column.put(dict(zip(indexes, values, strict=True)))
        return evolve(self, **columns)


_WIDTHS: dict[str, int] = {column.name: column.metadata["bits"] for column in fields(Columns)}
_NUMBERS = [number.name for number in fields(Row)[2:]]


def rest_of_batch(index: int, batch: int) -> range:
    """Return the indexes from `index` to the end of its batch, which may lie beyond the map's end."""
    return range(index, index - index % batch + batch)
