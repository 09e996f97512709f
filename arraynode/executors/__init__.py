"""The protocol between a node and whatever runs its jobs, and the shorter way to write an executor."""

from typing import Protocol, runtime_checkable

from arraynode.core.assignment import Assignment
from arraynode.core.jobs import Attempt, Job, JobReport, Observation, Outcome, Outcomes, Stage, Verdict
from arraynode.core.spec import ArraySpec
from arraynode.executors.backend import Backend, Ending, JobFailed, JobState, Lost, Submission, Wait
from arraynode.executors.backend_executor import BackendExecutor
from arraynode.executors.traits import Traits, traits_of

__all__ = [
    "ArraySpec",
    "Attempt",
    "Backend",
    "BackendExecutor",
    "Ending",
    "Executor",
    "Job",
    "JobFailed",
    "JobReport",
    "JobState",
    "Lost",
    "Observation",
    "Outcome",
    "Outcomes",
    "Stage",
    "Submission",
    "Traits",
    "Verdict",
    "Wait",
    "traits_of",
]


class Executor(Protocol):
    """Runs jobs in the background. No method waits, and repeating a call changes nothing.

    Maps are told apart by `spec.uid` and `spec.output_prefix`. The task and the policy may change between
    calls. An executor may have an attribute `traits`, which says more of it.
    """

    def observe(self, spec: ArraySpec) -> Observation:
        """Return a snapshot of what is already known. A report may lag; the set of jobs may not."""

    def launch(self, spec: ArraySpec, job: Job, *, inherited: bool) -> None:
        """Create the job, unless it is listed already. It is listed from now on.

        An earlier host may have run an `inherited` job, so look up its records first: an attempt
        that has one is reported, and never run again.
        """

    def stop(self, spec: ArraySpec, job: Job) -> None:
        """End the job, and once it is gone judge its attempts by their records.

        A job that is not listed is judged in the same way, and is listed from now on.
        """

    def release(self, spec: ArraySpec, key: Attempt) -> None:
        """Remove a job that the saved status has no use for, ending it first if it still runs."""


@runtime_checkable
class WorkerExecutor(Protocol):
    """An executor that can run a map on workers. Under any other, `batch="auto"` is one item a job."""

    def takes_ranges(self, spec: ArraySpec) -> bool:
        """Whether the node is to call `assign` for this map, and none of the four methods."""

    def assign(self, spec: ArraySpec, assignment: Assignment) -> Observation:
        """Take what the saved status admits, and return the `progress` that is already known."""
