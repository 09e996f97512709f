"""What the two backends of a function's map share.

The executor's threads only list and flag jobs. All else happens in `work`, on the caller's own thread, which
is where pickling, printing, errors and Ctrl-C belong. An item that has a result already needs no call, so
its job reports it at once.
"""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence

from attrs import Factory, define

from arraynode.core.jobs import Job, Outcome, Outcomes, Stage
from arraynode.executors import Backend, JobState, Submission
from arraynode.functions.calls import RETURNED, UNSTARTED, Calls

_QUEUED = JobState(Stage.QUEUED, outcomes={})


@define(eq=False)
class ListedJob:
    job: Job
    inherited: bool
    is_cancelled: bool = False
    is_begun: bool = False
    is_removed: bool = False
    failures: dict[int, Outcome] = Factory(dict)
    state: JobState = _QUEUED


class CallBackend(Backend):
    """Serves one map."""

    finds_jobs = False
    reads_records = True

    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self._jobs: dict[str, ListedJob] = {}

    def submit(self, jobs: Sequence[Submission]) -> None:
        for job in jobs:
            self._jobs.setdefault(job.name, ListedJob(job.job, job.inherited))

    def poll(self) -> Mapping[str, JobState]:
        return {name: job.state for name, job in self._jobs.copy().items()}

    def cancel(self, jobs: Sequence[Submission]) -> None:
        for job in jobs:
            self._jobs.setdefault(job.name, ListedJob(job.job, job.inherited, True)).is_cancelled = True

    def start_early(self, indexes: range) -> None:
        """These items of a stream have just come, and no job has them yet."""

    @abstractmethod
    def work(self, seconds: float) -> bool:
        """Move the jobs on, and wait at most that long for news. Returns whether there was any."""

    def _unanswered(self, job: Job, state: int = UNSTARTED) -> Iterator[tuple[range, int]]:
        """Runs of the job's items that are in a state, each with its attempt."""
        runs = self._calls.runs(state, job.indexes)
        if job.is_first_try:
            return ((run, 0) for run in runs)
        numbers = dict(job.attempts)
        return ((range(index, index + 1), numbers[index]) for run in runs for index in run)

    def _outcomes(self, listed: ListedJob) -> Outcomes:
        calls, indexes = self._calls, listed.job.indexes
        for index in [index for index in calls.unreported if index in indexes]:
            listed.failures[index] = calls.unreported.pop(index)
            calls.states[index] = UNSTARTED
        return Outcomes(calls.runs(RETURNED, indexes), listed.failures)
