"""All that a replica does while it leads: the one loop, with resources as its store, woken by watches."""

import logging
from collections.abc import Callable

from arraynode.controller.allowlist import Allowlist
from arraynode.controller.changes import ChangeListener
from arraynode.controller.lifecycle import Lifecycle
from arraynode.controller.monitoring import Metrics
from arraynode.controller.options import Options
from arraynode.controller.pools.grants import Pools, is_pool_key
from arraynode.controller.pools.status import PoolReconciler
from arraynode.controller.preparation import Preparer
from arraynode.controller.resource import Resource
from arraynode.controller.store import ResourceStore, StoredMap
from arraynode.core.spec import ArraySpec
from arraynode.document.fields import API_VERSION
from arraynode.executors import BackendExecutor, Executor
from arraynode.executors.agents.executor import AgentExecutor
from arraynode.executors.agents.registry import AgentRegistry
from arraynode.executors.kubernetes import KubernetesExecutor
from arraynode.hosting.loop.hooks import Hooks
from arraynode.hosting.loop.loop import Loop
from arraynode.hosting.stores.store import Conflict, NotYet, SavedMap
from arraynode.kube.client import ApiError, Client, Object, Unreachable, api_path
from arraynode.kube.watch import Watch
from arraynode.node import Round

log = logging.getLogger(__name__)


class Leader(Hooks):
    """One term of leadership. It keeps nothing for the next term, which reads everything afresh."""

    gather_seconds = 0.2
    first_backoff_seconds = 1.0
    serves_requests = False

    def __init__(
        self,
        options: Options,
        client: Client,
        metrics: Metrics,
        may_act: Callable[[], bool],
        registry: AgentRegistry | None,
    ) -> None:
        self._client, self._metrics, self._may_act = client, metrics, may_act
        self._store = ResourceStore()
        self._lives: dict[str, Lifecycle] = {}
        self._pods = KubernetesExecutor(
            client=client,
            namespace=options.namespace,
            all_namespaces=options.namespace is None,
            copilot_image=options.copilot_image,
            storage_secret=options.storage_secret,
            spot_tolerations=options.spot_tolerations,
            spot_node_selector=options.spot_node_selector,
        )
        self._loop = Loop(self._pods, self._store, workers=options.workers, hooks=self)
        wake = self._loop.wake_soon
        self._agents = AgentExecutor(registry, on_change=wake) if registry else None
        self._pools = Pools(wake)
        self._pool_reconciler = PoolReconciler(client, self._pools)
        self._preparer = Preparer(
            Allowlist(options.allow_prefixes), options.default_prefix, self.executor_for, may_act, wake
        )
        self._listeners = [
            ChangeListener("arraynodes", self._map_changed, self._pools.maps_listed),
            ChangeListener("slotpools", self._pools.pool_changed),
        ]
        self._watches = [
            Watch(client, api_path(API_VERSION, each.plural, options.namespace), each)
            for each in self._listeners
        ]
        metrics.pod_watches.set_function(lambda: self._pods.is_watching)
        metrics.maps.set_function(lambda: len(self._store.maps))
        self._loop.start()

    @property
    def is_watching(self) -> bool:
        return all(each.is_open for each in self._listeners)

    def close(self) -> None:
        """Stop the loop first, and then all else. Pods run on, for the next leader to adopt."""
        # A worker that outlasts this wait has one request out, which its resourceVersion makes harmless.
        self._loop.close(timeout_seconds=1)
        for each in filter(None, (self._pods, self._agents, *self._watches)):
            each.close()
        for gauge in (self._metrics.pod_watches, self._metrics.maps):
            gauge.set_function(lambda: 0)
        self._metrics.of_maps.forget(list(self._store.maps))

    def executor_for(self, spec: ArraySpec, default: Executor | None = None) -> BackendExecutor:
        if spec.agent is None:
            return self._pods
        if self._agents is None:
            raise ValueError("the map has spec.agent, and this controller was started without --agents")
        return self._agents

    def around_turn(self, uid: str, turn: Callable[[], float | None]) -> float | None:
        """Take the turn of a map, or of a pool, whose key then stands in place of the uid."""
        if not self._may_act():
            return self.gather_seconds
        with self._metrics.seconds.time(), self._metrics.conflicts.count_exceptions(Conflict):
            if is_pool_key(uid):
                return self._pool_reconciler.reconcile(uid)
            if uid not in self._lives:
                return None
            was_gone = self._store.maps[uid].resource.is_gone
            wait_seconds = self._lives[uid].take_turn(turn)
            if was_gone and wait_seconds is None:
                del self._lives[uid], self._store.maps[uid]
            return wait_seconds

    def around_round(self, saved: SavedMap, make_round: Callable[[int | None], Round]) -> Round:
        if not self._may_act():
            raise NotYet(self.gather_seconds)
        self._metrics.rounds.inc()
        stored = self._store.maps[saved.spec.uid]
        if (pool := stored.resource.pool) is None:
            result = make_round(None)
        else:
            seen = self.executor_for(saved.spec).observe(saved.spec)
            with self._pools.grant(pool, saved, seen) as grant:
                stored.pool_waiting = grant.waiting
                result = make_round(grant.slots)
                grant.proposed = result.status
        if result.status.revision == saved.status.revision:
            # The loop had nothing to save, but the resource also shows its pool, its edits and a stall's end.
            self._store.write(saved, replacing=saved)
        return result

    def log_failure(self, uid: str, error: Exception, seconds: float) -> None:
        self._metrics.errors.inc()
        name = stored.resource if (stored := self._store.maps.get(uid)) else uid
        is_expected = isinstance(error, ApiError | Unreachable | OSError)
        log.warning("%s is tried again in %g s: %s", name, seconds, error, exc_info=not is_expected)

    def _map_changed(self, changed: Object, deleted: bool) -> None:
        uid, maps = changed["metadata"]["uid"], self._store.maps
        if not deleted:
            if uid not in maps:
                resource = Resource(self._client, changed)
                maps[uid] = StoredMap(resource, self._preparer.default_prefix, self._metrics)
                self._lives[uid] = Lifecycle(maps[uid], self._preparer, self._pools)
            self._pools.map_changed(changed)
            self._metrics.of_maps.note(changed)
        else:
            self._metrics.of_maps.forget([uid])
        if stored := maps.get(uid):
            if deleted:
                stored.resource.is_gone = True
            if deleted or stored.resource.note_version(changed["metadata"]["resourceVersion"]):
                self._loop.wake(uid)
