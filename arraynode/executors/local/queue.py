"""One map's jobs: which may start, running them, and reporting on them once their records are durable.

All of it runs on the event loop's thread.
"""

import heapq
import math
import time
from collections import OrderedDict
from collections.abc import Iterable
from typing import TYPE_CHECKING

from arraynode.core.jobs import STOPPED, Outcome, Stage, Verdict
from arraynode.core.rate import per_second
from arraynode.core.spec import ArraySpec
from arraynode.executors.backend import JobState, Submission
from arraynode.executors.local.workplace import JournalWorkplace
from arraynode.executors.table.records import outcome_of
from arraynode.storage.inputs.staging import task_and_prefix
from copilot.job.attempt import AttemptRun, GaveWay, JobControl
from copilot.job.loop import EventLoop, Routine, wait
from copilot.job.steps import Steps
from copilot.limits.backoff import Backoff
from copilot.limits.rate import RateLimiter

if TYPE_CHECKING:
    from arraynode.executors.local.backend import LocalBackend

_GROUP_SECONDS = 0.1
"""News waits this long for more: a group shares one fsync and one round of the node."""
_ROWS_AT_ONCE = 64
IDLE_SECONDS = 2.0
"""A map whose jobs have all ended keeps its workplace this long. Its host may never release them."""
FAULT_PAUSE_SECONDS = 2.0
"""The first pause before a map that met a fault is tried again. It doubles, up to a minute."""


class LocalJob(JobControl):
    def __init__(self, queue: "MapQueue", loop: EventLoop, submission: Submission, order: int) -> None:
        super().__init__(loop)
        self._queue, self.submission, self.order = queue, submission, order
        self.may_have_begun = submission.inherited
        self.outcomes: dict[int, Outcome] = {}
        self.stage, self._since, self._limit = Stage.QUEUED, 0.0, math.inf
        self._current: int | None = None
        self._waiting = ""
        self.cuts_at_start = 0

    def timeout_seconds(self) -> float | None:
        return self.submission.spec.timeout_seconds

    async def await_start(self) -> None:
        """The node admits jobs at the map's rate, but a batch or a queue would still start in a burst."""
        while not self.is_stopped and (limiter := self._queue.limiter()) and not limiter.take():
            await wait(limiter.seconds_to_next())
        if self.submission.spec.suspend and not self.is_stopped:
            raise GaveWay

    def note_shortage(self) -> None:
        self._queue.give_way(self)

    def note_running(self, index: int, started_at: float) -> None:
        self.stage, self._current, self._since, self._waiting = Stage.RUNNING, index, started_at, ""
        self._limit = self.timeout_seconds() or math.inf
        self._queue.note_news(self)

    def note_not_running(self, waiting: str = "") -> None:
        self.stage, self._current, self._waiting = Stage.QUEUED, None, waiting
        self._queue.note_news(self)

    def note_ended(self) -> None:
        self.stage, self._since, self._waiting = Stage.ENDED, time.time(), ""
        self._queue.note_news(self)

    def state(self) -> JobState:
        return JobState(
            self.stage,
            self._since,
            self._waiting,
            # The job table leaves this limit to the job, and has the node enforce a shorter one.
            timeout_seconds=self._limit,
            outcomes=dict(self.outcomes),
            current=self._current,
            blocks_map=bool(self._waiting),
        )

    async def run(self, place: JournalWorkplace, steps: Steps) -> None:
        """A job that was stopped before its turn only reads the records that an earlier host left."""
        job, may_have_begun, had_no_turn = self.submission.job, self.may_have_begun, self.is_stopped
        for index, number in job.attempts:
            if self.is_stopped and not may_have_begun:
                break
            record = await AttemptRun(self, place, steps, index, number).run(
                may_have_begun=may_have_begun, read_up_to=index + _ROWS_AT_ONCE
            )
            if record:
                outcome = self.outcomes[index] = outcome_of(record)
                # Until a task of this job has run, later items may have records that must be read.
                if outcome.verdict is Verdict.FATAL or (self._since and self.submission.spec.suspend):
                    break
        if had_no_turn and may_have_begun and job.started:
            unfinished = [index for index, _ in job.attempts if index not in self.outcomes]
            self.outcomes |= dict.fromkeys(unfinished[:1], STOPPED)


