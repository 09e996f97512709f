"""What a pod's status means. Nothing here does I/O or reads a clock.

The pod's phase is never trusted alone: an evicted pod, or one that lost a process to the memory limit, may
be `Succeeded`, and one whose task did well may be `Failed` because of a sidecar.
"""

import math
from collections.abc import Iterator
from datetime import datetime

from attrs import evolve, frozen

from arraynode.core.jobs import Attempt, Stage, Verdict
from arraynode.executors.backend import Ending, JobState, Lost
from arraynode.executors.kubernetes import log_marks, manifest
from arraynode.executors.kubernetes.names import TIMEOUT_ANNOTATION, identify
from arraynode.executors.kubernetes.template import COPILOT_CONTAINERS
from arraynode.kube.client import Object, pods_path
from copilot.formats.records import Span
from copilot.formats.sizes import is_by_item
from copilot.job.failures import STILL_WRITING
from copilot.pod.plan import SHARED_CAUSE, TIMED_OUT, TRANSFER_FAILED, UNREADABLE_PLAN

CANNOT_RUN = "the command cannot be run: check that the image has it"

_DELETED = Ending(Verdict.SYSTEM, "its pod was deleted", "The pod was deleted before it had finished.")
_SUCCEEDED = Ending(Verdict.COMMITTED)
_REMOVAL_SECONDS = 5
"""How long after its grace period a pod on a sound node may take to go."""
_NO_IMAGE = {"ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "RegistryUnavailable"}
_ORDINARY_WAITS = {"ContainerCreating", "PodInitializing"}
_DISRUPTIONS = {
    "PreemptionByScheduler": "preempted",
    "DeletionByPodGC": "its node was lost",
    "DeletionByTaintManager": "its node was lost",
}
_POD_FAILURES = {
    "Evicted": (Verdict.SYSTEM, "evicted"),
    "Preempting": (Verdict.SYSTEM, "preempted"),
    "NodeLost": (Verdict.SYSTEM, "its node was lost"),
    "DeadlineExceeded": (Verdict.USER, "timed out"),
}
_COPILOT_EXITS = {SHARED_CAUSE: Verdict.FATAL, TRANSFER_FAILED: Verdict.SYSTEM, TIMED_OUT: Verdict.USER}
_NO_COPILOT = "the copilot's image has no copilot in it: build it from copilot/Dockerfile"
_OLD_COPILOT = "the copilot's image is too old: build it again from this release's copilot/Dockerfile"
_NO_USER = "the copilot's image has no numeric USER other than root: build it from copilot/Dockerfile"


@frozen
class PodReading:
    """All that the executor keeps of a pod."""

    name: str
    path: str
    uid: str
    log_container: str
    """The container whose log tells the story, or nothing if that container never ran."""
    state: JobState
    has_log_marks: bool


def read_pod(pod: Object) -> PodReading:
    view, metadata = _View(pod), pod["metadata"]
    stage, since = view.progress()
    waiting, detail = view.wait() if stage not in (Stage.RUNNING, Stage.ENDED) else ("", "")
    ending = view.ending()
    # Once the task is over and only its upload is left, no timeout may fire.
    task_is_over = stage is Stage.RUNNING and all(map(view.end_of, view.deciding))
    state = JobState(
        stage,
        math.inf if task_is_over else since,
        waiting,
        ending and evolve(ending, span=view.span()),
        detail,
        timeout_seconds=view.timeout_seconds(),
        writes_records=manifest.has_copilot(pod),
        lost=view.lost(),
    )
    path = pods_path(metadata["namespace"], metadata["name"])
    has_marks = log_marks.MARKS_ANNOTATION in (metadata.get("annotations") or {})
    return PodReading(metadata["name"], path, metadata["uid"], view.log_container(), state, has_marks)


def is_abandoned(pod: Object, now: float, timeout_seconds: float) -> bool:
    lost = _View(pod).lost()
    return lost is not None and now >= lost.since + timeout_seconds


def live_job(pod: Object) -> tuple[str, Attempt] | None:
    """Return the map's id and the job's key, if the pod belongs to a job and may still be running."""
    return identity if (identity := identify(pod)) and not _View(pod).finished else None


class _View:
    def __init__(self, pod: Object) -> None:
        self.metadata, self.spec, self.status = pod["metadata"], pod["spec"], pod.get("status", {})
        self.finished = self.status.get("phase") in ("Succeeded", "Failed")
        self.conditions = {each["type"]: each for each in self.status.get("conditions", ())}
        statuses = (*self.status.get("initContainerStatuses", ()), *self.status.get("containerStatuses", ()))
        self.states: dict[str, Object] = {each["name"]: each.get("state", {}) for each in statuses}
        self.task = manifest.task_container(pod)
        self.deciding = manifest.deciding_containers(pod)
        self.declared = manifest.declared_containers(pod)
        self.plain = [each["name"] for each in self.spec["containers"]]
        self.copilots = [name for name in self.plain if name in COPILOT_CONTAINERS]
        inits = self.spec.get("initContainers", ())
        self.inits = [each["name"] for each in inits if each.get("restartPolicy") != "Always"]
        self.images = {each["name"]: each.get("image", "") for each in (*inits, *self.spec["containers"])}

    def end_of(self, name: str) -> Object:
        return dict(self.states.get(name, {}).get("terminated", {}))

    def started_at(self, name: str) -> str | None:
        state = self.states.get(name, {})
        started: str | None = (state.get("running") or state.get("terminated") or {}).get("startedAt")
        return started

    def span(self) -> Span | None:
        """Return when the task's container ran, in whole seconds, or None until that container has ended."""
        end = self.end_of(self.task)
        if not (end.get("startedAt") and end.get("finishedAt")) or end.get("reason") == "StartError":
            return None
        started, finished = _latest(end["startedAt"]) - 1, _latest(end["finishedAt"]) - 1
        return Span(started, max(finished - started, 0))

    def progress(self) -> tuple[Stage, float]:
        created = self.metadata["creationTimestamp"]
        starts = [self.started_at(name) for name in (*self.deciding, *self.copilots)]
        scheduled = self.conditions.get("PodScheduled", {})
        placed = scheduled.get("lastTransitionTime")
        if self.finished:
            return Stage.ENDED, _latest(
                created, *(self.end_of(name).get("finishedAt") for name in self.states)
            )
        if all(starts):
            return Stage.RUNNING, _latest(created, *starts)
        if self.spec.get("nodeName"):
            return Stage.STARTING, _latest(created, placed)
        if scheduled.get("reason") == "Unschedulable":
            return Stage.UNSCHEDULABLE, _latest(created, placed)
        return Stage.QUEUED, _latest(created)

    def wait(self) -> tuple[str, str]:
        scheduled = self.conditions.get("PodScheduled", {})
        if scheduled.get("status") == "False":
            detail = scheduled.get("message", scheduled.get("reason", ""))
            # What follows the first sentence is about preemption, and changes from try to try.
            return f"not scheduled: {detail.split('. ')[0].removesuffix('.')}", detail
        for name, reason, detail in self._waits():
            if reason in _NO_IMAGE:
                return f"the image {self.images.get(name)} cannot be pulled", detail
            if reason == "CreateContainerConfigError":
                return f"the container {name} cannot be set up: {detail.partition(' (pod: ')[0]}", detail
            if reason not in _ORDINARY_WAITS:
                return f"the container {name} cannot start: {reason}", detail
        return "", ""

    def ending(self) -> Ending | None:
        if disruption := self._disruption():
            return disruption
        for name, reason, detail in self._waits():
            if reason == "InvalidImageName" and name in self.declared:
                return Ending(Verdict.FATAL, f"the image name {self.images.get(name)} is invalid", detail)
            if name in COPILOT_CONTAINERS and "has runAsNonRoot and image" in detail:
                return Ending(Verdict.FATAL, _NO_USER, detail)
        if not (self.finished or self._is_held_up()):
            # The kubelet gives its reason for ending a pod only with the final phase.
            return None
        if failure := next(filter(None, map(self._failure_of, self._by_blame())), None):
            return failure
        if all(map(self.end_of, self.deciding)):
            return _SUCCEEDED
        return Ending(Verdict.SYSTEM, "its pod ended before the task did", self.status.get("message", ""))

    def lost(self) -> Lost | None:
        name, node = f"pod {self.metadata['name']}", self.spec.get("nodeName")
        ready, containers_ready = (self.conditions.get(each, {}) for each in ("Ready", "ContainersReady"))
        signs = []
        if deadline := self.metadata.get("deletionTimestamp"):
            reason = "is stuck in Terminating" + (f" on node {node}" if node else "")
            signs.append(Lost(_latest(deadline) + _REMOVAL_SECONDS, name, reason))
        # A kubelet sets both conditions. For a node that has gone silent, Kubernetes changes only the first.
        is_silent = (ready.get("status"), containers_ready.get("status")) == ("False", "True")
        if is_silent and not (self.finished or ready.get("reason") == "ReadinessGatesNotReady"):
            since = _latest(ready.get("lastTransitionTime") or self.metadata["creationTimestamp"])
            signs.append(Lost(since, name, f"is on node {node}, which does not answer"))
        return min(signs, default=None)

    def timeout_seconds(self) -> float | None:
        """How long the pod's copilot lets each command run. That is for ever if no copilot keeps the time."""
        limit = (self.metadata.get("annotations") or {}).get(TIMEOUT_ANNOTATION, "")
        try:
            return None if is_by_item(limit) else float(limit)
        except ValueError:
            return math.inf

    def log_container(self) -> str:
        users = (name for name in self._by_blame() if name not in COPILOT_CONTAINERS)
        name = next((name for name in users if name in self.inits and self._failure_of(name)), self.task)
        return name if self.started_at(name) and self.end_of(name).get("reason") != "StartError" else ""

    def _waits(self) -> Iterator[tuple[str, str, str]]:
        for name, state in self.states.items():
            if reason := state.get("waiting", {}).get("reason"):
                yield name, reason, state["waiting"].get("message", "")

    def _by_blame(self) -> list[str]:
        """Return the containers in order of blame. A copilot that fails by itself comes before its task."""
        return [*self.inits, *filter(self._failed_by_itself, self.copilots), *self.deciding, *self.copilots]

    def _failed_by_itself(self, copilot: str) -> bool:
        end = self.end_of(copilot)
        # Python exits with 1 on a crash, as the copilot does when it has lost its task.
        return end.get("exitCode", 0) not in (0, 1) or "Traceback" in end.get("message", "")

    def _is_held_up(self) -> bool:
        """Whether the work is over, while a container that will not end by itself keeps the pod alive."""
        if all(map(self.end_of, self.plain)):
            return False
        if not self.copilots:
            return all(map(self.end_of, self.deciding)) or any(map(self._failure_of, self.deciding))
        if all(map(self.end_of, self.copilots)):
            return all(map(self.end_of, self.deciding)) or any(map(self._failed_by_itself, self.copilots))
        # A copilot sees its task die, and records what had finished. It cannot see a task that never ran.
        return any(self.end_of(name).get("reason") == "StartError" for name in self.deciding)

    def _disruption(self) -> Ending | None:
        deleting = "deletionTimestamp" in self.metadata
        target = self.conditions.get("DisruptionTarget", {})
        if self.finished and (reason := self.status.get("reason")):
            verdict, cause = _POD_FAILURES.get(reason, (Verdict.SYSTEM, f"its node gave it up ({reason})"))
            return Ending(verdict, cause, self.status.get("message", ""))
        # The condition alone is only a warning, which may be taken back.
        if target.get("status") == "True" and (deleting or self.finished):
            cause = _DISRUPTIONS.get(target.get("reason", ""), "evicted")
            return Ending(Verdict.SYSTEM, cause, target.get("message", ""))
        return _DELETED if deleting else None

    def _failure_of(self, name: str) -> Ending | None:
        end = self.end_of(name)
        code, reason, said = end.get("exitCode", 0), end.get("reason"), end.get("message", "").strip()
        if not code and reason != "OOMKilled":
            return None
        said = said.removeprefix(log_marks.first_line(self.metadata["name"]).strip()).strip()
        story = f"The container {name} ended with exit code {code} ({reason}).\n{said}".strip()
        if reason == "ContainerStatusUnknown":
            return Ending(Verdict.SYSTEM, "its container was lost", story)
        if name not in self.declared:
            return Ending(Verdict.SYSTEM, f"the injected container {name} failed", story)
        if name in COPILOT_CONTAINERS:
            return _copilot_failure(code, reason, said, story)
        where = "" if name == self.task else f" in container {name}"
        if reason == "OOMKilled" or (reason == "StartError" and "OOM-killed" in said):
            return Ending(Verdict.USER, f"out of memory{where}", story)
        if name == self.task and log_marks.CUT_SHORT in said:
            return Ending(Verdict.USER, STILL_WRITING, story)
        annotations = self.metadata.get("annotations") or {}
        if reason == "StartError" and name == self.task and log_marks.lacks_shell(annotations, said):
            return Ending(Verdict.FATAL, log_marks.NO_SHELL, story)
        if (reason == "StartError" and "exec: " in said) or said.startswith(log_marks.NOT_FOUND):
            return Ending(Verdict.FATAL, CANNOT_RUN + where, story)
        if reason != "StartError":
            return Ending(Verdict.USER, f"exit code {code}{where}", story)
        return Ending(Verdict.SYSTEM, f"the container {name} could not start", story)


def _copilot_failure(code: int, reason: str | None, said: str, story: str) -> Ending:
    if said.startswith(UNREADABLE_PLAN):
        return Ending(Verdict.FATAL, _OLD_COPILOT, story)
    if code in _COPILOT_EXITS and said:
        return Ending(_COPILOT_EXITS[code], said.splitlines()[0], story)
    if reason == "StartError" and "exec: " in said:
        return Ending(Verdict.FATAL, _NO_COPILOT, story)
    how = "out of memory" if reason == "OOMKilled" else f"exit code {code}"
    return Ending(Verdict.SYSTEM, f"the copilot failed: {how}", story)


def _latest(*timestamps: str | None) -> float:
    """Return the latest time plus a second. Timestamps are cut to seconds, and no timeout may fire early."""
    return max(datetime.fromisoformat(each).timestamp() for each in timestamps if each) + 1
