"""What the job table knows of each job and map, and what has to be done next. No I/O."""

import enum
import math
import time
from typing import NamedTuple

from attrs import Factory, define, evolve

from arraynode.core import jobs
from arraynode.core.jobs import Attempt, Job, JobReport, Outcomes, Stage, Verdict
from arraynode.core.spec import ArraySpec
from arraynode.executors.backend import Ending, JobState, Lost, Submission
from arraynode.executors.table.records import JobLog, MapRecords
from copilot.limits.backoff import Backoff

STOPPED = Ending(Verdict.STOPPED, jobs.STOPPED.cause)
VANISHED = Ending(Verdict.SYSTEM, jobs.VANISHED.cause, "Its job was gone, and had left no record.")
ABANDONED = Ending(Verdict.SYSTEM, jobs.ABANDONED.cause)
MAX_SUBMITS_AT_ONCE = 8
_QUEUED = JobReport(Stage.QUEUED)
_SUBMITTED = JobState(Stage.QUEUED)
_NO_OUTCOMES = Outcomes()


class Action(enum.Enum):
    """Those that are due together start in this order."""

    CANCEL = "cancel"
    REMOVE = "remove"
    LOOK_UP = "look for earlier records of"
    FOLLOW = "read the new records of"
    JUDGE = "judge"
    SUBMIT = "submit"
    FORGET = "forget"


