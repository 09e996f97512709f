"""An ArrayNode resource as its user sees it: a store of one map, whose writes patch the spec."""

import math
import re
import shlex
import time
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import urlencode

from attrs import evolve, fields_dict

from arraynode.core.agent import AgentOptions
from arraynode.core.jobs import Attempt
from arraynode.core.phases import SubtaskPhase
from arraynode.core.pod import PodOptions
from arraynode.core.ranges import ranges_of, spelled_ranges
from arraynode.core.spec import ArraySpec, Policy
from arraynode.core.status import Status
from arraynode.document.fields import (
    API_VERSION,
    TASK_FIELDS,
    check_controller,
    read_state,
    retried,
    spec_in_force,
)
from arraynode.document.mapping import spec_of
from arraynode.document.schema import json_name
from arraynode.executors.kubernetes.log_marks import without_marks
from arraynode.executors.kubernetes.manifest import task_container
from arraynode.executors.kubernetes.names import pod_name
from arraynode.hosting.places.place import Place, PrefixPlace
from arraynode.hosting.settings.agents import AgentSettings
from arraynode.hosting.settings.kubernetes import PodSettings
from arraynode.hosting.stores.store import Conflict, SavedMap
from arraynode.kube.client import (
    ApiError,
    Client,
    Object,
    Unreachable,
    api_path,
    check_namespace,
    items_of,
    list_pages,
    pods_path,
)
from arraynode.kube.refusals import read_error
from arraynode.storage.prefix.owner import check_owner
from copilot.formats.table import ItemTable
from copilot.formats.types import ValueType
from copilot.limits.refusals import RefusalKind

_FRESH_SECONDS = 0.2
"""How long a read is reused, since one summary makes many reads."""
_SILENT_LOG_SECONDS = 7 * 86400
_NAME = re.compile(r"[a-z0-9]([-.a-z0-9]{0,251}[a-z0-9])?")


