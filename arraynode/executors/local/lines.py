"""The two ways in which a map's attempts wait for a slot: in jobs, or as ranges. No I/O and no locks."""

import itertools
import time
from collections import OrderedDict, deque
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from attrs import Factory, define

from arraynode.core.assignment import Assignment
from arraynode.core.jobs import COMMITTED, STOPPED, Attempt, Outcome, Outcomes, Progress, Stage, Verdict
from arraynode.core.spec import ArraySpec
from arraynode.executors.backend import JobState, Submission
from arraynode.executors.pool.ledger import Ledger
from copilot.formats.attempts import Attempts
from copilot.job.lots import LotNews

_LOT_SECONDS = 0.05
"""How much work a lot should hold: far more than a message costs, and less than a person notices."""
_LOT_GROWTH = 4
_QUEUED = JobState(Stage.QUEUED)
_PLACES_IN_LINE = itertools.count()
"""Shared by all maps, so that what came first starts first."""


class Portion(NamedTuple):
    """What a line gives a free slot."""

    attempts: Sequence[Attempt]
    may_have_begun: bool
    follows_success: bool
    job: str | None = None


class Change(NamedTuple):
    """A lot's news, with the attempts that it is about."""

    news: LotNews
    job: str | None
    ended: Sequence[Attempt]
    given_back: Sequence[Attempt]
    running: Attempt | None

    @property
    def failed(self) -> dict[int, Outcome]:
        return {index: Outcome(Verdict(how), cause) for index, (how, cause) in self.news.failed.items()}


def _ends_map(spec: ArraySpec, failures: Iterable[Outcome]) -> bool:
    """Whether the node may want to end the map, so that nothing should start until it has heard."""
    return any(each.verdict is Verdict.FATAL or not spec.keep_going for each in failures)


@define(eq=False)
class _LocalJob:
    submission: Submission
    place_in_line: int
    may_have_begun: bool
    left: deque[Attempt]
    """The attempts that are yet to be given to a slot."""
    outcomes: Outcomes = Factory(Outcomes)
    failures: list[Outcome] = Factory(list)
    """The job's failures, which are known before their records are durable."""
    is_stopped: bool = False
    has_run: bool = False
    open_lots: int = 0
    """How many of the job's lots have news that is yet to come, or to be stored."""


class JobLine:
    """A job runs in order on one slot. It is reported on once its records are durable."""

    def __init__(self) -> None:
        self.states: dict[str, JobState] = {}
        self._jobs: dict[str, _LocalJob] = {}
        self._unread: dict[str, _LocalJob] = {}
        self._waiting: OrderedDict[str, _LocalJob] = OrderedDict()
        self._failed: set[str] = set()

    def add(self, submission: Submission) -> None:
        name, attempts = submission.name, deque(submission.job.attempts)
        if name not in self._jobs:
            job = self._jobs[name] = _LocalJob(
                submission, next(_PLACES_IN_LINE), submission.inherited, attempts
            )
            self.states[name], self._waiting[name] = _QUEUED, job
            if submission.inherited:
                self._unread[name] = job

    def stop(self, name: str) -> None:
        if job := self._jobs.get(name):
            job.is_stopped = True
            self._waiting.pop(name, None)
            self._end_if_over(job)

    def remove(self, name: str) -> JobState | None:
        self._jobs.pop(name, None)
        self._failed.discard(name)
        return self.states.pop(name, None)

    @property
    def has_work(self) -> bool:
        return bool(self._waiting or self._unread)

    @property
    def is_in_a_hurry(self) -> bool:
        return any(job.is_stopped for job in self._unread.values())

    def unread(self) -> list[Attempt]:
        return [each for job in self._unread.values() for each in job.left]

    def note_read(self, read: set[Attempt], outcomes: Mapping[Attempt, Outcome]) -> None:
        for name, job in list(self._unread.items()):
            if job.left[0] not in read:
                continue
            del self._unread[name]
            attempts, job.left, found = job.left, deque(), {}
            for each in attempts:
                if (outcome := outcomes.get(each)) is None:
                    job.left.append(each)
                    continue
                found[each.index] = outcome
                job.failures += [outcome] * (outcome != COMMITTED)
                if outcome.verdict is Verdict.FATAL:
                    break
            if job.is_stopped and job.left and job.submission.job.started:
                found[job.left[0].index] = STOPPED
            job.outcomes |= found
            if not job.left and name in self._waiting:
                del self._waiting[name]
                self._hold_if_failed(job)
            self._end_if_over(job)

    def place_in_line(self, spec: ArraySpec) -> int | None:
        if self._failed or self._unread or spec.suspend or not self._waiting:
            return None
        return next(iter(self._waiting.values())).place_in_line

    def take(self, _slots: int) -> Portion:
        name, job = self._waiting.popitem(last=False)
        attempts, job.left = list(job.left), deque()
        job.open_lots += 1
        return Portion(attempts, job.may_have_begun, job.submission.job.follows_success, name)

    def hear(self, spec: ArraySpec, change: Change) -> None:
        """Take in what is known at once: which attempts are free again, and whether one has failed."""
        if (job := self._jobs.get(change.job or "")) is None:
            return
        job.failures += change.failed.values()
        job.has_run |= bool(change.ended)
        if not change.news.is_last:
            return
        is_fatal = any(each.verdict is Verdict.FATAL for each in change.failed.values())
        if change.given_back and not (is_fatal or job.is_stopped or (spec.suspend and job.has_run)):
            job.left, job.may_have_begun = deque(change.given_back), True
            self._waiting[job.submission.name] = job
            self._waiting.move_to_end(job.submission.name, last=False)
        else:
            self._hold_if_failed(job)

    def report(self, change: Change) -> None:
        """Take in the same change again, now that its records are durable."""
        if (job := self._jobs.get(change.job or "")) is None:
            return
        news, running = change.news, change.running
        job.outcomes |= Outcomes((range(index, index + 1) for index, _ in change.ended), change.failed)
        job.open_lots -= news.is_last
        self.states[job.submission.name] = JobState(
            Stage.RUNNING if running else Stage.QUEUED,
            news.running_since,
            news.waiting,
            outcomes=job.outcomes,
            current=running.index if running else None,
            blocks_map=bool(news.waiting),
        )
        self._end_if_over(job)

    def _hold_if_failed(self, job: _LocalJob) -> None:
        if _ends_map(job.submission.spec, job.failures):
            self._failed.add(job.submission.name)

    def _end_if_over(self, job: _LocalJob) -> None:
        name = job.submission.name
        is_live = job.open_lots or name in self._waiting or name in self._unread
        if not is_live and self.states[name].stage is not Stage.ENDED:
            self.states[name] = JobState(Stage.ENDED, time.time(), outcomes=job.outcomes)


