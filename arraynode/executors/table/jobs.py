"""What the job table knows of each job and map, and what has to be done next. No I/O."""

import enum
import math
from typing import NamedTuple

from attrs import Factory, define, evolve

from arraynode.core import jobs
from arraynode.core.jobs import Attempt, Job, JobReport, Outcomes, Stage, Verdict
from arraynode.core.spec import ArraySpec
from arraynode.executors.backend import Ending, JobState, Lost, Submission
from arraynode.executors.table.pace import SubmitPace
from arraynode.executors.table.records import JobLog, MapRecords
from arraynode.executors.table.states import (
    GIVEN_UP,
    JUDGEMENTS,
    LISTED,
    PRESENCES,
    WISHES,
    Happening,
    Judgement,
    Presence,
    Wish,
)
from copilot.storage import fence
from copilot.storage.fence import Fence

STOPPED = Ending(Verdict.STOPPED, jobs.STOPPED.cause)
VANISHED = Ending(Verdict.SYSTEM, jobs.VANISHED.cause, "Its job was gone, and had left no record.")
ABANDONED = Ending(Verdict.SYSTEM, jobs.ABANDONED.cause)
_QUEUED = JobReport(Stage.QUEUED)
_SUBMITTED = JobState(Stage.QUEUED)
_NO_OUTCOMES = Outcomes()


class Action(enum.StrEnum):
    """Actions that are due together start in this order."""

    CANCEL = "cancel"
    REMOVE = "remove"
    LOOK_UP = "look for earlier records of"
    FOLLOW = "read the new records of"
    JUDGE = "judge"
    SUBMIT = "submit"
    FORGET = "forget"


_ON_RELEASE = {Presence.ENDED: Action.REMOVE, Presence.ABANDONED: Action.CANCEL}
_UNDECIDED = frozenset({Presence.SOUGHT, Presence.UNANSWERED, Presence.DISMISSED})


