"""What is known of one pool and its maps. No I/O, clock or lock."""

from collections.abc import Mapping

from attrs import Factory, define

from arraynode.controller.pools.sharing import Demand, share_out
from arraynode.core.jobs import Attempt
from arraynode.core.status import Status
from arraynode.executors.backend import map_id

Census = Mapping[str, frozenset[Attempt]]
"""A pool's live pods, by the id of their map."""


@define(eq=False)
class Member:
    """One map of a pool."""

    uid: str
    turn: int
    """When it joined or was last served. The lowest has waited longest."""
    revision: int = -1
    admitted: frozenset[Attempt] = frozenset()
    """The jobs of its newest saved status."""
    alive: frozenset[Attempt] = frozenset()
    reserved: int = 0
    """The most jobs that a status made from this revision may hold.

    A save that seems lost can still land, until a later revision shows which one did.
    """
    wants: int = 0
    observed: bool = False
    """Whether its own rounds keep `alive` true. Until they do, the census does."""
    offered: int = 0
    """The free slots that are set aside for its next round."""
    next_turn: int = 0
    """Its turn once it takes them. Drawn with the offer, so that a quick round does not jump the queue."""

    @property
    def unwanted(self) -> int:
        return len(self.alive - self.admitted)

    @property
    def held(self) -> int:
        return max(len(self.admitted), self.reserved) + self.unwanted

    def see(self, status: Status) -> None:
        if status.revision > self.revision:
            self.revision, self.reserved = status.revision, 0
            self.admitted = frozenset(status.columns.job_keys(status.batch))
            if status.phase.final:
                self.wants = 0
            if status.done:
                self.alive, self.observed = frozenset(), False


@define(eq=False)
class Pool:
    capacity: int | None = None
    """None while there is no such SlotPool."""
    members: dict[str, Member] = Factory(dict)
    """By name."""
    strays: dict[str, int] = Factory(dict)
    """The slots of maps that are gone, by map id."""
    counted: bool = False
    departures: int = 0

    @property
    def used(self) -> int:
        return sum(member.held for member in self.members.values()) + sum(self.strays.values())

    @property
    def is_settled(self) -> bool:
        """Whether the maps' own rounds will tell of every slot that comes free."""
        unobserved = any(member.alive and not member.observed for member in self.members.values())
        return self.counted and not self.strays and not unobserved

    def grants(self) -> dict[Member, int]:
        if self.capacity is None or not self.counted:
            return {}
        queue = sorted((each for each in self.members.values() if each.wants), key=lambda each: each.turn)
        demands = [Demand(each.held, each.wants + each.unwanted) for each in queue]
        return dict(zip(queue, share_out(self.capacity - self.used, demands), strict=True))

    def remove(self, name: str) -> None:
        """Its slots stay taken until a census that begins after this finds its pods gone."""
        member = self.members.pop(name)
        if member.held:
            self.strays[map_id(member.uid)] = member.held
            self.departures += 1

    def take(self, census: Census) -> None:
        members = {map_id(member.uid): member for member in self.members.values()}
        for owner, member in members.items():
            if not member.observed:
                member.alive = census.get(owner, frozenset())
        self.strays = {owner: len(pods) for owner, pods in census.items() if owner not in members}
        self.counted = True