class RangeLine:
    """The attempts of an assignment, in lots whose size follows the speed of their tasks."""

    def __init__(self, assignment: Assignment) -> None:
        self.ledger = Ledger(assignment)
        self.waiting_for: dict[int, str] = {}
        """What holds up each lot, by the lot's number."""
        self._running: dict[int, Attempt] = {}
        self._failed: set[Attempt] = set()
        self._lot_size, self._lot_ended = 1, dict[int, int]()
        self._place_in_line = next(_PLACES_IN_LINE)

    def follow(self, assignment: Assignment) -> None:
        self.ledger.follow(assignment)
        self._failed = {each for each in self._failed if each in assignment.attempts}

    def progress(self) -> Progress:
        return self.ledger.progress(Attempts.of(self._running.values()))

    @property
    def has_work(self) -> bool:
        return bool(self.ledger.unread or (self.ledger.waiting and self.ledger.assignment.may_start))

    @property
    def is_in_a_hurry(self) -> bool:
        return self.ledger.assignment.is_over

    @property
    def is_held(self) -> bool:
        return bool(self._failed)

    def unread(self) -> list[Attempt]:
        return list(self.ledger.unread)

    def note_read(self, read: set[Attempt], outcomes: Mapping[Attempt, Outcome]) -> None:
        ledger = self.ledger
        ledger.end(outcomes.items())
        ledger.note_unrecorded(Attempts.of(read - outcomes.keys()))
        self._failed |= {each for each, outcome in outcomes.items() if outcome != COMMITTED}
        self.follow(ledger.assignment)

    def place_in_line(self, _spec: ArraySpec) -> int | None:
        return self._place_in_line if self.has_work and not (self._failed or self.ledger.unread) else None

    def take(self, slots: int) -> Portion:
        """Return the next portion for a slot, which is at most that slot's share of the waiting attempts."""
        ledger, self._place_in_line = self.ledger, next(_PLACES_IN_LINE)
        attempts = ledger.take(ledger.waiting.first(min(self._lot_size, -(-len(ledger.waiting) // slots))))
        return Portion(
            list(attempts), bool(attempts & ledger.may_have_begun), ledger.assignment.follows_success
        )

    def hear(self, spec: ArraySpec, change: Change) -> None:
        """Take in the attempts that were given back or have failed, and adjust the size of the next lots."""
        news = change.news
        self.ledger.give_back(Attempts.of(change.given_back))
        if news.error:
            self.ledger.may_have_begun |= Attempts.of(change.given_back[:1])
        if _ends_map(spec, change.failed.values()):
            self._failed |= {each for each in change.ended if each.index in news.failed}
            self.follow(self.ledger.assignment)
        ended = self._lot_ended.pop(news.lot, 0) + news.ended
        if not news.is_last:
            self._lot_ended[news.lot] = ended
        if news.seconds and (news.is_last or change.given_back):
            fitting = 1 if spec.rate else int(ended * _LOT_SECONDS / news.seconds)
            self._lot_size = max(min(fitting, max(self._lot_size, ended * _LOT_GROWTH)), 1)

    def report(self, change: Change) -> None:
        news, failed = change.news, change.failed
        self.ledger.end((each, failed.get(each.index, COMMITTED)) for each in change.ended)
        self._running.pop(news.lot, None)
        self.waiting_for.pop(news.lot, None)
        if change.running:
            self._running[news.lot] = change.running
        if news.waiting and not news.is_last:
            self.waiting_for[news.lot] = news.waiting
