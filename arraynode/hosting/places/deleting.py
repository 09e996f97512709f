"""Deletes the map that a `Run` stands for, wherever that map is kept."""

import logging

from arraynode.hosting.places.folder import RunFolder
from arraynode.hosting.places.place import Place, PrefixPlace
from arraynode.hosting.places.refs import open_address
from arraynode.hosting.places.removal import remove_run
from arraynode.hosting.stores.store import SavedMap, delete_map
from arraynode.storage.prefix.owner import claim_on, uid_of_owner
from arraynode.storage.prefix.removal import remove_data, remove_unclaimed
from arraynode.storage.prefix.statuses import latest_status
from copilot import storage

log = logging.getLogger(__name__)


def delete(place: Place, *, data: bool) -> None:
    if isinstance(place, RunFolder | PrefixPlace):
        place = _reopened(place)
    if not (saved := place.saved).status.done:
        raise ValueError(f"the map {place.uid} has not ended: abort it, and wait for it")
    if isinstance(place, RunFolder):
        place.store.close()
        for note in remove_run(place.home, data=data):
            log.info("%s", note)
        return
    if isinstance(place, PrefixPlace) and not data:
        raise ValueError(f"{place.address} is a prefix, which holds nothing but data: give data=True")
    prefix, removes_data = str(saved.spec.output_prefix), data and _owns_prefix(saved)
    spec = place.saved_with_task().spec if removes_data else saved.spec
    if not place.address:
        # The store goes first: it refuses if it cannot delete, or if the map has just been retried.
        delete_map(place.store, saved)
    if removes_data:
        remove_data(spec, saved.status)
        if storage.is_local(prefix):
            storage.remove_if_empty(storage.local_path(prefix))
    elif data and saved.spec.output_prefix:
        remove_unclaimed(prefix, saved.status)
    place.delete()


def _reopened(place: RunFolder | PrefixPlace) -> Place:
    """Open the place again, since another map may have come to its address."""
    reopened = RunFolder(place.home) if isinstance(place, RunFolder) else open_address(place.address)
    if reopened.uid != place.uid:
        raise ValueError(f"{place.address} now holds another map than {place.uid}")
    return reopened


def _owns_prefix(saved: SavedMap) -> bool:
    """Return whether the prefix's data is this map's. A refused or replaced map may share the owner's uid."""
    status, prefix = saved.status, saved.spec.output_prefix
    if not (prefix and uid_of_owner(prefix) == status.uid):
        return False
    found = latest_status(prefix)
    if not (status.claim or status.has_begun):
        return bool(found and found.status == status)  # The map was aborted while its items were staged.
    if found and found.status.generation > status.generation:
        return False  # A host with another store has run the map again.
    # A renewal may have ended before it wrote its claim, and the first release kept no claim in a status.
    return claim_on(prefix) == status.claim or bool(status.renewal) or not status.claim
