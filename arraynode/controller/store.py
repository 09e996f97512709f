"""ArrayNode resources as the loop's store: each gives a spec from its document, and keeps the status."""

import math
import time
from concurrent.futures import Future
from functools import partial
from typing import NoReturn

from attrs import evolve

from arraynode.background import in_background
from arraynode.controller import reporting, steering
from arraynode.controller.monitoring import Metrics
from arraynode.controller.pools.grants import Pools
from arraynode.controller.preparation import Preparation, Preparer
from arraynode.controller.remote_jobs import stop_remote_jobs
from arraynode.controller.resource import Resource, timestamp
from arraynode.controller.upstream import find_upstream
from arraynode.controller.waits import holds, reason_of
from arraynode.core.errors import storable
from arraynode.core.generations import next_generation
from arraynode.core.phases import MapPhase
from arraynode.core.spec import SYSTEM_TIMEOUT_SECONDS, ArraySpec
from arraynode.core.status import Status
from arraynode.document.fields import read_state, to_json
from arraynode.executors.table.actions import wait_for
from arraynode.hosting.stores.store import NotYet, SavedMap
from arraynode.kube.client import Object
from arraynode.node import BUSY_SECONDS

DELETED = "the resource was deleted"
ABORTED = "spec.abort was set"
PAST_DEADLINE = "DeadlineExceeded: the map was active for longer than spec.activeDeadlineSeconds"
STOPPED_IN_STALL = "the map is stalled, so its jobs are stopped now and it ends once it is mended"
_OUTAGES = ("Storage", "Login", "Cluster", "Other")
"""The waits that can hold up an abort without end, unlike a pod's wait for its start."""
_REFUSALS = (ValueError, FileNotFoundError, PermissionError, IsADirectoryError)
RETRY_SECONDS = 5.0
"""The wait before a map that is stalled, or could not reach storage, is tried again."""