@define(eq=False)
class TrackedJob:
    """At most one action works on a job at a time. All else that changes the job holds the table's lock."""

    map: "TrackedMap"
    name: str
    job: Job
    inherited: bool = False
    """The job may have begun without this table having seen it."""
    wish: Wish = Wish.RUN
    presence: Presence = Presence.ABSENT
    judgement: Judgement = Judgement.OPEN

    first_poll: int = 0
    """The number of the first poll that must list the job if it exists."""
    may_appear_until: float = 0.0
    state: JobState | None = None
    """The last state that was seen."""
    since: float = 0.0
    lost: Lost | None = None
    """Set while the job is lost, and for good once it is abandoned."""

    ending: Ending | None = None
    """The first ending that was seen, because cancelling a job must not change how it ended."""
    outcomes: Outcomes = _NO_OUTCOMES
    is_recorded: bool = False
    """The records account for the whole job, so an attempt that has no outcome never began."""
    current_since: float | None = None
    """In a batch, when the records last moved on. None while they are not known."""
    record_due: float | None = None
    """Until when the table waits for a record that the job should have left."""
    log: JobLog | None = None

    report: JobReport = _QUEUED
    action: Action | None = None
    """The action that is under way."""
    resting: frozenset[Action] = frozenset()
    """The actions that wait for a timer before they are repeated."""
    failures: int = 0
    trouble: str = ""

    def note(self, happening: Happening) -> None:
        """The one place where a job's states change."""
        self.wish = WISHES[self.wish].get(happening, self.wish)
        self.presence = PRESENCES[self.presence].get(happening, self.presence)
        self.judgement = JUDGEMENTS[self.judgement].get(happening, self.judgement)

    @property
    def is_stopped(self) -> bool:
        return self.wish in (Wish.STOP, Wish.RELEASE)

    @property
    def is_unwanted(self) -> bool:
        return self.is_stopped or self.ending is not None

    @property
    def submission(self) -> Submission:
        job = self.job
        if self.outcomes and len(self.outcomes) < len(job.indexes) and self.judgement is not Judgement.JUDGED:
            job = evolve(
                job, attempts=tuple(each for each in job.attempts if each.index not in self.outcomes)
            )
        return Submission(self.name, job, self.inherited, self.map.latest_spec)

    def note_submitted(self, first_poll: int) -> None:
        self.first_poll, self.state = first_poll, self.state or _SUBMITTED
        self.note(Happening.SUBMITTED)

    def note_looked_up(self, *, finds_jobs: bool) -> None:
        self.note(Happening.LOOKED_UP)
        if self.state is None and self.is_recorded:
            self.note(Happening.SETTLED)
            if self.presence is Presence.HIDDEN:
                self.note(Happening.RULED_OUT)
        elif (
            self.state is None and finds_jobs and (self.outcomes or self.job.started) and not self.is_stopped
        ):
            self.ending = self.ending or VANISHED

    def see(self, state: JobState, now: float) -> None:
        """Take in a poll that lists the job."""
        has_ended = state.stage is Stage.ENDED
        is_back = self.presence not in LISTED or (self.presence is Presence.ENDED and not has_ended)
        if is_back and self.judgement is Judgement.JUDGED:
            self.note(Happening.RETURNED)
        if state.since is not None or self.state is None or self.state.stage is not state.stage:
            self.since = now if state.since is None else state.since
        self.state = state
        self.note(Happening.SEEN_ENDED if has_ended else Happening.SEEN_LIVE)
        if self.ending is None and (ending := state.ending):
            self.ending = STOPPED if self.is_stopped and ending.verdict is Verdict.SYSTEM else ending
        if has_ended and self.ending is None and state.outcomes is None:
            self.ending = STOPPED if self.is_stopped else VANISHED
        self.take_outcomes()
        if self.presence not in GIVEN_UP:
            self._see_lost(state, now)

    def _see_lost(self, state: JobState, now: float) -> None:
        self.lost = lost = state.lost if state.lost and now >= state.lost.since else None
        if lost and now >= lost.since + self.map.spec.lost_timeout_seconds:
            is_cut_short = self.ending is None or self.ending.verdict in (Verdict.SYSTEM, Verdict.STOPPED)
            if self.presence is Presence.LIVE and is_cut_short:
                self.ending = evolve(ABANDONED, message=f"It was abandoned: {lost.name} {lost.reason}.")
            self.note(Happening.LOST_TOO_LONG)
            self.resting = frozenset()

    def take_outcomes(self) -> None:
        """Settle a job that has ended, if its backend says what its records hold."""
        state = self.state if self.presence in LISTED and not (self.ending or self.action) else None
        if state and state.stage is Stage.ENDED and state.outcomes is not None:
            self.outcomes |= state.outcomes
            self.note(Happening.SETTLED)

    def drop_log(self) -> None:
        if self.log:
            self.log.close()
        self.log = None

    def miss(self, polled_at: float, *, finds_jobs: bool) -> None:
        """Take in a poll that would have listed the job if it were there."""
        if self.presence in LISTED and self.judgement is not Judgement.JUDGED:
            self.ending = self.ending or (STOPPED if self.is_stopped else VANISHED)
        self.note(Happening.MISSED)
        if polled_at >= self.may_appear_until:
            self.note(Happening.RULED_OUT if finds_jobs else Happening.UNFINDABLE)

    def next_action(self, *, looks_up: bool) -> Action | None:
        """Return the action that is due. `looks_up` is false if the backend reads inherited records."""
        presence, is_released, is_unwanted = self.presence, self.wish is Wish.RELEASE, self.is_unwanted
        if self.wish is Wish.UNCLAIMED or presence in _UNDECIDED:
            return None
        if presence is Presence.MAY_APPEAR and is_unwanted:
            return None
        if presence is Presence.LIVE:
            return Action.CANCEL if is_unwanted else Action.FOLLOW if self._has_records_coming() else None
        if looks_up and self.judgement is Judgement.UNREAD and not (self.state or is_released or self.ending):
            return Action.LOOK_UP
        if presence is Presence.HIDDEN and is_unwanted:
            return Action.CANCEL
        if is_released:
            return _ON_RELEASE.get(presence, Action.FORGET)
        if self.judgement is Judgement.JUDGED:
            return None
        return Action.JUDGE if is_unwanted or self.state else Action.SUBMIT

    def describe(self) -> JobReport:
        state, is_alive = self.state, self.presence is Presence.LIVE
        if self.judgement is Judgement.JUDGED or (self.wish is Wish.RELEASE and state and not is_alive):
            may_run_on = self.presence in GIVEN_UP or bool(state and state.may_run_on)
            return JobReport(Stage.ENDED, self.since, outcomes=self.outcomes, abandoned=may_run_on)
        if self.wish is Wish.UNCLAIMED:
            return JobReport(Stage.QUEUED, unclaimed=True)
        if state is None or state is _SUBMITTED:
            return _QUEUED
        outcomes = self.outcomes | state.outcomes if state.outcomes else self.outcomes
        if self.ending or not is_alive:
            # A job has not ended until it is judged, and no timeout may run meanwhile.
            stage = Stage.RUNNING if state.stage in (Stage.RUNNING, Stage.ENDED) else Stage.QUEUED
            return JobReport(stage, self.since, outcomes=outcomes if is_alive else {})
        if state.stage is not Stage.RUNNING:
            return JobReport(state.stage, self.since, outcomes=outcomes, waiting=state.waiting)
        current, since = self._current(state)
        # Only the job can tell its task's time from a transfer's, so the node's clock yields to it.
        if (limit := self.map.spec.timeout_seconds) and _keeps_time(state, limit):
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


