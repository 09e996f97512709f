"""What the engine asks an executor to run, and what it hears back.

A *job* is one process or pod. It carries one attempt of each unfinished subtask of a batch and runs
them in index order. With the default batch of 1, a job is one attempt.
"""

import enum
from collections.abc import Mapping
from typing import NamedTuple

from attrs import field, frozen


class Attempt(NamedTuple):
    """One try of one subtask. Both numbers count from 0."""

    index: int  # type: ignore[assignment]  # hides tuple.index
    number: int


@frozen
class Job:
    attempts: tuple[Attempt, ...]
    spot: bool = False
    """Whether it may run on a spot node."""
    memory_doublings: int = 0
    """How often its subtasks outgrew their memory. See `PodOptions.resources_after`."""
    started: bool = False
    """Whether a saved status says that it ran. If so and it is nowhere to be found, it vanished."""

    @property
    def key(self) -> Attempt:
        """Its first attempt, which names it: no other job of the map begins with that one."""
        return self.attempts[0]


class Verdict(enum.Enum):
    """How an attempt ended, and so who pays for it."""

    COMMITTED = "committed"
    """Its commit record is in storage."""
    USER = "user"
    """The task's own fault. Spends `retries`."""
    SYSTEM = "system"
    """The platform's fault. Spends `system_retries`."""
    PERMANENT = "permanent"
    """No retry can mend it."""
    FATAL = "fatal"
    """No retry can mend it, and every item shares the cause: the map fails at once."""
    STOPPED = "stopped"
    """It was told to stop, and had not committed."""


@frozen
class Outcome:
    verdict: Verdict
    cause: str = ""
    """A few words that many items can share, such as `exit code 3`.

    It goes into statuses and events, so it never holds a log line or an item's value.
    """


COMMITTED = Outcome(Verdict.COMMITTED)
STOPPED = Outcome(Verdict.STOPPED, "stopped")
OUT_OF_MEMORY = Outcome(Verdict.USER, "out of memory")
"""The one outcome that can earn a subtask more memory."""
VANISHED = Outcome(Verdict.SYSTEM, "vanished")


class Stage(enum.Enum):
    QUEUED = "queued"
    """Asked for, and not yet created or not yet placed. No timeout runs."""
    UNSCHEDULABLE = "unschedulable"
    STARTING = "starting"
    RUNNING = "running"
    ENDED = "ended"
    """Nothing of it runs or ever will, and its outcomes are complete."""


@frozen
class JobReport:
    stage: Stage
    since: float = 0.0
    """When the stage began, or while RUNNING when the current subtask did, on the node's clock."""
    current: int | None = None
    """While RUNNING, the index of the subtask that runs."""
    outcomes: Mapping[int, Outcome] = field(factory=dict)
    """By index. Once ENDED, a subtask with no outcome never started.

    A job that was created and then died has an outcome for the subtask that ran or was next.
    """
    waiting: str = ""
    """Why it does not run yet, if a person would want to know."""
    unclaimed: bool = False
    """The executor found the job, and does not know its batch. A `launch` tells it, and starts nothing."""


@frozen
class Observation:
    """All that an executor knows of one map."""

    jobs: Mapping[Attempt, JobReport] = field(factory=dict)
    """By key: each job that was found, launched or told to stop, until its release is complete."""
    ready: bool = True
    """False while the executor cannot tell which jobs exist. The node then asks nothing of it."""
    blocked: str = ""
    """Why no job can be created for now, such as a quota. The map waits and spends nothing."""
