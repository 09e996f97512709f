"""The backend that makes a function's calls in this machine's worker processes.

One job may keep several workers busy. So the pool bounds the processes and times the calls itself: the node
would stop a whole job for one overdue item.
"""

import time
from collections.abc import Sequence

from arraynode.core.jobs import STOPPED, Stage
from arraynode.executors import JobState, Submission, Traits
from arraynode.functions.backend import CallBackend, ListedJob
from arraynode.functions.calls import STARTED, UNSTARTED, Calls
from arraynode.functions.worker.pool import WorkerPool

_PROGRESS_SECONDS = 0.1


class WorkerBackend(CallBackend):
    traits = Traits(queues=True, outlives_host=False)

    def __init__(self, calls: Calls, pool: WorkerPool) -> None:
        super().__init__(calls)
        self._pool, self._reported_at = pool, 0.0

    def remove(self, jobs: Sequence[Submission]) -> None:
        for job in jobs:
            self._jobs.pop(job.name, None)

    def start_early(self, indexes: range) -> None:
        """Their batch may have a job already, and must not keep them waiting until that has ended."""
        for run in self._calls.runs(UNSTARTED, indexes):
            self._start(run, 0)

    def work(self, seconds: float) -> bool:
        jobs = [job for job in self._jobs.copy().values() if job.state.stage is not Stage.ENDED]
        for listed in jobs:
            if listed.is_cancelled:
                self._stop(listed)
            elif not (listed.is_begun or self._calls.is_paused(listed.job.indexes)):
                listed.is_begun, seconds = True, 0
                for run, attempt in self._unanswered(listed.job):
                    self._start(run, attempt, goes_first=not listed.job.is_first_try)
        self._calls.take(messages := self._pool.turn(seconds))
        if is_due := time.monotonic() >= self._reported_at + _PROGRESS_SECONDS:
            self._reported_at = time.monotonic()
        if reported := [listed for listed in jobs if self._report(listed, is_due)]:
            self.wake()
        return bool(messages or reported)

    def close(self) -> None:
        self._calls.take(self._pool.close())

    def _start(self, run: range, attempt: int, *, goes_first: bool = False) -> None:
        self._calls.mark(run, STARTED)
        self._pool.add(run, attempt, goes_first=goes_first)

    def _stop(self, listed: ListedJob) -> None:
        indexes = listed.job.indexes
        running = [index for index in self._pool.running() if index in indexes]
        self._pool.drop(range(indexes[0], indexes[-1] + 1))
        self._calls.take(self._pool.turn(0))
        outcomes = self._outcomes(listed)
        for run in self._calls.runs(STARTED, indexes):
            self._calls.mark(run, UNSTARTED)
        listed.state = JobState(
            Stage.ENDED, outcomes=outcomes | {i: STOPPED for i in running if i not in outcomes}
        )
        self.wake()

    def _report(self, listed: ListedJob, is_due: bool) -> bool:
        """An end or a failure is news at once, and progress only when it `is_due`."""
        calls, indexes, before = self._calls, listed.job.indexes, listed.state
        if before.stage is Stage.ENDED or not listed.is_begun:
            return False
        is_busy = calls.states.find(STARTED, indexes[0], indexes[-1] + 1) >= 0
        if is_busy and not (is_due or any(index in indexes for index in calls.unreported)):
            return False
        outcomes = self._outcomes(listed)
        current = next((index for index in self._pool.running() if index in indexes), None)
        stage = Stage.QUEUED if current is None else Stage.RUNNING
        listed.state = JobState(
            Stage.ENDED if len(outcomes) == len(indexes) else stage, current=current, outcomes=outcomes
        )
        return listed.state != before