class MapKey(NamedTuple):
    uid: str
    prefix: str | None
    ids: tuple[str, ...]
    """How the names of the map's jobs may begin. See `Backend.map_ids`."""


@define(eq=False)
class TrackedMap:
    """A map's jobs, and what its node is told of them. The table keeps it for as long as it has a job."""

    spec: ArraySpec
    key: MapKey
    records: MapRecords
    pace: SubmitPace
    fence: Fence = Factory(fence.current)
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

    def publish(self, job: TrackedJob) -> bool:
        """Bring what the node is told of the job up to date. Returns whether any of that has changed."""
        key, state, lost = job.job.key, job.state, job.lost
        if lost and job.presence in GIVEN_UP:
            self.abandoned[key] = lost.name
        if job.presence is Presence.DISMISSED:
            return self.withdraw(job)
        is_awaited = job.presence in (Presence.LIVE, Presence.ENDED)
        blocking = state.waiting if state and state.blocks_map and job.presence is Presence.LIVE else ""
        has_news = _put(self.lost, key, f"{lost.name} {lost.reason}" if lost and is_awaited else "")
        has_news |= _put(self.troubles, key, job.trouble or blocking)
        if (report := job.describe()) == job.report:
            return has_news
        job.report = self.reports[key] = report
        return True

    def withdraw(self, job: TrackedJob) -> bool:
        """Tell the node no more of the job. Returns whether the job was still reported."""
        key = job.job.key
        self.troubles.pop(key, None)
        self.lost.pop(key, None)
        self.fatal.discard(key)
        job.drop_log()
        return self.reports.pop(key, None) is not None


def _keeps_time(state: JobState, limit: float | str) -> bool:
    """Whether the job ends its task in time. A job that keeps any limit also follows a placeholder."""
    own = state.timeout_seconds or 0
    return own < math.inf if isinstance(limit, str) else own <= limit


def _put(texts: dict[Attempt, str], key: Attempt, text: str) -> bool:
    """Keep the text unless it is empty, and return whether it differs from the one before."""
    before = texts.pop(key, "")
    if text:
        texts[key] = text
    return text != before