class StoredMap:
    """One resource, as a map. One worker at a time uses it."""

    def __init__(self, resource: Resource, preparer: Preparer, pools: Pools, metrics: Metrics) -> None:
        self.resource = resource
        self.pool_waiting = ""
        """Why its pool gives it no slot, which the resource shows beside the status."""
        self._preparer, self._pools, self._metrics = preparer, pools, metrics
        self._preparation = Preparation(preparer, resource)
        self._is_stalled = self._is_sweeping = False
        self._remote_jobs: Future[ArraySpec | None] | None = None

    def read(self) -> SavedMap | None:
        """None once the map needs no more rounds. If it cannot have one now, the resource says why."""
        resource, self._is_stalled = self.resource, False
        resource.refresh()
        if resource.is_gone or self._is_sweeping:
            return None
        if not resource.is_deleted:
            resource.add_finalizer()
        try:
            status = read_state(resource.body)
        except ValueError as error:
            self._stall("UnreadableState", error)
        if status and status.done and not resource.is_deleted and steering.wants_retry(resource.body):
            status = self._retried(status)
        if status and status.done and (self._preparation.spec is None or steering.never_began(status)):
            self.save(status)
            return None
        return self._saved_map(status)

    def _saved_map(self, status: Status | None) -> SavedMap | None:
        resource = self.resource
        abort_reason = DELETED if resource.is_deleted else ABORTED if resource.spec.get("abort") else None
        is_late = steering.seconds_to_deadline(resource.body, time.time()) <= 0
        # A map that is only being staged gets its items first, so that its record shows them.
        ends_unstaged = status is None and (resource.is_deleted or resource.status.get("waiting"))
        if ends_unstaged and (abort_reason or is_late):
            phase = MapPhase.ABORTED if abort_reason else MapPhase.FAILED
            self._end_unbegun(phase, abort_reason or PAST_DEADLINE)
            return None
        if (spec := self._prepared_spec(status)) is None:
            return None
        status, self._remote_jobs = status or Status.initial(spec), None
        if is_late and abort_reason is None:
            self.save(status := steering.failed(status, PAST_DEADLINE))
        return SavedMap(spec=spec, status=status, abort_reason=abort_reason)

    def save(self, status: Status | None, waiting: str = "", **changes: object) -> None:
        """Write only if the resource would show something new, and post an Event for a new phase."""
        resource, before, now = self.resource, self.resource.status, timestamp()
        kept = steering.remembered(resource.body, self._preparer.default_prefix) | changes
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

    def after_turn(self, wait_seconds: float | None) -> float | None:
        """Takes and returns the seconds until the next turn, if any. A deleted map is aborted, then swept."""
        resource = self.resource
        if resource.is_deleted:
            if wait_seconds is None:
                self._is_sweeping = True
                wait_seconds = self._sweep()
            elif self._may_sweep_early():
                self._is_sweeping, wait_seconds = True, 0
        elif wait_seconds is not None:
            if self._is_stalled and self._must_end():
                self._remove_jobs()
            seconds = steering.seconds_to_deadline(resource.body, time.time())
            return min(wait_seconds, seconds) if seconds > 0 else wait_seconds
        if wait_seconds is None:
            wait_seconds = None if resource.is_deleted else self._expire()
            # A finished resource may stay for months, so only its name is kept.
            self._preparation, resource.body = Preparation(self._preparer, resource), {}
        return wait_seconds

    def _expire(self) -> float | None:
        """Delete a finished resource whose time has come. Returns the seconds to its next turn, if any."""
        seconds = steering.seconds_to_expiry(self.resource.body, time.time())
        if seconds <= 0:
            self.resource.delete()
        return None if seconds == math.inf else max(0, seconds)

    def _retried(self, status: Status) -> Status | None:
        """One write saves the next generation, its task and the counter, so a retry happens exactly once."""
        resource = self.resource
        fields = steering.generation_fields(resource.body)
        if steering.never_began(status):
            following, fields = None, steering.beginning(resource.body, self._preparer.default_prefix)
            self._preparation = Preparation(self._preparer, resource)
        else:
            try:
                following = next_generation(status)
                if status.phase is MapPhase.SUCCEEDED and not following.columns.due.count(1):
                    raise ValueError("every item has succeeded")
                self._advance(status, resource.body | {"status": resource.status | fields})
            except _REFUSALS as error:
                self.save(status, observedRetry=fields["observedRetry"], retryRefusal=storable(str(error)))
                resource.post_event("Warning", "RetryRefused", str(error))
                return status
        self.save(following, **fields)
        resource.post_event("Normal", "Retried", f"spec.retry is {fields['observedRetry']}")
        return following

    def _may_sweep_early(self) -> bool:
        """An abort waits for storage to say how each pod ended. A deletion does not.

        Agents' jobs have no label to be swept up by, so only a map that is stalled goes without its abort.
        """
        if self._is_stalled or "agent" in self.resource.spec:
            return self._is_stalled
        # The abort leaves the final status, so it gets its chance after an earlier leader's wait too.
        is_held_up = reason_of(self.resource.status.get("waiting", "")) in _OUTAGES
        return is_held_up and not self._preparation.is_under_way

    def _sweep(self) -> float | None:
        if self._remove_jobs():
            return BUSY_SECONDS
        self._leave_pool()
        self.resource.remove_finalizer()
        return None

    def _remove_jobs(self) -> bool:
        """Returns whether to wait for any. For pods this needs no state, valid spec or storage."""
        spec = self._preparation.spec
        seconds = spec.lost_timeout_seconds if spec else SYSTEM_TIMEOUT_SECONDS
        return self._release_jobs(spec) or self._end_remote_jobs() or self.resource.delete_pods(seconds)

    def _must_end(self) -> bool:
        is_late = steering.seconds_to_deadline(self.resource.body, time.time()) <= 0
        return is_late or bool(self.resource.spec.get("abort"))

    def _release_jobs(self, spec: ArraySpec | None) -> bool:
        """Returns whether to wait for any."""
        if spec is None:
            return False
        executor = self._preparer.executor_for(spec)
        for key in executor.observe(spec).jobs:
            executor.release(spec, key)
        return bool(executor.observe(spec).jobs)

    def _end_remote_jobs(self) -> bool:
        """Those of a stalled map, which the executor may never have heard of. Returns whether to wait."""
        body = self.resource.body
        if not (holds(self.resource.status, "Stalled") and "agent" in body["spec"]):
            return False
        stopping = self._remote_jobs or in_background(partial(stop_remote_jobs, body, self._preparer))
        is_done = stopping.done()
        self._remote_jobs = None if is_done and stopping.exception() else stopping
        return not is_done or self._release_jobs(stopping.result())

    def _leave_pool(self) -> None:
        if self.resource.pool:
            self._pools.forget(self.resource.pool, self.resource.uid)

    def _prepared_spec(self, status: Status | None) -> ArraySpec | None:
        """None for a map that is refused."""
        try:
            if status is None:
                self._fix_beginning()
            return self._advance(status, self.resource.body)
        except _REFUSALS as error:
            if status:
                self._stall("CannotResume", error)
            self._end_unbegun(MapPhase.FAILED, str(error))
            return None

    def _fix_beginning(self) -> None:
        """Save the task, the prefix and the upstream before anything is staged for them."""
        resource = self.resource
        if (name := resource.spec["items"].get("from")) and "upstream" not in resource.status:
            if (link := find_upstream(resource, name)) is None:
                self.save(None, f"upstream {name} does not exist, or has no items yet")
                raise NotYet(BUSY_SECONDS)
            self.save(None, upstream=to_json(link))
        elif "task" not in resource.status:
            self.save(None)

    def _advance(self, status: Status | None, body: Object) -> ArraySpec:
        """Raises NotYet, or one of the refusals."""
        try:
            spec = self._preparation.advance(body, has_begun=status is not None)
        except _REFUSALS:
            raise
        except OSError as error:
            self.save(status, wait_for(error, "records cannot be stored").reason)
            raise NotYet(RETRY_SECONDS) from error
        if spec is None:
            raise NotYet(RETRY_SECONDS)
        return spec

    def _end_unbegun(self, phase: MapPhase, reason: str) -> None:
        empty = Status.initial(ArraySpec(name=self.resource.name, uid=self.resource.uid, size=0))
        self.save(evolve(empty, phase=phase, reason=storable(reason), done=True))

    def _stall(self, reason: str, error: Exception) -> NoReturn:
        """The map has begun and cannot go on. Its state is kept for whoever mends it."""
        resource, self._is_stalled = self.resource, True
        message = f"{STOPPED_IN_STALL}: {error}" if self._must_end() else str(error)
        shown = reporting.report_stall(reason, message, resource.status, resource.generation, timestamp())
        if self._write(shown):
            self._leave_pool()
            resource.post_event("Warning", reason, str(error))
        raise NotYet(RETRY_SECONDS)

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
    """Only the loop uses it, so a write always follows the read that it replaces."""

    def __init__(self) -> None:
        self.maps: dict[str, StoredMap] = {}

    def uids(self) -> list[str]:
        return list(self.maps)

    def read(self, uid: str) -> SavedMap | None:
        return self.maps[uid].read()

    def write(self, saved: SavedMap, *, replacing: SavedMap | None) -> None:
        stored = self.maps[saved.spec.uid]
        stored.save(saved.status, stored.pool_waiting)
