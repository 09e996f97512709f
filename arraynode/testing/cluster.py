"""A simulated pod, and the records that it leaves in storage."""

import math
from array import array
from collections import defaultdict
from collections.abc import Callable
from typing import Protocol

from attrs import define, field

from arraynode.core.jobs import (
    ABANDONED,
    COMMITTED,
    OUT_OF_MEMORY,
    STOPPED,
    Attempt,
    Job,
    JobReport,
    Outcome,
    Stage,
    Verdict,
)

EVICTED = Outcome(Verdict.SYSTEM, "evicted")
START_SECONDS = 1.0

_LEAVES_POD_RUNNING = {
    "succeed": COMMITTED,
    "fail": Outcome(Verdict.USER, "exit code 1"),
    "permanent": Outcome(Verdict.PERMANENT, "its input is gone"),
}
_KILLS_POD = {
    "oom": OUT_OF_MEMORY,
    "evict": EVICTED,
    "fatal": Outcome(Verdict.FATAL, "the image name is invalid"),
}
_NEVER_STARTS = {
    "unschedulable": (Stage.UNSCHEDULABLE, "no node has room"),
    "stuck": (Stage.STARTING, "the image cannot be pulled"),
}
FATES = (*_LEAVES_POD_RUNNING, *_KILLS_POD, *_NEVER_STARTS, "hang")


class Records(Protocol):
    """What the attempts of one map leave in storage."""

    def read(self, job: Job) -> tuple[dict[int, Outcome], Attempt | None]:
        """The recorded outcomes, and the first attempt with no record. None if they account for the job."""

    def finish(self, attempt: Attempt, outcome: Outcome) -> Outcome:
        """Record an attempt that ran to its end with this fate, and return how it really ended."""

    def die(self, attempt: Attempt, outcome: Outcome) -> None:
        """The attempt's pod has ended before it."""

    def close(self) -> None: ...


class PackedRecords:
    """The records of a map with no task: in memory, and small enough for ten million subtasks."""

    def __init__(self, size: int) -> None:
        """`size` is where it starts: an open map grows."""
        self._committed = array("i", [-1]) * size
        # By attempt number, then index: a tuple for each failure would slow every garbage collection.
        self._errors: defaultdict[int, dict[int, Outcome]] = defaultdict(dict)

    def read(self, job: Job) -> tuple[dict[int, Outcome], Attempt | None]:
        outcomes = {}
        for index, number in job.attempts:
            if index < len(self._committed) and self._committed[index] == number:
                outcomes[index] = COMMITTED
            elif error := self._errors[number].get(index):
                outcomes[index] = error
        return outcomes, next((each for each in job.attempts if each.index not in outcomes), None)

    def finish(self, attempt: Attempt, outcome: Outcome) -> Outcome:
        if outcome is COMMITTED:
            if (lacking := attempt.index + 1 - len(self._committed)) > 0:
                self._committed += array("i", [-1]) * lacking
            self._committed[attempt.index] = max(attempt.number, self._committed[attempt.index])
        else:
            self._errors[attempt.number][attempt.index] = outcome
        return outcome

    def die(self, attempt: Attempt, outcome: Outcome) -> None:
        pass

    def close(self) -> None:
        pass


@define(eq=False)
class Pod:
    """Starts after a second. Then it runs one attempt in a second, or a whole batch in two."""

    job: Job
    records: Records
    begin: Callable[[Attempt], str]
    """Called once for each attempt that the pod takes up. Returns its fate."""
    note: Callable[[str, Attempt], None]
    created_at: float

    report: JobReport = field(init=False)
    next_at: float = field(init=False, default=math.inf)
    position: int = field(init=False, default=0)
    attempt: Attempt = field(init=False)
    """The job's attempt at that position."""
    deleted: bool = field(init=False, default=False)
    """It will be gone from the cluster once it has ended."""
    _fate: str = field(init=False)
    _dying_of: Outcome | None = field(init=False, default=None)

    def __attrs_post_init__(self) -> None:
        self.attempt = self.job.key
        self.note("created", self.attempt)
        self._fate = self.begin(self.attempt)
        stage, waiting = _NEVER_STARTS.get(self._fate, (Stage.STARTING, ""))
        self.report = JobReport(stage, self.created_at, waiting=waiting)
        if not waiting:
            self.next_at = self.created_at + START_SECONDS

    @property
    def alive(self) -> bool:
        return self.report.stage is not Stage.ENDED

    def kill(self, at: float, outcome: Outcome = STOPPED) -> None:
        """From now on it commits nothing, and at `at` it ends."""
        if self.alive and self._dying_of is not ABANDONED and (self._dying_of is None or at < self.next_at):
            self._dying_of, self.next_at = outcome, at

    def lose(self, until: float) -> None:
        """Nothing is heard of it, and nothing stops it, until it is abandoned."""
        if self.alive and self._dying_of is not ABANDONED:
            self._dying_of, self.next_at = ABANDONED, until

    def commit_late(self) -> None:
        for attempt in self.job.attempts[self.position :]:
            self.records.finish(attempt, COMMITTED)
            self.note("committed late", attempt)

    def advance(self, now: float) -> None:
        while self.next_at <= now:
            if self._dying_of:
                self._die(self._dying_of)
            elif self.report.stage is Stage.STARTING:
                self._run({})
            elif self._fate in _KILLS_POD:
                self._die(_KILLS_POD[self._fate])
            else:
                self._finish_attempt()

    def _run(self, outcomes: dict[int, Outcome]) -> None:
        self.note("started", self.attempt)
        self.report = JobReport(Stage.RUNNING, self.next_at, self.attempt.index, outcomes)
        count = len(self.job.attempts)
        ends_after = START_SECONDS + min(count, 2) * (self.position + 1) / count
        self.next_at = math.inf if self._fate == "hang" else self.created_at + ends_after

    def _finish_attempt(self) -> None:
        # A pod that runs has a node, so the fates that keep it from starting no longer apply.
        outcome = self.records.finish(self.attempt, _LEAVES_POD_RUNNING.get(self._fate, COMMITTED))
        if self.report.stage is Stage.ENDED:  # The task itself deleted its pod.
            return
        if self.position + 1 == len(self.job.attempts):
            self._end(outcome)
            return
        outcomes = self._with(outcome)
        self.position += 1
        self.attempt = self.job.attempts[self.position]
        self._fate = self.begin(self.attempt)
        self._run(outcomes)

    def _die(self, outcome: Outcome) -> None:
        self.records.die(self.attempt, outcome)
        self._end(outcome)

    def _end(self, outcome: Outcome) -> None:
        outcomes = self._with(outcome)
        self.report = JobReport(Stage.ENDED, self.next_at, outcomes=outcomes, abandoned=outcome is ABANDONED)
        self.next_at = math.inf
        self.note("ended", self.job.key)

    def _with(self, outcome: Outcome) -> dict[int, Outcome]:
        self.note(outcome.verdict.value, self.attempt)
        return {**self.report.outcomes, self.attempt.index: outcome}
