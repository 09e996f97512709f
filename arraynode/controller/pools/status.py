"""Checks a SlotPool's account against its pods, and writes who holds what to the pool's status."""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial

from attrs import define

from arraynode.controller.pools.account import LivePods, SlotPool
from arraynode.controller.pools.grants import Pools, pod_labels
from arraynode.controller.resource import FIELD_MANAGER
from arraynode.core.jobs import Attempt
from arraynode.core.spec import SYSTEM_TIMEOUT_SECONDS
from arraynode.document.fields import API_VERSION, Holder, PoolStatus, to_json
from arraynode.executors.kubernetes import is_abandoned, live_job
from arraynode.kube.client import ApiError, Client, Object, api_path, items_of, list_pages, pods_path

MAX_HOLDERS = 100
GONE = "(deleted maps)"
PACE_SECONDS = 1.0
"""The least time between two writes of a pool's status, or between two lists of its pods."""
RECOUNT_SECONDS = 60.0
"""How often a settled pool lists its pods, to find any pod that a dead leader created late."""


@define
class _Times:
    counted: float = -math.inf
    written: float = -math.inf


class PoolReconciler:
    """Reconciles pools. Threads may share a reconciler, if no two work on the same pool at once."""

    def __init__(self, client: Client, pools: Pools, clock: Callable[[], float] = time.monotonic) -> None:
        self._client, self._pools, self._clock = client, pools, clock
        self._times: dict[str, _Times] = {}

    def reconcile(self, key: str) -> float | None:
        """Recount the pool and write its status, if either is due. Raises ApiError or Unreachable.

        Returns the seconds until the next call is due, or None if the pool does not exist.
        """
        times = self._times.setdefault(key, _Times())
        with self._pools.reading(key) as pool:
            is_due = pool.resource is not None and self._clock() >= _next_recount(pool, times)
        if is_due:
            self._pools.recount(key, partial(self._list_pods, *key.split("/")))
            times.counted = self._clock()
        with self._pools.reading(key) as pool:
            if (resource := pool.resource) is None:
                del self._times[key]
                return None
            status = to_json(describe(pool, resource["metadata"]["generation"])) if pool.is_counted else None
            next_call = _next_recount(pool, times)
        if status is not None and status != resource.get("status"):
            if self._clock() >= times.written + PACE_SECONDS:
                self._write(resource["metadata"], status)
                times.written = self._clock()
            next_call = min(next_call, times.written + PACE_SECONDS)
        return max(0, next_call - self._clock())

    def _list_pods(self, namespace: str, name: str) -> LivePods:
        selector = ",".join(f"{label}={value}" for label, value in pod_labels(name).items())
        alive: defaultdict[str, set[Attempt]] = defaultdict(set)
        for page in list_pages(self._client, pods_path(namespace), {"labelSelector": selector}):
            now = time.time()
            pods = (pod for pod in items_of(page) if not is_abandoned(pod, now, SYSTEM_TIMEOUT_SECONDS))
            for owner, job in filter(None, map(live_job, pods)):
                alive[owner].add(job)
        return {owner: frozenset(jobs) for owner, jobs in alive.items()}

    def _write(self, metadata: Object, status: Object) -> None:
        path = api_path(API_VERSION, "slotpools", metadata["namespace"], metadata["name"])
        guard = {key: metadata[key] for key in ("name", "resourceVersion")}
        body = {"apiVersion": API_VERSION, "kind": "SlotPool", "metadata": guard, "status": status}
        try:
            self._client.apply(f"{path}/status", body, FIELD_MANAGER)
        except ApiError as error:
            # The pool was edited or deleted, and the watch is about to report that.
            if not (error.is_not_found or error.code == 409):
                raise


def describe(pool: SlotPool, generation: int) -> PoolStatus:
    """Return the pool's status. The largest holders come first, so a long list loses only small ones."""
    holders = [
        Holder(name=member.name, slots=member.held, wants=member.wants)
        for member in pool.members.values()
        if member.held or member.wants
    ]
    if pool.left_behind:
        holders.append(Holder(name=GONE, slots=pool.left_behind))
    holders.sort(key=lambda holder: (-holder.slots, holder.name))
    return PoolStatus(used=pool.used, holders=tuple(holders[:MAX_HOLDERS]), observed_generation=generation)


def _next_recount(pool: SlotPool, times: _Times) -> float:
    return times.counted + (RECOUNT_SECONDS if pool.is_settled else PACE_SECONDS)
