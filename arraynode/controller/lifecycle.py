"""A resource's life around its rounds: finalizer, beginning, retry, refusal, stall, deadline, sweep, expiry.

`Lifecycle.take_turn` puts these in order. The rounds themselves are the loop's, as under any host.
"""

import enum
import math
import time
from collections.abc import Callable

from attrs import evolve

from arraynode.controller import steering
from arraynode.controller.pools.grants import Pools
from arraynode.controller.preparation import Preparation, Preparer
from arraynode.controller.store import StoredMap
from arraynode.controller.sweep import Sweep
from arraynode.controller.upstream import find_upstream
from arraynode.controller.waits import is_outage
from arraynode.core.errors import storable
from arraynode.core.phases import MapPhase
from arraynode.core.spec import ArraySpec
from arraynode.core.status import Status
from arraynode.document.fields import retried, to_json
from arraynode.executors.table.actions import wait_for
from arraynode.kube.client import Object
from arraynode.node import BUSY_SECONDS

_PAST_DEADLINE = "DeadlineExceeded: the map was active for longer than spec.activeDeadlineSeconds"
_STOPPED_IN_STALL = "the map is stalled, so its jobs are stopped now and it ends once it is mended"
_REFUSALS = (ValueError, FileNotFoundError, PermissionError, IsADirectoryError)


class Standing(enum.Enum):
    """Where a resource is in its life. Each turn finds that out afresh, but SWEEPING is never left."""

    AWAITING_UPSTREAM = enum.auto()
    PREPARING = enum.auto()
    """The map's items are being staged or found, or storage is out of reach."""
    ACTIVE = enum.auto()
    """The map has rounds. It has none in any other standing."""
    STALLED = enum.auto()
    """The map has begun and cannot go on until someone mends it."""
    ENDED = enum.auto()
    """The map is done. The resource waits for a retry, its expiry or its deletion."""
    SWEEPING = enum.auto()
    """The resource is deleted. What is left of its jobs is removed, and then its finalizer."""


_WAIT_SECONDS = {Standing.AWAITING_UPSTREAM: BUSY_SECONDS, Standing.PREPARING: 5.0, Standing.STALLED: 5.0}


