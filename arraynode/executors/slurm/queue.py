"""What squeue says, as the states of jobs."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from arraynode.executors import Ending, JobState, Lost, Stage, Verdict
from arraynode.executors.slurm.script import BEGUN_BEFORE, job_name

FORMAT = "Name:|,ArrayJobID:|,ArrayTaskID:|,State:|,exit_code:|,RestartCnt:|,EndTime:|,NodeList:|,Reason:|"
TIME_LIMIT = Ending(Verdict.SYSTEM, "it reached Slurm's time limit")

_LINE = re.compile(
    r"^([^|\n]*)\|(\d+)\|(\d+)\|(\w+)\|(\d+(?::\d+)?|)\|(\d+)\|([^|\n]*)\|([^|\n]*)\|(.*)\|", re.MULTILINE
)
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
"""A job in any other state may yet run, even in one that a later Slurm brings."""
_QUEUED = {"PENDING", "CONFIGURING", "POWER_UP_NODE", "RESV_DEL_HOLD", "SPECIAL_EXIT"}
_QUEUED |= {"REQUEUED", "REQUEUE_FED", "REQUEUE_HOLD"}
_USUAL_REASONS = {"", "None", "Priority", "Resources", "Prolog"}
_RECORDED_EXIT_CODES = (1, 2)
"""The command ends with these after it has recorded a failure."""
_COMPLETING_SECONDS = 120


class ArrayTask(NamedTuple):
    id: str
    """Such as `81_3`."""
    state: str
    exit_code: int = 0
    signal: int = 0
    restarts: int = 0
    ended_at: str = ""
    node: str = ""
    reason: str = ""

    @property
    def has_ended(self) -> bool:
        return self.state in _ENDINGS

    @property
    def may_yet_run(self) -> bool:
        """A task that was requeued is COMPLETING before it is pending again."""
        return not self.has_ended and (self.state != "COMPLETING" or self.restarts > 0)

    @property
    def rank(self) -> tuple[bool, bool, bool]:
        """Of the tasks of a job that was submitted twice, the highest speaks for the job."""
        return not self.has_ended, self.exit_code != BEGUN_BEFORE, self.state not in _QUEUED

    def job_state(self) -> JobState:
        # A requeue does not say why, so it may be for a node that is only out of reach.
        may_run_on = self.restarts > 0 or self.state == "NODE_FAIL"
        ending = _REQUEUED if self.restarts else self._ending()
        if self.has_ended:
            return JobState(Stage.ENDED, ending=ending, may_run_on=may_run_on)
        if self.state in _QUEUED:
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
        return Ending(Verdict.SYSTEM, f"its job ended as {self.exit_code}:{self.signal}", place)


def tasks_in(listing: str) -> Iterator[tuple[str, ArrayTask]]:
    """Each of our array tasks, after the name of its job."""
    for array, number, task, state, status, restarts, *rest in _LINE.findall(listing):
        if name := job_name(array, int(task)):
            yield (
                name,
                ArrayTask(f"{number}_{task}", state, *_exit_code_and_signal(status), int(restarts), *rest),
            )


def _exit_code_and_signal(text: str) -> tuple[int, int]:
    """Slurm 22.05 prints a wait status, such as 768. Later ones print `3:0`, or nothing if there is none."""
    number, colon, signal = text.partition(":")
    status = int(number or 0)
    return (status, int(signal)) if colon else (status >> 8, status & 127)
