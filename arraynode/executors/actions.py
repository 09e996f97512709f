"""The job table's calls to the backend and to storage. They run on its threads, without its lock.

Each returns the seconds until it is worth doing again, or None. Whatever it raises is waited out.
"""

import logging
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext

from attrs import evolve

from arraynode.core.jobs import Verdict
from arraynode.executors.backend import Backend, JobFailed, JobState, Wait
from arraynode.executors.records import JobLog, storage_failure
from arraynode.executors.tracked import STOPPED, VANISHED, Action, TrackedJob
from copilot.storage import StorageUnavailable

log = logging.getLogger(__name__)

FOLLOW_SECONDS = 1.0
REPEAT_SECONDS = 5.0
"""How long a job may stay listed before it is cancelled or removed again."""


def wait_for(error: Exception) -> Wait:
    if isinstance(error, Wait):
        return error
    if isinstance(error, StorageUnavailable):
        return Wait("storage is out of reach")
    if isinstance(error, OSError):
        return Wait(f"the executor cannot go on: {error.strerror or type(error).__name__}")
    log.error("the executor met an unexpected error", exc_info=error)
    return Wait(f"the executor met an unexpected {type(error).__name__}")


class Actions:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._turn = threading.Lock() if backend.calls_at_once == 1 else nullcontext()

    def poll(self) -> Mapping[str, JobState]:
        with self._turn:
            return dict(self._backend.poll())

    def perform(self, action: Action, jobs: Sequence[TrackedJob]) -> float | None:
        match action:
            case Action.SUBMIT:
                self._submit(jobs)
            case Action.CANCEL:
                for job in jobs:
                    self._save_what_goes_with(job)
                with self._turn:
                    self._backend.cancel([job.submission for job in jobs])
                return REPEAT_SECONDS
            case Action.REMOVE:
                with self._turn:
                    self._backend.remove([job.submission for job in jobs])
                return REPEAT_SECONDS
            case Action.LOOK_UP:
                self._look_up(jobs[0])
            case Action.FOLLOW:
                self._follow(jobs[0])
                return FOLLOW_SECONDS
            case Action.JUDGE if jobs[0].ending or jobs[0].state:
                self._settle(jobs[0])
        return None

    def _submit(self, jobs: Sequence[TrackedJob]) -> None:
        try:
            try:
                self._backend.check(jobs[0].map.spec)
            except ValueError as error:
                raise JobFailed(Verdict.FATAL, str(error), str(error)) from error
            with self._turn:
                self._backend.submit([job.submission for job in jobs])
        except JobFailed as failure:
            for job in jobs:
                job.ending = job.ending or failure.ending
            raise

    def _look_up(self, job: TrackedJob) -> None:
        with _failing_on_storage(job):
            job.outcomes, unrecorded = job.map.records.read(job.job, {})
            if unrecorded is None:
                job.is_judged, job.may_be_hidden = not job.is_listed, False
            elif self._backend.finds_jobs and (job.outcomes or job.job.started) and not job.state:
                job.ending = None if job.stopping else VANISHED
        job.needs_look_up = False

    def _follow(self, job: TrackedJob) -> None:
        with _failing_on_storage(job):
            try:
                outcomes, _ = job.map.records.read(job.job, job.outcomes)
            except OSError:
                # The item that was last seen to run may be long done, so its timeout must not fire.
                job.current_since = None
                raise
            if job.current_since is None or len(outcomes) > len(job.outcomes):
                job.current_since = time.time() if outcomes else job.since
            job.outcomes = outcomes

    def _save_what_goes_with(self, job: TrackedJob) -> None:
        """Before a job is cancelled: its log, and for a bare task how it ended. A stop waits for neither."""
        state = job.state
        if state is None or job.released or state.outcomes is not None:
            return
        ran_its_course = job.ending and job.ending.verdict in (Verdict.COMMITTED, Verdict.USER)
        try:
            if ran_its_course and not (state.writes_records or job.stopping):
                self._settle(job)
            elif job.log is None:
                self._fetch_log(job)
        except Wait:
            if not job.stopping:
                raise

    def _settle(self, job: TrackedJob) -> None:
        """Records stand. The first attempt without one ended as the job did."""
        state, records, ending = job.state, job.map.records, job.ending
        outcomes = {**job.outcomes, **((state and state.outcomes) or {})}
        try:
            outcomes, attempt = records.read(job.job, outcomes)
            if ending and attempt:
                self._fetch_log(job)
                if ending is STOPPED and state:
                    ending = evolve(ending, message=state.detail)
                # A job's times are an attempt's only if it ran nothing else.
                ending = evolve(ending, span=ending.span if len(job.job.attempts) == 1 else None)
                is_bare = not (state and state.writes_records)
                outcomes[attempt.index] = records.write(job.job, attempt, ending, job.log, is_bare=is_bare)
        except (JobFailed, OSError, ValueError) as error:
            failure = error.ending if isinstance(error, JobFailed) else None
            failure = ending if ending and ending.verdict is Verdict.FATAL else failure
            if not (failure := failure or storage_failure(error, job.map.spec.output_prefix)):
                raise
            left = [index for index, _ in job.job.attempts if index not in outcomes]
            outcomes |= dict.fromkeys(left[:1], failure.outcome)
        job.outcomes = outcomes

    def _fetch_log(self, job: TrackedJob) -> None:
        if job.is_listed:
            with self._turn:
                chunks = self._backend.log(job.submission)
                fetched = None if chunks is None else JobLog(chunks)
            if fetched:
                job.drop_log()
                job.log = fetched


@contextmanager
def _failing_on_storage(job: TrackedJob) -> Iterator[None]:
    """An error of storage that waiting will not mend ends the job."""
    try:
        yield
    except (OSError, ValueError) as error:
        if not (failure := storage_failure(error, job.map.spec.output_prefix)):
            raise
        job.ending = job.ending or failure
