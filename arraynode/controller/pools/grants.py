"""The leader's account of who holds what, and the grant for each round.

Nothing here is stored. A new leader makes a new `Pools`, which counts the saved statuses and the live pods
before it grants anything. The controller calls:

    pool_changed, map_changed   from its watches, for each resource that is listed or changes
    maps_listed                 once every ArrayNode of the first list has been through `map_changed`
    claim                       around each round of a map that names a pool, aborts included
    forget                      once a map is gone, and the executor will create no more pods for it

The pods of such a map must carry `pod_labels(pool)`. `status.PoolReconciler` serves `wake_pool`.
"""

import hashlib
import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from attrs import define

from arraynode.controller.pools.ledger import Census, Member, Pool
from arraynode.controller.pools.sharing import admissible
from arraynode.core.jobs import Observation, Stage
from arraynode.core.spec import ArraySpec
from arraynode.core.status import Status
from arraynode.executors.kubernetes.names import DOMAIN
from arraynode.kube.client import Object

Key = tuple[str, str]
"""A resource's namespace and name."""


def pod_labels(pool_name: str) -> dict[str, str]:
    """By this a pool finds its pods, even those whose map is gone. A name may be too long for a label."""
    return {f"{DOMAIN}/pool": hashlib.sha256(pool_name.encode()).hexdigest()[:20]}


@define
class Claim:
    slots: int
    """For `reconcile(status, slots=...)`."""
    waiting: str
    """Why the map gets no slot, if a person would want to know."""
    proposed: Status | None = None
    """Set this to the round's status before saving it. Else the whole grant stays reserved."""


class Pools:
    """Safe to share between threads. It holds no lock while it wakes a map or a pool."""

    def __init__(self, *, wake_map: Callable[[Key], None], wake_pool: Callable[[Key], None]) -> None:
        self._wake_map, self._wake_pool = wake_map, wake_pool
        self._lock = threading.Lock()
        self._pools: dict[Key, Pool] = {}
        self._resources: dict[Key, Object] = {}
        self._pool_of: dict[Key, Key] = {}
        self._turns = itertools.count()
        self._has_all_maps = False

    def pool_changed(self, resource: Object, deleted: bool = False) -> None:
        key = _key_of(resource)
        with self._changing(key) as pool:
            was_missing = pool.capacity is None
            if deleted:
                self._resources.pop(key, None)
                pool.capacity = None
            else:
                self._resources[key] = resource
                pool.capacity = resource["spec"]["capacity"]
            to_tell = list(pool.members) if was_missing != deleted else []
        for name in to_tell:
            self._wake_map((key[0], name))

    def map_changed(self, resource: Object) -> None:
        """Count a map by its saved status, so that a pool waits for no map's round."""
        key, pool_name = _key_of(resource), resource.get("spec", {}).get("pool")
        if not pool_name:
            return
        status = None
        # The pods of a map with a damaged status are still counted, by the census.
        with suppress(KeyError, ValueError):
            status = Status.from_dict(resource["status"]["state"])
        with self._membership(key, pool_name, resource["metadata"]["uid"]) as (_, member):
            if status:
                member.see(status)
            if "deletionTimestamp" in resource["metadata"]:
                member.wants = 0

    def maps_listed(self) -> None:
        with self._lock:
            self._has_all_maps = True
            keys = list(self._resources)
        for key in keys:
            self._wake_pool(key)

    @contextmanager
    def claim(
        self,
        map_key: Key,
        pool_name: str,
        spec: ArraySpec,
        status: Status,
        seen: Observation,
        *,
        aborting: bool = False,
    ) -> Iterator[Claim]:
        """Reserve slots for one round on the saved `status`. `seen` is `executor.observe(spec)`.

        The save must be a compare-and-swap. Nobody has to say how it went: the next status tells.
        If the block raises, the map wants nothing more until its next claim.
        """
        more = admissible(spec, status) if seen.ready and not seen.blocked and not aborting else 0
        with self._membership(map_key, pool_name, spec.uid) as (pool, member):
            member.see(status)
            if seen.ready and not status.done:
                member.alive = frozenset(
                    key for key, job in seen.jobs.items() if job.stage is not Stage.ENDED
                )
                member.observed = True
            earlier, slots = member.reserved, 0
            if status.revision == member.revision:
                member.wants = status.live + more
                slots = self._reserve(pool, member)
            claim = Claim(slots, _why_waiting(pool_name, pool, member) if more else "")
        try:
            yield claim
        except BaseException:
            with self._lock:
                member.wants = 0
            raise
        finally:
            with self._changing((map_key[0], pool_name)):
                if claim.proposed and member.revision == status.revision:
                    member.reserved = max(earlier, claim.proposed.live)

    def forget(self, map_key: Key) -> None:
        with self._lock:
            key = self._pool_of.pop(map_key, None)
        if key:
            with self._changing(key) as pool:
                pool.remove(map_key[1])

    def count(self, key: Key, take_census: Callable[[], Census]) -> None:
        """Check a pool's account against its live pods."""
        with self._lock:
            if not self._has_all_maps or key not in self._pools:
                return
            departures = self._pools[key].departures
        census = take_census()
        with self._changing(key) as pool:
            # A map that left meanwhile may have pods that are newer than the census.
            if pool.departures == departures:
                pool.take(census)

    @contextmanager
    def reading(self, key: Key) -> Iterator[tuple[Object | None, Pool]]:
        """A pool's resource, if it exists, and its account, which stands still during the block."""
        with self._lock:
            yield self._resources.get(key), self._pools.get(key) or Pool()

    def _reserve(self, pool: Pool, member: Member) -> int:
        live = len(member.admitted)
        if granted := pool.grants().get(member, 0):
            member.turn = member.next_turn if member.offered else next(self._turns)
        member.reserved, member.offered = max(live, member.reserved) + granted, 0
        return member.reserved - live

    @contextmanager
    def _membership(self, map_key: Key, pool_name: str, uid: str) -> Iterator[tuple[Pool, Member]]:
        namespace, name = map_key
        key = namespace, pool_name
        if self._pool_of.get(map_key, key) != key:
            self.forget(map_key)
        with self._changing(key) as pool:
            if name in pool.members and pool.members[name].uid != uid:
                pool.remove(name)
            if name not in pool.members:
                pool.members[name] = Member(uid, next(self._turns))
            self._pool_of[map_key] = key
            yield pool, pool.members[name]

    @contextmanager
    def _changing(self, key: Key) -> Iterator[Pool]:
        """Hold the lock. Then wake the pool, and each map that can have more than it was last offered."""
        with self._lock:
            pool = self._pools.setdefault(key, Pool())
            yield pool
            grants, to_wake = pool.grants(), []
            for name, member in sorted(pool.members.items(), key=lambda item: item[1].turn):
                before, member.offered = member.offered, grants.get(member, 0)
                if member.offered > before:
                    member.next_turn = next(self._turns)
                    to_wake.append(name)
            exists = pool.capacity is not None
            if not exists and not pool.members:
                del self._pools[key]
        for name in to_wake:
            self._wake_map((key[0], name))
        if exists:
            self._wake_pool(key)


def _key_of(resource: Object) -> Key:
    return resource["metadata"]["namespace"], resource["metadata"]["name"]


def _why_waiting(name: str, pool: Pool, member: Member) -> str:
    if pool.capacity is None:
        return f"there is no SlotPool named {name} in this namespace"
    return f"the SlotPool {name} has no free slot" if pool.counted and not member.held else ""
