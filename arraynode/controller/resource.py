"""One ArrayNode on the API server: the newest copy that we know, and every write to that resource."""

import logging
import time
from collections import deque
from collections.abc import Callable
from datetime import UTC, datetime
from functools import cache, partial
from typing import Literal

from arraynode.controller.labels import passed_on
from arraynode.core.errors import storable
from arraynode.document.fields import API_VERSION, GROUP, read_state
from arraynode.executors.backend import map_id
from arraynode.executors.kubernetes import MAP_LABEL, is_abandoned
from arraynode.hosting.stores.store import Conflict
from arraynode.kube.client import ApiError, Client, Object, Unreachable, api_path, items_of, pods_path

log = logging.getLogger(__name__)

FIELD_MANAGER = "arraynode-controller"
FINALIZER = f"{GROUP}/pods"
_VERSIONS_REMEMBERED = 64
_DELETES_AT_ONCE = 50


def pool_of(array_node: Object) -> str | None:
    """Return the key of the pool that the resource names, if any."""
    name = array_node.get("spec", {}).get("pool")
    return f"{array_node['metadata']['namespace']}/{name}" if name else None


class Resource:
    """Our copy of one resource. The watch calls `note_version`, and one worker at a time calls the other
    methods. A stale write raises Conflict.
    """

    def __init__(self, client: Client, listed: Object) -> None:
        metadata, self.pool = listed["metadata"], pool_of(listed)
        self.namespace: str = metadata["namespace"]
        self.name: str = metadata["name"]
        self.uid: str = metadata["uid"]
        self.pod_labels = passed_on(metadata)
        self.body: Object = {}
        """What our last read or write returned. It is empty if the next turn has to read."""
        self.state = cache(partial(read_state, self.body))
        """A function that returns the engine's status in `body`, and decodes it only once."""
        self.is_gone = False
        self._client = client
        self._path = api_path(API_VERSION, "arraynodes", self.namespace, self.name)
        self._watched_version = self._version_at_refresh = ""
        self._known_versions: deque[str] = deque(maxlen=_VERSIONS_REMEMBERED)

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def spec(self) -> Object:
        return self.body.get("spec") or {}

    @property
    def status(self) -> Object:
        return self.body.get("status") or {}

    @property
    def generation(self) -> int:
        return int(self.body["metadata"]["generation"])

    @property
    def is_deleted(self) -> bool:
        return self.is_gone or "deletionTimestamp" in self.body["metadata"]

    @property
    def reference(self) -> Object:
        return {"apiVersion": API_VERSION, "kind": "ArrayNode", "name": self.name, "uid": self.uid}

    def note_version(self, version: str) -> bool:
        """Note a version that the watch has shown. Returns False for the echo of our own write."""
        self._watched_version = version
        return version not in self._known_versions

    def refresh(self) -> None:
        """Read afresh, unless nobody else has written since our last read or write."""
        watched = self._watched_version
        is_fresh = self.body and (watched == self._version_at_refresh or watched in self._known_versions)
        if not (self.is_gone or is_fresh):
            self._keep(self._client.get(self._path))
        self._version_at_refresh = watched

    def forget(self) -> None:
        """Drop our copy of the resource, so that the next `refresh` reads it."""
        self._hold({})

    def neighbour(self, name: str) -> Object | None:
        """Read another resource of the same namespace."""
        return self._client.get(api_path(API_VERSION, "arraynodes", self.namespace, name))

    def delete(self) -> None:
        """Delete the resource. Raises Conflict if it was edited since our last read, as by a retry."""
        options = {"preconditions": self._guard()}
        self._write(lambda: self._client.request("DELETE", self._path, options))

    def save_status(self, status: Object) -> None:
        self._apply("/status", {}, {"status": status})

    def add_finalizer(self) -> None:
        if FINALIZER not in self._finalizers:
            self._apply("", {"finalizers": [FINALIZER]}, {})

    def remove_finalizer(self) -> None:
        if self.is_gone or FINALIZER not in self._finalizers:
            return
        others = [name for name in self._finalizers if name != FINALIZER]
        if self._is_finalizer_foreign():
            # An apply cannot remove what another manager owns too, as after a restore from a backup.
            patch = {"metadata": self._guard() | {"finalizers": others}}
            query, merge = {"fieldManager": FIELD_MANAGER}, "application/merge-patch+json"
            self._write(
                lambda: self._client.request("PATCH", self._path, patch, query=query, content_type=merge)
            )
        else:
            self._apply("", {}, {})

    def delete_pods(self, lost_timeout_seconds: float) -> bool:
        """Delete some of the map's pods, whatever its status says. Returns whether any pod is left."""
        query = {"labelSelector": f"{MAP_LABEL}={map_id(self.uid)}"}
        found = items_of(self._client.request("GET", pods_path(self.namespace), query=query))
        pods = [pod["metadata"] for pod in found]
        for pod in [pod for pod in pods if "deletionTimestamp" not in pod][:_DELETES_AT_ONCE]:
            self._client.delete(pods_path(self.namespace, pod["name"]), pod["uid"])
        return not all(is_abandoned(pod, time.time(), lost_timeout_seconds) for pod in found)

    def post_event(self, kind: Literal["Normal", "Warning"], reason: str, message: str) -> None:
        """Post an Event. An Event is only a courtesy, so a failure to post it is only logged."""
        message, now = storable(message), timestamp()
        log.info("%s: %s: %r", self, reason, message)
        event = {
            "metadata": {"generateName": f"{self.name[:50].rstrip('.-')}-"},
            "involvedObject": self.reference | {"namespace": self.namespace},
            "source": {"component": FIELD_MANAGER},
            "type": kind,
            "reason": reason,
            "message": message,
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        try:
            self._client.request("POST", api_path("v1", "events", self.namespace), event)
        except (ApiError, Unreachable) as error:
            log.warning("%s: an event is lost: %s", self, error)

    @property
    def _finalizers(self) -> list[str]:
        return list(self.body["metadata"].get("finalizers", ()))

    def _is_finalizer_foreign(self) -> bool:
        owners = [
            entry["manager"]
            for entry in self.body["metadata"].get("managedFields", ())
            if f'v:"{FINALIZER}"' in entry.get("fieldsV1", {}).get("f:metadata", {}).get("f:finalizers", ())
        ]
        return owners != [FIELD_MANAGER]

    def _guard(self) -> Object:
        """Return a write's preconditions. The version makes the write a compare-and-swap, and the uid keeps
        an apply from creating the resource.
        """
        return {"uid": self.uid, "resourceVersion": self.body["metadata"]["resourceVersion"]}

    def _apply(self, subresource: str, metadata: Object, fields: Object) -> None:
        metadata = {"name": self.name, **self._guard(), **metadata}
        body = {"apiVersion": API_VERSION, "kind": "ArrayNode", "metadata": metadata, **fields}
        self._write(partial(self._client.apply, self._path + subresource, body, FIELD_MANAGER))

    def _write(self, request: Callable[[], Object]) -> None:
        # A write that raises may have landed, so the next round must read.
        self.forget()
        try:
            self._keep(request())
        except ApiError as error:
            if error.code == 409:
                raise Conflict(error.message) from error
            raise

    def _keep(self, body: Object | None) -> None:
        if body and body["metadata"]["uid"] == self.uid:
            self._hold(body)
            self.pod_labels = passed_on(body["metadata"])
            self._known_versions.append(body["metadata"]["resourceVersion"])
        else:
            self.is_gone = True

    def _hold(self, body: Object) -> None:
        self.body, self.state = body, cache(partial(read_state, body))


def timestamp() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
