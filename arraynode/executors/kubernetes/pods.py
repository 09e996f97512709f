"""The pods that exist, as the watch and the answers to requests tell it."""

import math
import threading
from collections.abc import Callable, Iterator

from attrs import define, evolve

from arraynode.core import jobs
from arraynode.core.jobs import Stage, Verdict
from arraynode.executors.backend import Ending, JobState, Wait
from arraynode.executors.kubernetes.names import job_name_of
from arraynode.executors.kubernetes.reading import PodReading, read_pod
from arraynode.kube.client import Object
from arraynode.kube.refusals import read_error
from copilot.limits.refusals import RefusalHistory, RefusalKind

_VANISHED = Ending(Verdict.SYSTEM, jobs.VANISHED.cause, "Its pod was gone before its end was seen.")


@define(eq=False)
class KnownPod:
    job_name: str
    reading: PodReading
    ending: Ending | None = None
    """The first ending that was seen, because removing a pod must not change how it ended."""
    is_gone: bool = False
    log_failures: int = 0
    log_failing_since: float = math.inf

    def state(self, denial: Ending | None) -> JobState:
        state = self.reading.state
        if self.is_gone:
            state = evolve(state, stage=Stage.ENDED, ending=state.ending or _VANISHED)
        if self.ending and self.ending != state.ending:
            return evolve(state, ending=evolve(self.ending, span=(state.ending or self.ending).span))
        return evolve(state, ending=denial) if denial and not state.ending else state


class KnownPods:
    """The watch's listener, which any thread may call. `wake` is called after each change."""

    def __init__(self, wake: Callable[[], None], history: RefusalHistory) -> None:
        self.denial: Ending | None = None
        """The failure for all pods, set if the watch is down and will stay so."""
        self._wake, self._history, self._lock = wake, history, threading.Lock()
        self._pods: dict[str, KnownPod] = {}
        self._unwatched: dict[str, bool] = {}
        """The jobs whose pods the watch has yet to show, and for each whether a new list has lacked it."""
        self._gone_uids: set[str] = set()
        """The pods that an answer said were gone, though the watch may still tell of them."""
        self._trouble = ""
        self._has_listed = self._has_watched = False

    @property
    def is_watching(self) -> bool:
        return self._has_listed and not self._trouble

    @property
    def is_recovering(self) -> bool:
        """Whether the API server is away or only just back, so that its errors say nothing of any one pod."""
        return bool(self._trouble) and not self.denial

    def get(self, job_name: str) -> KnownPod | None:
        return self._pods.get(job_name)

    def states(self) -> dict[str, JobState]:
        """Return the jobs' states. A pod that has gone is listed once more, so its ending is not lost."""
        with self._lock:
            if not self._has_listed or self.is_recovering:
                raise Wait(self._trouble, fails_new_maps=self.denial is not None)
            listed = list(self._pods.values())
            for name in [name for name, pod in self._pods.items() if pod.is_gone]:
                del self._pods[name]
                self._wake()
            return {pod.job_name: pod.state(self.denial) for pod in listed}

    def doubted(self) -> list[KnownPod]:
        """The pods that a list lacked: each is newer than that list, or has come and gone unseen."""
        with self._lock:
            names = [name for name, was_lacking in self._unwatched.items() if was_lacking]
            return [self._pods[name] for name in names if name in self._pods and not self._trouble]

    def expect(self, job_name: str) -> bool:
        """Note a coming create, to be followed by `created`. Return False if the job has a pod already."""
        with self._lock:
            if is_new := job_name not in self._pods:
                self._unwatched[job_name] = False
            return is_new

    def created(self, job_name: str, pod: Object | None) -> None:
        with self._lock:
            if pod is None:
                self._unwatched.pop(job_name, None)
            elif job_name in self._unwatched:
                # This answer is used only until the watch shows the pod, since the watch may know more.
                self._see(job_name, read_pod(pod))
        self._wake()

    def confirm(self, pod: KnownPod, denial: Ending | None) -> None:
        """Stop doubting a pod: either it exists, or `denial` says why it cannot be followed."""
        with self._lock:
            pod.ending = pod.ending or denial
            if pod.job_name in self._unwatched:
                self._unwatched[pod.job_name] = False

    def lose(self, pod: KnownPod) -> None:
        with self._lock:
            if not pod.is_gone:
                self._gone_uids.add(pod.reading.uid)
                self._unwatched.pop(pod.job_name, None)
            pod.is_gone = True
        self._wake()

    def listed(self, objects: Iterator[Object]) -> None:
        readings = [(name, read_pod(pod)) for pod in objects if (name := job_name_of(pod))]
        present = {reading.uid for _, reading in readings}
        with self._lock:
            self._gone_uids &= present
            self._unwatched = dict.fromkeys(self._unwatched, True)
            for name, pod in self._pods.items():
                pod.is_gone |= pod.reading.uid not in present and name not in self._unwatched
            for name, reading in readings:
                self._show(name, reading, deleted=False)
            self._has_listed, self.denial = True, None
            self._history.note_success()
        self._wake()

    def changed(self, changed: Object, *, deleted: bool) -> None:
        if name := job_name_of(changed):
            reading = read_pod(changed)
            with self._lock:
                self._show(name, reading, deleted=deleted)
            self._wake()

    def connection(self, error: Exception | None) -> None:
        with self._lock:
            if error is None:
                self._trouble, self.denial, self._has_watched = "", None, True
                self._history.note_success()
            else:
                refusal = read_error(error)
                if refusal.kind is RefusalKind.LASTING and self._has_watched:
                    # An API server that has just restarted may deny everything until it has read its roles.
                    refusal = evolve(refusal, kind=RefusalKind.DOUBTFUL)
                denial = Ending(Verdict.FATAL, refusal.reason, str(error))
                self._trouble, self.denial = (
                    refusal.reason,
                    denial if self._history.is_final(refusal) else None,
                )
        self._wake()

    def _show(self, job_name: str, reading: PodReading, *, deleted: bool) -> None:
        if reading.uid in self._gone_uids:
            if deleted:
                self._gone_uids.remove(reading.uid)
        elif pod := self._see(job_name, reading):
            pod.is_gone = deleted
            self._unwatched.pop(job_name, None)

    def _see(self, job_name: str, reading: PodReading) -> KnownPod | None:
        """Record a reading and return its pod, or None for a copy of the job's pod under another name."""
        pod = self._pods.setdefault(job_name, KnownPod(job_name, reading))
        if pod.reading.path != reading.path:
            return None
        if pod.reading.uid != reading.uid:
            # A create that was given up on has taken effect after the job's pod had gone.
            pod.ending = pod.ending or _VANISHED
        pod.reading, pod.ending = reading, pod.ending or reading.state.ending
        return pod
