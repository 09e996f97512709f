"""A store as its readers see it while submits are under way.

A submit may have to read the map's prefix, and to bring the map up to date. Until that is settled, the map is
shown as one that has not begun, so nobody is served a result that the submit is about to replace.
"""

import threading
from collections.abc import Iterable

from attrs import Factory, define

from arraynode.core.status import Status
from arraynode.hosting.stores.store import Conflict, SavedMap, Store, delete_map, read_status


@define(eq=False)
class PendingSubmit:
    shown: SavedMap
    is_held: bool = False
    """Whether the map's rounds are held back, since its prefix may have a later status than the store."""
    is_hurried: threading.Event = Factory(threading.Event)
    """Set when someone waits to change the map. The submit then stops waiting for an unreachable prefix."""
    has_ended: threading.Event = Factory(threading.Event)
    error: Exception | None = None
    """What the submit would have raised, had it not returned already."""


class PendingMaps:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.submits: dict[str, PendingSubmit] = {}

    def is_pending(self, uid: str) -> bool:
        return (submit := self.submits.get(uid)) is not None and not submit.has_ended.is_set()

    def is_held(self, uid: str) -> bool:
        return (submit := self.submits.get(uid)) is not None and submit.is_held

    def uids(self) -> Iterable[str]:
        return dict.fromkeys([*self._store.uids(), *filter(self.is_pending, list(self.submits))])

    def read(self, uid: str) -> SavedMap | None:
        if (submit := self.submits.get(uid)) is None:
            return self._store.read(uid)
        if submit.error:
            raise submit.error
        return submit.shown

    def status(self, uid: str) -> Status | None:
        saved = self.read(uid) if uid in self.submits else None
        return saved.status if saved else read_status(self._store, uid)

    def write(self, saved: SavedMap, *, replacing: SavedMap | None) -> None:
        self._await_submit(saved.spec.uid)
        self._store.write(saved, replacing=replacing)

    def delete(self, saved: SavedMap) -> None:
        self._await_submit(saved.spec.uid)
        delete_map(self._store, saved)

    def _await_submit(self, uid: str) -> None:
        if submit := self.submits.get(uid):
            submit.is_hurried.set()
            submit.has_ended.wait()
            raise Conflict(f"the map {uid} has been submitted since it was read")
