"""An executor whose pods and clock are simulated."""

import inspect
import math
import threading
from array import array
from collections.abc import Callable, Iterator
from functools import partial

from attrs import Factory, define, field

from arraynode.core.jobs import VANISHED, Attempt, Job, JobReport, Observation, Outcome, Stage
from arraynode.core.spec import ArraySpec
from arraynode.executors import Traits
from arraynode.testing.cluster import EVICTED, FATES, PackedRecords, Pod, Records
from arraynode.testing.tasks import RunTask, TaskRecords

_UNCREATED = JobReport(Stage.QUEUED)


@define(eq=False)
class _Map:
    spec: ArraySpec
    """The latest that the executor was called with."""
    begin: Callable[[Attempt], str] = field(init=False)
    """Shared by its pods."""
    records: Records | None = None
    pods: dict[Attempt, Pod] = Factory(dict)
    # The rest is an executor's memory, which a restart loses.
    refused: dict[Attempt, Job] = Factory(dict)
    gone: dict[Attempt, JobReport] = Factory(dict)
    released: set[Attempt] = Factory(set)


class SimulatedPods:
    """Runs any number of maps, for any thread.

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
        attempt fails.

        `trace` hears of all that happens in the cluster. A pod is `created`, `ended` and `deleted` under its
        key. An attempt is `started`, and then ends with the value of its `Verdict`, such as `committed`.
        """
        if not (run is None or callable(run)):
            raise ValueError(f"run must be a function of (spec, index, inputs), not {run!r:.60}")
        self.quota: int | None = None
        """The most pods that may live at once. Creates past it are refused, and tried again on each tick."""
        self.stop_seconds = 1.0
        """How long a pod takes to die."""
        self.traits = Traits(clock=self.clock, advance=self._advance, check=self._check)
        self._outcome: Callable[..., str] = outcome
        self._outcome_takes_spec = _needs_three_arguments(outcome)
        self._run, self._trace = run, trace
        self._mistake: Exception | None = None
        self._now = 0.0
        # The properties do without the lock, so that a test can read them while `run` waits for it.
        self._lock = threading.RLock()
        self._maps: dict[tuple[str, str | None], _Map] = {}
        self._latest: _Map | None = None
        # Packed: ten million tuples would take a gigabyte.
        self._launched = array("I")
        self._launch_order: list[tuple[int, str]] = []
        """Each place in `_launched` where another map's launches begin, and the uid of that map."""

    def clock(self) -> float:
        return self._now

    def tick(self, seconds: float = 1.0) -> None:
        with self._lock:
            self._now += seconds
            for state in list(self._maps.values()):
                for pod in list(state.pods.values()):
                    if pod.next_at <= self._now:
                        pod.advance(self._now)
                        self._sweep(state, pod)
                for job in list(state.refused.values()):
                    self._create(state, state.refused.pop(job.key))
        if self._mistake:
            raise self._mistake

    @property
    def launched(self) -> list[Attempt]:
        """Each (index, attempt) that was really created. In a batch, each whose turn came."""
        return _unpacked(self._launched[:])

    def launched_of(self, uid: str) -> list[Attempt]:
        """Those of `launched` that belong to one map."""
        packed, order = self._launched[:], self._launch_order.copy()
        ends = [start for start, _ in order[1:]] + [len(packed)]
        parts = (packed[start:end] for (start, owner), end in zip(order, ends, strict=False) if owner == uid)
        return [attempt for part in parts for attempt in _unpacked(part)]

    @property
    def live(self) -> set[Attempt]:
        """The present (index, attempt) of each pod that has not ended."""
        return {pod.attempt for pod in self._alive()}

    def live_of(self, uid: str) -> set[Attempt]:
        """Those of `live` that belong to one map."""
        return {pod.attempt for pod in self._alive(uid)}

    @property
    def on_spot(self) -> set[Attempt]:
        """Those of `live` that may be on a spot node."""
        return {pod.attempt for pod in self._alive() if pod.job.spot}

    def evict(self, index: int, *, uid: str | None = None) -> None:
        """Evict the pod that is at this subtask, in one map or in all. It takes `stop_seconds` to die."""
        self._disrupt(index, uid, EVICTED, self.stop_seconds)

    def delete(self, index: int, *, uid: str | None = None) -> None:
        """Make the pod that is at this subtask vanish at once, whether or not it has ended."""
        self._disrupt(index, uid, VANISHED, 0)

    def lose_node(self, index: int, *, uid: str | None = None) -> None:
        """The pod that is at this subtask is abandoned in time. Once released, it commits all the same."""
        with self._lock:
            for state in self._states_of(uid):
                for pod in [pod for pod in state.pods.values() if pod.attempt.index == index]:
                    pod.lose(self._now + state.spec.lost_timeout_seconds)

    def restart(self) -> None:
        """Forget what a real executor keeps only in memory. Pods and records stay."""
        with self._lock:
            for state in self._maps.values():
                state.refused, state.gone, state.released = {}, {}, set()

    def observe(self, spec: ArraySpec) -> Observation:
        with self._lock:
            state = self._state(spec)
            if spec.task and state.records and not state.pods:
                # An idle map holds no file open, and its prefix may be staged afresh.
                state.records.close()
                state.records = None
            jobs = {key: pod.report for key, pod in state.pods.items()}
            jobs |= dict.fromkeys(state.refused, _UNCREATED) | state.gone
            return Observation(jobs, blocked="the pod quota is used up" if state.refused else "")

    def launch(self, spec: ArraySpec, job: Job, *, inherited: bool) -> None:
        with self._lock:
            state = self._state(spec)
            if (key := job.key) in state.pods or key in state.refused or key in state.gone:
                return
            if inherited:
                outcomes, unrecorded = self._records(state).read(job)
                if job.started or outcomes:
                    # The job is gone: its records stand, and the first attempt without one was running.
                    outcomes |= {unrecorded.index: VANISHED} if unrecorded else {}
                    state.gone[key] = JobReport(Stage.ENDED, outcomes=outcomes)
                    return
            self._create(state, job)

    def stop(self, spec: ArraySpec, job: Job) -> None:
        with self._lock:
            state = self._state(spec)
            if pod := state.pods.get(job.key):
                pod.kill(self._now + self.stop_seconds)
            elif job.key not in state.gone:
                state.refused.pop(job.key, None)
                state.gone[job.key] = JobReport(Stage.ENDED, outcomes=self._records(state).read(job)[0])

    def release(self, spec: ArraySpec, key: Attempt) -> None:
        with self._lock:
            state = self._state(spec)
            state.refused.pop(key, None)
            state.gone.pop(key, None)
            if pod := state.pods.get(key):
                state.released.add(key)
                pod.deleted = True
                pod.kill(self._now + self.stop_seconds)
                self._sweep(state, pod)

    def _advance(self, seconds: float) -> None:
        with self._lock:
            step = min([seconds, *(pod.next_at - self._now for pod in self._alive())])
            # Even with no event ahead, a tick tries the refused creates again.
            self.tick(max(step, 0) if step < math.inf else 0)

    def _check(self, spec: ArraySpec) -> None:
        spec.refuse_slot()
        if spec.task is not None and self._run is None:
            raise ValueError(
                f"the map {spec.name!r} has a task, and simulated pods run no command:"
                " give them run=lambda spec, index, inputs: {...}, or give the spec no task"
            )

    def _state(self, spec: ArraySpec) -> _Map:
        if (state := self._latest) is None or state.spec is not spec:
            self._check(spec)
            state = self._latest = self._maps.setdefault((spec.uid, spec.output_prefix), _Map(spec))
            state.spec, state.begin = spec, partial(self._begin, state)
        return state

    def _records(self, state: _Map) -> Records:
        if state.records is None:
            has_task = state.spec.task is not None
            state.records = (
                TaskRecords(lambda: state.spec, self._run)
                if has_task and self._run
                else PackedRecords(state.spec.size)
            )
        return state.records

    def _states_of(self, uid: str | None) -> list[_Map]:
        return [state for state in list(self._maps.values()) if uid in (None, state.spec.uid)]

    def _alive(self, uid: str | None = None) -> Iterator[Pod]:
        return (pod for state in self._states_of(uid) for pod in list(state.pods.values()) if pod.alive)

    def _create(self, state: _Map, job: Job) -> None:
        if self.quota is not None and sum(1 for _ in self._alive()) >= self.quota:
            state.refused[job.key] = job
        else:
            state.pods[job.key] = Pod(job, self._records(state), state.begin, self._trace, self._now)

    def _begin(self, state: _Map, attempt: Attempt) -> str:
        spec = state.spec
        if not self._launch_order or self._launch_order[-1][1] != spec.uid:
            self._launch_order.append((len(self._launched), spec.uid))
        self._launched.extend(attempt)
        try:
            fate = self._outcome(spec, *attempt) if self._outcome_takes_spec else self._outcome(*attempt)
            if fate not in FATES:
                raise ValueError(f"outcome{tuple(attempt)} is {fate!r}, not one of {', '.join(FATES)}")
        except Exception as error:
            # A node would take this for a failed launch and try again for ever, so `tick` raises it.
            self._mistake = error
            return "hang"
        return fate

    def _disrupt(self, index: int, uid: str | None, outcome: Outcome, after_seconds: float) -> None:
        with self._lock:
            for state in self._states_of(uid):
                for pod in [pod for pod in state.pods.values() if pod.attempt.index == index]:
                    pod.deleted = True
                    pod.kill(self._now + after_seconds, outcome)
                    pod.advance(self._now)
                    self._sweep(state, pod)

    def _sweep(self, state: _Map, pod: Pod) -> None:
        if not pod.deleted or (pod.report.abandoned and pod.job.key not in state.released):
            return
        if pod.alive or not state.pods.pop(key := pod.job.key, None):
            return
        if pod.report.abandoned:
            pod.commit_late()
        self._trace("deleted", key)
        if key in state.released:
            state.released.remove(key)
        else:
            state.gone[key] = pod.report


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
