"""The loop of a `Host`, which drives a map only while it holds that map's lease."""

import logging
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial

from attrs import evolve

from arraynode.background import Again, Background, Chore, overlapped, shared
from arraynode.core.errors import storable
from arraynode.core.phases import MapPhase
from arraynode.core.spec import ArraySpec
from arraynode.core.status import Status
from arraynode.executors import Executor
from arraynode.hosting.chains.reducing import Unresolved
from arraynode.hosting.loop.loop import CLOSE_SECONDS, Loop
from arraynode.hosting.loop.ownership import RENEWALS_A_LEASE, Ownership
from arraynode.hosting.loop.rounds import held_up
from arraynode.hosting.stores.store import SavedMap, Store, unfinished_uids
from arraynode.node import BUSY_SECONDS
from arraynode.sinks import Sink
from arraynode.storage.prefix.owner import OWNER
from arraynode.storage.prefix.statuses import FINAL_STATUS
from copilot import storage
from copilot.storage import StorageUnavailable, fence
from copilot.storage.fence import Fenced

log = logging.getLogger(__name__)

_WATCHED_SECONDS = 0.5
"""How often the prefix of another host's map is read while someone here waits for that map."""
_LASTING_OUTAGE = 3
"""After this many turns without the prefix, the outage is taken to be more than a single lost answer."""


