"""All that a host must keep of a map between rounds."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self

from attrs import frozen

from arraynode.core import stored
from arraynode.core.columns import ORIGINS, Columns
from arraynode.core.errors import ErrorGroup, group_by_cause
from arraynode.core.jobs import Attempt
from arraynode.core.phases import MapPhase, SubtaskPhase
from arraynode.core.selection import PAGE_LENGTH, Selection
from arraynode.core.spec import ArraySpec
from copilot.formats.attempts import Attempts

RENEWED = "renewed-"
"""The start of the claim of a map that a request has given a new table."""
_IN_FLIGHT = (SubtaskPhase.QUEUED.value, SubtaskPhase.RUNNING.value)
_HAS_CAUSE = (SubtaskPhase.RETRYING, SubtaskPhase.FAILED)


class Subtask(NamedTuple):
    index: int  # type: ignore[assignment]  # hides tuple.index
    phase: SubtaskPhase
    attempt: int
    """The number of its latest attempt, from 0."""
    cause: str = ""
    """Why that attempt failed, while the subtask is retrying or failed."""

    @property
    def attempts(self) -> int:
        """How many attempts were admitted."""
        return self.attempt + (self.phase is not SubtaskPhase.PENDING)


@frozen(kw_only=True)
class Status:
    """A map's state. Immutable all the way down, so no round can change a status that its host holds."""

    uid: str
    size: int
    batch: int | Literal["auto"]
    revision: int = 0
    """A counter that rises with every change, so that a node can tell a stale read."""
    generation: int = 0
    """A counter that rises with each retry, and each time that the map is brought up to date."""
    phase: MapPhase = MapPhase.PENDING
    done: bool = False
    """The phase is final, the sink has taken it, and no job is left."""
    reason: str = ""
    """Why the map failed or was aborted."""
    waiting: str = ""
    """Why work is waiting, if not just for a slot."""
    sink_phase: str = ""
    """Empty until reporting ends. Then the label of the final phase that the sink holds, or `unknown`."""
    abandoned: tuple[str, ...] = ()
    """The names of the first 100 jobs that were never seen to go."""

    # The fields below are the engine's own, and may change in any release.
    phase_version: int = 0
    workers: int = 0
    """How many jobs hold a slot, in a map that runs on workers."""
    partial: bool = False
    """This generation leaves some unsuccessful subtasks out, so it does not fail fast."""
    claim: str = ""
    """The digest under which the map took its prefix. It identifies the map even after the task changes."""
    source: Literal["", "open", "sealed"] = ""
    """Whether more items may come. Empty for a map whose size was known from the start."""
    causes: tuple[str, ...] = ()
    backoffs: tuple[tuple[int, tuple[int, ...]], ...] = ()
    """Each time, in milliseconds, with the batches whose back-off ends then."""
    running_since: tuple[tuple[int, int, int], ...] = ()
    """The index, attempt and start in milliseconds of the few attempts that have run the longest."""
    columns: Columns

    @classmethod
    def initial(cls, spec: ArraySpec) -> Self:
        """The status to save before a map's first round."""
        columns = Columns.initial(spec.size)
        return cls(
            uid=spec.uid,
            size=spec.size,
            batch=spec.batch,
            source="open" if spec.open else "",
            columns=columns,
        )

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Self:
        """Read a stored status. Raises ValueError if it is damaged, or was written by a later release."""
        return cls(**stored.decode(saved))

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON, which has no null and never loses a key."""
        return stored.encode(self)

    @property
    def open(self) -> bool:
        """Whether the map's source has not been seen to end, so that `size` counts only the items so far."""
        return self.source == "open"

    @property
    def renewal(self) -> str:
        """The name of the map's present table, or "" if the map still has its first table."""
        return self.claim.removeprefix(RENEWED) if self.claim.startswith(RENEWED) else ""

    @property
    def live(self) -> int:
        """How many jobs hold a slot."""
        if self.batch == "auto":
            return self.workers
        return self.columns.held.count(1) if self.batch == 1 else len(self.job_keys)

    @cached_property
    def job_keys(self) -> tuple[Attempt, ...]:
        """The key of each job that holds a slot, ascending. On workers, each admitted attempt."""
        return tuple(self.columns.job_keys(1 if self.batch == "auto" else self.batch))

    @cached_property
    def in_flight(self) -> Attempts:
        return self.columns.attempts_at(self.columns.phase.where(self.columns.held.selected(), *_IN_FLIGHT))

    @property
    def has_begun(self) -> bool:
        """Whether some attempt counts. If none does, nothing under the prefix is known to be this map's."""
        return self.columns.phase.count(SubtaskPhase.PENDING.value) < self.size

    @property
    def origins(self) -> list[str]:
        """The names, among `generation` and `cached`, of the columns that are not all zeros."""
        return [name for name in ORIGINS if getattr(self.columns, name).largest()]

    def successes_by(self, origin: Literal["generation", "cached"]) -> list[int]:
        """Return a list whose element n counts the successes that have the value n in that column."""
        column, everything = getattr(self.columns, origin), Selection.of_runs(self.size, [range(self.size)])
        successes = self.columns.phase.where(everything, SubtaskPhase.SUCCEEDED.value)
        return [column.where(successes, value).count() for value in range(column.largest() + 1)]

    def counts(self) -> dict[SubtaskPhase, int]:
        return {phase: self.columns.phase.count(phase.value) for phase in SubtaskPhase}

    def subtask(self, index: int) -> Subtask:
        return self.subtasks_at([index])[0]

    def subtasks(self, start: int = 0, stop: int | None = None) -> Iterator[Subtask]:
        indexes = range(self.size)[start:stop]
        # A reader often wants only the first few, so the slices start small.
        length = 64
        while indexes:
            yield from self.subtasks_at(indexes[:length])
            indexes, length = indexes[length:], min(length * 2, PAGE_LENGTH)

    def subtasks_at(self, indexes: Sequence[int]) -> list[Subtask]:
        """The subtasks at `indexes`, which must ascend."""
        phases = self.columns.phases(indexes)
        causes = [
            self.causes[cause] if phase in _HAS_CAUSE else ""
            for phase, cause in zip(phases, self.columns.cause.take(indexes), strict=True)
        ]
        return list(map(Subtask, indexes, phases, self.columns.attempt.take(indexes), causes))

    def errors(self) -> list[ErrorGroup]:
        """The failed subtasks by cause, the most common first. Each prints as `exit code 3: items 0-4, 7`."""
        failed = list(self.columns.phase.find(SubtaskPhase.FAILED.value))
        causes = (self.causes[cause] for cause in self.columns.cause.take(failed))
        return group_by_cause(zip(failed, causes, strict=True))