class ResourcePlace(Place):
    """A resource as a place. It needs the `edit` role, or `view` to read, and never writes to storage."""

    body: Object
    _saved: SavedMap
    _read_at: float

    def __init__(self, client: Client, body: Object, *, reads_storage: bool = True) -> None:
        metadata = body["metadata"]
        super().__init__(self, metadata["uid"])
        self.name, self.namespace, self.context = metadata["name"], metadata["namespace"], client.context
        where = urlencode({"namespace": self.namespace, "context": self.context or ""})
        self.address = f"arraynode/{self.name}?{where}"
        self.context_flag: list[str] = []
        self._client, self._path = client, api_path(API_VERSION, "arraynodes", self.namespace, self.name)
        self._inputs: Mapping[str, str | ValueType] | None = None
        self._wants_inputs = reads_storage
        self._retry_spec: Object | None = None
        """The spec that our retry left, until the controller has acted on it."""
        self._keep(body)

    @classmethod
    def open(cls, name: str, namespace: str | None, context: str | None) -> "ResourcePlace":
        if not _NAME.fullmatch(name):
            raise ValueError(f"{name!r:.80} cannot be the name of an ArrayNode")
        client, namespace = connect(namespace, context)
        with _plain_errors():
            body = client.get(api_path(API_VERSION, "arraynodes", namespace, name))
        if body is None:
            raise ValueError(
                f"there is no arraynode/{name} in the namespace {namespace}. "
                "A map that was deleted can be read by its prefix"
            )
        place = cls(client, body)
        place.context_flag = ["--context", context] if context else []
        weakref.finalize(place, client.close)
        return place

    @property
    def ref(self) -> str:
        return shlex.join([f"arraynode/{self.name}", "-n", self.namespace, *self.context_flag])

    def uids(self) -> list[str]:
        return [self.uid]

    def read(self, uid: str) -> SavedMap | None:
        """Return the map. During an outage, return the last one read, marked as waiting for the server."""
        if time.monotonic() - self._read_at > _FRESH_SECONDS:
            try:
                self._refresh()
                self._check_retry()
            except ConnectionError as error:
                self._saved = evolve(self._saved, status=evolve(self._saved.status, waiting=str(error)))
                self._read_at = time.monotonic()
        return self._saved if uid == self.uid else None

    def check_steerable(self) -> None:
        """Read the resource anew, and raise any outage: an old status could make a change look needless."""
        self._refresh()

    def write(self, saved: SavedMap, *, replacing: SavedMap | None) -> None:
        body, before = self.body, self._saved
        if replacing is not before and replacing != before:
            raise Conflict(f"{self.ref} has changed since it was read")
        guard = {"uid": self.uid}
        patch: Object = {}
        if saved.status.generation != before.status.generation:
            guard["resourceVersion"] = body["metadata"]["resourceVersion"]
            patch = {
                "retry": max(_retries(body)) + 1,
                "abort": None,
                **_asked_of_retry(before.status, saved.status),
            }
            before = evolve(before, spec=self._spec_to_retry(before.spec))
        elif saved.abort_reason != before.abort_reason:
            patch = {"abort": True}
        old = _as_fields(before.spec)
        patch |= {name: new for name, new in _as_fields(saved.spec).items() if new != old[name]}
        if "resources" in patch:  # In a merge patch, only a null removes a key.
            patch["resources"] = dict.fromkeys(old["resources"]) | patch["resources"]
        self._read_at = -math.inf
        with _plain_errors():
            changes, merge = {"metadata": guard, "spec": patch}, "application/merge-patch+json"
            # An older CRD would drop the fields that it does not know, and then do something else.
            strict = {"fieldValidation": "Strict"}
            self._keep(self._client.request("PATCH", self._path, changes, query=strict, content_type=merge))
        if "retry" in patch:
            self._retry_spec = self.body["spec"]

    def delete(self) -> None:
        with _plain_errors():
            self._client.delete(self._path, self.uid)

    def check_data(self) -> None:
        status = self.status
        if not (status.size or status.claim):
            why = status.reason or status.waiting or "its items are being read"
            raise ValueError(f"arraynode/{self.name} has not begun: {why}")
        check_owner(self.prefix, self.uid)
        if self._saved.spec.task is None:
            self._inputs = ItemTable(self.prefix).inputs
            self._saved = evolve(self._saved, spec=self._spec_of(self.body, status.size))

    def changed(self, saved: SavedMap, changes: dict[str, Any], *, is_retry: bool = False) -> SavedMap:
        return super().changed(
            evolve(saved, spec=self._spec_to_retry(saved.spec)) if is_retry else saved, changes
        )

    def _spec_to_retry(self, spec: ArraySpec) -> ArraySpec:
        """Return the resource's present spec, which after an apply may differ from the task in force."""
        if not (spec.task or spec.size):
            return spec
        if spec.task is None:
            self.check_data()
        return self._spec_of(self.body | {"status": {"outputPrefix": spec.output_prefix}}, spec.size)

    def live_log(self, index: int, attempt: int, *, follow: bool) -> Iterator[bytes] | None:
        """Stream a running pod's log. Return None for a batch, whose pod has one log for all its items."""
        if (spec := self.spec).pod is None or spec.batch != 1:
            return None
        name = pod_name(spec, Attempt(index, attempt))
        with _plain_errors():
            pod = self._client.get(path := pods_path(self.namespace, name))
        states = pod["status"].get("containerStatuses", ()) if pod else ()
        if not (pod and any(s["name"] == task_container(pod) and "running" in s["state"] for s in states)):
            return None
        query = {"container": task_container(pod), "follow": str(follow).lower()}

        def chunks() -> Iterator[bytes]:
            with _plain_errors(), self._client.stream(f"{path}/log", query, _SILENT_LOG_SECONDS) as log:
                yield from log.chunks()

        return without_marks(chunks(), name)

    def _refresh(self) -> None:
        with _plain_errors():
            body = self._client.get(self._path)
        if body and body["metadata"]["uid"] == self.uid:
            self._keep(body)
        elif not self._saved.status.done:
            self._saved = self._left_behind()

    def _check_retry(self) -> None:
        """Raises ValueError, once, if an edit of the spec reached the controller in place of our retry."""
        (asked, observed), ours = _retries(self.body), self._retry_spec
        if ours is None or observed < ours["retry"] <= asked:
            return
        self._retry_spec, shown = None, self.body["status"]
        edited = f"arraynode/{self.name} was edited or applied before the controller saw the retry"
        if observed < ours["retry"]:
            raise ValueError(f"{edited}, which lowered spec.retry: retry it again")
        others = [name for name in TASK_FIELDS if shown["task"].get(name) != ours.get(name)]
        if others and observed == ours["retry"] and not shown.get("retryRefusal"):
            raise ValueError(f"{edited}, so it began with other {', '.join(others)}: abort and retry it")

    def _keep(self, body: Object) -> None:
        status, shown = self._status_in(body), body.get("status") or {}
        prefix = shown.get("outputPrefix") or body["spec"].get("outputPrefix")
        # Only the item table knows the types of the inputs, and only reading the results needs those types.
        if self._wants_inputs and prefix and (status.size or status.claim):
            self._wants_inputs = False
            with suppress(ValueError, OSError):
                self._inputs = ItemTable(prefix).inputs
        spec = _without_task(body, prefix, status.size)
        with suppress(ValueError):
            spec = spec if self._inputs is None else self._spec_of(body, status.size)
        settings = AgentSettings() if "agent" in body["spec"] else PodSettings(context=self.context)
        reason = "aborted" if body["spec"].get("abort") else None
        saved = SavedMap(spec=spec, status=status, abort_reason=reason, settings=settings)
        self.body, self._saved, self._read_at = body, saved, time.monotonic()

    def _spec_of(self, body: Object, size: int) -> ArraySpec:
        document = spec_in_force(body)
        spec = spec_of(document, name=self.name, uid=self.uid, size=size, input_types=self._inputs or {})
        return evolve(spec, pod=spec.pod and evolve(spec.pod, namespace=self.namespace))

    def _status_in(self, body: Object) -> Status:
        shown, unseen = body.get("status") or {}, "the controller has not taken it up"
        try:
            status = read_state(body)
        except ValueError as error:
            raise ValueError(f"arraynode/{self.name} is stalled: {shown.get('waiting') or error}") from None
        if status is None:
            status = Status.initial(ArraySpec(name=self.name, uid=self.uid, size=0))
            return evolve(status, waiting=shown.get("waiting", "") if shown else unseen)
        asked, observed = _retries(body)
        is_ended_for_now = body["spec"].get("abort") or "deletionTimestamp" in body["metadata"]
        if status.done and asked > observed and not is_ended_for_now:
            with suppress(ValueError):  # The controller will refuse the retry too, and say why.
                status = retried(status, body["spec"])
        elif status.done and (refusal := shown.get("retryRefusal")):
            status = evolve(
                status, reason="; ".join(filter(None, [status.reason, f"not retried: {refusal}"]))
            )
        if not status.done:
            check_controller(body)
        return evolve(status, waiting=shown.get("waiting", ""))

    def _left_behind(self) -> SavedMap:
        with suppress(ValueError):
            prefix = self._saved.spec.output_prefix
            if prefix and (saved := PrefixPlace(prefix).read(self.uid)) and saved.status.done:
                return saved
        raise ValueError(f"arraynode/{self.name} was deleted, and left no final status")


