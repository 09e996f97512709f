"""One host's standing with one map: it drives the map under a lease, or follows the host that does.

The host that drives stores each status under the prefix before it saves it, and so before it acts on it. Any
other host can therefore go on from the prefix, whether or not it has the same store.
"""

import json
import logging
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from attrs import evolve, fields_dict

from arraynode.background import Again, Background, Chore
from arraynode.core.phases import MapPhase
from arraynode.core.spec import ArraySpec, Policy
from arraynode.core.status import Status
from arraynode.document.changes import overridden
from arraynode.hosting.stores.store import PASSING_ERRORS, SavedMap, Store, read_existing
from arraynode.hosting.stores.submitted import (
    OTHER_ITEMS,
    as_found,
    other_map,
    submitted_as_found,
    summary_of,
)
from arraynode.storage.prefix.lease import VERSION, Lease
from arraynode.storage.prefix.owner import REFUSED, uid_of_owner
from arraynode.storage.prefix.statuses import (
    PrefixStatus,
    latest_status,
    remove_host_folder_if_empty,
    write_recent_status,
)
from copilot import storage
from copilot.formats import layout
from copilot.formats.documents import parse_document
from copilot.storage.fence import Fence

log = logging.getLogger(__name__)

RENEWALS_A_LEASE = 4
_REQUEST = "request.json"
"""The file in which a following host asks things of the driving host. They may share no store."""
_STEERED = [
    name for name in fields_dict(Policy) if name not in ("batch", "min_success_ratio", "min_successes")
]