class Lifecycle:
    """Takes one resource through its life. One worker at a time uses it."""

    def __init__(self, stored: StoredMap, preparer: Preparer, pools: Pools) -> None:
        self._stored, self._resource, self._preparer, self._pools = stored, stored.resource, preparer, pools
        self._standing = Standing.PREPARING
        self._preparation = Preparation(preparer, stored.resource)
        self._sweep = Sweep(stored.resource, preparer.executor_for)

    def take_turn(self, make_round: Callable[[], float | None]) -> float | None:
        """Take one turn. As `make_round` does, return the seconds until the next, or None if none is due."""
        resource = self._resource
        resource.refresh()
        is_sweeping = resource.is_gone or self._standing is Standing.SWEEPING
        self._standing = Standing.SWEEPING if is_sweeping else self._steer()
        self._stored.spec = self._preparation.spec if self._standing is Standing.ACTIVE else None
        # The loop reads no map that has ended or is swept, and so lets go of its node.
        wait_seconds = _WAIT_SECONDS.get(self._standing) or make_round()
        if resource.is_deleted:
            return self._wind_up(wait_seconds)
        if wait_seconds is None:
            return self._expire()
        if self._standing is Standing.STALLED and steering.must_end(resource.body, time.time()):
            self._sweep.remove_jobs(self._preparation.spec)
        seconds_left = steering.seconds_to_deadline(resource.body, time.time())
        return min(wait_seconds, seconds_left) if seconds_left > 0 else wait_seconds

    def _steer(self) -> Standing:
        """Act on what the resource asks for, before its round."""
        resource = self._resource
        if not resource.is_deleted:
            resource.add_finalizer()
        try:
            status = resource.state()
        except ValueError as error:
            return self._stall("UnreadableState", error)
        if status and status.done and not resource.is_deleted and steering.wants_retry(resource.body):
            if not self._answer_retry(status):
                return Standing.PREPARING
            status = resource.state()
        if status is None:
            return self._begin()
        if status.done and (self._preparation.spec is None or steering.never_began(status)):
            self._stored.save(status)
            return Standing.ENDED
        try:
            return self._activate(status)
        except _REFUSALS as error:
            return self._stall("CannotResume", error)

    def _begin(self) -> Standing:
        """Save the task, the prefix and the upstream, and only then stage the items. A refusal is final."""
        resource = self._resource
        # A map that is only being staged gets its items before it ends, so that its record shows them.
        may_end_unstaged = resource.is_deleted or resource.status.get("waiting")
        if may_end_unstaged and steering.must_end(resource.body, time.time()):
            reason = steering.abort_reason(resource.body)
            phase = MapPhase.ABORTED if reason else MapPhase.FAILED
            return self._end_unbegun(phase, reason or _PAST_DEADLINE)
        try:
            if (name := resource.spec["items"].get("from")) and "upstream" not in resource.status:
                if (link := find_upstream(resource, name)) is None:
                    self._stored.save(None, f"upstream {name} does not exist, or has no items yet")
                    return Standing.AWAITING_UPSTREAM
                self._stored.save(None, upstream=to_json(link))
            elif "task" not in resource.status:
                self._stored.save(None)
            return self._activate(None)
        except _REFUSALS as error:
            return self._end_unbegun(MapPhase.FAILED, str(error))

    def _activate(self, status: Status | None) -> Standing:
        """Let the map have rounds once it has a spec. Past its deadline it is failed first."""
        body = self._resource.body
        if (spec := self._prepare(status, body)) is None:
            return Standing.PREPARING
        self._sweep.reset()
        if steering.must_end(body, time.time()) and not steering.abort_reason(body):
            self._stored.save(steering.failed(status or Status.initial(spec), _PAST_DEADLINE))
        return Standing.ACTIVE

    def _prepare(self, status: Status | None, body: Object) -> ArraySpec | None:
        """Return the spec for `body`, or None until it is ready. Raises one of `_REFUSALS`."""
        try:
            return self._preparation.advance(body, has_begun=status is not None)
        except _REFUSALS:
            raise
        except OSError as error:
            self._stored.save(status, wait_for(error, "records cannot be stored").reason)
            return None

    def _answer_retry(self, status: Status) -> bool:
        """Start the next generation or refuse to. Returns False if the answer has to wait for storage.

        One write saves the generation, its task and the counter, so a retry happens exactly once.
        """
        resource = self._resource
        fields = steering.generation_fields(resource.body)
        if steering.never_began(status):
            following, fields = None, steering.beginning(resource.body, self._preparer.default_prefix)
            self._preparation = Preparation(self._preparer, resource)
        else:
            try:
                following = retried(status, resource.spec)
                if status.phase is MapPhase.SUCCEEDED and not following.columns.due.count(1):
                    raise ValueError("every item has succeeded")
                if self._prepare(status, resource.body | {"status": resource.status | fields}) is None:
                    return False
            except _REFUSALS as error:
                refusal = storable(str(error))
                self._stored.save(status, observedRetry=fields["observedRetry"], retryRefusal=refusal)
                resource.post_event("Warning", "RetryRefused", refusal)
                return True
        self._stored.save(following, **fields)
        resource.post_event("Normal", "Retried", f"spec.retry is {fields['observedRetry']}")
        return True

    def _end_unbegun(self, phase: MapPhase, reason: str) -> Standing:
        empty = Status.initial(ArraySpec(name=self._resource.name, uid=self._resource.uid, size=0))
        self._stored.save(evolve(empty, phase=phase, reason=storable(reason), done=True))
        return Standing.ENDED

    def _stall(self, reason: str, error: Exception) -> Standing:
        must_end = steering.must_end(self._resource.body, time.time()) and not self._resource.is_deleted
        if self._stored.save_stall(reason, f"{_STOPPED_IN_STALL}: {error}" if must_end else str(error)):
            self._leave_pool()
            self._resource.post_event("Warning", reason, str(error))
        return Standing.STALLED

    def _wind_up(self, wait_seconds: float | None) -> float | None:
        """End the turn of a deleted resource. Its map is aborted first, unless that could take for ever."""
        if wait_seconds is not None and self._can_abort():
            return wait_seconds
        self._standing = Standing.SWEEPING
        if wait_seconds is not None:
            return 0  # The loop must let go of the map's node first, which takes another turn.
        if self._sweep.remove_jobs(self._preparation.spec):
            return BUSY_SECONDS
        self._leave_pool()
        self._resource.remove_finalizer()
        self._forget()
        return None

    def _can_abort(self) -> bool:
        """Return whether the map can be aborted before it is swept. An abort waits for storage to say how
        each pod ended, and a deletion must not wait for an outage.
        """
        if self._standing is Standing.STALLED:
            return False
        # Only an abort finds agents' jobs, which have no label to be swept up by. An abort also leaves the
        # final status, so it is tried even if an earlier leader's outage is still shown.
        if "agent" in self._resource.spec or self._preparation.is_under_way:
            return True
        return not is_outage(self._resource.status.get("waiting", ""))

    def _expire(self) -> float | None:
        """Delete a finished resource whose time has come, or return the seconds until then."""
        seconds = steering.seconds_to_expiry(self._resource.body, time.time())
        if seconds <= 0:
            self._resource.delete()
        self._forget()
        return None if seconds == math.inf else max(0, seconds)

    def _forget(self) -> None:
        """Drop all but the resource's name from memory, since a finished resource may stay for months."""
        self._preparation, self._stored.spec = Preparation(self._preparer, self._resource), None
        self._resource.forget()

    def _leave_pool(self) -> None:
        if self._resource.pool:
            self._pools.forget(self._resource.pool, self._resource.uid)