@define(eq=False)
class TrackedJob:
    """At most one action works on it at a time. All else that changes it holds the table's lock."""

    map: "TrackedMap"
    name: str
    job: Job
    inherited: bool = False
    unclaimed: bool = False
    """It was found, and only the node knows the rest of its batch, or that it is the map's own."""
    stopping: bool = False
    released: bool = False

    needs_look_up: bool = False
    may_be_hidden: bool = False
    """It may run though no poll lists it, so it is cancelled all the same."""
    first_poll: int = 0
    """The number of the first poll that must list it if it exists."""
    awaits_poll: bool = False
    may_appear_until: float = 0.0

    state: JobState | None = None
    """The last that was seen. None if it has never existed, as far as is known."""
    is_listed: bool = False
    since: float = 0.0
    ending: Ending | None = None
    """The first that was seen: cancelling a job must not change how it ended."""
    outcomes: Outcomes = _NO_OUTCOMES
    is_recorded: bool = False
    """Its records account for all of it: any attempt that has no outcome never began."""
    current_since: float | None = None
    """In a batch, when its records last moved on. None while they are not known."""
    record_due: float | None = None
    """Until when a record that it should have left is waited for."""
    log: JobLog | None = None
    is_judged: bool = False
    lost: Lost | None = None
    """Set while it is lost, and for good once it is abandoned."""
    is_abandoned: bool = False
    """It counts as ended, though it is still listed."""
    is_dismissed: bool = False
    """It is abandoned, released and cancelled. It is kept only so that it is not adopted again."""

    report: JobReport = _QUEUED
    is_busy: bool = False
    resting: frozenset[Action] = frozenset()
    failures: int = 0
    trouble: str = ""

    @property
    def is_alive(self) -> bool:
        is_followed = self.is_listed and not self.is_abandoned
        return is_followed and self.state is not None and self.state.stage is not Stage.ENDED

    @property
    def is_expected(self) -> bool:
        """Whether a poll that leaves it out is news."""
        return self.is_listed or self.awaits_poll or bool(self.may_appear_until)

    @property
    def is_unwanted(self) -> bool:
        return self.stopping or self.released or self.ending is not None

    @property
    def submission(self) -> Submission:
        job = self.job
        if 0 < len(self.outcomes) < len(job.indexes) and not self.is_judged:
            job = evolve(
                job, attempts=tuple(each for each in job.attempts if each.index not in self.outcomes)
            )
        return Submission(self.name, job, self.inherited, self.map.latest_spec)

    def note_submitted(self, first_poll: int) -> None:
        self.first_poll, self.may_be_hidden, self.may_appear_until = first_poll, False, 0.0
        if self.state is None:
            self.state, self.is_listed = _SUBMITTED, True

    def note_looked_up(self, *, finds_jobs: bool) -> None:
        self.needs_look_up = False
        if self.state is None and self.is_recorded:
            self.is_judged, self.may_be_hidden = True, False
        elif self.state is None and finds_jobs and (self.outcomes or self.job.started) and not self.stopping:
            self.ending = self.ending or VANISHED

    def see(self, state: JobState) -> None:
        if self.is_judged and not self.is_listed:
            # A submit that was given up on has taken effect after all.
            self.stopping, self.is_judged = True, False
        if state.since is not None or self.state is None or self.state.stage is not state.stage:
            self.since = time.time() if state.since is None else state.since
        self.state, self.is_listed = state, True
        self.awaits_poll = self.may_be_hidden = False
        self.may_appear_until = 0.0
        if self.ending is None and (ending := state.ending):
            self.ending = STOPPED if self.stopping and ending.verdict is Verdict.SYSTEM else ending
        if state.stage is Stage.ENDED and self.ending is None and state.outcomes is None:
            self.ending = STOPPED if self.stopping else VANISHED
        self.take_outcomes(state)
        if not self.is_abandoned:
            self._see_lost(state)

    def _see_lost(self, state: JobState) -> None:
        now = time.time()
        self.lost = lost = state.lost if state.lost and now >= state.lost.since else None
        if lost and now >= lost.since + self.map.spec.lost_timeout_seconds:
            is_cut_short = self.ending is None or self.ending.verdict in (Verdict.SYSTEM, Verdict.STOPPED)
            if self.is_alive and is_cut_short:
                self.ending = evolve(ABANDONED, message=f"It was abandoned: {lost.name} {lost.reason}.")
            self.is_abandoned, self.resting = True, frozenset()

    def take_outcomes(self, state: JobState) -> None:
        """A job that ended, and whose backend says what its records hold, needs no other judging."""
        if state.stage is Stage.ENDED and state.outcomes is not None and not (self.ending or self.is_busy):
            self.outcomes, self.is_judged = self.outcomes | state.outcomes, True

    def drop_log(self) -> None:
        if self.log:
            self.log.close()
        self.log = None

    def miss(self, polled_at: float) -> None:
        """Take in a poll that would have listed it if it were there."""
        if self.is_listed and not self.is_judged:
            self.ending = self.ending or (STOPPED if self.stopping else VANISHED)
        if polled_at >= self.may_appear_until:
            self.may_appear_until = 0.0
        self.is_listed = self.awaits_poll = False

    def next_action(self) -> Action | None:
        if self.awaits_poll or (self.is_unwanted and self.may_appear_until):
            return None
        if self.unclaimed and not self.released:
            return None
        if self.is_alive:
            return (
                Action.CANCEL if self.is_unwanted else Action.FOLLOW if self._has_records_coming() else None
            )
        if self.needs_look_up and self.state is None and not (self.released or self.ending):
            return Action.LOOK_UP
        if self.is_unwanted and self.may_be_hidden:
            return Action.CANCEL
        if self.released and self.is_abandoned and self.is_listed:
            return None if self.is_dismissed else Action.CANCEL
        if self.released:
            return Action.REMOVE if self.is_listed else Action.FORGET
        if self.is_judged:
            return None
        return Action.JUDGE if self.is_unwanted or self.state else Action.SUBMIT

    def describe(self) -> JobReport:
        state = self.state
        if self.is_judged or (self.released and state and not self.is_alive):
            may_run_on = self.is_abandoned or bool(state and state.may_run_on)
            return JobReport(Stage.ENDED, self.since, outcomes=self.outcomes, abandoned=may_run_on)
        if self.unclaimed:
            return JobReport(Stage.QUEUED, unclaimed=True)
        if state is None or state is _SUBMITTED:
            return _QUEUED
        outcomes = self.outcomes | state.outcomes if state.outcomes else self.outcomes
        if self.ending or not self.is_alive:
            # It has not ended until it is judged, and no timeout may run meanwhile.
            stage = Stage.RUNNING if state.stage in (Stage.RUNNING, Stage.ENDED) else Stage.QUEUED
            return JobReport(stage, self.since, outcomes=outcomes if self.is_alive else {})
        if state.stage is not Stage.RUNNING:
            return JobReport(state.stage, self.since, outcomes=outcomes, waiting=state.waiting)
        current, since = self._current(state)
        # Only the job can tell its task's time from a transfer's, so the node's clock yields to it.
        if (limit := self.map.spec.timeout_seconds) and (state.timeout_seconds or limit) <= limit:
            since = math.inf
        return JobReport(Stage.RUNNING, since, current, outcomes, state.waiting)

    def _current(self, state: JobState) -> tuple[int | None, float]:
        if state.outcomes is not None:
            return state.current, self.since
        attempts = self.job.attempts
        if len(attempts) == 1:
            return self.job.key.index, self.since
        if self.current_since is None or self.is_recorded or len(self.outcomes) == len(attempts):
            return None, self.since
        return attempts[len(self.outcomes)].index, max(self.current_since, self.since)

    def _has_records_coming(self) -> bool:
        state = self.state
        is_running = state is not None and state.stage is Stage.RUNNING and state.outcomes is None
        return is_running and not self.is_recorded and len(self.job.indexes) > 1


