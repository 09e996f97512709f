"""A simulated pod, which runs its job's attempts as their fates say."""

import math
from collections.abc import Callable

from attrs import define, evolve, field

from arraynode.core.jobs import ABANDONED, COMMITTED, OUT_OF_MEMORY, Attempt, Job, Outcome, Stage, Verdict
from arraynode.executors import Ending, JobState, Lost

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

Trace = Callable[[str, Attempt], None]


@define(eq=False)
class Pod:
    """A pod that starts after a second, and then runs one attempt in a second, or a whole batch in two."""

    job: Job
    begin: Callable[[Attempt], str]
    """A function that gives an attempt's fate. It is called once for each attempt that the pod takes up."""
    finish: Callable[[Attempt, Outcome], Outcome]
    """A function that records an attempt that ran to its end, and returns how the attempt really ended."""
    trace: Trace
    created_at: float

    state: JobState = field(init=False)
    is_alive: bool = field(init=False, default=True)
    """False once the pod has ended, or has been lost for so long that its map abandons it."""
    next_at: float = field(init=False, default=math.inf)
    attempt: Attempt = field(init=False)
    _position: int = field(init=False, default=0)
    _fate: str = field(init=False)
    _dying_of: Outcome | None = field(init=False, default=None)

    def __attrs_post_init__(self) -> None:
        self.attempt = self.job.key
        self.trace("created", self.attempt)
        self._fate = self.begin(self.attempt)
        stage, waiting = _NEVER_STARTS.get(self._fate, (Stage.STARTING, ""))
        self.state = JobState(stage, self.created_at, waiting, outcomes={})
        if not waiting:
            self.next_at = self.created_at + START_SECONDS

    def kill(self, at: float, outcome: Outcome) -> None:
        """Make the pod commit nothing more, and end at the time `at`. A lost pod is not affected."""
        if self.is_alive and not self.state.lost and (self._dying_of is None or at < self.next_at):
            self._dying_of, self.next_at = outcome, at

    def lose(self, now: float, abandoned_at: float) -> None:
        if self.is_alive and not self.state.lost:
            lost = Lost(now, f"pod {self.job.key.index}-{self.job.key.number}", "is on a lost node")
            self.state, self._dying_of, self.next_at = evolve(self.state, lost=lost), ABANDONED, abandoned_at

    def commit_late(self) -> None:
        for attempt in self.job.attempts[self._position :]:
            self.finish(attempt, COMMITTED)
            self.trace("committed late", attempt)

    def advance(self, now: float) -> None:
        while self.next_at <= now:
            if self._dying_of:
                self._die(self._dying_of)
            elif self.state.stage is Stage.STARTING:
                self._run({})
            elif self._fate in _KILLS_POD:
                self._die(_KILLS_POD[self._fate])
            else:
                self._finish_attempt()

    def _run(self, outcomes: dict[int, Outcome]) -> None:
        self.trace("started", self.attempt)
        # The pod sets its task no limit, so the node enforces the map's.
        self.state = JobState(
            Stage.RUNNING,
            self.next_at,
            timeout_seconds=math.inf,
            outcomes=outcomes,
            current=self.attempt.index,
        )
        count = len(self.job.attempts)
        ends_after = START_SECONDS + min(count, 2) * (self._position + 1) / count
        self.next_at = math.inf if self._fate == "hang" else self.created_at + ends_after

    def _finish_attempt(self) -> None:
        # A pod that runs has a node, so the fates that keep it from starting no longer apply.
        outcome = self.finish(self.attempt, _LEAVES_POD_RUNNING.get(self._fate, COMMITTED))
        if not self.is_alive:  # The task itself deleted its pod.
            return
        self.trace(outcome.verdict.value, self.attempt)
        outcomes = {**(self.state.outcomes or {}), self.attempt.index: outcome}
        if self._position + 1 == len(self.job.attempts):
            self._end(JobState(Stage.ENDED, self.next_at, outcomes=outcomes))
            return
        self._position += 1
        self.attempt = self.job.attempts[self._position]
        self._fate = self.begin(self.attempt)
        self._run(outcomes)

    def _die(self, outcome: Outcome) -> None:
        """End the pod. The attempt that ran leaves no record, so the job table has to write one."""
        self.trace(outcome.verdict.value, self.attempt)
        ending, state = Ending(outcome.verdict, outcome.cause), self.state
        self._end(
            state if state.lost else JobState(Stage.ENDED, self.next_at, "", ending, outcomes=state.outcomes)
        )

    def _end(self, state: JobState) -> None:
        self.state, self.is_alive, self.next_at = state, False, math.inf
        self.trace("ended", self.job.key)
