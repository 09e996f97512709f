"""Creates, lists and deletes the pods of jobs. The job table does the rest."""

import time
from collections.abc import Generator, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

from arraynode.core.jobs import Verdict
from arraynode.core.spec import ArraySpec
from arraynode.executors.backend import Backend, JobFailed, JobState, Submission, Wait
from arraynode.executors.kubernetes import manifest, names
from arraynode.executors.kubernetes.log_marks import between_marks
from arraynode.executors.kubernetes.pods import KnownPod, KnownPods
from arraynode.executors.kubernetes.reading import CANNOT_RUN
from arraynode.executors.table.records import storage_failure
from arraynode.executors.traits import Traits
from arraynode.kube.client import (
    CONNECT_SECONDS,
    REQUEST_SECONDS,
    ApiError,
    Client,
    NoLogin,
    Object,
    Unreachable,
    check_namespace,
    pods_path,
)
from arraynode.kube.refusals import may_take_effect, read_create_error, read_error
from arraynode.kube.watch import Watch
from copilot.formats.table import ItemTable
from copilot.limits.refusals import Refusal, RefusalHistory

MAY_APPEAR_SECONDS = REQUEST_SECONDS + CONNECT_SECONDS
LOG_TRIES = 5
_REMOVED_LOG = b"unable to retrieve container logs for "
"""The kubelet's answer, as if it were the log, once it has removed the container."""


