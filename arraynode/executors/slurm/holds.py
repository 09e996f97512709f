"""What each job asked Slurm for, and what becomes of a job that a limit keeps pending."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from arraynode.executors import Ending, Submission, Verdict
from arraynode.executors.slurm import limits, time_limit
from arraynode.executors.slurm.options import Option
from arraynode.executors.slurm.queue import ArrayTask


class SubmittedJob(NamedTuple):
    job: Submission
    minutes: int
    """The time limit that we derived for the job."""


class Holds:
    def __init__(self, options: Sequence[Option]) -> None:
        self.submitted: dict[str, SubmittedJob] = {}
        """The jobs that were given to sbatch, by name, whatever it answered."""
        self._max_minutes: dict[str, int] = {}
        """The longest time limit to ask for, by map id, once Slurm has objected to a longer limit."""
        self._has_several_qos = "," in (dict(options).get("qos") or "")

    def max_minutes(self, job: Submission) -> int:
        return self._max_minutes.get(_map_id(job), time_limit.YEAR_MINUTES)

    def shorten(self, job: Submission, minutes: int) -> None:
        """Give all later jobs of this job's map at most that time limit."""
        self._max_minutes[_map_id(job)] = min(minutes, self.max_minutes(job))

    def endings(self, tasks: Mapping[str, ArrayTask], *, is_idle: bool) -> Iterator[tuple[str, Ending]]:
        """The jobs to cancel. `is_idle` says that none of our jobs runs, or ran lately."""
        for name, task in tasks.items():
            if task.is_queued and not task.restarts and (verdict := self._verdict(name, task, is_idle)):
                story = f"Slurm job {task.id} was cancelled. It was pending with the reason {task.reason}."
                yield name, Ending(verdict, f"Slurm will not start its job: {task.reason}", story)

    def _verdict(self, name: str, task: ArrayTask, is_idle: bool) -> Verdict | None:
        """Return the verdict for a pending job, or None to wait. STOPPED replaces the job at no cost."""
        reason, has_alternatives = task.reason, task.has_partitions or self._has_several_qos
        never_lifts = limits.never_lifts(reason, has_alternatives=has_alternatives)
        is_too_long = limits.needs_less_time(reason, has_partitions=task.has_partitions)
        may_be_too_long = is_idle and limits.may_need_less_time(reason)
        if name not in self.submitted:
            # What an earlier runner asked for is not known, and the options may have been mended since.
            return Verdict.STOPPED if never_lifts or is_too_long or may_be_too_long else None
        job, minutes = self.submitted[name]
        # Where a wait might help too, the job keeps the time that one item may take.
        least = 0 if is_too_long else time_limit.minutes_for(1, job.timeout_seconds or 0)
        if (is_too_long or may_be_too_long) and minutes > least:
            self.shorten(job, max(time_limit.shorter_than(minutes), least))
            return Verdict.STOPPED
        return verdict_of_refusal(job) if never_lifts else None


def verdict_of_refusal(job: Submission) -> Verdict:
    """A job with doubled memory or one item's own resources is unlike the others, so it fails alone."""
    is_for_one = job.job.is_for_one if job.job.is_worker else len(job.job.indexes) == 1
    has_own_size = is_for_one and job.spec.pod and job.spec.pod.placeholders
    return Verdict.PERMANENT if job.job.memory_doublings or has_own_size else Verdict.FATAL


def _map_id(job: Submission) -> str:
    return job.name.rsplit("-", 2)[0]
