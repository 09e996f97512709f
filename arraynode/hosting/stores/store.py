"""Where a host keeps its maps."""

import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, Protocol

from attrs import field, frozen

from arraynode.core.spec import ArraySpec
from arraynode.core.status import Status
from arraynode.hosting.settings.record import RunSettings
from copilot.errors import Error

LOOK_SECONDS = 0.2
"""How often a store is read again, as another process's save wakes nobody."""


@frozen(kw_only=True)
class SavedMap:
    """All that is kept of one map. Most writes change only the status, and keep the very same spec."""

    spec: ArraySpec
    status: Status
    abort_reason: str | None = None
    """Set once someone has asked for this generation to be aborted."""
    submitted: Mapping[str, Any] = field(factory=dict, repr=False)
    """Plain JSON: the spec as it was last submitted, which a retry or a `scale` does not change."""
    settings: RunSettings = field(factory=RunSettings, repr=False)
    """The engine's own: how a run folder or a resource runs the map. A host's store need not keep this."""


class Conflict(Error):
    """The store no longer holds what was read."""


class NotYet(Error):
    """The map cannot have a round now: the loop asks again after `seconds`, and counts no failure."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds


class Store(Protocol):
    """Called from several threads. A call that raises is made again, after a fresh read."""

    def uids(self) -> Iterable[str]:
        """Every map that it holds, the oldest first."""

    def read(self, uid: str) -> SavedMap | None:
        """The latest that was written."""

    def write(self, saved: SavedMap, *, replacing: SavedMap | None) -> None:
        """Compare and swap: raise Conflict unless `replacing` is what a read would give."""


def read_existing(store: Store, uid: str) -> SavedMap:
    if (saved := store.read(uid)) is None:
        raise ValueError(f"the map {uid} is no longer in its store")
    return saved


def read_status(store: Store, uid: str) -> Status:
    """A store may have `status(uid)`, which spares the reading of the map's items."""
    status = store.status(uid) if hasattr(store, "status") else None
    return status or read_existing(store, uid).status


def unfinished_uids(store: Store) -> Iterable[str]:
    """A store may have `unfinished()`, which leaves out the maps that are done. Otherwise this gives all."""
    return store.unfinished() if hasattr(store, "unfinished") else store.uids()


def delete_map(store: Store, saved: SavedMap) -> None:
    """A store may have `delete(saved)`, which raises Conflict as a write does."""
    if not hasattr(store, "delete"):
        raise ValueError(f"the store {type(store).__name__} has no method delete")
    store.delete(saved)


def update(store: Store, uid: str, change: Callable[[SavedMap | None], SavedMap]) -> None:
    """Change a map in the store, whatever its rounds save meanwhile."""
    while True:
        before = store.read(uid)
        with suppress(Conflict):
            if (after := change(before)) is not before:
                store.write(after, replacing=before)
            return


class MemoryStore:
    """Outlasts a host, and not its process."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._maps: dict[str, SavedMap] = {}

    def uids(self) -> list[str]:
        return list(self._maps)

    def read(self, uid: str) -> SavedMap | None:
        return self._maps.get(uid)

    def write(self, saved: SavedMap, *, replacing: SavedMap | None) -> None:
        with self._lock:
            if self._maps.get(saved.spec.uid) is not replacing:
                raise Conflict(f"the map {saved.spec.uid} has changed since it was read")
            self._maps[saved.spec.uid] = saved
