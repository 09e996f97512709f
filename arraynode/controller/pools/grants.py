"""Keeps the leader's accounts of all pools, and grants slots to each round of a map.

Nothing here is stored. A new leader makes a new `Pools`, which counts the saved statuses and the live pods
before it grants anything. A pool's key is `NAMESPACE/NAME`, and a map never changes its pool.
"""

import hashlib
import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from attrs import define

from arraynode.controller.pools.account import LivePods, Member, SlotPool
from arraynode.controller.pools.sharing import admissible
from arraynode.controller.resource import pool_of
from arraynode.core.jobs import Observation, Stage
from arraynode.core.status import Status
from arraynode.document.fields import GROUP, read_state
from arraynode.hosting.stores.store import SavedMap
from arraynode.kube.client import Object


def is_pool_key(key: str) -> bool:
    return "/" in key


def pod_labels(pool_name: str) -> dict[str, str]:
    """Return the label by which a pool finds its pods, even those whose map is gone.

    The value is a hash, because a pool's name may be too long for a label.
    """
    return {f"{GROUP}/pool": hashlib.sha256(pool_name.encode()).hexdigest()[:20]}


@define
class Grant:
    slots: int
    waiting: str
    """Why the map gets no slot, if a person would want to know."""
    proposed: Status | None = None
    """Set this to the round's status, to hand back the slots that the round did not use."""


class Pools:
    """The accounts of all pools, which threads may share.

    `wake` is called with a map's uid or a pool's key, and with no lock held.
    """

    def __init__(self, wake: Callable[[str], None]) -> None:
        self._wake = wake
        self._lock = threading.Lock()
        self._pools: dict[str, SlotPool] = {}
        self._places = itertools.count()
        self._has_all_maps = False

    def pool_changed(self, resource: Object, deleted: bool = False) -> None:
        with self._changing("{namespace}/{name}".format_map(resource["metadata"])) as pool:
            came_or_went = (pool.resource is None) != deleted
            pool.resource = None if deleted else resource
            to_tell = list(pool.members) if came_or_went else []
        for uid in to_tell:
            self._wake(uid)

    def map_changed(self, resource: Object) -> None:
        """Count a map by its saved status, so that a pool waits for no map's round."""
        if (key := pool_of(resource)) is None:
            return
        metadata, status = resource["metadata"], None
        # The pods of a map with a damaged status are still counted, when the pool's pods are listed.
        with suppress(ValueError):
            status = read_state(resource)
        with self._changing(key) as pool:
            member = self._member(pool, metadata["uid"], metadata["name"])
            if status:
                member.note_saved(status)
            if "deletionTimestamp" in metadata:
                member.wants = 0

    def maps_listed(self) -> None:
        """Note that every ArrayNode of the first list has been through `map_changed`."""
        with self._lock:
            self._has_all_maps = True
            keys = list(self._pools)
        for key in keys:
            self._wake(key)

    @contextmanager
    def grant(self, key: str, saved: SavedMap, seen: Observation) -> Iterator[Grant]:
        """Reserve slots for one round and its save. `seen` is what the executor observes of the map.

        The save must be a compare-and-swap. The next status tells whether the save landed.
        If the block raises, the map wants nothing more until its next round.
        """
        spec, status = saved.spec, saved.status
        may_admit = seen.ready and not seen.blocked and saved.abort_reason is None and not spec.suspend
        more = admissible(spec, status) if may_admit else 0
        with self._changing(key) as pool:
            member = self._member(pool, spec.uid, spec.name)
            member.note_saved(status)
            if seen.ready and not status.done:
                alive = (job for job, report in seen.jobs.items() if report.stage is not Stage.ENDED)
                member.alive, member.has_rounds = frozenset(alive), True
            earlier, slots = member.reserved, 0
            if status.revision == member.revision:
                member.wants = status.live + more
                slots = self._reserve(pool, member)
                if spec.batch == "auto":
                    # A worker would keep its slot to the map's end, so it is asked to make room.
                    slots = -pool.excess(member) or slots
            grant = Grant(slots, _why_waiting(key.partition("/")[2], pool, member) if more else "")
        try:
            yield grant
        finally:
            with self._changing(key):
                if grant.proposed is None:
                    member.wants = 0
                elif member.revision == status.revision:
                    member.reserved = max(earlier, grant.proposed.live)

    def forget(self, key: str, uid: str) -> None:
        """Remove a map from its pool. Call this only once the executor will create no more pods for it."""
        with self._changing(key) as pool:
            pool.remove(uid)

    def recount(self, key: str, list_pods: Callable[[], LivePods]) -> None:
        """Check a pool's account against its live pods."""
        with self._lock:
            if not self._has_all_maps or key not in self._pools:
                return
            departures = self._pools[key].departures
        live_pods = list_pods()
        with self._changing(key) as pool:
            # A map that left meanwhile may have pods that are newer than the list.
            if pool.departures == departures:
                pool.recount(live_pods)

    @contextmanager
    def reading(self, key: str) -> Iterator[SlotPool]:
        """Yield the pool's account, which does not change during the block."""
        with self._lock:
            yield self._pools.get(key) or SlotPool()

    def _member(self, pool: SlotPool, uid: str, name: str) -> Member:
        return pool.members.setdefault(uid, Member(name, next(self._places)))

    def _reserve(self, pool: SlotPool, member: Member) -> int:
        if granted := pool.grants().get(member, 0):
            member.place = member.next_place if member.offered else next(self._places)
        member.reserved, member.offered = max(member.live, member.reserved) + granted, 0
        return member.reserved - member.live

    @contextmanager
    def _changing(self, key: str) -> Iterator[SlotPool]:
        """Yield the pool's account under the lock, then wake the pool and each map whose offer has grown."""
        with self._lock:
            pool = self._pools.setdefault(key, SlotPool())
            yield pool
            grants, to_wake = pool.grants(), []
            for uid, member in sorted(pool.members.items(), key=lambda item: item[1].place):
                before, member.offered = member.offered, grants.get(member, 0)
                if member.offered > before:
                    member.next_place = next(self._places)
                    to_wake.append(uid)
            if pool.resource:
                to_wake.append(key)
            elif not pool.members:
                del self._pools[key]
        for each in to_wake:
            self._wake(each)


def _why_waiting(name: str, pool: SlotPool, member: Member) -> str:
    if pool.resource is None:
        return f"there is no SlotPool named {name} in this namespace"
    return f"the SlotPool {name} has no free slot" if pool.is_counted and not member.held else ""
