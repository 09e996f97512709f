"""Jobs as one job array, and its script.

An array is named for its first job and the map's batch, and its task t is the job that begins t batches
later. So the queue alone says which jobs exist, whoever submitted them.
"""

import math
import re
import shlex
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

from arraynode.executors import Submission
from arraynode.executors.slurm import time_limit
from arraynode.executors.slurm.options import Option, directives

NO_FOLDER, NO_CWD, NO_PYTHON, BEGUN_BEFORE = range(80, 84)
"""The script's own exit codes."""

ARRAY_NAME = re.compile(r"arraynode-(\w+)-([0-9]+)-([0-9]+)\+([0-9]+)")

# Slurm may signal only the script's own process, hence `exec`.
_SCRIPT = """\
#!/bin/sh
{directives}
case $SLURM_ARRAY_TASK_ID in
{cases}
esac
logs={logs}
test -w "$logs" || {{ sleep 2; test -w "$logs"; }} || exit {no_folder}
cd {cwd} || exit {no_cwd}
test -x {python} || exit {no_python}
# Only the first to create the log runs the job, however often it was submitted or requeued.
test "${{SLURM_RESTART_COUNT:-0}}" = 0 && (set -C; true >"$logs/$job.log") || exit {begun_before}
{find_end}exec {command} --own-cgroup=step_batch "$@" >>"$logs/$job.log" 2>&1
"""
# Slurm 24.11 sets SLURM_JOB_END_TIME, and 22.05 has to be asked. A job with no time limit may get a word.
_FIND_END = """\
task=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
end=${SLURM_JOB_END_TIME:-$(SLURM_TIME_FORMAT=%s squeue --noheader --jobs="$task" --format=%e)}
case $end in "" | 0 | *[!0-9]*) ;; *) set -- "$@" --ends-at="$end" ;; esac
"""


def log_path(job: Submission) -> Path:
    """Return the file for what the job itself prints. The job's tasks have their own logs."""
    return Path(job.folder or "", ".scratch", f"{job.name}.log")


def task_number(first: Submission, job: Submission) -> int:
    return (job.job.key.index - first.job.key.index) // first.spec.batch_size


def array_kind(job: Submission) -> tuple[object, ...]:
    """Jobs that agree in this can share an array. Those that need more memory sort later."""
    size = (resource_options(job), math.ceil((job.timeout_seconds or 0) / 60)) if job.job.size else ()
    return job.job.memory_doublings, size, job.job.key.number, job.job.key.index % job.spec.batch_size


def array_name(first: Submission) -> str:
    return f"arraynode-{first.name}+{first.spec.batch_size}"


def job_name(array: re.Match[str], task: int) -> str:
    """Return the name of a task's job, given the array's name as `ARRAY_NAME` matched it."""
    return f"{array[1]}-{int(array[2]) + task * int(array[4])}-{array[3]}"


def wanted_minutes(jobs: Sequence[Submission], options: Sequence[Option]) -> int:
    """The time limit that the map's timeout calls for, unless the user has given sbatch one."""
    if not (timeout := max(job.timeout_seconds or 0 for job in jobs)) or "time" in dict(options):
        return time_limit.NO_LIMIT_OF_OURS
    if jobs[0].job.is_worker:
        return time_limit.minutes_for_worker(timeout)
    return time_limit.minutes_for(max(len(job.job.indexes) for job in jobs), timeout)


def script_of(jobs: Sequence[Submission], options: Sequence[Option], cwd: str, minutes: int) -> str:
    """Return an array's script. Folders stay out of the directives, which cannot quote `%` or newlines."""
    first, commands = jobs[0], [job.command for job in jobs]
    shared = list(takewhile(lambda word: not word.startswith(("--index=", "--worker=")), commands[0]))
    tasks = [task_number(first, job) for job in jobs]
    own: list[Option] = [
        ("job-name", array_name(first)),
        ("array", f"0-{tasks[-1]}" if tasks[-1] == len(tasks) - 1 else ",".join(map(str, tasks))),
        ("output", "/dev/null"),
        ("chdir", "/"),
        ("export", "ALL"),
    ]
    if minutes:
        own.append(("time", str(minutes)))
    cases = [
        f"{task}) job={job.name}; set -- {shlex.join(w for w in command if w not in shared)} ;;"
        for task, job, command in zip(tasks, jobs, commands, strict=True)
    ]
    return _SCRIPT.format(
        directives="\n".join(directives([*options, *resource_options(first), *own])),
        cases="\n".join(cases),
        logs=shlex.quote(str(log_path(first).parent)),
        cwd=shlex.quote(cwd),
        python=shlex.quote(shared[0]),
        find_end=_FIND_END if first.job.is_worker else "",
        command=shlex.join(shared),
        no_folder=NO_FOLDER,
        no_cwd=NO_CWD,
        no_python=NO_PYTHON,
        begun_before=BEGUN_BEFORE,
    )


def resource_options(job: Submission) -> list[Option]:
    options: list[Option] = []
    if cpus := job.resources.get("cpu"):
        options.append(("cpus-per-task", str(cpus)))
    if memory := job.resources.get("memory"):
        options.append(("mem", f"{math.ceil(memory / (1 << 20))}M"))
    if gpus := job.resources.get("nvidia.com/gpu"):
        options.append(("gres", f"gpu:{gpus}"))
    return options