class Ownership:
    """A map's lease as one host sees it. Turns call it one at a time, and `timers` renew the lease."""

    def __init__(
        self, saved: SavedMap, store: Store, seconds: float, timers: Background, wake: Callable[[], None]
    ) -> None:
        self._store = store
        self._uid, self._prefix = saved.spec.uid, str(saved.spec.output_prefix)
        self._folder, self._seconds, self._clock = layout.host_folder(self._prefix), seconds, timers.clock
        self._lease, self._wake = Lease(self._prefix, seconds, timers.clock), wake
        self._renewals, self._renewing = Chore(timers, self._renew), threading.Lock()
        self._has_read_the_last_term = False
        self._stored: SavedMap | None = None
        """What this term has last stored under the prefix."""
        self._request: dict[str, Any] | None = None
        self._agreed: dict[str, Any] = {}
        """The policy that the store and the prefix last had in common, which tells who has changed it."""
        self.rests_until = -math.inf
        """The time until which this host leaves the lease to others."""
        self.outages = 0
        """How many turns in a row have found the prefix out of reach."""
        self.has_followed = False
        """Whether another host has been seen to drive the map, and so may have started its jobs."""
        self.is_anothers = False
        """Whether a map of another uid has the prefix. Our map is then refused, which needs no lease."""

    @property
    def fence(self) -> Fence:
        return self._lease.fence

    @property
    def drives(self) -> bool:
        return self.fence.is_open and self._has_read_the_last_term

    def is_vacant(self) -> bool:
        return self._lease.is_vacant()

    def catch_up(self, saved: SavedMap, *, may_drive: bool, has_sources: bool) -> SavedMap:
        """Take the lease if it can be had. Return the map as the prefix has it, to be saved if it is new."""
        self._has_read_the_last_term &= self.fence.is_open
        if not self.fence.is_open:
            self.is_anothers = uid_of_owner(self._prefix) not in (None, self._uid)
            if self.is_anothers:
                return saved
            found = self._found()
            if (merged := self._caught_up(saved, found)).status.done:
                return merged
            if not (may_drive and self._clock() >= self.rests_until and self._take()):
                self.has_followed |= found is not None
                self._ask(merged, found, has_sources)
                # The next term may not go on from a status that was stored after its own term had ended.
                may_be_late = found and merged is not saved and found.term < self._lease.latest_term()
                return saved if may_be_late else merged
        if (merged := self._caught_up(saved, self._found())) is saved:
            self._has_read_the_last_term = True
        return merged

    def store(self, saved: SavedMap, executor_name: str) -> None:
        """Write the map under its prefix, unless this term has already written the same."""
        before = self._stored
        is_alike = before and (before.status, before.abort_reason) == (saved.status, saved.abort_reason)
        if before and is_alike and (before.spec is saved.spec or before.spec == saved.spec):
            return
        self._stored, number = None, self._lease.number
        with self.fence.applied():
            recent = PrefixStatus(
                saved.spec, saved.status, executor_name, saved.submitted, saved.abort_reason
            )
            self.read_back()  # A write that raises may have landed.
            write_recent_status(recent, number)
            self._has_read_the_last_term = True
            if before is None:
                self._remove_files(lambda term: term.isdecimal() and int(term) < number)
        self._stored = saved
        if self.fence.is_open:  # If the fence has closed, the next host may have missed the write.
            self.agree_on(saved.spec)

    def read_back(self) -> None:
        """Force a catch-up before the next round: a follower may have shown a status not in the store."""
        self._has_read_the_last_term = False

    def agree_on(self, spec: ArraySpec) -> None:
        self._agreed = _policy_of(spec)

    def take_request(self, saved: SavedMap) -> tuple[SavedMap, bool]:
        """Return the map with what another host has asked for, and whether that host has its sources."""
        request = self._request
        if not request or request["generation"] != saved.status.generation:
            return saved, False
        # A change counts only while the field is as the asker saw it, so a request can be applied twice.
        present = _policy_of(saved.spec)
        policy = {name: new for name, (old, new) in request["policy"].items() if present[name] == old}
        if policy:
            return evolve(saved, spec=overridden(saved.spec, **policy)), False
        if request["abort_reason"] is not None and saved.abort_reason is None:
            return evolve(saved, abort_reason=request["abort_reason"]), False
        self._request = None
        return saved, request["has_sources"]

    def give_up(self, await_writes: Callable[[], None]) -> None:
        """Close the fence, wait for what had passed it, and let the next host start at once."""
        with self._renewing, self._lapsing_on_error():
            was_open = self.fence.is_open
            self.fence.close()
            await_writes()
            if was_open:
                self._lease.vacate()

    def clear(self) -> None:
        """Remove all of the lease's files, once the map has its final status."""
        with self._renewing, self._lapsing_on_error(), self.fence.applied():
            self._remove_files(lambda _: True)
            remove_host_folder_if_empty(self._prefix)

    @contextmanager
    def _lapsing_on_error(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            log.warning("the lease of the map %s is left to lapse: %s", self._uid, error)
        finally:
            self.fence.close()

    def _take(self) -> bool:
        with self._renewing:
            if is_taken := self._lease.try_to_take():
                self._stored = self._request = None
                self._renewals.wake(self._seconds / RENEWALS_A_LEASE)
        return is_taken

    def _found(self) -> PrefixStatus | None:
        found = latest_status(self._prefix)
        return found if found and found.spec.uid == self._uid else None

    def _caught_up(self, saved: SavedMap, found: PrefixStatus | None) -> SavedMap:
        """Take the prefix's status, and each field of its policy that no user of this host has changed."""
        merged, news = _merged(saved, found), {}
        if found is None or merged.status.done or found.status.generation != saved.status.generation:
            return merged
        for name, ours, theirs in _side_by_side(saved.spec, found.spec):
            # Until the map begins, its store may have seen nothing but the submit.
            self._agreed.setdefault(
                name, theirs if saved.status.has_begun else found.submitted.get(name, theirs)
            )
            if ours == theirs:
                self._agreed[name] = ours
            elif ours == self._agreed[name]:
                news[name] = theirs
        return evolve(merged, spec=overridden(saved.spec, **news)) if news else merged

    def _ask(self, saved: SavedMap, found: PrefixStatus | None, has_sources: bool) -> None:
        if found is None or found.status.generation != saved.status.generation:
            return
        policy = {name: (old, new) for name, old, new in _side_by_side(found.spec, saved.spec) if old != new}
        if policy and not self._is_as_stored(saved.spec):
            return
        abort_reason = saved.abort_reason if found.abort_reason is None else None
        wants_lease = has_sources and bool(found.status.waiting)
        if policy or abort_reason is not None or wants_lease:
            request = {"version": VERSION, "generation": saved.status.generation, "policy": policy}
            request |= {"abort_reason": abort_reason, "has_sources": has_sources}
            storage.write_bytes(
                storage.join(self._folder, _REQUEST), json.dumps(request, default=float).encode()
            )

    def _is_as_stored(self, spec: ArraySpec) -> bool:
        """Return whether the store still has this spec. A host that shares the store may have changed it."""
        with suppress(*PASSING_ERRORS):
            return read_existing(self._store, self._uid).spec == spec
        return False

    def _renew(self) -> Again:
        seconds = self._seconds / RENEWALS_A_LEASE
        with self._renewing:
            if not self.fence.is_open:
                self._wake()
                return Again()
            try:
                if _REQUEST in self._lease.renew():
                    self._read_request()
            except OSError as error:
                log.warning("the lease of the map %s is not renewed: %s", self._uid, error)
                seconds /= RENEWALS_A_LEASE
        return Again(seconds if self.fence.is_open else 0)

    def _read_request(self) -> None:
        with self.fence.applied(), suppress(FileNotFoundError, ValueError):
            data = storage.read_bytes(url := storage.join(self._folder, _REQUEST))
            storage.remove_file(url)
            self._request = parse_document(data, url, VERSION)
            self._wake()

    def _remove_files(self, is_meant: Callable[[str], bool]) -> None:
        """Remove the chosen terms' files. Our lease goes last, since the next term can begin once it has
        gone.
        """
        names = [name for name in storage.names_in(self._folder) if is_meant(name.partition(".")[0])]
        for name in sorted(names, key=lambda name: name == f"{self._lease.number}.lease"):
            storage.remove_file(storage.join(self._folder, name))


def _policy_of(spec: ArraySpec) -> dict[str, Any]:
    """Return the spec's steerable fields. Tuples become lists, so that each value equals its JSON form."""
    values = {name: getattr(spec, name) for name in _STEERED}
    return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}


