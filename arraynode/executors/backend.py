"""A backend submits, polls and cancels. It knows nothing of records, retries or phases."""

import hashlib
import json
import math
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from attrs import field, frozen

from arraynode.core.jobs import Attempt, Job, Outcome, Stage, Verdict
from arraynode.core.sizes import TIMEOUT
from arraynode.core.spec import ArraySpec
from arraynode.executors.traits import Traits
from copilot import storage
from copilot.errors import Error
from copilot.formats.records import Span
from copilot.formats.task import TaskFile

_RANDOM_UID = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}")
_JOB_NAME = re.compile(r"(.+)-([0-9]{1,10})-([0-9]{1,10})")


@lru_cache(maxsize=1024)
def map_id(uid: str, prefix: str | None = None) -> str:
    """Return the id that marks a map's jobs. A random uid suffices, so its run folder may be moved."""
    text = uid if prefix is None or _RANDOM_UID.fullmatch(uid) else f"{uid}\0{prefix.rstrip('/')}"
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:20]


def job_name(map_id: str, key: Attempt) -> str:
    index, number = key
    return f"{map_id}-{index}-{number}"


def parse_job_name(name: str) -> tuple[str, Attempt] | None:
    parts = _JOB_NAME.fullmatch(name)
    return (parts[1], Attempt(int(parts[2]), int(parts[3]))) if parts else None


@frozen
class Ending:
    """How a job ended. It is charged to the first of its attempts that has no record."""

    verdict: Verdict
    cause: str = ""
    """A few words that many items can share. They go into the status: never a log line or a value."""
    message: str = ""
    """The details of this attempt's end, for its record."""
    span: Span | None = field(default=None, eq=False, kw_only=True)

    @property
    def outcome(self) -> Outcome:
        return Outcome(self.verdict, self.cause)


class Lost(NamedTuple):
    """A job may never be seen to end: its node is silent, or it should be gone by now."""

    since: float
    """When the job was lost, in seconds since 1970, and the same for every host. The time may lie ahead, as
    the end of a grace period does.
    """
    name: str
    """What people call the job, such as `pod squares-3`."""
    reason: str
    """Words that follow the name in a sentence, such as `is stuck in Terminating`."""


class JobFailed(Error):
    """From `submit`: the jobs cannot be created, and never will be. From `log`: how the job really ended."""

    def __init__(self, verdict: Verdict, cause: str, message: str = "") -> None:
        super().__init__(cause)
        self.ending = Ending(verdict, cause, message)


class Wait(Error):
    """Nobody's failure: the map waits, says why, and the call is made again with back-off.

    Keep the `reason` the same from try to try, so that the status stays the same too. For a `submit` that
    got no answer, `may_appear_seconds` is how long its jobs can still come into being. They are submitted
    again meanwhile, as `inherited`, unless a poll lists them.

    A first `poll` that is refused for good `fails_new_maps`: those that have never launched a job. The
    others wait, as their jobs may still run.
    """

    def __init__(
        self,
        reason: str,
        *,
        at_least_seconds: float = 0,
        may_appear_seconds: float = 0,
        fails_new_maps: bool = False,
    ) -> None:
        super().__init__(reason)
        self.reason = reason
        self.at_least_seconds = at_least_seconds
        self.may_appear_seconds = may_appear_seconds
        self.fails_new_maps = fails_new_maps


@frozen
class JobState:
    """What a backend sees of one job. For a job that runs `Submission.command`, the stage is enough."""

    stage: Stage
    since: float | None = None
    """When the stage began, in seconds since 1970. None: when it was first seen."""
    waiting: str = ""
    """Why the job does not run yet, if a person would want to know."""
    ending: Ending | None = None
    """How the job ended, if the backend knows. A job that has an ending and still runs is cancelled."""
    detail: str = ""
    """Text for the log of an attempt that is stopped before it has a log."""
    timeout_seconds: float | None = None
    """The limit that the job sets its task, if not the map's own. The node enforces any that is shorter."""
    writes_records: bool = True
    """False for a bare task, whose `ending` and `Backend.log` become its record and its stdout."""
    outcomes: Mapping[int, Outcome] | None = None
    """From a backend that stores the records itself: what they say, by index, so that none is read."""
    current: int | None = None
    """With `outcomes`: the index whose task runs now. `since` is when that task began."""
    blocks_map: bool = False
    """Whether the cause of `waiting` would hold up any other job too, so that the map admits no more."""
    lost: Lost | None = None
    """Set if the job is lost. The map says so, and abandons the job after the system timeout."""
    may_run_on: bool = False
    """The job was given up with its node and may still run, so its batch goes on under new numbers."""


