"""ArrayNode resources as the loop's store. A read sends no request, and a write saves a resource's status."""

from attrs import define

from arraynode.controller import reporting, steering
from arraynode.controller.monitoring import Metrics
from arraynode.controller.resource import Resource, timestamp
from arraynode.core.phases import MapPhase
from arraynode.core.spec import ArraySpec
from arraynode.core.status import Status
from arraynode.document.fields import holds
from arraynode.hosting.stores.store import SavedMap
from arraynode.kube.client import Object


@define
class StoredMap:
    """One resource, as a map. One worker at a time uses it."""

    resource: Resource
    _default_prefix: str | None
    _metrics: Metrics
    spec: ArraySpec | None = None
    """The map's spec, which the resource's `Lifecycle` sets for as long as the map may have rounds."""
    pool_waiting: str = ""
    """Why the map's pool gives it no slot. The resource shows this beside the status."""

    def save(self, status: Status | None, waiting: str = "", **changes: object) -> None:
        """Write only if the resource would show something new, and post an Event for a new phase."""
        resource, before, now = self.resource, self.resource.status, timestamp()
        kept = steering.remembered(resource.body, self._default_prefix) | changes
        if not (status and status.phase.final):
            kept["startTime"] = None if resource.spec.get("suspend") else kept["startTime"] or now
        elif resource.spec.get("abort") and resource.spec.get("retry", 0) > kept["observedRetry"]:
            waiting = "spec.retry waits until spec.abort is cleared"
        kept["logCommand"] = status and reporting.log_command(status, resource.namespace, resource.name)
        shown = reporting.report(status, waiting, before, resource.generation, now)
        shown |= {name: value for name, value in kept.items() if value is not None}
        if not self._write(shown) or status is None or shown["phase"] == before.get("phase"):
            return
        if status.phase is MapPhase.RUNNING:
            resource.post_event("Normal", "Started", f"items: {status.size:,}")
        elif status.phase is MapPhase.SUCCEEDED:
            resource.post_event("Normal", "Succeeded", f"{shown['succeeded']:,} of {status.size:,} succeeded")
        elif status.phase.final:
            resource.post_event("Warning", shown["phase"], status.reason)

    def save_stall(self, reason: str, message: str) -> bool:
        """Show why the map cannot go on. Returns False if the resource showed that already."""
        before, generation = self.resource.status, self.resource.generation
        return self._write(reporting.report_stall(reason, message, before, generation, timestamp()))

    def _write(self, shown: Object) -> bool:
        if shown == reporting.ours(self.resource.status):
            return False
        was_waiting = holds(self.resource.status, "Waiting")
        self.resource.save_status(shown)
        self._metrics.status_writes.inc()
        if holds(shown, "Waiting") and not was_waiting:
            self.resource.post_event("Warning", "Waiting", shown["waiting"])
        return True


class ResourceStore:
    """The loop's store. Only the loop uses it, so a write always follows the read that it replaces."""

    def __init__(self) -> None:
        self.maps: dict[str, StoredMap] = {}

    def uids(self) -> list[str]:
        return list(self.maps)

    def read(self, uid: str) -> SavedMap | None:
        """Return the map as this turn has fetched it, or None if the map has no rounds."""
        spec, resource = self.maps[uid].spec, self.maps[uid].resource
        if spec is None:
            return None
        status = resource.state() or Status.initial(spec)
        return SavedMap(spec=spec, status=status, abort_reason=steering.abort_reason(resource.body))

    def write(self, saved: SavedMap, *, replacing: SavedMap | None) -> None:
        stored = self.maps[saved.spec.uid]
        stored.save(saved.status, stored.pool_waiting)