class LeasedLoop(Loop):
    """A loop that leases each map with a prefix. `timers` renew leases, and find other hosts' maps."""

    def __init__(
        self,
        executors: Executor | Mapping[str, Executor],
        store: Store,
        *,
        sink: Sink | None,
        lease_seconds: float,
        turns: Background | None = None,
        timers: Background = shared,
    ) -> None:
        super().__init__(executors, store, sink=sink, turns=turns)
        self._lease_seconds, self._timers = lease_seconds, timers
        self._ownerships: dict[str, Ownership] = {}
        self._strangers: set[str] = set()
        """The maps that have turned up in the store, and that nobody has asked this host for."""
        self._adopted: dict[str, ArraySpec] = {}
        self._search = Chore(timers, self._look_for_maps)

    def start(self) -> None:
        super().start()
        self._search.wake(self._lease_seconds / RENEWALS_A_LEASE)

    def close(self, timeout_seconds: float = CLOSE_SECONDS) -> None:
        """End local tasks, which are left to the next host, and give up the leases. No write follows."""
        if not self._is_closed:
            super().close(timeout_seconds)
            self._search.wake()
            list(overlapped(partial(self._end_term, uid, timeout_seconds) for uid in list(self._ownerships)))

    def wake(self, uid: str) -> None:
        self._strangers.discard(uid)
        super().wake(uid)

    def note_adoption(self, spec: ArraySpec) -> None:
        """Note a spec that a submit found under the prefix, so that its policy does not count as a change."""
        self._adopted[spec.uid] = spec

    def _follows(self, uid: str) -> bool:
        ownership = self._ownerships.get(uid)
        return bool(ownership and ownership.has_followed and not ownership.fence.is_open)

    def _drive(self, saved: SavedMap) -> float | None:
        uid = saved.spec.uid
        if not saved.spec.output_prefix:
            return None if uid in self._strangers else super()._drive(saved)
        if saved.status.done:
            return None
        ownership = self._ownership_of(saved)
        if not self.shown.is_pending(uid) and self.sources.drop_replaced_stream(uid):
            ownership.rests_until = self._timers.clock() + self._lease_seconds
        try:
            if ownership.drives:
                return self._drive_behind_fence(saved, ownership)
            seconds = self._catch_up(saved, ownership)
            return super()._drive(saved) if seconds is None else seconds
        except Fenced:
            return 0
        except StorageUnavailable as error:
            return self._wait_for_storage(saved, ownership, error)

    def _drive_behind_fence(self, saved: SavedMap, ownership: Ownership) -> float | None:
        asked, asker_has_sources = ownership.take_request(saved)
        if asked is not saved:
            self._write(asked, replacing=saved)
            return 0
        if asker_has_sources and self.sources.lacks(saved):
            with self._waiting():
                self._end_term(saved.spec.uid, CLOSE_SECONDS)
            ownership.rests_until = self._timers.clock() + self._lease_seconds
            return 0
        with ownership.fence.applied():
            self._store_under_prefix(saved, ownership)
            seconds = super()._drive(saved)
        # Another host's write to the store wakes nobody here.
        return None if seconds is None else min(seconds, BUSY_SECONDS)

    def _catch_up(self, saved: SavedMap, ownership: Ownership) -> float | None:
        """Catch up with the prefix. Return the seconds to the next turn, or None if the map is to be refused,
        which needs no lease.
        """
        uid, may_drive = saved.spec.uid, self.executors.has_that_of(saved)
        if (rounds := self._active.get(uid)) and not rounds.fence.is_open:
            log.warning("this host has lost the lease of the map %s", uid)
            with self._waiting():
                self._end_term(uid, CLOSE_SECONDS)
        has_sources = may_drive and self.sources.needs_some(saved) and not self.sources.lacks(saved)
        try:
            with self._waiting_for(saved):
                merged = ownership.catch_up(saved, may_drive=may_drive, has_sources=has_sources)
                if not (may_drive or merged.status.done) and ownership.is_vacant():
                    self.executors.of(saved)
        except StorageUnavailable:
            raise
        except (OSError, ValueError) as error:
            # No other host can have used this prefix, so the new map's node is left to say what is wrong.
            if may_drive and not saved.status.has_begun and not self._is_about_a_status(saved):
                return None
            self._errors[uid] = error
            raise
        ownership.outages = 0
        if merged is not saved:
            self._write(merged, replacing=saved)
            return 0
        if ownership.is_anothers:
            return None
        if ownership.drives:
            return 0
        return min(
            self._lease_seconds / RENEWALS_A_LEASE,
            _WATCHED_SECONDS if uid in self._watchers else CLOSE_SECONDS,
        )

    def _is_about_a_status(self, saved: SavedMap) -> bool:
        """Return whether the prefix has an owner, in which case an unreadable status must stop the map."""
        with suppress(OSError, ValueError):
            return storage.exists(storage.join(str(saved.spec.output_prefix), OWNER))
        return False

    def _wait_for_storage(self, saved: SavedMap, ownership: Ownership, error: Exception) -> float:
        """Make the map wait for its prefix, and return the seconds to the next turn. An abort goes through
        without the prefix if no host can have started the map's jobs.
        """
        ownership.outages += 1
        may_have_jobs = saved.status.has_begun or ownership.has_followed
        if saved.abort_reason is not None and not may_have_jobs and ownership.outages >= _LASTING_OUTAGE:
            status = evolve(saved.status, done=True, waiting="", revision=saved.status.revision + 1)
            if not status.phase.final:
                status = evolve(status, phase=MapPhase.ABORTED, reason=storable(saved.abort_reason))
        else:
            status = held_up(saved.status, Unresolved(str(error)), is_reading=True).status
        if status is not saved.status:
            self._write(evolve(saved, status=status), replacing=saved)
        self._note_idle(saved.spec.uid, float("inf"))
        return BUSY_SECONDS

    def _save(self, saved: SavedMap, status: Status) -> None:
        ownership = self._ownerships.get(saved.spec.uid)
        if ownership and ownership.fence is fence.current():
            ownership.fence.check()
            if status.done and saved.spec.task and self._needs_no_recent_status(saved, status):
                with self._waiting_for(saved):
                    ownership.clear()
                self._active.pop(saved.spec.uid, None)
            else:
                self._store_under_prefix(evolve(saved, status=status), ownership)
                ownership.fence.check()  # The next host may not know of a write that outlasted the term.
                if status.done:  # Whoever sees this status may remove the prefix.
                    with self._waiting_for(saved):
                        ownership.give_up(lambda: None)
        try:
            super()._save(saved, status)
        except Exception:
            if ownership:
                ownership.read_back()
            raise

    def _needs_no_recent_status(self, saved: SavedMap, status: Status) -> bool:
        """Return whether the recent status may go. If an abort left no final status, the recent status stays,
        to keep other hosts from going on with the map.
        """
        if status.phase is MapPhase.FAILED and not status.has_begun:
            return True
        with self._waiting_for(saved):
            return storage.exists(storage.join(str(saved.spec.output_prefix), FINAL_STATUS))

    def _show(self, saved: SavedMap) -> None:
        """Do nothing, since each status is under the prefix already."""

    def _forget(self, uid: str) -> None:
        if uid in self._ownerships:
            with self._waiting():
                self._end_term(uid, CLOSE_SECONDS)
            del self._ownerships[uid]
        self._adopted.pop(uid, None)
        super()._forget(uid)

    def _store_under_prefix(self, saved: SavedMap, ownership: Ownership) -> None:
        try:
            with self._waiting_for(saved):
                ownership.store(saved, self.executors.of(saved).traits.name)
        except StorageUnavailable:
            raise
        except OSError as error:
            self._errors[saved.spec.uid] = error
            raise

    def _end_term(self, uid: str, timeout_seconds: float) -> None:
        ownership, rounds = self._ownerships[uid], self._active.pop(uid, None)
        self._note_idle(uid, None)
        if rounds and rounds.fence is ownership.fence:
            rounds.let_go()
        ownership.give_up(lambda: rounds.await_writes(timeout_seconds) if rounds else None)

    def _ownership_of(self, saved: SavedMap) -> Ownership:
        uid = saved.spec.uid
        if (ownership := self._ownerships.get(uid)) is None:
            wake = partial(self.wake_soon, uid)
            ownership = self._ownerships[uid] = Ownership(
                saved, self.store, self._lease_seconds, self._timers, wake
            )
            if adopted := self._adopted.pop(uid, None):
                ownership.agree_on(adopted)
            if uid in self._strangers and self.sources.lacks(saved):
                ownership.rests_until = self._timers.clock() + self._lease_seconds
        return ownership

    def _waiting_for(self, saved: SavedMap) -> AbstractContextManager[None]:
        """Let other turns run while a bucket answers. A disk answers before a thread could take over."""
        return nullcontext() if storage.is_local(str(saved.spec.output_prefix)) else self._waiting()

    def _look_for_maps(self) -> Again:
        if self._is_closed:
            return Again()
        try:
            for uid in set(unfinished_uids(self.store)) - self._known_as_done - set(self._turns):
                self._strangers.add(uid)
                self._turns_of(uid).wake()
        except Exception as error:
            log.warning("the store cannot be searched for other hosts' maps: %s", error)
        return Again(self._lease_seconds / RENEWALS_A_LEASE)
