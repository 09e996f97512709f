"""What squeue says, as the states of jobs."""

import re
import time
from collections.abc import Iterator
from typing import NamedTuple

from arraynode.executors import Ending, JobState, Lost, Stage, Verdict
from arraynode.executors.slurm.commands import Unreadable, lines_of
from arraynode.executors.slurm.script import ARRAY_NAME, BEGUN_BEFORE, job_name

_NUMBERS = r"\d+(?:-\d+(?::[1-9]\d*)?)?"
_FIELDS = {
    "Name": r".*?",
    "ArrayJobID": r"\d+",
    "ArrayTaskID": rf"N/A|{_NUMBERS}(?:,{_NUMBERS})*(?:%\d+)?",
    "State": r"[A-Z]\w+",
    "exit_code": r"\d+:\d+|-?\d+|",
    "RestartCnt": r"\d+",
    "EndTime": r"[^|]*",
    "NodeList": r"[^|]*",
    "Partition": r"[^|]*",
    "Reason": r".*",
}
_LINE = re.compile("".join(rf"({pattern})\|" for pattern in _FIELDS.values()))

# There is no --array: with it, squeue silently drops the pending arrays of another cluster whose tasks
# pass the MaxArraySize of the login node's own.
OPTIONS = ("--noheader", "--all", "--states=all", "--Format=" + ",".join(f"{name}:|" for name in _FIELDS))
VARIABLES = {"SLURM_TIME_FORMAT": "%s", "SLURM_BITSTR_LEN": "0"}
"""Times are then seconds since 1970, and a long list of tasks is not cut short."""
TIME_LIMIT = Ending(Verdict.SYSTEM, "it reached Slurm's time limit")

_REQUEUED = Ending(Verdict.SYSTEM, "requeued by Slurm")
_ENDINGS = {
    "BOOT_FAIL": Ending(Verdict.SYSTEM, "its node did not boot"),
    "CANCELLED": Ending(Verdict.SYSTEM, "cancelled in Slurm"),
    "COMPLETED": None,
    "DEADLINE": Ending(Verdict.PERMANENT, "it reached Slurm's deadline"),
    "FAILED": None,
    "LAUNCH_FAILED": Ending(Verdict.SYSTEM, "Slurm could not launch it"),
    "NODE_FAIL": Ending(Verdict.SYSTEM, "its node failed"),
    "OUT_OF_MEMORY": Ending(Verdict.USER, "out of memory"),
    "PREEMPTED": Ending(Verdict.SYSTEM, "preempted"),
    "RECONFIG_FAIL": Ending(Verdict.SYSTEM, "its node could not be set up"),
    "REVOKED": Ending(Verdict.SYSTEM, "revoked by Slurm"),
    "TIMEOUT": TIME_LIMIT,
}
"""The final states. A job in any other state may yet run, even in a state that a later Slurm brings."""
_QUEUED = {"PENDING", "CONFIGURING", "POWER_UP_NODE", "RESV_DEL_HOLD", "SPECIAL_EXIT"}
_QUEUED |= {"REQUEUED", "REQUEUE_FED", "REQUEUE_HOLD", "EXPEDITING"}
_USUAL_REASONS = {"", "None", "Priority", "Resources", "Prolog"}
_RECORDED_EXIT_CODES = (1, 2)
"""The command ends with these after it has recorded a failure."""
_MAYBE_OUT_OF_MEMORY = 4
"""The command ends with this, and leaves no record, if it cannot tell whose program was killed for memory."""
_COMPLETING_SECONDS = 120
_RESCHEDULING_SECONDS = 60
"""By default, Slurm looks at every pending job again within this time."""


