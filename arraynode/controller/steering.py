"""What a resource's spec asks of its map, and what its status must remember. It has no I/O or clock."""

import math
from datetime import datetime

from attrs import evolve

from arraynode.core.draft import Draft
from arraynode.core.phases import MapPhase
from arraynode.core.status import Status
from arraynode.document.fields import TASK_FIELDS, condition_in, holds
from arraynode.kube.client import Object


def beginning(resource: Object, default_prefix: str | None) -> Object:
    """Return the status fields of a map that starts from nothing. A field that is None is left out."""
    metadata = resource["metadata"]
    default = default_prefix and "{root}/{namespace}/{name}/{uid}".format(
        root=default_prefix.rstrip("/").replace("{namespace}", metadata["namespace"]), **metadata
    )
    prefix = resource["spec"].get("outputPrefix") or default
    return generation_fields(resource) | {"outputPrefix": prefix, "upstream": None}


def generation_fields(resource: Object) -> Object:
    """Return the status fields that fix a generation's task. They are saved with its first state."""
    spec = resource["spec"]
    task = {name: spec[name] for name in TASK_FIELDS if name in spec}
    return {"task": task, "observedRetry": spec.get("retry", 0), "retryRefusal": None, "startTime": None}


def remembered(resource: Object, default_prefix: str | None) -> Object:
    """Return the status fields that each write carries over from the previous status."""
    fields, status = beginning(resource, default_prefix), resource.get("status")
    if not status:
        return fields
    # A status that lacks `observedRetry` has answered no retry, whatever the spec says by now.
    return fields | {"observedRetry": 0} | {name: status[name] for name in fields if name in status}


def wants_retry(resource: Object) -> bool:
    spec = resource["spec"]
    return not spec.get("abort") and spec.get("retry", 0) > resource["status"].get("observedRetry", 0)


def abort_reason(resource: Object) -> str | None:
    if "deletionTimestamp" in resource["metadata"]:
        return "the resource was deleted"
    return "spec.abort was set" if resource["spec"].get("abort") else None


def must_end(resource: Object, now: float) -> bool:
    return bool(abort_reason(resource)) or seconds_to_deadline(resource, now) <= 0


def never_began(status: Status) -> bool:
    """Whether the map was ended before it had items. A round would have raised the revision."""
    return status.done and not status.revision


def seconds_to_deadline(resource: Object, now: float) -> float:
    """Return the seconds left. A suspended map has no deadline, and gets its whole time again on resuming."""
    spec, status = resource["spec"], resource.get("status") or {}
    if spec.get("suspend") or status.get("phase") not in ("Pending", "Running"):
        return math.inf
    return _seconds_left(status.get("startTime"), spec.get("activeDeadlineSeconds"), now)


def seconds_to_expiry(resource: Object, now: float) -> float:
    status = resource.get("status") or {}
    since = condition_in(status, "Complete").get("lastTransitionTime") if holds(status, "Complete") else None
    return _seconds_left(since, resource["spec"].get("ttlSecondsAfterFinished"), now)


def failed(status: Status, reason: str) -> Status:
    """Return the status of the map once it has failed. The rounds that follow stop its jobs."""
    draft = Draft(status)
    draft.move_map(MapPhase.FAILED, reason)
    return evolve(draft.freeze(), revision=status.revision + 1)


def _seconds_left(since: str | None, seconds: int | None, now: float) -> float:
    if since is None or seconds is None:
        return math.inf
    return datetime.fromisoformat(since).timestamp() + seconds - now
