"""The host of one map: read its resource, run a round of its node, save the status."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial

from attrs import evolve, frozen

from arraynode.controller import reporting
from arraynode.controller.monitoring import Metrics
from arraynode.controller.pools.grants import Claim, Pools
from arraynode.controller.preparation import Preparer, Staged
from arraynode.controller.resource import Resource, timestamp
from arraynode.core.errors import storable
from arraynode.core.phases import MapPhase
from arraynode.core.spec import ArraySpec
from arraynode.core.status import Status
from arraynode.document.fields import MapDocumentSpec, parse_spec
from arraynode.executors import Executor
from arraynode.executors.actions import wait_for
from arraynode.kube.client import Object
from arraynode.node import BUSY_SECONDS, ArrayNode
from arraynode.storage.overlap import in_background

DELETED = "the resource was deleted"
RETRY_SECONDS = 5.0
"""The wait before a map that is stalled, or could not reach storage, is tried again."""


@frozen(kw_only=True)
class Services:
    """What all the maps of a leader share."""

    executor_for: Callable[[ArraySpec], Executor]
    preparer: Preparer
    pools: Pools
    metrics: Metrics
    wake: Callable[[str], None]
    """Asks for a reconcile of the map with this uid."""
    leave_pool: Callable[[Resource], None]


class MapReconciler:
    """Lives as long as the resource and the lease do. One worker at a time calls `reconcile`."""

    def __init__(self, resource: Resource, services: Services) -> None:
        self.resource = resource
        self._services = services
        self._preparing: Future[Staged] | None = None
        self._node: ArrayNode | None = None
        self._pool: str | None = None
        self._generation = 0
        """Of the resource, when the node's spec was made."""
        self._is_sweeping = self._is_stalled = False

    def reconcile(self) -> float | None:
        """Returns the seconds until the next call, if nothing wakes it first. None: nothing is left to do."""
        resource = self.resource
        resource.refresh()
        if not resource.is_deleted:
            resource.add_finalizer()
            return self._advance()
        if not (self._is_sweeping or resource.is_gone):
            wait = self._advance()
            if wait is not None and not self._may_sweep_early():
                return wait
        return self._sweep()

    def _may_sweep_early(self) -> bool:
        """An abort waits for storage to say how each pod ended. A deletion does not.

        Agents' jobs have no label to be swept up by, so only a map that is stalled leaves them.
        """
        if "agent" in self.resource.body.get("spec", {}):
            return self._is_stalled
        return bool(self.resource.status.get("waiting"))

    def _advance(self) -> float | None:
        self._is_stalled = False
        try:
            status = self._saved_status()
        except ValueError as error:
            return self._stall("UnreadableState", error)
        if status is None and self.resource.is_deleted:
            return self._end_unbegun(MapPhase.ABORTED, DELETED)
        if status and status.done and self._node is None:
            self._save(status)
            return None
        try:
            node = self._prepared_node(has_begun=status is not None)
        except (ValueError, FileNotFoundError, PermissionError, IsADirectoryError) as error:
            if status is None:
                return self._end_unbegun(MapPhase.FAILED, str(error))
            return self._stall("CannotResume", error)
        except OSError as error:
            self._save(status, wait_for(error, "records cannot be stored").reason)
            return RETRY_SECONDS
        if node is None:
            if not self.resource.status:
                self._save(None)
            return RETRY_SECONDS
        return self._round(node, status or Status.initial(node.spec))

    def _saved_status(self) -> Status | None:
        status = reporting.read_state(self.resource.status)
        if status and status.uid != self.resource.uid:
            raise ValueError("the state is of another resource: it was copied, or restored from a backup")
        return status

    def _prepared_node(self, *, has_begun: bool) -> ArrayNode | None:
        """None while the items are being staged or found. The end of that wakes the map."""
        resource, services = self.resource, self._services
        if self._node and self._generation == resource.generation:
            return self._node
        if self._preparing is None:
            prepare = services.preparer.adopt if has_begun else services.preparer.stage
            self._preparing = in_background(partial(prepare, resource, self._document()))
            self._preparing.add_done_callback(lambda _: services.wake(resource.uid))
        if not self._preparing.done():
            return None
        if error := self._preparing.exception():
            self._preparing = None
            raise error
        document = self._document()
        spec = services.preparer.spec(resource, document, self._preparing.result())
        self._node = self._node or ArrayNode(
            spec, executor=services.executor_for(spec), on_change=services.wake
        )
        self._node.spec, self._pool, self._generation = spec, document.pool, resource.generation
        return self._node

    def _document(self) -> MapDocumentSpec:
        return parse_spec(self.resource.body.get("spec", {}))

    def _round(self, node: ArrayNode, status: Status) -> float | None:
        aborting = self.resource.is_deleted
        with self._claim(node.spec, status, aborting=aborting) as claim:
            result = node.abort(status, DELETED) if aborting else node.reconcile(status, claim.slots)
            self._services.metrics.rounds.inc()
            claim.proposed = result.status
            self._save(result.status, claim.waiting)
        return result.requeue_after

    @contextmanager
    def _claim(self, spec: ArraySpec, status: Status, *, aborting: bool) -> Iterator[Claim]:
        if self._pool is None:
            yield Claim(slots=spec.parallelism, waiting="")
            return
        key, seen = (
            (self.resource.namespace, self.resource.name),
            self._services.executor_for(spec).observe(spec),
        )
        with self._services.pools.claim(key, self._pool, spec, status, seen, aborting=aborting) as claim:
            yield claim

    def _end_unbegun(self, phase: MapPhase, reason: str) -> float | None:
        empty = Status.initial(ArraySpec(name=self.resource.name, uid=self.resource.uid, size=0))
        self._save(evolve(empty, phase=phase, reason=storable(reason), done=True))
        return None

    def _stall(self, reason: str, error: Exception) -> float:
        """The map has begun and cannot go on. Its pods and its state are left for whoever mends it."""
        resource, self._is_stalled = self.resource, True
        shown = reporting.report_stall(reason, str(error), resource.status, resource.generation, timestamp())
        if self._write(shown):
            self._services.leave_pool(resource)
            resource.announce("Warning", reason, str(error))
        return RETRY_SECONDS

    def _save(self, status: Status | None, waiting: str = "") -> None:
        resource, before = self.resource, self.resource.status
        shown = reporting.report(status, waiting, before, resource.generation, timestamp())
        if not self._write(shown) or status is None or shown["phase"] == before.get("phase"):
            return
        if status.phase is MapPhase.RUNNING:
            resource.announce("Normal", "Started", f"items: {status.size:,}")
        elif status.phase is MapPhase.SUCCEEDED:
            resource.announce("Normal", "Succeeded", f"{shown['succeeded']:,} of {status.size:,} succeeded")
        elif status.phase.final:
            resource.announce("Warning", shown["phase"], status.reason)

    def _write(self, shown: Object) -> bool:
        if shown == reporting.ours(self.resource.status):
            return False
        self.resource.save_status(shown)
        self._services.metrics.status_writes.inc()
        return True

    def _sweep(self) -> float | None:
        """Remove every pod, then the finalizer. This needs no state, no valid spec and no storage."""
        self._is_sweeping = True
        if self._node:
            spec = self._node.spec
            executor = self._services.executor_for(spec)
            for key in executor.observe(spec).jobs:
                executor.release(spec, key)
            if executor.observe(spec).jobs:
                return BUSY_SECONDS
        if self.resource.delete_pods():
            return BUSY_SECONDS
        self._services.leave_pool(self.resource)
        self.resource.remove_finalizer()
        return None