class PodBackend(Backend):
    traits = Traits(name="kubernetes", needs_uploads=True)
    jobs_per_call = 1
    calls_at_once = 16

    def __init__(
        self, client: Client, namespace: str, defaults: manifest.Defaults, *, all_namespaces: bool
    ) -> None:
        check_namespace(namespace)
        self._client, self._namespace, self._defaults = client, namespace, defaults
        self._all_namespaces = all_namespaces
        self._last_table: tuple[ArraySpec, ItemTable] | None = None
        self._had_pods = False
        # The job table replaces `wake` later, so it is looked up at each call.
        self._pods = KnownPods(lambda: self.wake(), RefusalHistory(client.has_worked))
        self._refused: dict[str, RefusalHistory] = {}
        """The requests whose last try was refused. A map's creates count as one request."""
        path = pods_path(None if all_namespaces else namespace)
        self._watch = Watch(client, path, self._pods, label_selector=names.MAP_LABEL)

    @property
    def is_watching(self) -> bool:
        return self._pods.is_watching

    def close(self) -> None:
        self._watch.close()

    def check(self, spec: ArraySpec) -> None:
        check_namespace(namespace := self._namespace_of(spec))
        if namespace != self._namespace and not self._all_namespaces:
            raise ValueError(
                f"the map is in namespace {namespace}, but the executor watches only {self._namespace}"
            )
        manifest.check(spec, self._defaults)

    def map_ids(self, spec: ArraySpec) -> Sequence[str]:
        return names.map_ids(spec, self._namespace_of(spec))

    def submit(self, jobs: Sequence[Submission]) -> None:
        [job] = jobs
        if denial := self._pods.denial:
            raise JobFailed(denial.verdict, denial.cause, denial.message)
        body, pod = self._build(job), None
        if self._pods.expect(job.name):
            try:
                pod = self._create(job, body)
            finally:
                self._pods.created(job.name, pod)

    def poll(self) -> Mapping[str, JobState]:
        for pod in self._pods.doubted():
            try:
                found = self._get(pod.reading.path)
            except JobFailed as denied:
                self._pods.confirm(pod, denied.ending)
                continue
            if found and found["metadata"]["uid"] == pod.reading.uid:
                self._pods.confirm(pod, None)
            else:
                self._pods.lose(pod)
        states = self._pods.states()
        if self._had_pods and not states:
            self._client.close_idle_connections()
        self._had_pods = bool(states)
        return states

    def cancel(self, jobs: Sequence[Submission]) -> None:
        for pod in filter(None, (self._pods.get(job.name) for job in jobs)):
            try:
                self._delete(pod)
            except JobFailed as denied:
                raise Wait(denied.ending.cause) from None

    def log(self, job: Submission) -> Iterable[bytes] | None:
        """Return a pod's log. A result is waited for and must be whole. Any other log gets a few tries."""
        pod, task = self._pods.get(job.name), job.spec.task
        if (
            pod
            and pod.ending
            and pod.ending.cause == CANNOT_RUN
            and task
            and "{{" in "".join(task.command[:1])
        ):
            # Each item names its own program, so the others may well run.
            raise JobFailed(Verdict.PERMANENT, CANNOT_RUN, pod.ending.message)
        if not pod or pod.is_gone or not pod.reading.log_container:
            return None
        has_succeeded = pod.ending is not None and pod.ending.verdict is Verdict.COMMITTED
        is_result = has_succeeded and not pod.reading.state.writes_records
        if is_result:
            is_given_up = time.monotonic() >= pod.log_failing_since + job.spec.lost_timeout_seconds
        else:
            is_given_up = pod.log_failures >= LOG_TRIES
        if is_given_up:
            return None
        rest = self._stream_log(pod)
        first = next(rest, b"")
        if first.startswith(_REMOVED_LOG):
            rest.close()
            return None
        chunks, reading = chain([first], rest), pod.reading
        return (
            between_marks(chunks, reading.name, must_be_whole=is_result) if reading.has_log_marks else chunks
        )

    def _namespace_of(self, spec: ArraySpec) -> str:
        return (spec.pod and spec.pod.namespace) or self._namespace

    def _build(self, job: Submission) -> Object:
        spec = job.spec
        row = None if manifest.needs_copilot(spec) else self._row(spec, job.job.key.index)
        try:
            return manifest.build_pod(spec, job.job, self._defaults, row)
        except ValueError as error:
            raise JobFailed(Verdict.PERMANENT, "its values cannot be put in a pod", str(error)) from None

    def _row(self, spec: ArraySpec, index: int) -> dict[str, Any]:
        try:
            if not ((last := self._last_table) and last[0] is spec):
                last = self._last_table = spec, ItemTable(spec.output_prefix or "")
            return last[1].row(index)
        except (OSError, ValueError) as error:
            if failure := storage_failure(error, spec.output_prefix):
                raise JobFailed(failure.verdict, failure.cause, failure.message) from None
            raise

    def _create(self, job: Submission, body: Object) -> Object | None:
        """Create the pod and return it, or None if an earlier create made the pod and it has gone again."""
        namespace = self._namespace_of(job.spec)
        request = f"create {self.map_ids(job.spec)[0]}"
        try:
            created = self._client.request("POST", pods_path(namespace), body)
        except (ApiError, Unreachable) as error:
            if not (isinstance(error, ApiError) and error.reason == "AlreadyExists"):
                seconds = MAY_APPEAR_SECONDS if may_take_effect(error) else 0
                raise self._failure(request, read_create_error(error, namespace), error, seconds) from None
        else:
            self._refused.pop(request, None)
            return created
        pod = self._get(pods_path(namespace, body["metadata"]["name"]), MAY_APPEAR_SECONDS)
        if pod and names.job_name_of(pod) != job.name:
            raise JobFailed(
                Verdict.SYSTEM, "its pod's name is taken", "A pod that is not this map's has its name."
            )
        return pod

    def _get(self, path: str, may_appear_seconds: float = 0) -> Object | None:
        try:
            found = self._client.get(path)
        except (ApiError, Unreachable) as error:
            raise self._failure(path, read_error(error), error, may_appear_seconds) from None
        self._refused.pop(path, None)
        return found

    def _delete(self, pod: KnownPod) -> None:
        """Delete a pod. The watch says when the pod is gone, or else the answer to the next delete does."""
        try:
            if not (pod.is_gone or self._client.delete(pod.reading.path, pod.reading.uid)):
                self._pods.lose(pod)
        except (ApiError, Unreachable) as error:
            raise self._failure(pod.reading.path, read_error(error), error) from None
        self._refused.pop(pod.reading.path, None)

    def _stream_log(self, pod: KnownPod) -> Generator[bytes, None, None]:
        path, query = f"{pod.reading.path}/log", {"container": pod.reading.log_container}
        try:
            with self._client.stream(path, query, REQUEST_SECONDS) as stream:
                yield from stream.chunks()
        except (ApiError, Unreachable) as error:
            code = error.code if isinstance(error, ApiError) else None
            if self._pods.is_recovering or code in (401, 403, 429) or isinstance(error, NoLogin):
                raise self._failure(pod.reading.path, read_error(error), error) from None
            if isinstance(error, ApiError) and code in (400, 404) and error.reason:
                # The API server says that the pod or its container is gone. Only a result is worth the wait.
                pod.log_failures = LOG_TRIES
            pod.log_failures += 1
            pod.log_failing_since = min(pod.log_failing_since, time.monotonic())
            raise Wait(f"the log of pod {pod.reading.name} is out of reach") from None

    def _failure(
        self, request: str, refusal: Refusal, error: Exception, may_appear_seconds: float = 0
    ) -> JobFailed | Wait:
        # No request is made before the pods have been listed, so the login has worked.
        history = self._refused.setdefault(request, RefusalHistory(has_worked=True))
        if history.is_final(refusal) and not self._pods.is_recovering:
            self._refused.pop(request, None)
            return JobFailed(Verdict.FATAL, refusal.reason, str(error))
        seconds = error.retry_after_seconds if isinstance(error, ApiError) else 0
        return Wait(refusal.reason, at_least_seconds=seconds, may_appear_seconds=may_appear_seconds)