@define
class SubmitPace:
    """How many submits may be out. Each answered round of them doubles it, and an error takes it to 1."""

    limit: int = MAX_SUBMITS_AT_ONCE
    out: int = 0
    trouble: str = ""
    _size: int = 1
    _paused_until: float = 0.0
    _backoff: Backoff = Factory(Backoff)

    @property
    def has_room(self) -> bool:
        return self.out < self._size and time.monotonic() >= self._paused_until

    def succeeded(self) -> None:
        if time.monotonic() >= self._paused_until:
            self._size, self.trouble = min(self._size + 1, self.limit), ""
            self._backoff.reset()

    def failed(self, trouble: str, at_least_seconds: float) -> float:
        """Returns the length of the pause. The errors of submits that were out together count as one."""
        now = time.monotonic()
        seconds = self._paused_until - now if now < self._paused_until else self._backoff.next()
        seconds = max(seconds, at_least_seconds)
        self._size, self.trouble, self._paused_until = 1, trouble, now + seconds
        return seconds


class MapKey(NamedTuple):
    uid: str
    prefix: str | None
    ids: tuple[str, ...]
    """See `Backend.map_ids`."""


@define(eq=False)
class TrackedMap:
    """Kept for just as long as the map has a job."""

    spec: ArraySpec
    key: MapKey
    records: MapRecords
    pace: SubmitPace
    jobs: dict[Attempt, TrackedJob] = Factory(dict)
    reports: dict[Attempt, JobReport] = Factory(dict)
    troubles: dict[Attempt, str] = Factory(dict)
    lost: dict[Attempt, str] = Factory(dict)
    """What is wrong with each lost job that is still waited for."""
    abandoned: dict[Attempt, str] = Factory(dict)
    """The name of each abandoned job."""
    due: dict[TrackedJob, Action] = Factory(dict)
    to_submit: dict[TrackedJob, None] = Factory(dict)
    fatal: set[Attempt] = Factory(set)
    """Jobs that failed for a cause that every item shares. While there is one, no more are submitted."""

    def latest_spec(self) -> ArraySpec:
        return self.spec

    @property
    def blocked(self) -> str:
        if self.pace.trouble and any(not (job.state or job.is_unwanted) for job in self.jobs.values()):
            return self.pace.trouble
        return min(self.troubles.values(), default="")
