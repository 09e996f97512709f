"""What the executor knows of each job and map, and what has to be done next. No I/O."""

import enum
import math
from collections import OrderedDict

from attrs import Factory, define, evolve

from arraynode.core.jobs import Attempt, Job, JobReport, Outcome, Stage
from arraynode.core.spec import ArraySpec
from arraynode.executors.kubernetes.endings import STOPPED, VANISHED, Ending
from arraynode.executors.kubernetes.evidence import Evidence, Log
from arraynode.executors.kubernetes.pacing import Burst
from arraynode.executors.kubernetes.reading import DELETED, Reading
from copilot.backoff import Backoff

_QUEUED = JobReport(Stage.QUEUED)


class Chore(enum.Enum):
    LOOK_UP = "see whether an earlier try left records"
    CREATE = "create the pod"
    VERIFY = "ask whether the pod exists, since the watch may never say"
    FOLLOW = "read the new records of a running batch"
    PRESERVE = "take what would be lost with the pod"
    DELETE = "delete the pod"
    JUDGE = "settle the outcomes, and store what is missing"
    FORGET = "stop listing the job"


@define(eq=False)
class Entry:
    """One job. At most one chore works on it at a time."""

    job: Job
    stopping: bool = False
    released: bool = False
    may_have_run: bool = False
    """It may have had a pod that this executor never saw, so its records have to be looked up."""

    pod: Reading | None = None
    gone: bool = False
    watched: bool = False
    """Whether the watch has shown the pod, and so will tell when it goes."""
    unsure: bool = False
    """A new list lacked the pod, which may be newer than the list or may have come and gone."""
    may_appear_until: float | None = None
    """Set after a create that had no answer: until when that one can still take effect."""

    ending: Ending | None = None
    """The first that was seen: removing a pod must not change how it ended."""
    outcomes: dict[int, Outcome] = Factory(dict)
    current_since: float | None = None
    """In a batch, when its records last moved on. None while they are not known."""
    log: Log | None = None
    log_failures: int = 0
    preserved: bool = False
    judged: bool = False

    report: JobReport = _QUEUED
    busy: bool = False
    resting: set[Chore] = Factory(set)
    backoff: Backoff = Factory(Backoff)
    trouble: str = ""

    @property
    def has_pod(self) -> bool:
        return self.pod is not None and not self.gone

    @property
    def is_alive(self) -> bool:
        return self.pod is not None and not self.gone and self.pod.stage is not Stage.ENDED

    def see(self, pod: Reading) -> None:
        is_unexpected = self.pod.uid != pod.uid if self.pod else self.judged
        if is_unexpected:
            # A create that was given up on has taken effect after all.
            self.stopping, self.judged, self.preserved, self.gone = True, False, False, False
        self.pod, self.may_appear_until = pod, None
        self.ending = self.ending or (STOPPED if self.stopping and pod.ending is DELETED else pod.ending)

    def lose(self) -> None:
        self.gone, self.unsure = True, False
        self.ending = self.ending or (STOPPED if self.stopping else VANISHED)

    def drop_log(self) -> None:
        if self.log:
            self.log.close()
        self.log = None

    def next_chore(self) -> Chore | None:
        unwanted = self.stopping or self.released or self.ending is not None
        if self.unsure or (unwanted and self.may_appear_until is not None):
            return Chore.VERIFY
        if self.released:
            return Chore.DELETE if self.has_pod else Chore.FORGET
        if self.judged:
            return None
        if self.is_alive and unwanted:
            return Chore.DELETE if self.preserved else Chore.PRESERVE
        if self.pod and self.is_alive:
            return Chore.FOLLOW if self.pod.stage is Stage.RUNNING and len(self.job.attempts) > 1 else None
        if unwanted:
            return Chore.JUDGE
        return Chore.LOOK_UP if self.may_have_run else Chore.CREATE

    def report_under(self, timeout_seconds: float | None) -> JobReport:
        """Only a copilot can tell a command's time from a transfer's, so the node's clock yields to it."""
        if (
            self.pod
            and self.report.current is not None
            and self.pod.timeout_seconds <= (timeout_seconds or 0)
        ):
            return evolve(self.report, since=math.inf)
        return self.report

    def describe(self) -> JobReport:
        pod = self.pod
        if self.judged or (self.released and pod and not self.is_alive):
            return JobReport(Stage.ENDED, pod.since if pod else 0.0, outcomes=self.outcomes)
        if pod is None:
            return _QUEUED
        if self.ending:
            # It has not ended until it is judged, but no timeout may run meanwhile.
            stage = Stage.RUNNING if pod.log_container else Stage.QUEUED
            return JobReport(stage, pod.since, outcomes=self.outcomes if self.is_alive else {})
        if not pod.working:
            return JobReport(pod.stage, pod.since, outcomes=self.outcomes, waiting=pod.waiting)
        if len(self.job.attempts) == 1:
            return JobReport(Stage.RUNNING, pod.since, self.job.key.index)
        if self.current_since is None or len(self.outcomes) == len(self.job.attempts):
            return JobReport(Stage.RUNNING, pod.since, outcomes=self.outcomes)
        current = self.job.attempts[len(self.outcomes)].index
        return JobReport(Stage.RUNNING, self.current_since, current, self.outcomes)


@define(eq=False)
class Share:
    """One map's share of the executor."""

    namespace: str
    map_id: str
    spec: ArraySpec | None = None
    """None while its pods have only been found. Nothing is done about them until a node asks."""
    entries: dict[Attempt, Entry] = Factory(dict)
    to_create: OrderedDict[Attempt, Entry] = Factory(OrderedDict)
    burst: Burst = Factory(Burst)
    fatal: set[Attempt] = Factory(set)
    """Jobs that failed for a cause that every item shares. While there is one, no more are created."""
    refusal: Ending | None = None
    """Set once the map cannot go on for a cause that no create would show."""
    evidence: Evidence = Factory(Evidence)

    @property
    def blocked(self) -> str:
        troubles = (entry.trouble for entry in self.entries.values() if entry.trouble)
        creating = self.to_create or self.burst.out
        return (self.burst.trouble if creating else "") or min(troubles, default="")