class ArrayTask(NamedTuple):
    id: str
    """The task's id, such as `81_3`."""
    state: str
    exit_code: int = 0
    signal: int = 0
    restarts: int = 0
    ended_at: str = ""
    node: str = ""
    partitions: str = ""
    reason: str = ""

    @property
    def has_partitions(self) -> bool:
        """Whether Slurm may still choose among several partitions."""
        return "," in self.partitions

    @property
    def is_queued(self) -> bool:
        return self.state in _QUEUED

    @property
    def has_ended(self) -> bool:
        return self.state in _ENDINGS

    @property
    def may_hold_up_others(self) -> bool:
        """Whether the task runs, or ended so lately that the reasons of pending jobs may still count it."""
        is_long_over = self.ended_at.isdecimal() and int(self.ended_at) + _RESCHEDULING_SECONDS < time.time()
        return bool(self.node) and not (self.has_ended and is_long_over)

    @property
    def may_yet_run(self) -> bool:
        """Whether the task may still run. A requeued task is COMPLETING before it is pending again."""
        return not self.has_ended and (self.state != "COMPLETING" or self.restarts > 0)

    @property
    def rank(self) -> tuple[bool, bool, bool]:
        """Of the tasks of a job that was submitted twice, the highest speaks for the job."""
        return not self.has_ended, self.exit_code != BEGUN_BEFORE, not self.is_queued

    def job_state(self) -> JobState:
        # A requeue does not say why, so it may be for a node that is only out of reach.
        may_run_on = self.restarts > 0 or self.state == "NODE_FAIL"
        ending = _REQUEUED if self.restarts else self._ending()
        if self.has_ended:
            return JobState(Stage.ENDED, ending=ending, may_run_on=may_run_on)
        if self.is_queued:
            waiting = "" if self.reason in _USUAL_REASONS else f"pending in Slurm: {self.reason}"
            return JobState(Stage.QUEUED, waiting=waiting, ending=ending, may_run_on=may_run_on)
        lost = None
        if self.state == "COMPLETING" and self.ended_at.isdecimal():
            since = int(self.ended_at) + _COMPLETING_SECONDS
            lost = Lost(since, f"Slurm job {self.id}", "is stuck in COMPLETING")
        waiting = f"{self.state.lower()} in Slurm" if self.state in ("SUSPENDED", "STOPPED") else ""
        return JobState(Stage.RUNNING, waiting=waiting, ending=ending, lost=lost, may_run_on=may_run_on)

    def _ending(self) -> Ending | None:
        place = f"Slurm job {self.id} ended as {self.state}" + (f" on {self.node}." if self.node else ".")
        if known := _ENDINGS.get(self.state):
            return Ending(known.verdict, known.cause, place)
        if self.state != "FAILED" or self.exit_code in _RECORDED_EXIT_CODES:
            return None
        if self.exit_code == BEGUN_BEFORE:
            return Ending(Verdict.SYSTEM, "an earlier job began it, and left no record", place)
        if self.exit_code == _MAYBE_OUT_OF_MEMORY:
            return Ending(Verdict.SYSTEM, "a program on its node was killed for memory", place)
        return Ending(Verdict.SYSTEM, f"its job ended as {self.exit_code}:{self.signal}", place)


def tasks_in(listing: str) -> Iterator[tuple[str, ArrayTask]]:
    """Each of our array tasks, after the name of its job. Raises Unreadable for a line that may be ours.

    The name of another program's job may hold `|` and line breaks. So other lines are passed over only
    once they add up to all the fields of a job.
    """
    unexplained: list[str] = []
    for line in lines_of(listing):
        if ARRAY_NAME.search(line):
            yield from _tasks_on(line)
        unexplained.append(line)
        if line.endswith("|") and "".join(unexplained).count("|") >= len(_FIELDS):
            if len(unexplained) > 1 and ARRAY_NAME.match(line):
                break
            unexplained = []
    if unexplained:
        raise Unreadable("squeue", unexplained[0])


def _tasks_on(line: str) -> Iterator[tuple[str, ArrayTask]]:
    if not (fields := _LINE.fullmatch(line)):
        raise Unreadable("squeue", line)
    name, number, tasks, state, status, restarts, *rest = fields.groups()
    array = ARRAY_NAME.fullmatch(name)
    if tasks == "N/A" and (not array or state in _ENDINGS):
        # The job only mentions an array of ours, or is what remains of one whose tasks were all cancelled.
        return
    if not array or tasks == "N/A":
        raise Unreadable("squeue", line)
    details = (state, *_exit_code_and_signal(status), int(restarts))
    # Pending tasks share a line, such as `0,4-12:2%5`: task 0, every second of 4 to 12, and 5 at a time.
    for first, last, step in re.findall(r"(\d+)(?:-(\d+))?(?::(\d+))?", tasks.partition("%")[0]):
        for task in range(int(first), int(last or first) + 1, int(step or 1)):
            yield job_name(array, task), ArrayTask(f"{number}_{task}", *details, *rest)


def _exit_code_and_signal(text: str) -> tuple[int, int]:
    """Slurm 22.05 prints a wait status, such as 768. Later ones print `3:0`, or nothing if there is none."""
    number, colon, signal = text.partition(":")
    status = int(number or 0)
    return (status, int(signal)) if colon else (status >> 8, status & 127)
