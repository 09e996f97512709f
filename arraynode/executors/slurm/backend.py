"""The Slurm backend: sbatch, one squeue for all maps, and scancel."""

import math
import os
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from operator import attrgetter

from attrs import evolve

from arraynode.executors import (
    ArraySpec,
    Backend,
    Ending,
    JobFailed,
    JobState,
    Stage,
    Submission,
    Traits,
    Verdict,
    Wait,
)
from arraynode.executors.slurm import queue, script
from arraynode.executors.slurm.commands import Commands, Refused, Unreadable
from arraynode.executors.slurm.holds import Holds, verdict_of_refusal
from arraynode.executors.slurm.options import Option
from arraynode.executors.slurm.queue import ArrayTask
from arraynode.executors.slurm.sbatch import Sbatch
from arraynode.executors.slurm.site import Site
from arraynode.executors.slurm.time_limit import WORKER_SECONDS

MAX_BATCH = 10_000
_MAX_ATTEMPTS_IN_SCRIPT = 50_000
"""Slurm takes scripts of up to 4 MB."""
_SOONEST_POLL_SECONDS = 2.0
_MAY_APPEAR_SECONDS = 30.0
_RESOURCE_OPTIONS = {"cpu": ("cpus-per-task",), "memory": ("mem", "mem-per-cpu"), "nvidia.com/gpu": ("gres",)}


