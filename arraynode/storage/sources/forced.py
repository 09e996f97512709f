"""The items of one table whose success a user has called wrong. No older result of theirs is used again."""

from contextlib import suppress

from arraynode.core.generations import forced_items
from arraynode.core.status import Status
from arraynode.storage.sources.pages import read_sealed, write_sealed
from copilot import storage
from copilot.formats import layout


def note_forced(prefix: str, status: Status) -> None:
    """Record the forced items. Call this while the map is PENDING, as only then does its status show them."""
    if status.renewal and (forced := forced_items(status)):
        write_sealed(_url(prefix, status), {"indexes": sorted(ever_forced(prefix, status).union(forced))})


def ever_forced(prefix: str, status: Status) -> set[int]:
    with suppress(FileNotFoundError):
        return set(read_sealed(_url(prefix, status))["indexes"]) if status.renewal else set()
    return set()


def _url(prefix: str, status: Status) -> str:
    return storage.join(layout.sources_folder(prefix, status.renewal), "forced.json")
