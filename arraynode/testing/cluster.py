"""A backend whose pods and clock are simulated."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from arraynode.core.jobs import STOPPED, Attempt, Outcome, Stage
from arraynode.core.spec import ArraySpec
from arraynode.executors import Backend, JobState, Submission, Traits
from arraynode.executors.backend import map_id
from arraynode.testing.packed_records import PackedRecords
from arraynode.testing.pod import Pod, Trace
from arraynode.testing.tasks import LiveFunctions, RunTask, TaskRecords

_OVER_QUOTA = JobState(Stage.QUEUED, waiting="the pod quota is used up", outcomes={}, blocks_map=True)
_NO_FUNCTION = JobState(
    Stage.QUEUED, waiting="its function has not been given: submit it again", outcomes={}, blocks_map=True
)
_NEVER_CREATED = JobState(Stage.ENDED, outcomes={})


class SimulatedCluster(Backend):
    """A backend of simulated pods. `begin(spec, attempt)` gives each attempt's fate."""

    poll_seconds = math.inf
    calls_at_once = 8
    runs_workers = False

    def __init__(self, begin: Callable[[ArraySpec, Attempt], str], run: RunTask | None, trace: Trace) -> None:
        self.now, self.stop_seconds = 0.0, 1.0
        self.quota: int | None = None
        self.traits = Traits(clock=lambda: self.now)
        self.specs: dict[str, ArraySpec] = {}
        """The latest spec that a node has shown, by map id."""
        self.pods: dict[str, Pod] = {}
        self.held: dict[str, Submission] = {}
        """The jobs that the quota, or the lack of their function, keeps from being created."""
        self.released: set[str] = set()
        """The pods that their maps have let go of. An abandoned pod among them still commits."""
        self._without_pod: dict[str, JobState] = {}
        self._begin, self._run, self._trace = begin, run, trace
        self._functions = LiveFunctions()
        self._records: dict[str, PackedRecords | TaskRecords] = {}
        self._pod_counts: Counter[str] = Counter()

    def check(self, spec: ArraySpec) -> None:
        self._functions.remember(spec)
        if spec.task and not (spec.task.function or self._run):
            raise ValueError(
                f"the map {spec.name!r} has a task, and simulated pods run no command:"
                " give them run=lambda spec, index, inputs: {...}, or give the spec no task"
            )

    def submit(self, jobs: Sequence[Submission]) -> None:
        for job in jobs:
            if not self._run and self._functions.lack(job.spec):
                self.held[job.name], self._without_pod[job.name] = job, _NO_FUNCTION
            elif self.quota is not None and job.name not in self.pods and self._count_alive() >= self.quota:
                self.held[job.name], self._without_pod[job.name] = job, _OVER_QUOTA
            else:
                self.create(job, self._trace)
        self.wake()

    def poll(self) -> dict[str, JobState]:
        return self._without_pod | {name: pod.state for name, pod in self.pods.items()}

    def cancel(self, jobs: Sequence[Submission]) -> None:
        for job in jobs:
            if self.held.pop(job.name, None):
                self._without_pod[job.name] = _NEVER_CREATED
            elif (pod := self.pods.get(job.name)) and pod.is_alive:
                pod.kill(self.now + self.stop_seconds, STOPPED)
            elif pod and pod.state.lost and job.name in self.released:
                pod.commit_late()
                self.delete(job.name)
                self._without_pod[job.name] = pod.state  # A lost node does not confirm a deletion.

    def remove(self, jobs: Sequence[Submission]) -> None:
        for job in jobs:
            self._without_pod.pop(job.name, None)
            if (pod := self.pods.get(job.name)) and not pod.is_alive:
                self.delete(job.name)

    def create(self, job: Submission, trace: Trace) -> None:
        """Create the job's pod. As on a real cluster, a name that is in use gets no second pod."""
        if job.name in self.pods:
            return
        self.held.pop(job.name, None)
        self._without_pod.pop(job.name, None)
        owner = map_id(job.spec.uid, job.spec.output_prefix)
        self._pod_counts[owner] += 1
        begin, finish = partial(self._begin_in, owner), self.records_of(job.spec).finish
        self.pods[job.name] = Pod(job.job, begin, finish, trace, self.now)

    def delete(self, name: str) -> None:
        pod, owner = self.pods.pop(name), _owner_of(name)
        pod.trace("deleted", pod.job.key)
        self.released.discard(name)
        self._pod_counts[owner] -= 1
        # An idle map holds no file open, and its prefix may be staged afresh.
        if not self._pod_counts[owner] and isinstance(self._records[owner], TaskRecords):
            self._records.pop(owner).close()

    def disrupt(self, name: str, outcome: Outcome, after_seconds: float) -> None:
        self.pods[name].kill(self.now + after_seconds, outcome)
        self.pods[name].advance(self.now)
        self.wake()

    def tick(self, seconds: float) -> None:
        self.now += seconds
        for pod in [pod for pod in self.pods.values() if pod.next_at <= self.now]:
            pod.advance(self.now)
        self._without_pod = {name: state for name, state in self._without_pod.items() if not state.lost}
        self.submit(list(self.held.values()))

    def drop_held(self) -> None:
        for name in self.held:
            del self._without_pod[name]
        self.held.clear()

    def pods_of(self, uid: str | None) -> Iterator[tuple[str, Pod, ArraySpec]]:
        """Yield the pods of one map, or of all, each with its name and its map's spec."""
        for name, pod in list(self.pods.items()):
            if uid in (None, (spec := self.specs[_owner_of(name)]).uid):
                yield name, pod, spec

    def records_of(self, spec: ArraySpec) -> PackedRecords | TaskRecords:
        if (owner := map_id(spec.uid, spec.output_prefix)) not in self._records:
            latest_spec = partial(self.specs.__getitem__, owner)
            self._records[owner] = (
                TaskRecords(latest_spec, self._run or self._functions) if spec.task else PackedRecords(spec)
            )
        return self._records[owner]

    def _begin_in(self, owner: str, attempt: Attempt) -> str:
        return self._begin(self.specs[owner], attempt)

    def _count_alive(self) -> int:
        return sum(pod.is_alive for pod in self.pods.values())


def _owner_of(name: str) -> str:
    return name.rsplit("-", 2)[0]
