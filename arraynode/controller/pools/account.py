"""Keeps the account of who holds one pool's slots. This module has no I/O, clock or lock."""

from collections.abc import Mapping

from attrs import Factory, define

from arraynode.controller.pools.sharing import Demand, share_out
from arraynode.core.jobs import Attempt
from arraynode.core.status import Status
from arraynode.executors.backend import map_id
from arraynode.kube.client import Object

LivePods = Mapping[str, frozenset[Attempt]]
"""The jobs of a pool's live pods, by the id of their map."""


@define(eq=False)
class Member:
    """One map of a pool."""

    name: str
    place: int
    """The map's place in the queue, drawn when it joined or was last served. Lower places go first."""
    revision: int = -1
    live: int = 0
    """How many jobs the map's newest saved status has."""
    admitted: frozenset[Attempt] | None = frozenset()
    """The keys of the saved status's jobs, or None for workers, which a status only counts."""
    alive: frozenset[Attempt] = frozenset()
    reserved: int = 0
    """The most jobs that a status made from this revision may hold.

    A save that seems lost can still land, until a later revision shows which save did.
    """
    wants: int = 0
    has_rounds: bool = False
    """Whether the map's own rounds keep `alive` up to date. Until then, listing the pool's pods does."""
    offered: int = 0
    """The free slots that are set aside for the map's next round."""
    next_place: int = 0
    """The map's place after it takes the offered slots.

    The place is drawn with the offer, so that a map gains nothing by making its round sooner.
    """

    @property
    def unwanted(self) -> int:
        if self.admitted is None:
            return max(len(self.alive) - self.live, 0)
        return len(self.alive - self.admitted)

    @property
    def held(self) -> int:
        return max(self.live, self.reserved) + self.unwanted

    def note_saved(self, status: Status) -> None:
        if status.revision > self.revision:
            self.revision, self.reserved = status.revision, 0
            self.live = status.live
            self.admitted = None if status.batch == "auto" else frozenset(status.job_keys)
            if status.phase.final:
                self.wants = 0
            if status.done:
                self.alive, self.has_rounds = frozenset(), False


@define(eq=False)
class SlotPool:
    resource: Object | None = None
    """The SlotPool resource, or None while maps name a pool that does not exist."""
    members: dict[str, Member] = Factory(dict)
    """The pool's maps, by uid."""
    left_behind: int = 0
    """The slots that the pods of deleted maps hold."""
    is_counted: bool = False
    """Whether the pool's pods have been listed. Until then the pool grants nothing."""
    departures: int = 0

    @property
    def used(self) -> int:
        return sum(member.held for member in self.members.values()) + self.left_behind

    @property
    def is_settled(self) -> bool:
        """Whether the maps' own rounds will tell of every slot that comes free."""
        unfollowed = any(member.alive and not member.has_rounds for member in self.members.values())
        return self.is_counted and not self.left_behind and not unfollowed

    def grants(self) -> dict[Member, int]:
        if self.resource is None or not self.is_counted:
            return {}
        queue = sorted((each for each in self.members.values() if each.wants), key=lambda each: each.place)
        demands = [Demand(each.held, each.wants + each.unwanted) for each in queue]
        free = self.resource["spec"]["capacity"] - self.used
        return dict(zip(queue, share_out(free, demands), strict=True))

    def excess(self, member: Member) -> int:
        """Return how many slots a member holds beyond the largest fair share of the whole pool."""
        if self.resource is None or not self.is_counted:
            return 0
        demands = [Demand(0, max(each.wants, each.held)) for each in self.members.values()]
        capacity = self.resource["spec"]["capacity"] - self.left_behind
        return max(member.live - max(share_out(capacity, demands)), 0)

    def remove(self, uid: str) -> None:
        """Remove a map. Its slots stay taken until a later list of the pool's pods finds its pods gone."""
        if (member := self.members.pop(uid, None)) and member.held:
            self.left_behind += member.held
            self.departures += 1

    def recount(self, live_pods: LivePods) -> None:
        members = {map_id(uid): member for uid, member in self.members.items()}
        for owner, member in members.items():
            if not member.has_rounds:
                member.alive = live_pods.get(owner, frozenset())
        self.left_behind = sum(len(pods) for owner, pods in live_pods.items() if owner not in members)
        self.is_counted = True
