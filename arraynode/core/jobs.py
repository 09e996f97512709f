"""What the engine asks an executor to run, and what it hears back.

A *job* is one process or pod. It carries one attempt of each unfinished subtask of a batch and runs
them in index order. With the default batch of 1, a job is one attempt.
"""

import enum
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain
from operator import attrgetter

from attrs import field, frozen

from arraynode.core.sizes import Size
from copilot.formats.attempts import NO_ATTEMPTS, Attempts
from copilot.formats.attempts import Attempt as Attempt


@frozen
class LazyAttempts:
    """The attempts of a batch, with no object for each."""

    indexes: Sequence[int]
    retries: Mapping[int, int]
    """By index, the numbers that are not 0."""

    def __iter__(self) -> Iterator[Attempt]:
        return (Attempt(index, self.retries.get(index, 0)) for index in self.indexes)


@frozen(repr=False)
class Job:
    _attempts: tuple[Attempt, ...] | LazyAttempts = field(eq=tuple)
    spot: bool = False
    """Whether the job may run on a spot node."""
    memory_doublings: int = 0
    """How often its subtasks outgrew their memory. See `PodOptions.resources_after`."""
    started: bool = False
    """Whether a saved status says that the job ran. A started job that cannot be found has vanished."""
    follows_success: bool = field(default=False, eq=False)
    """Whether an item of its map has run and succeeded. If so, storage's refusal of a login is waited for."""
    is_worker: bool = False
    """The job takes its attempts from its orders. The index of its key is the worker's number."""
    is_for_one: bool = False
    """The job is a worker that was made for one attempt."""
    size: Size = field(factory=dict, hash=False)
    """The job's amounts of those resources, and of the timeout, that differ by item."""

    def __repr__(self) -> str:
        rest = f"spot={self.spot}, memory_doublings={self.memory_doublings}, started={self.started}"
        return f"Job(attempts={self.attempts}, {rest})"

    @cached_property
    def attempts(self) -> tuple[Attempt, ...]:
        """The attempts in index order. For a large batch, `indexes` is far cheaper."""
        return tuple(self._attempts)

    @property
    def indexes(self) -> Sequence[int]:
        """The subtasks' indexes, ascending, and as a `range` if they are consecutive."""
        if isinstance(self._attempts, LazyAttempts):
            return self._attempts.indexes
        indexes = [index for index, _ in self._attempts]
        run = range(indexes[0], indexes[-1] + 1)
        return run if len(run) == len(indexes) else indexes

    @property
    def key(self) -> Attempt:
        """The job's first attempt, which names the job: no other job of the map begins with it."""
        return next(iter(self._attempts))


class Verdict(enum.Enum):
    """How an attempt ended, and so who pays for it."""

    COMMITTED = "committed"
    """The attempt's commit record is in storage."""
    USER = "user"
    """The task's own fault. Spends `retries`."""
    SYSTEM = "system"
    """The platform's fault. Spends `system_retries`."""
    PERMANENT = "permanent"
    """No retry can mend the failure."""
    FATAL = "fatal"
    """No retry can mend the failure, and every item shares the cause: the map fails at once."""
    STOPPED = "stopped"
    """The attempt was told to stop, and had not committed."""


@frozen
class Outcome:
    verdict: Verdict
    cause: str = ""
    """A few words that many items can share, such as `exit code 3`.

    It goes into statuses and events, so it never holds a log line or an item's value.
    """


COMMITTED = Outcome(Verdict.COMMITTED)
STOPPED = Outcome(Verdict.STOPPED, "stopped")
OUT_OF_MEMORY = Outcome(Verdict.USER, "out of memory")
"""The one outcome that can earn a subtask more memory."""
ABORTED_ALONE = Outcome(Verdict.PERMANENT, "aborted")
"""A user has ended this one item, and the map goes on."""
VANISHED = Outcome(Verdict.SYSTEM, "vanished")
ABANDONED = Outcome(Verdict.SYSTEM, "abandoned: it was never seen to end")


_START = attrgetter("start")