@frozen(eq=False)
class Submission:
    """One job of one map."""

    name: str
    """The job's unique name, the same on every host: `MAP_ID-INDEX-ATTEMPT`, after `job.key`."""
    job: Job
    inherited: bool
    """Whether an earlier host or a failed submit may have begun the job. `job` omits recorded attempts."""
    _latest_spec: Callable[[], ArraySpec]

    @property
    def spec(self) -> ArraySpec:
        """The map's spec as it is now, since its task and its policy may change."""
        return self._latest_spec()

    @property
    def folder(self) -> str | None:
        """The map's prefix as a full path, if it is on a disk."""
        prefix = self.spec.output_prefix
        return storage.absolute(prefix) if prefix and storage.is_local(prefix) else None

    @property
    def resources(self) -> Mapping[str, int]:
        """What the job asks for, in whole numbers: `cpu`, `memory` in bytes, and `nvidia.com/gpu`."""
        return pod.amounts_after(self.job.memory_doublings, self.job.size) if (pod := self.spec.pod) else {}

    @property
    def timeout_seconds(self) -> float | None:
        """The longest that one of the job's items may run."""
        limit = self.spec.timeout_seconds
        seconds = self.job.size.get(TIMEOUT) if isinstance(limit, str) else limit
        return None if seconds == math.inf else seconds

    @property
    def env(self) -> Mapping[str, str]:
        """Variables to add to the environment of `command`, which hands the map's own to the tasks alone."""
        return {"ARRAYNODE_ENV": json.dumps(dict(pod.env) if (pod := self.spec.pod) else {})}

    @property
    def command(self) -> list[str]:
        """The command that runs the job on any machine that has this Python, the prefix and the inputs."""
        spec = self.spec
        if spec.task is None or spec.output_prefix is None:
            raise JobFailed(Verdict.FATAL, f"the map {spec.name!r} has no task to run")
        task = TaskFile(
            spec.uid, spec.task.command, spec.task.outputs, spec.timeout_seconds, spec.task.digest
        )
        arguments = [
            f"--{flag}={n}"
            for each in self.job.attempts
            for flag, n in zip(("index", "attempt"), each, strict=True)
        ]
        if self.job.is_worker:
            arguments = [f"--slots={spec.slots or 1}", f"--worker={self.job.key.index}"]
        program = [sys.executable, "-P", "-m", "copilot", "work" if self.job.is_worker else "run"]
        program += ["--follows-success"] if self.job.follows_success else []
        prefix = self.folder or spec.output_prefix
        return [*program, f"--prefix={prefix}", f"--task={task.encode()}", *arguments]


class Backend(ABC):
    """Runs jobs somewhere. The methods are called from the executor's threads, and may take their time.

    Any of them may raise `Wait`. Any other exception is logged, and waited out in the same way.
    """

    traits = Traits()
    poll_seconds = 1.0
    """The time between polls, unless `wake` is called."""
    jobs_per_call = 1000
    """The most jobs that one call is given."""
    calls_at_once = 1
    """With more than 1, the methods must be safe to call from several threads."""
    finds_jobs = True
    """Whether `poll` lists the jobs of an earlier host. If not, they are submitted or cancelled again."""
    record_lag_seconds = 0.0
    """How long a record is waited for after its job ended with no `ending`, as NFS shows files late."""
    reads_records = False
    """Whether the backend looks up an inherited job's records itself, and reports them as `outcomes`."""

    runs_workers = True
    """Whether a job runs its `command`, and so can be a worker. If not, `batch="auto"` is one item a job."""

    wake: Callable[[], None] = staticmethod(lambda: None)
    """A function that the backend may call from any thread to have `poll` called now."""

    @abstractmethod
    def submit(self, jobs: Sequence[Submission]) -> None:
        """Start the jobs, which are all of one map. From now on, `poll` lists each until that job ends."""

    @abstractmethod
    def poll(self) -> Mapping[str, JobState]:
        """Return the jobs of all maps, by name. A job that is left out has ended, and nothing of it runs."""

    @abstractmethod
    def cancel(self, jobs: Sequence[Submission]) -> None:
        """End the jobs, SIGTERM first. A job that is unknown or has ended is no error."""

    def remove(self, jobs: Sequence[Submission]) -> None:
        """Stop listing jobs that have ended. Only a backend that lists such jobs is asked."""
        self.cancel(jobs)

    def let_go(self, jobs: Sequence[Submission]) -> None:  # noqa: B027 - optional
        """Stop working on jobs whose map another host may drive now. This must return at once."""

    def log(self, job: Submission) -> Iterable[bytes] | None:
        """What a listed job has printed, if the backend keeps that."""
        return None

    def check(self, spec: ArraySpec) -> None:  # noqa: B027 - optional
        """Raise ValueError for a map that could not run here."""

    def map_ids(self, spec: ArraySpec) -> Sequence[str]:
        """Return how the names of a map's jobs may begin. Only inherited jobs use an id after the first."""
        return [map_id(spec.uid, spec.output_prefix)]

    def close(self) -> None:  # noqa: B027 - optional
        """Let go of threads and connections."""
