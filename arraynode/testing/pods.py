"""An executor whose pods, storage and clock are simulated."""

from array import array
from collections.abc import Callable, Iterator

from attrs import Factory, define

from arraynode.core.jobs import VANISHED, Attempt, Job, JobReport, Observation, Outcome, Stage
from arraynode.core.spec import ArraySpec
from arraynode.executors import Traits
from arraynode.testing.cluster import EVICTED, FATES, Pod, Records

_UNCREATED = JobReport(Stage.QUEUED)


@define
class _Map:
    records: Records
    pods: dict[Attempt, Pod] = Factory(dict)
    # The rest is an executor's memory, which a restart loses.
    refused: dict[Attempt, Job] = Factory(dict)
    gone: dict[Attempt, JobReport] = Factory(dict)
    released: set[Attempt] = Factory(set)


class SimulatedPods:
    """Runs any number of maps. `outcome(index, attempt)` gives each attempt's fate:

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
        outcome: Callable[[int, int], str] = lambda index, attempt: "succeed",
        *,
        trace: Callable[[str, Attempt], None] = lambda what, attempt: None,
    ) -> None:
        """`trace` hears of all that happens in the cluster.

        A pod is `created`, `ended` and `deleted` under its key. An attempt is `started`, and then ends with
        the value of its `Verdict`, such as `committed`.
        """
        self.quota: int | None = None
        """The most pods that may live at once. Creates past it are refused, and tried again on each tick."""
        self.stop_seconds = 1.0
        """How long a pod takes to die."""
        self.traits = Traits(clock=self.clock, advance=self.tick)
        self._outcome = outcome
        self._trace = trace
        self._mistake: Exception | None = None
        self._now = 0.0
        self._maps: dict[str, _Map] = {}
        self._launched: list[Attempt] = []
        self._launched_since = array("I")

    def clock(self) -> float:
        return self._now

    def tick(self, seconds: float = 1.0) -> None:
        self._now += seconds
        for share in self._maps.values():
            for pod in list(share.pods.values()):
                if pod.next_at <= self._now:
                    pod.advance(self._now)
                    self._sweep(share, pod)
            for job in list(share.refused.values()):
                self._create(share, share.refused.pop(job.key))
        if self._mistake:
            raise self._mistake

    @property
    def launched(self) -> list[Attempt]:
        """Each (index, attempt) that was really created. In a batch, each whose turn came."""
        # Kept packed until asked for: ten million tuples would take a gigabyte.
        self._launched += map(Attempt, self._launched_since[::2], self._launched_since[1::2])
        del self._launched_since[:]
        return self._launched.copy()

    @property
    def live(self) -> set[Attempt]:
        """The present (index, attempt) of each pod that has not ended."""
        return {pod.attempt for pod in self._alive()}

    @property
    def on_spot(self) -> set[Attempt]:
        """Those of `live` that may be on a spot node."""
        return {pod.attempt for pod in self._alive() if pod.job.spot}

    def evict(self, index: int) -> None:
        """Evict the pod that is at this subtask. It takes `stop_seconds` to die."""
        self._disrupt(index, EVICTED, self.stop_seconds)

    def delete(self, index: int) -> None:
        """Make the pod that is at this subtask vanish at once, whether or not it has ended."""
        self._disrupt(index, VANISHED, 0)

    def restart(self) -> None:
        """Forget what a real executor keeps only in memory. Pods and records stay."""
        self._maps = {uid: _Map(share.records, share.pods) for uid, share in self._maps.items()}

    def observe(self, spec: ArraySpec) -> Observation:
        share = self._share(spec)
        jobs = {key: pod.report for key, pod in share.pods.items()}
        jobs |= dict.fromkeys(share.refused, _UNCREATED) | share.gone
        return Observation(jobs, blocked="the pod quota is used up" if share.refused else "")

    def launch(self, spec: ArraySpec, job: Job, *, inherited: bool) -> None:
        share = self._share(spec)
        if job.key in share.pods or job.key in share.refused or job.key in share.gone:
            return
        if inherited and (job.started or share.records.read(job)):
            share.gone[job.key] = _vanished(job, share.records)
        else:
            self._create(share, job)

    def stop(self, spec: ArraySpec, job: Job) -> None:
        share = self._share(spec)
        if pod := share.pods.get(job.key):
            pod.kill(self._now + self.stop_seconds)
        elif job.key not in share.gone:
            share.refused.pop(job.key, None)
            share.gone[job.key] = JobReport(Stage.ENDED, outcomes=share.records.read(job))

    def release(self, spec: ArraySpec, key: Attempt) -> None:
        share = self._share(spec)
        share.refused.pop(key, None)
        share.gone.pop(key, None)
        if pod := share.pods.get(key):
            share.released.add(key)
            pod.deleted = True
            pod.kill(self._now + self.stop_seconds)
            self._sweep(share, pod)

    def _share(self, spec: ArraySpec) -> _Map:
        if spec.uid not in self._maps:
            if spec.task is not None:
                raise ValueError("simulated pods run no command and leave no result: give the spec no task")
            self._maps[spec.uid] = _Map(Records(spec.size))
        return self._maps[spec.uid]

    def _alive(self) -> Iterator[Pod]:
        return (pod for share in self._maps.values() for pod in share.pods.values() if pod.alive)

    def _create(self, share: _Map, job: Job) -> None:
        if self.quota is not None and sum(1 for _ in self._alive()) >= self.quota:
            share.refused[job.key] = job
        else:
            share.pods[job.key] = Pod(job, share.records, self._begin, self._trace, self._now)

    def _begin(self, attempt: Attempt) -> str:
        self._launched_since.extend(attempt)
        try:
            fate = self._outcome(*attempt)
            if fate not in FATES:
                raise ValueError(f"outcome{tuple(attempt)} is {fate!r}, not one of {', '.join(FATES)}")
        except Exception as error:
            # A node would take this for a failed launch and try again for ever, so `tick` raises it.
            self._mistake = error
            return "hang"
        return fate

    def _disrupt(self, index: int, outcome: Outcome, after_seconds: float) -> None:
        for share in self._maps.values():
            for pod in [pod for pod in share.pods.values() if pod.attempt.index == index]:
                pod.deleted = True
                pod.kill(self._now + after_seconds, outcome)
                pod.advance(self._now)
                self._sweep(share, pod)

    def _sweep(self, share: _Map, pod: Pod) -> None:
        if pod.alive or not pod.deleted:
            return
        key = pod.job.key
        del share.pods[key]
        self._trace("deleted", key)
        if key in share.released:
            share.released.remove(key)
        else:
            share.gone[key] = pod.report


def _vanished(job: Job, records: Records) -> JobReport:
    """A job that is gone: its records stand, and the first attempt without one was running."""
    outcomes = records.read(job)
    unrecorded = [index for index, _ in job.attempts if index not in outcomes]
    return JobReport(Stage.ENDED, outcomes=outcomes | dict.fromkeys(unrecorded[:1], VANISHED))