class Outcomes(Mapping[int, Outcome]):
    """Outcomes by index, in which a run of commits costs as much as one. It never changes.

    The runs may come in any order, and may overlap. An index in `others` has that outcome even within a run.
    """

    __slots__ = ("_committed", "_others")

    def __init__(self, committed: Iterable[range] = (), others: Mapping[int, Outcome] = {}) -> None:
        runs = list(filter(None, committed))
        if runs and any(run.step != 1 for run in runs):
            raise ValueError("a run of committed indexes must have a step of 1")
        self._others: dict[int, Outcome] = {}
        for index, outcome in others.items():
            if outcome.verdict is Verdict.COMMITTED:
                runs.append(range(index, index + 1))
            else:
                self._others[index] = outcome
        if len(runs) > 1:
            runs = _joined(runs)
        self._committed = tuple(_without(runs, sorted(self._others)) if self._others else runs)

    @classmethod
    def of(cls, outcomes: Mapping[int, Outcome]) -> "Outcomes":
        return outcomes if type(outcomes) is Outcomes else cls((), outcomes)

    @property
    def committed(self) -> Sequence[range]:
        """The runs of committed indexes, ascending, with adjacent runs joined."""
        return self._committed

    @property
    def others(self) -> Mapping[int, Outcome]:
        """Every outcome that is not a commit."""
        return self._others

    def __getitem__(self, index: int) -> Outcome:
        after = bisect_right(self._committed, index, key=_START)
        return COMMITTED if after and index in self._committed[after - 1] else self._others[index]

    def __iter__(self) -> Iterator[int]:
        return iter(sorted(chain(*self._committed, self._others)))

    def __len__(self) -> int:
        return sum(map(len, self._committed)) + len(self._others)

    def __bool__(self) -> bool:
        return bool(self._committed or self._others)

    def __eq__(self, other: object) -> bool:
        if type(other) is Outcomes:
            return self._committed == other._committed and self._others == other._others
        return isinstance(other, Mapping) and len(self) == len(other) and super().__eq__(other)

    def __or__(self, newer: Mapping[int, Outcome]) -> "Outcomes":
        newer = Outcomes.of(newer)
        if not (self and newer):
            return self or newer
        kept = {index: outcome for index, outcome in self._others.items() if index not in newer}
        return Outcomes(self._committed + newer._committed, kept | newer._others)

    def __repr__(self) -> str:
        return f"Outcomes({list(self._committed)}, {self._others})"


def _joined(runs: list[range]) -> list[range]:
    joined: list[range] = []
    for run in sorted(runs, key=_START):
        if joined and run.start <= joined[-1].stop:
            joined[-1] = range(joined[-1].start, max(joined[-1].stop, run.stop))
        else:
            joined.append(run)
    return joined


def _without(runs: list[range], indexes: list[int]) -> Iterator[range]:
    for run in runs:
        cuts = indexes[bisect_right(indexes, run.start - 1) : bisect_right(indexes, run.stop - 1)]
        yield from filter(None, map(range, [run.start, *(cut + 1 for cut in cuts)], [*cuts, run.stop]))


class Stage(enum.Enum):
    QUEUED = "queued"
    """The job was asked for, and is not yet created or not yet placed. No timeout runs."""
    UNSCHEDULABLE = "unschedulable"
    STARTING = "starting"
    RUNNING = "running"
    ENDED = "ended"
    """Nothing of the job runs or ever will, and its outcomes are complete."""


@frozen
class JobReport:
    stage: Stage
    since: float = 0.0
    """When the stage began, or while RUNNING when the current subtask did, on the node's clock."""
    current: int | None = None
    """While RUNNING, the index of the subtask that runs."""
    outcomes: Mapping[int, Outcome] = field(factory=dict)
    """The outcomes by index. Once the job has ENDED, a subtask with no outcome never started.

    A job that was created and then died has an outcome for the subtask that ran or was next.
    """
    waiting: str = ""
    """Why the job does not run yet, if a person would want to know."""
    unclaimed: bool = False
    """The executor found the job, and does not know its batch. A `launch` tells it, and starts nothing."""
    abandoned: bool = False
    """The job counts as ENDED, but may yet run its remaining attempts, so none of those counts."""


@frozen(kw_only=True)
class Progress:
    """What has become of the attempts of an `Assignment`."""

    committed: Attempts = NO_ATTEMPTS
    """The attempts whose commit records are durable."""
    failed: Mapping[Attempt, Outcome] = field(factory=dict)
    """The attempts that have ended in any other way. Their processes are gone."""
    running: Attempts = NO_ATTEMPTS
    unstarted: Attempts = NO_ATTEMPTS
    """Once the map is over: the attempts that have no record, and that no worker holds."""
    is_clear: bool = True
    """Nothing is left of the map's attempts or workers, so the map may be done."""
    workers: int = 0
    """How many jobs exist as workers, or may yet."""
    window: int | None = None
    """How many attempts those workers want in flight. None if the parallelism counts items, and no jobs."""


@frozen
class Observation:
    """All that an executor knows of one map."""

    jobs: Mapping[Attempt, JobReport] = field(factory=dict)
    """The report of each job that was found, launched or told to stop, until its release is complete."""
    ready: bool = True
    """False while the executor cannot tell which jobs exist. The node then asks nothing of it."""
    blocked: str = ""
    """Why no job can be created for now, such as a quota. The map waits and spends nothing."""
    refused: bool = False
    """The executor was never ready, and waiting will not mend what blocks it, such as a wrong login."""
    waiting: str = ""
    """What is wrong with a job that may never be seen to end. The other jobs go on."""
    abandoned: Sequence[str] = ()
    """What people call the abandoned jobs that still exist."""
    progress: Progress | None = None
    """The answer to an `Assignment`, which takes the place of `jobs`."""

    @property
    def is_clear(self) -> bool:
        return self.progress.is_clear if self.progress else not self.jobs
