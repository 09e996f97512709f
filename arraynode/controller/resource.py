"""One ArrayNode on the API server: the newest copy that we know, and every write to it."""

import logging
from collections import deque
from datetime import UTC, datetime
from typing import Literal

from arraynode.core.errors import storable
from arraynode.document.fields import API_VERSION, GROUP
from arraynode.executors.backend import map_id
from arraynode.executors.kubernetes import MAP_LABEL
from arraynode.kube.client import ApiError, Client, Object, Unreachable, pods_path

log = logging.getLogger(__name__)

FIELD_MANAGER = "arraynode-controller"
FINALIZER = f"{GROUP}/pods"
_VERSIONS_REMEMBERED = 64
_DELETES_AT_ONCE = 50


class Resource:
    """The watch calls `hear`, and one worker at a time calls the rest. They raise ApiError or Unreachable."""

    def __init__(self, client: Client, metadata: Object) -> None:
        self.namespace: str = metadata["namespace"]
        self.name: str = metadata["name"]
        self.uid: str = metadata["uid"]
        self.body: Object = {}
        """What our last read or write returned. Empty until the next read if that is in doubt."""
        self.is_gone = False
        self._client = client
        self._path = f"/apis/{API_VERSION}/namespaces/{self.namespace}/arraynodes/{self.name}"
        self._heard = ""
        self._known: deque[str] = deque(maxlen=_VERSIONS_REMEMBERED)
        self._answered = ""

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"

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

    def hear(self, version: str) -> bool:
        """Note a version that the watch has shown. Returns False for the echo of our own write."""
        self._heard = version
        return version not in self._known

    def refresh(self) -> None:
        """Read afresh, unless nobody else has written since our last read or write."""
        heard = self._heard
        if not self.is_gone and not (self.body and (heard == self._answered or heard in self._known)):
            try:
                self._keep(self._client.request("GET", self._path))
            except ApiError as error:
                if error.code != 404:
                    raise
                self.is_gone = True
        self._answered = heard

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
            self._patch("", patch, "application/merge-patch+json", {})
        else:
            self._apply("", {}, {})

    def delete_pods(self) -> bool:
        """Delete some of the map's pods, whatever its status says. Returns whether any is left."""
        path = pods_path(self.namespace)
        found = self._client.request("GET", path, query={"labelSelector": f"{MAP_LABEL}={map_id(self.uid)}"})
        pods = [pod["metadata"] for pod in found["items"] or ()]
        for pod in [pod for pod in pods if "deletionTimestamp" not in pod][:_DELETES_AT_ONCE]:
            try:
                self._client.request("DELETE", f"{path}/{pod['name']}")
            except ApiError as error:
                if error.code != 404:
                    raise
        return bool(pods)

    def announce(self, kind: Literal["Normal", "Warning"], reason: str, message: str) -> None:
        """Post an Event. It is only a courtesy, so one that fails is not tried again."""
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
            self._client.request("POST", f"/api/v1/namespaces/{self.namespace}/events", event)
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
        """The version makes a write compare-and-swap. The uid keeps an apply from creating the resource."""
        return {"uid": self.uid, "resourceVersion": self.body["metadata"]["resourceVersion"]}

    def _apply(self, subresource: str, metadata: Object, fields: Object) -> None:
        metadata = {"name": self.name, **self._guard(), **metadata}
        body = {"apiVersion": API_VERSION, "kind": "ArrayNode", "metadata": metadata, **fields}
        self._patch(subresource, body, "application/apply-patch+yaml", {"force": "true"})

    def _patch(self, subresource: str, body: Object, content_type: str, query: Object) -> None:
        # A write that raises may have landed, so the next round must read.
        self.body = {}
        path, query = self._path + subresource, {"fieldManager": FIELD_MANAGER, **query}
        self._keep(self._client.request("PATCH", path, body, query=query, content_type=content_type))

    def _keep(self, body: Object) -> None:
        if body["metadata"]["uid"] == self.uid:
            self.body = body
            self._known.append(body["metadata"]["resourceVersion"])
        else:
            self.is_gone = True


def timestamp() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