def _side_by_side(one: ArraySpec, other: ArraySpec) -> Iterator[tuple[str, Any, Any]]:
    return zip(_STEERED, _policy_of(one).values(), _policy_of(other).values(), strict=True)


def _merged(saved: SavedMap, found: PrefixStatus | None) -> SavedMap:
    """Return the map with the prefix's status, which wins over the store's: a host may have acted on it.

    Revisions cannot tell which status is later, since a host that is cut off raises its own to record that.
    """
    ours = saved.status
    if found is None or (found.status.generation < ours.generation and ours.claim != REFUSED):
        return saved
    theirs, summary = found.status, saved.submitted or summary_of(saved.spec.to_dict())
    difference = other_map(summary, submitted_as_found(saved, found))
    if difference or (saved.spec.size, saved.spec.open) != (found.spec.size, found.spec.open):
        return evolve(saved, status=_refused(saved, difference or OTHER_ITEMS))
    if theirs.generation != ours.generation:
        return as_found(saved, found)
    if ours.phase.final and not theirs.phase.final:
        return saved
    abort_reason = found.abort_reason if saved.abort_reason is None else saved.abort_reason
    if evolve(theirs, revision=ours.revision) == ours and abort_reason == saved.abort_reason:
        return saved
    status = evolve(theirs, revision=max(theirs.revision, ours.revision + 1))
    return evolve(saved, status=status, abort_reason=abort_reason)


def _refused(saved: SavedMap, difference: str) -> Status:
    """Return a failed status for a map whose prefix is another's. A round would adopt the other's jobs."""
    advice = "submit it with refresh=True, or choose" if difference == OTHER_ITEMS else "choose"
    reason = f"the output prefix {saved.spec.output_prefix} holds a map with {difference}: {advice} a new one"
    blank = evolve(Status.initial(saved.spec), generation=saved.status.generation)
    blank = evolve(blank, revision=saved.status.revision + 1)
    return evolve(blank, phase=MapPhase.FAILED, reason=reason, done=True, claim=REFUSED)