class MapQueue:
    """From when its turn comes, it holds a workplace for as long as it has work and no fault."""

    def __init__(self, backend: "LocalBackend", submission: Submission) -> None:
        self._backend, self._loop, self._latest = backend, backend.loop, submission
        self.jobs: dict[str, LocalJob] = {}
        self.place: JournalWorkplace | None = None
        self.fault: Exception | None = None
        """What stopped the map for now, such as a full disk. No attempt pays for it."""
        self.is_served = True
        self._waiting: OrderedDict[str, LocalJob] = OrderedDict()
        self._running: set[LocalJob] = set()
        self._slots_in_use = 0
        self._freed_slots: list[int] = []
        """A heap. The lowest is taken, so a slot stays below a parallelism that was lowered."""
        self._limiter: RateLimiter | None = None
        self._failed: set[str] = set()
        self._news: set[LocalJob] = set()
        self._removed: list[str] = []
        self._is_closing = self._is_urgent = self._has_turn = False
        self._steps: Steps | None = None
        self._server: Routine = self._loop.start(self._serve())

    @property
    def spec(self) -> ArraySpec:
        return self._latest.spec

    def limiter(self) -> RateLimiter | None:
        limit = per_second(rate) if (rate := self.spec.rate) else None
        if limit != (self._limiter and self._limiter.per_second):
            self._limiter = RateLimiter(limit) if limit else None
        return self._limiter

    def add(self, submission: Submission, order: int) -> None:
        job = LocalJob(self, self._loop, submission, order)
        self.jobs[submission.name] = self._waiting[submission.name] = job
        self._latest = submission
        self._unlist_removed()
        if not (self._has_turn or self.fault):
            self._loop.wake(self._server)

    def next_in_line(self) -> LocalJob | None:
        """After a failure nothing starts until its job is removed: the node may want to end the map."""
        if not self.place or self._failed or self.fault or self._slots_in_use >= self.spec.parallelism:
            return None
        return None if self.spec.suspend else next(iter(self._waiting.values()), None)

    def start(self, job: LocalJob) -> None:
        assert self.place is not None
        del self._waiting[job.submission.name]
        slots = int(not job.is_stopped)
        if slots:
            job.slot = heapq.heappop(self._freed_slots) if self._freed_slots else self._slots_in_use
        self._slots_in_use += slots
        job.cuts_at_start = self._backend.capacity.cuts
        self._running.add(job)
        job.routine = self._loop.start(self._run(job, self.place, slots))

    def give_way(self, job: LocalJob) -> None:
        """Unless the job had the executor to itself. The jobs that ran short together cause one cut."""
        backend = self._backend
        if job.is_stopped or job.order == backend.lone_order:
            return
        if job.cuts_at_start == backend.capacity.cuts:
            backend.capacity.cut(backend.slots_in_use)
        raise GaveWay

    def stop(self, name: str) -> None:
        if job := self.jobs.get(name):
            job.stop()
            if self.place and name in self._waiting:
                self.start(job)
            elif not self._has_turn:
                self._backend.hurry(self)

    def take_turn(self) -> None:
        self._has_turn = True
        self._loop.wake(self._server)

    def remove(self, names: Iterable[str]) -> None:
        """The last jobs stay listed until the workplace is closed, so a map that is done holds nothing."""
        removed = [name for name in names if self.jobs.pop(name, None)]
        self._failed.difference_update(removed)
        self._removed += removed
        if self.jobs:
            self._unlist_removed()
        else:
            self._loop.wake(self._server)

    def close(self) -> None:
        """End the running tasks, and save what had finished."""
        self._is_closing = self._is_urgent = True
        self._waiting.clear()
        for job in self._running:
            job.stop(abandon=True)
        self._loop.wake(self._server)

    def note_news(self, job: LocalJob) -> None:
        if not self._news:
            self._loop.wake(self._server)
        self._news.add(job)

    async def _run(self, job: LocalJob, place: JournalWorkplace, slots: int) -> None:
        try:
            steps = self._current_steps(place)
            if job.submission.job.follows_success:
                steps.note_success()
            await job.run(place, steps)
            verdicts = {outcome.verdict for outcome in job.outcomes.values()} - {Verdict.COMMITTED}
            if slots and verdicts and (Verdict.FATAL in verdicts or not self.spec.keep_going):
                self._failed.add(job.submission.name)
            job.note_ended()
            self._backend.capacity.recover()
        except Exception as error:
            if not isinstance(error, GaveWay):
                self._fail(error)
            job.may_have_begun, self._waiting[job.submission.name] = True, job
            self._waiting.move_to_end(job.submission.name, last=False)
        self._running.remove(job)
        if slots and job.slot is not None:
            heapq.heappush(self._freed_slots, job.slot)
        self._slots_in_use -= slots
        self._backend.note_room(self, freed_slots=slots)
        if self._failed or self.fault or not self._waiting:
            # The slot stays idle, so the news is worth more than a shared fsync.
            self._is_urgent = True
            self._loop.wake(self._server)

    def _current_steps(self, place: JournalWorkplace) -> Steps:
        """A retry may have changed the command."""
        task, _ = task_and_prefix(self.spec)
        if self._steps is None or self._steps.command != task.command:
            self._steps = Steps(place.prefix, place.uid, task.command, task.signature.outputs)
            self._steps.may_fetch_files = any(type.has_files for type in task.signature.inputs.values())
        return self._steps

    def _fail(self, error: Exception) -> None:
        self.fault = self.fault or error
        # A change of state wakes the host, whose next `observe` raises the fault.
        blocked = JobState(Stage.QUEUED, waiting=f"the executor cannot go on: {self.fault}", blocks_map=True)
        self._backend.publish(dict.fromkeys(self.jobs, blocked))

    async def _serve(self) -> None:
        pauses = Backoff(FAULT_PAUSE_SECONDS, longest=60)
        while self.jobs and not self._is_closing:
            if not (self._waiting or self._news):
                await wait()
                continue
            self._backend.ask_for_turn(self)
            if any(job.is_stopped for job in self._waiting.values()):
                self._backend.hurry(self)
            while not (self._has_turn or self._is_closing):
                await wait()
            if self._is_closing:
                break
            try:
                await self._use_workplace()
            except Exception as error:
                self._fail(error)
            self._has_turn = False
            self._backend.end_turn()
            if self.fault and self.jobs and not self._is_closing:
                await wait(pauses.next())
                self.fault, self._news = None, set(self.jobs.values())
        self.is_served = False
        if not (self.jobs or self.place):
            self._backend.forget(self)
            self._unlist_removed()

    async def _use_workplace(self) -> None:
        is_inherited = any(job.may_have_begun for job in self.jobs.values())
        opener = self._backend.opener(self.spec, is_inherited=is_inherited)
        place = self.place = await self._loop.in_background(opener)
        for job in [job for job in self._waiting.values() if job.is_stopped]:
            self.start(job)
        self._backend.note_room(self)
        while self._news or self._running or (self.jobs and not (self._is_closing or self.fault)):
            if not self._news:
                await wait(IDLE_SECONDS)
            if self._news:
                await self._report(place)
            elif not (self._running or self._waiting):
                break
        if not self._is_closing:
            self.place = self._steps = None
            await self._loop.in_background(place.close)

    def _unlist_removed(self) -> None:
        if self._removed:
            self._backend.publish(dict.fromkeys(self._removed))
            self._removed.clear()

    async def _report(self, place: JournalWorkplace) -> None:
        if not self._is_urgent:
            await wait(_GROUP_SECONDS)
        news, self._news, self._is_urgent = self._news, set(), False
        states = {job.submission.name: job.state() for job in news}
        if place.is_local and any(job.outcomes for job in news):
            try:
                await self._loop.in_background(place.sync)
            except OSError as error:
                self._fail(error)
        if states and not self.fault:
            self._backend.publish({name: state for name, state in states.items() if name in self.jobs})
