"""One map's share of a simulated cluster: its pods, and the records that they leave in storage."""

import math
from array import array
from collections import defaultdict
from collections.abc import Callable

from attrs import define, field

from arraynode.core.jobs import (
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


class Records:
    """Commit and error records, small enough for ten million subtasks."""

    def __init__(self, size: int) -> None:
        """`size` is where it starts: an open map grows."""
        self._committed = array("i", [-1]) * size
        # By attempt number, then index: a tuple for each failure would slow every garbage collection.
        self._errors: defaultdict[int, dict[int, Outcome]] = defaultdict(dict)

    def write(self, attempt: Attempt, outcome: Outcome) -> None:
        if outcome is COMMITTED:
            if (lacking := attempt.index + 1 - len(self._committed)) > 0:
                self._committed += array("i", [-1]) * lacking
            self._committed[attempt.index] = attempt.number
        else:
            self._errors[attempt.number][attempt.index] = outcome

    def read(self, job: Job) -> dict[int, Outcome]:
        numbers = self._committed
        committed = {
            at: COMMITTED for at, number in job.attempts if at < len(numbers) and numbers[at] == number
        }
        errors = {index: self._errors[number].get(index) for index, number in job.attempts}
        return {index: outcome for index, outcome in errors.items() if outcome} | committed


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
    deleted: bool = field(init=False, default=False)
    """It will be gone from the cluster once it has ended."""
    _fate: str = field(init=False)
    _dying_of: Outcome | None = field(init=False, default=None)

    def __attrs_post_init__(self) -> None:
        self.note("created", self.job.key)
        self._fate = self.begin(self.job.key)
        stage, waiting = _NEVER_STARTS.get(self._fate, (Stage.STARTING, ""))
        self.report = JobReport(stage, self.created_at, waiting=waiting)
        if not waiting:
            self.next_at = self.created_at + START_SECONDS

    @property
    def alive(self) -> bool:
        return self.report.stage is not Stage.ENDED

    @property
    def attempt(self) -> Attempt:
        return self.job.attempts[self.position]

    def kill(self, at: float, outcome: Outcome = STOPPED) -> None:
        """From now on it commits nothing, and at `at` it ends."""
        if self.alive and (self._dying_of is None or at < self.next_at):
            self._dying_of, self.next_at = outcome, at

    def advance(self, now: float) -> None:
        while self.next_at <= now:
            if self._dying_of:
                self._end(self._dying_of)
            elif self.report.stage is Stage.STARTING:
                self._run({})
            elif self._fate in _KILLS_POD:
                self._end(_KILLS_POD[self._fate])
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
        outcome = _LEAVES_POD_RUNNING.get(self._fate, COMMITTED)
        self.records.write(self.attempt, outcome)
        if self.position + 1 == len(self.job.attempts):
            self._end(outcome)
            return
        outcomes = self._with(outcome)
        self.position += 1
        self._fate = self.begin(self.attempt)
        self._run(outcomes)

    def _end(self, outcome: Outcome) -> None:
        self.report = JobReport(Stage.ENDED, self.next_at, outcomes=self._with(outcome))
        self.next_at = math.inf
        self.note("ended", self.job.key)

    def _with(self, outcome: Outcome) -> dict[int, Outcome]:
        self.note(outcome.verdict.value, self.attempt)
        return {**self.report.outcomes, self.attempt.index: outcome}
