"""The job table's calls to the backend and to storage. They run in the background, without its lock.

Each action returns the seconds until it is worth doing again, or None. The table waits out any exception.
"""

import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext

from attrs import evolve

from arraynode.core.jobs import Attempt, Verdict
from arraynode.executors.backend import Backend, Ending, JobFailed, JobState, Wait
from arraynode.executors.table.jobs import STOPPED, VANISHED, Action, TrackedJob
from arraynode.executors.table.records import JobLog, storage_failure
from arraynode.executors.table.states import Presence, Wish
from copilot.storage import StorageUnavailable

log = logging.getLogger(__name__)

FOLLOW_SECONDS = 1.0
REPEAT_SECONDS = 5.0
"""How long a job may stay listed before it is cancelled or removed again."""
_LOG_LOST = Ending(Verdict.SYSTEM, "its log was lost", "It ended well, but its log could not be fetched.")


def wait_for(error: Exception, hindered: str = "the executor cannot go on") -> Wait:
    if isinstance(error, Wait):
        return error
    if isinstance(error, StorageUnavailable):
        return Wait(error.reason)
    if isinstance(error, OSError):
        return Wait(f"{hindered}: {error.strerror or type(error).__name__}")
    log.error("the executor met an unexpected error", exc_info=error)
    return Wait(f"the executor met an unexpected {type(error).__name__}")


class Actions:
    def __init__(self, backend: Backend, monotonic: Callable[[], float]) -> None:
        self._backend, self._monotonic = backend, monotonic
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
                with _failing_on_storage(jobs[0]):
                    self._read_last_records(jobs[0])
            case Action.FOLLOW:
                self._follow(jobs[0])
                return FOLLOW_SECONDS
            case Action.JUDGE if jobs[0].ending or jobs[0].state or jobs[0].inherited:
                return self._settle(jobs[0])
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

    def _follow(self, job: TrackedJob) -> None:
        known, since = len(job.outcomes), job.current_since
        with _failing_on_storage(job):
            try:
                _read_records(job)
            except OSError:
                # The item that was last seen to run may be long done, so its timeout must not fire.
                job.current_since = None
                raise
            if since is None or len(job.outcomes) > known:
                job.current_since = self._backend.traits.clock() if job.outcomes else job.since

    def _save_what_goes_with(self, job: TrackedJob) -> None:
        """Before a cancel, fetch the log, and record how a bare task ended. A stop waits for neither."""
        state = job.state
        if state is None or job.wish is Wish.RELEASE or state.outcomes is not None:
            return
        ran_its_course = job.ending and job.ending.verdict in (Verdict.COMMITTED, Verdict.USER)
        if ran_its_course and not (state.writes_records or job.is_stopped):
            self._settle(job)
        elif job.log is None:
            self._fetch_log(job)

    def _settle(self, job: TrackedJob) -> float | None:
        """Read the job's records, and give the job's own ending to the first attempt that has none."""
        if job.state and job.state.outcomes:
            job.outcomes = job.outcomes | job.state.outcomes
        try:
            if (attempt := self._read_last_records(job)) and job.ending:
                if self._awaits_record(job):
                    return FOLLOW_SECONDS
                self._fetch_log(job)
                _write_record(job, attempt, job.ending)
        except (OSError, ValueError) as error:
            is_fatal = job.ending and job.ending.verdict is Verdict.FATAL
            failure = job.ending if is_fatal else storage_failure(error, job.map.spec.output_prefix)
            if not failure:
                raise wait_for(error, "records cannot be stored") from None
            left = [index for index in job.job.indexes if index not in job.outcomes]
            job.outcomes = job.outcomes | dict.fromkeys(left[:1], failure.outcome)
        return None

    def _read_last_records(self, job: TrackedJob) -> Attempt | None:
        """As `_read_records`, but "no such file" is not taken from a network file system's cache."""
        attempt, refreshed = _read_records(job), None
        while self._backend.record_lag_seconds and attempt and attempt != refreshed:
            job.map.records.refresh(refreshed := attempt)
            attempt = _read_records(job)
        return attempt

    def _awaits_record(self, job: TrackedJob) -> bool:
        if job.job.is_worker:
            return False
        now = self._monotonic()
        job.record_due = job.record_due or now + self._backend.record_lag_seconds
        # In a batch, a record that is late would have the wrong item blamed for the job's ending.
        blames_item = len(job.job.indexes) > 1 and job.ending and job.ending.verdict is Verdict.USER
        return bool(job.ending is VANISHED or blames_item) and not job.is_stopped and now < job.record_due

    def _fetch_log(self, job: TrackedJob) -> None:
        """Fetch a job's log. A bare task's log is its result, so the task fails without the whole log."""
        is_bare = job.state and not job.state.writes_records
        is_result = is_bare and job.ending and job.ending.verdict is Verdict.COMMITTED
        is_in_reach = job.presence in (Presence.LIVE, Presence.ENDED) and (is_result or not job.lost)
        try:
            with self._turn:
                chunks = self._backend.log(job.submission) if is_in_reach else None
                fetched = None if chunks is None else JobLog(chunks)
        except JobFailed as failure:
            job.ending = job.ending if job.is_stopped and not is_result else failure.ending
            return
        except Exception as error:
            if not job.is_stopped:
                # The backend's OSError must not be mistaken for an error of storage.
                raise wait_for(error) from None
            fetched = None
        if fetched:
            job.drop_log()
            job.log = fetched
        elif is_result:
            job.ending = STOPPED if job.is_stopped else _LOG_LOST


def _read_records(job: TrackedJob) -> Attempt | None:
    """Add the new records to the job's outcomes, and return the attempt that runs or was next."""
    if job.is_recorded:
        return None
    job.outcomes, unrecorded = job.map.records.read(job.job, job.outcomes)
    job.is_recorded = unrecorded is None
    return unrecorded


def _write_record(job: TrackedJob, attempt: Attempt, ending: Ending) -> None:
    state = job.state
    if ending is STOPPED and state:
        ending = evolve(ending, message=state.detail)
    # A job's times are an attempt's only if it ran nothing else.
    span = ((state and state.ending) or ending).span
    ending = evolve(ending, span=span if len(job.job.indexes) == 1 else None)
    is_bare = bool(state and not state.writes_records)
    outcome = job.map.records.write(job.job, attempt, ending, job.log, is_bare=is_bare)
    job.outcomes, job.is_recorded = job.outcomes | {attempt.index: outcome}, True


@contextmanager
def _failing_on_storage(job: TrackedJob) -> Iterator[None]:
    """End the job if the block raises an error of storage that waiting will not mend."""
    try:
        yield
    except (OSError, ValueError) as error:
        if not (failure := storage_failure(error, job.map.spec.output_prefix)):
            raise
        job.ending = job.ending or failure