class SlurmBackend(Backend):
    """Runs jobs on Slurm. Between runs of squeue, a poll gives the last listing and the jobs sent since."""

    def __init__(self, options: Sequence[Option], cwd: str, interval_seconds: float) -> None:
        self.traits = Traits(name="slurm", cwd=cwd, env={}, adds_pod_env=True, worker_seconds=WORKER_SECONDS)
        self.poll_seconds = min(interval_seconds, 0.5)
        self._options, self._interval_seconds = options, interval_seconds
        self._commands = Commands(dict(options).get("clusters") or "")
        self._site = Site(self._commands, dict(options).get("partition"))
        self._holds = Holds(options)
        self._sbatch = Sbatch(self._commands, self._site, self._holds, options, cwd)
        self._opened_at = self._read_at = self._next_read = time.monotonic()
        self._tasks: dict[str, list[ArrayTask]] = {}
        """The array tasks of each job. A job has several only after an sbatch that gave no answer."""
        self._removed: set[str] = set()
        self._refused: dict[str, Ending] = {}
        self._is_idle = True
        self._has_read_a_job = False
        self._cannot_follow: Ending | None = None
        """Set while the first jobs that we submitted cannot be read in the queue."""
        self._array_size = self.jobs_per_call
        """Halved when an array meets a submit limit, as a smaller one may fit."""

    def check(self, spec: ArraySpec) -> None:
        if spec.task is None or not spec.task.identity or spec.output_prefix is None:
            raise ValueError(f"the map {spec.name!r} has no task to run")
        if re.match(r"(?!file:)[A-Za-z][\w+.-]*://", spec.output_prefix):
            raise ValueError("on Slurm, a map's output must be a folder that the nodes share, not a URL")
        if spec.batch_size > MAX_BATCH:
            raise ValueError(f"on Slurm, a batch is at most {MAX_BATCH:,} items")
        for resource in spec.pod.resources if spec.pod else ():
            if resource not in _RESOURCE_OPTIONS:
                raise ValueError(f"Slurm has no resource {resource!r}: ask for it with an option for sbatch")
            if twice := dict(self._options).keys() & _RESOURCE_OPTIONS[resource]:
                raise ValueError(f"give the map's {resource} or sbatch's --{min(twice)}, not both")

    def submit(self, jobs: Sequence[Submission]) -> None:
        script.log_path(jobs[0]).parent.mkdir(exist_ok=True)
        self._array_size = min(2 * self._array_size, self.jobs_per_call)
        refusal = self._cannot_follow
        ordered = sorted(jobs, key=lambda job: (script.array_kind(job), job.job.key))
        for _, alike in groupby(ordered, script.array_kind):
            left = list(alike)
            while left and not refusal:
                try:
                    del left[: self._submit_array(left)]
                except JobFailed as failure:
                    refusal = failure.ending
                except Unreadable as unreadable:
                    # sbatch may have submitted the array, which then has to be found and cancelled.
                    refusal, self._next_read = _fatal(unreadable), 0
            # Raising would also end the jobs that have been submitted.
            self._refused |= {job.name: refusal for job in left if refusal}
            if refusal and refusal.verdict is not Verdict.FATAL:
                refusal = None  # Slurm may well take jobs of another size.

    def _submit_array(self, jobs: Sequence[Submission]) -> int:
        """Submit the first few of the jobs, and return how many."""
        first, bound = jobs[0], self._site.max_array_size
        if not bound:
            raise JobFailed(Verdict.FATAL, "this Slurm allows no job arrays: its MaxArraySize is 0")
        size = min(
            self._array_size, _MAX_ATTEMPTS_IN_SCRIPT // first.spec.batch_size, self._site.max_array_tasks
        )
        array = [job for job in jobs[:size] if script.task_number(first, job) < bound]
        try:
            number = self._sbatch.submit(array)
        except Refused as refused:
            if refused.is_submit_limit and len(array) > 1:
                self._array_size = len(array) // 2
                return 0
            raise self._error_for(refused, first) from None
        for job in array:
            task = ArrayTask(f"{number}_{script.task_number(first, job)}", "PENDING")
            self._tasks.setdefault(job.name, []).append(task)
        return len(array)

    def _error_for(self, refused: Refused, job: Submission) -> Exception:
        pause = self._interval_seconds
        if refused.is_submit_limit:
            return Wait(f"Slurm takes no more jobs for now: {refused.said}", at_least_seconds=pause)
        if refused.may_pass:
            self._next_read = 0
            return Wait(refused.reason, at_least_seconds=pause, may_appear_seconds=_MAY_APPEAR_SECONDS)
        return JobFailed(verdict_of_refusal(job), refused.reason, refused.reason)

    def poll(self) -> Mapping[str, JobState]:
        if time.monotonic() >= self._next_read:
            try:
                self._read_queue()
            except Wait as wait:
                wait.at_least_seconds = self._interval_seconds
                are_first_jobs = not self._has_read_a_job and (self._holds.submitted or self._cannot_follow)
                if not (isinstance(wait, Unreadable) and are_first_jobs):
                    raise
                self._give_up_jobs(wait)
        tasks = {name: self._task_of(name) for name in self._tasks}
        states = {name: task.job_state() for name, task in tasks.items()}
        endings = dict(self._holds.endings(tasks, is_idle=self._is_idle)) | self._refused
        for name, ending in endings.items():
            # The table cancels a live job that has an ending. A refused job may not be listed at all.
            states[name] = evolve(states.get(name, JobState(Stage.ENDED)), ending=ending)
        return states

    def _give_up_jobs(self, unreadable: Unreadable) -> None:
        """Fail the first jobs of this backend, as no squeue has shown them in a form that can be read."""
        ours = self._holds.submitted.keys() & self._tasks.keys()
        self.cancel([self._holds.submitted[name].job for name in ours])
        for name in ours:
            self._tasks[name] = [task._replace(state="CANCELLED") for task in self._tasks[name]]
        self._cannot_follow = _fatal(unreadable)
        self._refused = dict.fromkeys(self._holds.submitted, self._cannot_follow) | self._refused
        self._next_read = time.monotonic() + self._interval_seconds

    def _read_queue(self) -> None:
        listing = self._commands.run("squeue", *queue.OPTIONS, f"--user={os.getuid()}", env=queue.VARIABLES)
        kept_seconds = self._site.min_job_age or math.inf
        now, before, found = time.monotonic(), self._tasks, list(queue.tasks_in(listing))
        self._has_read_a_job |= any(name in before or not task.has_ended for name, task in found)
        self._is_idle = not any(task.may_hold_up_others for _, task in found)
        self._cannot_follow = None
        self._removed &= {task.id for _, task in found if task.has_ended}
        self._tasks = {}
        for name, task in found:
            # A task that completed unseen is left to its records, and may belong to an earlier map of that
            # name.
            if task.id not in self._removed and (task.state != "COMPLETED" or name in before):
                self._tasks.setdefault(name, []).append(task)
        for name in before.keys() - self._tasks.keys():
            # Only a task that never ran leaves the queue sooner than MinJobAge.
            if (task := before[name][-1]).has_ended:
                self._tasks[name] = before[name]
            elif now - self._read_at < kept_seconds:
                self._tasks[name] = [task._replace(state="CANCELLED")]
        # A short map ends soon, and a long one is polled gently.
        pause = min(self._interval_seconds, max(_SOONEST_POLL_SECONDS, (now - self._opened_at) / 2))
        self._read_at, self._next_read = now, now + pause

    def cancel(self, jobs: Sequence[Submission]) -> None:
        tasks = (task for job in jobs for task in self._tasks.get(job.name, ()))
        if ids := [task.id for task in tasks if task.may_yet_run]:
            self._next_read = min(self._next_read, time.monotonic() + _SOONEST_POLL_SECONDS)
            self._commands.run("scancel", "--quiet", *ids)

    def remove(self, jobs: Sequence[Submission]) -> None:
        for job in jobs:
            self._refused.pop(job.name, None)
            self._holds.submitted.pop(job.name, None)
            self._removed.update(task.id for task in self._tasks.pop(job.name, ()))
            with suppress(OSError):
                script.log_path(job).unlink()

    def log(self, job: Submission) -> Iterable[bytes] | None:
        if job.name in self._tasks:
            self._explain(job, self._task_of(job.name))
        with suppress(OSError):
            return [printed] if (printed := script.log_path(job).read_bytes()) else None
        return None

    def _explain(self, job: Submission, task: ArrayTask) -> None:
        """Raise JobFailed for the endings that cannot be told from the queue alone."""
        has_one_item = len(job.job.indexes) == 1 and not job.job.is_worker
        if task.state == "TIMEOUT" and has_one_item and not job.timeout_seconds:
            # No other item has used up the job's time, so another try would fare the same.
            raise JobFailed(Verdict.USER, queue.TIME_LIMIT.cause, f"Slurm ended job {task.id}.")
        unseen = {
            script.NO_FOLDER: job.folder,
            script.NO_CWD: self.traits.cwd,
            script.NO_PYTHON: job.command[0],
        }
        if task.state == "FAILED" and (path := unseen.get(task.exit_code)):
            # If an item has succeeded before, only this node is at fault.
            verdict = Verdict.SYSTEM if job.job.follows_success else Verdict.FATAL
            advice = (
                f"The node {task.node} cannot use {path}. It must be on a file system that the nodes share."
            )
            raise JobFailed(verdict, f"the nodes cannot see {path}", advice)

    def close(self) -> None:
        self._commands.is_closed = True

    def _task_of(self, name: str) -> ArrayTask:
        return max(self._tasks[name], key=attrgetter("rank"))


def _fatal(unreadable: Unreadable) -> Ending:
    return Ending(Verdict.FATAL, unreadable.reason, unreadable.reason)