def connect(namespace: str | None, context: str | None) -> tuple[Client, str]:
    client = Client(context=context or None)
    check_namespace(namespace := namespace or client.namespace)
    return client, namespace


def list_resources(client: Client, namespace: str) -> Iterator[Object]:
    with _plain_errors():
        for page in list_pages(client, api_path(API_VERSION, "arraynodes", namespace), {}):
            yield from items_of(page)


def _retries(body: Object) -> tuple[int, int]:
    """Return the retry counter that the spec asks for, and the one that the controller has acted on."""
    return body["spec"].get("retry", 0), (body.get("status") or {}).get("observedRetry", 0)


def _asked_of_retry(before: Status, after: Status) -> Object:
    """Return the fields with which the controller makes the generation `after`. A plain retry clears them."""
    is_forced = before.counts()[SubtaskPhase.SUCCEEDED] != after.counts()[SubtaskPhase.SUCCEEDED]
    only = spelled_ranges(ranges_of(after.columns.due.nonzero())) if is_forced or after.partial else None
    return {"retryOnly": only, "retryForce": is_forced or None}


def _without_task(body: Object, prefix: str | None, size: int) -> ArraySpec:
    metadata, given = body["metadata"], body["spec"]
    steered = "parallelism", "suspend", "abort_items"
    policy = {name: given[json_name(name)] for name in steered if json_name(name) in given}
    agent = AgentOptions(given["agent"]["taskType"]) if "agent" in given else None
    pod = None if agent else PodOptions(namespace=metadata["namespace"])
    names = {"name": metadata["name"], "uid": metadata["uid"]}
    return ArraySpec(**names, size=size, output_prefix=prefix, pod=pod, agent=agent, **policy)


def _as_fields(spec: ArraySpec) -> dict[str, Any]:
    """Return the spec's fields by their names in a document. The API server guards the fixed fields."""
    pod = spec.pod or PodOptions(env=(spec.agent and spec.agent.env) or {})
    fields = {name: getattr(spec, name) for name in (*fields_dict(Policy), "cache")}
    fields |= {name: getattr(pod, name) for name in fields_dict(PodOptions)}
    fields |= {"pod_template": fields.pop("template"), "command": spec.task and spec.task.command}
    return {json_name(name): value for name, value in fields.items()}


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except Unreachable as error:
        raise ConnectionError(f"the API server is out of reach: {error}") from error
    except ApiError as error:
        passing = read_error(error).kind in (RefusalKind.OUTAGE, RefusalKind.LOGIN)
        kind = Conflict if error.code == 409 else ConnectionError if passing else ValueError
        raise kind(f"the API server says: {error.message:.500}") from error
