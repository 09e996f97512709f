"""An executor whose pods and clock are simulated: the real job table, stepped over a simulated cluster."""

import inspect
import math
import threading
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from arraynode.background import Background
from arraynode.core.jobs import VANISHED, Attempt, Job, Observation
from arraynode.core.spec import ArraySpec
from arraynode.executors import Backend, Traits
from arraynode.executors.backend import job_name, map_id
from arraynode.executors.table.records import MapRecords
from arraynode.executors.table.table import JobTable, Lanes
from arraynode.executors.traits import OnChange
from arraynode.testing.cluster import SimulatedCluster
from arraynode.testing.packed_records import PackedRecords
from arraynode.testing.pod import EVICTED, FATES, Pod
from arraynode.testing.tasks import RunTask


class SimulatedPods:
    """An executor of simulated pods, which runs any number of maps and may be called from any thread.

    `outcome(index, attempt)`, or `outcome(spec, index, attempt)`, gives each attempt's fate:

    succeed        it commits
    fail, oom      a user failure; oom also ends the rest of its batch
    evict          a system failure that ends its pod
    hang           it runs until it is stopped
    unschedulable  its pod never gets a node
    stuck          its pod gets a node and never starts
    permanent      it fails beyond retry
    fatal          it fails for a cause that every item shares
    """

    def __init__(
        self,
        outcome: Callable[[int, int], str] | Callable[[ArraySpec, int, int], str] = lambda index, attempt: (
            "succeed"
        ),
        *,
        run: RunTask | None = None,
        trace: Callable[[str, Attempt], None] = lambda what, attempt: None,
    ) -> None:
        """`run(spec, index, inputs)` stands in for a task's command, in each attempt fated to succeed.

        It returns the outputs by name or, for a task that has none, its stdout or None. If it raises, the
        attempt fails. Without `run`, a task that is a function is called itself.

        `trace` hears of all that happens in the cluster. A pod is `created`, `ended` and `deleted` under its
        key. An attempt is `started`, and then ends with the value of its `Verdict`, such as `committed`.
        """
        if not (run is None or callable(run)):
            raise ValueError(f"run must be a function of (spec, index, inputs), not {run!r:.60}")
        self.traits = Traits(
            name="simulated",
            clock=self.clock,
            advance=self._advance,
            check=lambda spec: self._table.check(spec),
            subscribe=self._subscribe,
        )
        self._callbacks: list[OnChange] = []
        self._outcome: Callable[..., str] = outcome
        self._outcome_takes_spec = _needs_three_arguments(outcome)
        self._mistake: Exception | None = None
        # The properties take no lock, so that a test can read them while `run` waits for the test.
        self._lock = threading.RLock()
        self._cluster = SimulatedCluster(self._begin, run, trace)
        self._start_table(self._cluster)
        # Launches are packed, since ten million tuples would take a gigabyte.
        self._launched = array("I")
        self._launch_order: list[tuple[int, str]] = []
        """Each place in `_launched` where another map's launches begin, and the uid of that map."""

    @property
    def quota(self) -> int | None:
        """The most pods that may live at once. Creates past it are refused, and tried again on each tick."""
        return self._cluster.quota

    @quota.setter
    def quota(self, pods: int | None) -> None:
        self._cluster.quota = pods
        self._wake_hosts()

    @property
    def stop_seconds(self) -> float:
        """How long a pod takes to die."""
        return self._cluster.stop_seconds

    @stop_seconds.setter
    def stop_seconds(self, seconds: float) -> None:
        self._cluster.stop_seconds = seconds

    def clock(self) -> float:
        return self._cluster.now

    def tick(self, seconds: float = 1.0) -> None:
        with self._changing():
            self._tick(seconds)

    @property
    def launched(self) -> list[Attempt]:
        """Each (index, attempt) that was really created. In a batch, each counts once its turn comes."""
        return _unpacked(self._launched[:])

    def launched_of(self, uid: str) -> list[Attempt]:
        """Return the attempts in `launched` that belong to one map."""
        packed, order = self._launched[:], self._launch_order.copy()
        ends = [start for start, _ in order[1:]] + [len(packed)]
        parts = (packed[start:end] for (start, owner), end in zip(order, ends, strict=False) if owner == uid)
        return [attempt for part in parts for attempt in _unpacked(part)]

    @property
    def live(self) -> set[Attempt]:
        """The present (index, attempt) of each pod that has not ended."""
        return {pod.attempt for pod in self._alive(None)}

    def live_of(self, uid: str) -> set[Attempt]:
        """Return the attempts in `live` that belong to one map."""
        return {pod.attempt for pod in self._alive(uid)}

    @property
    def on_spot(self) -> set[Attempt]:
        """The attempts in `live` that may be on a spot node."""
        return {pod.attempt for pod in self._alive(None) if pod.job.spot}

    def evict(self, index: int, *, uid: str | None = None) -> None:
        """Evict the pod that is at this subtask, in one map or in all. It takes `stop_seconds` to die."""
        with self._changing():
            for name, _, _ in self._pods_at(index, uid):
                self._cluster.disrupt(name, EVICTED, self.stop_seconds)

    def delete(self, index: int, *, uid: str | None = None) -> None:
        """Make the pod that is at this subtask vanish at once, whether or not it has ended."""
        with self._changing():
            for name, pod, _ in self._pods_at(index, uid):
                if not pod.state.lost:
                    self._cluster.disrupt(name, VANISHED, 0)
                    self._cluster.delete(name)

    def lose_node(self, index: int, *, uid: str | None = None) -> None:
        """Lose the node of this subtask's pod. The pod is abandoned in time, but commits once released."""
        with self._changing():
            for _, pod, spec in self._pods_at(index, uid):
                pod.lose(self.clock(), abandoned_at=self.clock() + spec.lost_timeout_seconds)
            self._cluster.wake()

    def restart(self) -> None:
        """Forget what a real executor keeps only in memory. Pods and records stay."""
        with self._changing():
            self._table.forget_maps()
            self._cluster.drop_held()
            self._start_table(self._cluster)

    def observe(self, spec: ArraySpec) -> Observation:
        with self._lock:
            self._meet(spec)
            self._work.run_due()
            seen = self._table.observe(spec)
            if self._work.next_due > self.clock():
                return seen
            self._work.run_due()
            return self._table.observe(spec)

    def launch(self, spec: ArraySpec, job: Job, *, inherited: bool) -> None:
        with self._lock:
            self._meet(spec)
            self._table.launch(spec, job, inherited=inherited)

    def stop(self, spec: ArraySpec, job: Job) -> None:
        with self._lock:
            self._table.stop(spec, job)

    def release(self, spec: ArraySpec, key: Attempt) -> None:
        with self._lock:
            if (name := job_name(map_id(spec.uid, spec.output_prefix), key)) in self._cluster.pods:
                self._cluster.released.add(name)
            self._table.release(spec, key)

    def let_go(self, spec: ArraySpec) -> None:
        with self._lock:
            self._table.let_go(spec)

    def _subscribe(self, callback: OnChange) -> Callable[[], None]:
        self._callbacks.append(callback)
        return partial(self._callbacks.remove, callback)

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """Hold the lock while a test changes the cluster, and then wake the hosts to see the change."""
        with self._lock:
            yield
        self._wake_hosts()

    def _wake_hosts(self) -> None:
        for callback in self._callbacks.copy():
            for spec in list(self._cluster.specs.values()):
                callback(spec.uid)

    def _tick(self, seconds: float) -> None:
        self._cluster.tick(seconds)
        if self._mistake:
            raise self._mistake

    def _start_table(self, backend: Backend) -> None:
        self._work = Background("simulated", 1, self.clock)
        self._table = JobTable(
            backend, Lanes(self._work, self._work, self._work), open_records=self._records_of
        )

    def _records_of(self, spec: ArraySpec) -> MapRecords:
        records = None if spec.task else self._cluster.records_of(spec)
        return records if isinstance(records, PackedRecords) else MapRecords(spec)

    def _meet(self, spec: ArraySpec) -> None:
        if self._cluster.specs.get(owner := map_id(spec.uid, spec.output_prefix)) is not spec:
            self._table.check(spec)
            self._cluster.specs[owner] = spec

    def _advance(self, seconds: float) -> None:
        with self._lock:
            step = min([seconds, *(pod.next_at - self.clock() for pod in self._cluster.pods.values())])
            # Even with no event ahead, a tick tries the refused creates again.
            self._tick(max(step, 0) if step < math.inf else 0)

    def _alive(self, uid: str | None) -> Iterator[Pod]:
        return (pod for _, pod, _ in self._cluster.pods_of(uid) if pod.is_alive)

    def _pods_at(self, index: int, uid: str | None) -> list[tuple[str, Pod, ArraySpec]]:
        return [
            (name, pod, spec) for name, pod, spec in self._cluster.pods_of(uid) if pod.attempt.index == index
        ]

    def _begin(self, spec: ArraySpec, attempt: Attempt) -> str:
        if not self._launch_order or self._launch_order[-1][1] != spec.uid:
            self._launch_order.append((len(self._launched), spec.uid))
        self._launched.extend(attempt)
        try:
            fate = self._outcome(spec, *attempt) if self._outcome_takes_spec else self._outcome(*attempt)
            if fate not in FATES:
                raise ValueError(f"outcome{tuple(attempt)} is {fate!r}, not one of {', '.join(FATES)}")
        except Exception as error:
            # A node would take the error for a failed launch and retry for ever, so `tick` raises it instead.
            self._mistake = error
            return "hang"
        return fate


def _needs_three_arguments(function: Callable[..., str]) -> bool:
    try:
        inspect.signature(function).bind(0, 0)
    except TypeError:
        return True
    except ValueError:  # Some built-ins have no signature.
        pass
    return False


def _unpacked(packed: "array[int]") -> list[Attempt]:
    return list(map(Attempt, packed[::2], packed[1::2]))
