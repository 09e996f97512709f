"""A SlotPool's own reconcile: check its account against the pods, and show who holds what."""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial

from attrs import define

from arraynode.controller.pools.grants import Key, Pools, pod_labels
from arraynode.controller.pools.ledger import Census, Pool
from arraynode.controller.resource import FIELD_MANAGER
from arraynode.core.jobs import Attempt
from arraynode.document.fields import API_VERSION, Holder, PoolStatus, to_json
from arraynode.executors.kubernetes import live_job
from arraynode.kube.client import ApiError, Client, Object, list_pages, pods_path

MAX_HOLDERS = 100
GONE = "(deleted maps)"
PACE_SECONDS = 1.0
"""The least time between two writes of a pool's status, or between two censuses."""
CENSUS_SECONDS = 60.0
"""The time between censuses of a settled pool, which find a pod that a dead leader's create brought late."""


@define
class _Times:
    counted: float = -math.inf
    written: float = -math.inf


class PoolReconciler:
    """Threads may share it, if no two work on one pool at once."""

    def __init__(self, client: Client, pools: Pools, clock: Callable[[], float] = time.monotonic) -> None:
        self._client, self._pools, self._clock = client, pools, clock
        self._times: dict[Key, _Times] = {}

    def reconcile(self, key: Key) -> float | None:
        """Returns the seconds until the next call, if nothing wakes it. Raises ApiError or Unreachable."""
        times = self._times.setdefault(key, _Times())
        with self._pools.reading(key) as (resource, pool):
            is_due = resource is not None and self._clock() >= _next_census(pool, times)
        if is_due:
            self._pools.count(key, partial(self._census, key))
            times.counted = self._clock()
        with self._pools.reading(key) as (resource, pool):
            if resource is None:
                del self._times[key]
                return None
            status = to_json(describe(pool, resource["metadata"]["generation"])) if pool.counted else None
            next_call = _next_census(pool, times)
        if status is not None and status != resource.get("status"):
            if self._clock() >= times.written + PACE_SECONDS:
                self._write(key, resource, status)
                times.written = self._clock()
            next_call = min(next_call, times.written + PACE_SECONDS)
        return max(0, next_call - self._clock())

    def _census(self, key: Key) -> Census:
        namespace, name = key
        selector = ",".join(f"{label}={value}" for label, value in pod_labels(name).items())
        alive: defaultdict[str, set[Attempt]] = defaultdict(set)
        for page in list_pages(self._client, pods_path(namespace), {"labelSelector": selector}):
            for pod in page["items"] or ():
                if identity := live_job(pod):
                    alive[identity[0]].add(identity[1])
        return {owner: frozenset(keys) for owner, keys in alive.items()}

    def _write(self, key: Key, resource: Object, status: Object) -> None:
        namespace, name = key
        metadata = {"name": name, "resourceVersion": resource["metadata"]["resourceVersion"]}
        try:
            self._client.request(
                "PATCH",
                f"/apis/{API_VERSION}/namespaces/{namespace}/slotpools/{name}/status",
                {"apiVersion": API_VERSION, "kind": "SlotPool", "metadata": metadata, "status": status},
                query={"fieldManager": FIELD_MANAGER, "force": "true"},
                content_type="application/apply-patch+yaml",
            )
        except ApiError as error:
            # The pool was edited or deleted, which the watch is about to tell.
            if error.code not in (404, 409):
                raise


def describe(pool: Pool, generation: int) -> PoolStatus:
    """The largest holders come first, so that a long list loses only maps that hold little."""
    holders = [
        Holder(name=name, slots=member.held, wants=member.wants)
        for name, member in pool.members.items()
        if member.held or member.wants
    ]
    if pool.strays:
        holders.append(Holder(name=GONE, slots=sum(pool.strays.values())))
    holders.sort(key=lambda holder: (-holder.slots, holder.name))
    return PoolStatus(used=pool.used, holders=tuple(holders[:MAX_HOLDERS]), observed_generation=generation)


def _next_census(pool: Pool, times: _Times) -> float:
    return times.counted + (CENSUS_SECONDS if pool.is_settled else PACE_SECONDS)
