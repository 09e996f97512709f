"""Where a host keeps its maps."""

import threading
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

from attrs import field, frozen

from arraynode.core.spec import ArraySpec
from arraynode.core.status import Status
from arraynode.hosting.settings.record import RunSettings
from copilot.errors import Error
from copilot.limits.backoff import Backoff
from copilot.storage import StorageUnavailable

LOOK_SECONDS = 0.2
"""How often a store is read again, as another process's save wakes nobody."""
PASSING_ERRORS = (ConnectionError, TimeoutError, StorageUnavailable)
"""What a store raises while it is out of reach."""
OUTAGE_SECONDS = 30.0
"""How long `update` waits for a store that is out of reach. A database's failover usually takes less."""


@frozen(kw_only=True)
class SavedMap:
    """All that is kept of one map. Most writes change only the status, and keep the very same spec."""

    spec: ArraySpec
    status: Status
    abort_reason: str | None = None
    """The reason, once someone has asked for this generation to be aborted."""
    submitted: Mapping[str, Any] = field(factory=dict, repr=False)
    """Plain JSON: the spec as it was last submitted, which a retry or a `scale` does not change."""
    settings: RunSettings = field(factory=RunSettings, repr=False)
    """How a run folder or a resource runs the map. Only the engine uses this, so a store need not keep it."""


class Conflict(Error):
    """The store no longer holds what was read."""


class NotYet(Error):
    """The map cannot have a round now: the loop asks again after `seconds`, and counts no failure."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds


class Store(Protocol):
    """Where a host keeps its maps. Several threads call it, and repeat a failed call after a fresh read.

    A store that is out of reach raises `ConnectionError` or `TimeoutError`. It may have three more methods,
    which a host uses if they are there:

    - `unfinished() -> Iterable[str]` gives the uids of the maps whose status is not `done`, the oldest first.
    - `status(uid) -> Status | None` gives a map's status without reading its items, or None for no such map.
    - `delete(saved) -> None` forgets a map. It raises Conflict unless `saved` is what a read would give.
    """

    def uids(self) -> Iterable[str]:
        """Return the uid of every map in the store, the oldest first."""

    def read(self, uid: str) -> SavedMap | None:
        """Return the map as it was last written, or None if there is no such map."""

    def write(self, saved: SavedMap, *, replacing: SavedMap | None) -> None:
        """Compare and swap: raise Conflict unless `replacing` is what a read would give."""


def conflict_over(saved: SavedMap) -> Conflict:
    return Conflict(f"the map {saved.spec.uid} has changed since it was read")


def read_existing(store: Store, uid: str) -> SavedMap:
    if (saved := store.read(uid)) is None:
        raise ValueError(f"the map {uid} is no longer in its store")
    return saved


def read_status(store: Store, uid: str) -> Status:
    """Return a map's status, without reading its items if the store has `status(uid)`."""
    status = store.status(uid) if hasattr(store, "status") else None
    return status or read_existing(store, uid).status


def unfinished_uids(store: Store) -> Iterable[str]:
    """Return the uids of the unfinished maps, or of all maps if the store has no `unfinished()`."""
    return store.unfinished() if hasattr(store, "unfinished") else store.uids()


def delete_map(store: Store, saved: SavedMap) -> None:
    """Delete a map. Raises Conflict as a write does, or ValueError if the store has no `delete`."""
    if not hasattr(store, "delete"):
        raise ValueError(f"the store {type(store).__name__} has no method delete")
    store.delete(saved)


def update(store: Store, uid: str, change: Callable[[SavedMap | None], SavedMap]) -> None:
    """Change a map in the store, whatever its rounds save meanwhile, and wait out a short outage."""
    patience = _Patience()
    # A write whose answer was lost may have landed, or may yet land after the next read.
    unanswered: list[tuple[SavedMap | None, SavedMap]] = []
    while True:
        before = read_patiently(store, uid, patience)
        if before and any(_shows_change(before, *write) for write in unanswered):
            return None
        if (after := change(before)) is before:
            return None
        try:
            return store.write(after, replacing=before)
        except Conflict:
            continue
        except PASSING_ERRORS as error:
            unanswered.append((before, after))
            patience.wait_or_raise(error)


def read_patiently(store: Store, uid: str, patience: "_Patience | None" = None) -> SavedMap | None:
    """Read a map, and wait out a short outage of the store."""
    patience = patience or _Patience()
    while True:
        try:
            return store.read(uid)
        except PASSING_ERRORS as error:
            patience.wait_or_raise(error)


class _Patience:
    def __init__(self) -> None:
        self._backoff, self._deadline = Backoff(first=0.05, longest=2.0), 0.0

    def wait_or_raise(self, error: Exception) -> None:
        self._deadline = self._deadline or time.monotonic() + OUTAGE_SECONDS
        if time.monotonic() >= self._deadline:
            raise error
        time.sleep(self._backoff.next())


def _shows_change(now: SavedMap, before: SavedMap | None, after: SavedMap) -> bool:
    """Return whether `now` has every change from `before` to `after`, though rounds may have saved since."""
    for name in ("spec", "abort_reason", "submitted", "settings"):
        written = getattr(after, name)
        if getattr(now, name) != written and (before is None or getattr(before, name) != written):
            return False
    if before is None or after.status in (before.status, now.status):
        return True
    # A round replaces the status, but never begins a generation.
    return before.status.generation < after.status.generation <= now.status.generation


class MemoryStore:
    """A store in memory, which outlasts a host but not its process."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._maps: dict[str, SavedMap] = {}

    def uids(self) -> list[str]:
        return list(self._maps)

    def read(self, uid: str) -> SavedMap | None:
        return self._maps.get(uid)

    def unfinished(self) -> list[str]:
        return [uid for uid in self.uids() if (status := self.status(uid)) and not status.done]

    def status(self, uid: str) -> Status | None:
        return saved.status if (saved := self.read(uid)) else None

    def write(self, saved: SavedMap, *, replacing: SavedMap | None) -> None:
        with self._lock:
            if self._maps.get(saved.spec.uid) is not replacing:
                raise conflict_over(saved)
            self._maps[saved.spec.uid] = saved

    def delete(self, saved: SavedMap) -> None:
        with self._lock:
            if self._maps.get(saved.spec.uid) is not saved:
                raise conflict_over(saved)
            del self._maps[saved.spec.uid]
