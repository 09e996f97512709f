"""All that a replica does while it leads: watches wake a queue, and workers reconcile what is in it."""

import logging
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from arraynode.controller.allowlist import Allowlist
from arraynode.controller.collection import Collection
from arraynode.controller.monitoring import Metrics
from arraynode.controller.options import Options
from arraynode.controller.pools.grants import Key, Pools
from arraynode.controller.pools.status import PoolReconciler
from arraynode.controller.preparation import Preparer
from arraynode.controller.reconciler import MapReconciler, Services
from arraynode.controller.resource import Resource
from arraynode.core.spec import ArraySpec
from arraynode.document.fields import API_VERSION
from arraynode.executors.agents.registry import AgentRegistry
from arraynode.executors.kubernetes import KubernetesExecutor
from arraynode.hosting.workqueue import WorkQueue
from arraynode.kube.client import ApiError, Client, Object, Unreachable
from arraynode.kube.watch import Watch

if TYPE_CHECKING:
    from arraynode.executors.agents.executor import AgentExecutor

log = logging.getLogger(__name__)

COALESCE_SECONDS = 0.2
"""How long wake-ups pile up before a round, so that pods that end together share a write."""


class Leader:
    """One term of leadership. It keeps nothing for the next, which reads everything afresh."""

    def __init__(
        self,
        options: Options,
        client: Client,
        metrics: Metrics,
        may_act: Callable[[], bool],
        registry: AgentRegistry | None,
    ) -> None:
        self._client, self._metrics, self._may_act = client, metrics, may_act
        self._queue: WorkQueue[str | Key] = WorkQueue()
        """A map's uid, or a pool's namespace and name."""
        self._lock = threading.Lock()
        self._maps: dict[str, MapReconciler] = {}
        self._uids: dict[Key, str] = {}
        self._pools = Pools(wake_map=self._wake_named, wake_pool=self._wake)
        self._pool_reconciler = PoolReconciler(client, self._pools)
        self._executor = self._open_executor(options)
        self._agents = self._open_agents(registry) if registry else None
        self._services = Services(
            executor_for=self._executor_for,
            preparer=Preparer(Allowlist(options.allow_prefixes), self._check, may_act),
            pools=self._pools,
            metrics=metrics,
            wake=self._wake,
            leave_pool=self._leave_pool,
        )
        self._collections = [
            Collection("arraynodes", self._map_changed, self._pools.maps_listed),
            Collection("slotpools", self._pools.pool_changed),
        ]
        scope = f"/apis/{API_VERSION}" + (f"/namespaces/{options.namespace}" if options.namespace else "")
        self._watches = [Watch(client, f"{scope}/{each.plural}", each) for each in self._collections]
        metrics.pod_watches.set_function(self._has_pod_watch)
        self._workers = [
            threading.Thread(target=self._work, name="arraynode-worker", daemon=True)
            for _ in range(options.workers)
        ]
        for worker in self._workers:
            worker.start()

    @property
    def is_watching(self) -> bool:
        return all(each.is_open for each in self._collections)

    def close(self) -> None:
        """What acts stops first. Pods run on, for the next leader to adopt."""
        self._queue.close()
        self._executor.close()
        if self._agents:
            self._agents.close()
        for watch in self._watches:
            watch.close()
        # A worker that outlasts this has one request out, which its resourceVersion makes harmless.
        for worker in self._workers:
            worker.join(1 / len(self._workers))
        self._metrics.pod_watches.set_function(lambda: 0)
        self._metrics.maps.set(0)

    def _open_executor(self, options: Options) -> KubernetesExecutor:
        return KubernetesExecutor(
            namespace=options.namespace,
            all_namespaces=options.namespace is None,
            kubeconfig=options.kubeconfig,
            context=options.context,
            copilot_image=options.copilot_image,
            storage_secret=options.storage_secret,
            spot_tolerations=options.spot_tolerations,
            spot_node_selector=options.spot_node_selector,
            on_change=self._wake,
        )

    def _open_agents(self, registry: AgentRegistry) -> "AgentExecutor":
        from arraynode.executors.agents.executor import AgentExecutor

        return AgentExecutor(registry, on_change=self._wake)

    def _executor_for(self, spec: ArraySpec) -> "KubernetesExecutor | AgentExecutor":
        if spec.agent is None:
            return self._executor
        if self._agents is None:
            raise ValueError("the map has spec.agent, and this controller was started without --agents")
        return self._agents

    def _check(self, spec: ArraySpec) -> None:
        self._executor_for(spec).check(spec)

    def _has_pod_watch(self) -> bool:
        """A map with no pods is blocked by nothing but the watch."""
        seen = self._executor.observe(ArraySpec(name="probe", size=0))
        return seen.ready and not seen.blocked

    def _wake(self, key: str | Key) -> None:
        self._queue.add(key, COALESCE_SECONDS)

    def _wake_named(self, key: Key) -> None:
        if uid := self._uids.get(key):
            self._wake(uid)

    def _map_changed(self, changed: Object, deleted: bool) -> None:
        metadata = changed["metadata"]
        uid = metadata["uid"]
        with self._lock:
            if not deleted:
                if uid not in self._maps:
                    self._maps[uid] = MapReconciler(Resource(self._client, metadata), self._services)
                self._uids[metadata["namespace"], metadata["name"]] = uid
                self._pools.map_changed(changed)
            if (reconciler := self._maps.get(uid)) is None:
                return
            self._metrics.maps.set(len(self._maps))
        if deleted:
            reconciler.resource.is_gone = True
        if deleted or reconciler.resource.hear(metadata["resourceVersion"]):
            self._queue.add(uid, urgent=True)

    def _leave_pool(self, resource: Resource) -> None:
        key = resource.namespace, resource.name
        with self._lock:
            # A new resource may have the name by now.
            if self._uids.get(key) == resource.uid:
                self._pools.forget(key)

    def _work(self) -> None:
        while (key := self._queue.take()) is not None:
            try:
                wait = self._reconcile(key)
            except Exception as error:
                self._retry(key, error)
            else:
                self._queue.done(key, None if wait is None else max(wait, COALESCE_SECONDS))

    def _reconcile(self, key: str | Key) -> float | None:
        if not self._may_act():
            return COALESCE_SECONDS
        with self._metrics.seconds.time():
            return self._reconcile_map(key) if isinstance(key, str) else self._pool_reconciler.reconcile(key)

    def _reconcile_map(self, uid: str) -> float | None:
        if (reconciler := self._maps.get(uid)) is None:
            return None
        resource = reconciler.resource
        was_gone = resource.is_gone
        wait = reconciler.reconcile()
        if was_gone and wait is None:
            with self._lock:
                del self._maps[uid]
                if self._uids.get((resource.namespace, resource.name)) == uid:
                    del self._uids[resource.namespace, resource.name]
                self._metrics.maps.set(len(self._maps))
        return wait

    def _retry(self, key: str | Key, error: Exception) -> None:
        if isinstance(error, ApiError) and error.code == 409:
            # Someone else wrote first. The next round reads what they wrote.
            self._metrics.conflicts.inc()
            self._queue.done(key, COALESCE_SECONDS)
            return
        self._metrics.errors.inc()
        reconciler = self._maps.get(key) if isinstance(key, str) else None
        log.warning(
            "%s is tried again in %g s: %s",
            reconciler.resource if reconciler else key,
            self._queue.failed(key, 1),
            error,
            exc_info=not isinstance(error, ApiError | Unreachable | OSError),
        )
