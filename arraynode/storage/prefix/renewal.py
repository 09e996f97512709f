"""Makes way under a prefix for the table of a map that a request has brought up to date."""

from contextlib import suppress

from arraynode.core.spec import ArraySpec
from arraynode.core.status import Status
from arraynode.items.sources import Items
from arraynode.storage.cache.keys import notes_url
from arraynode.storage.inputs.staging import remove_tables, task_and_prefix
from arraynode.storage.prefix.owner import check_owner, claim_on, replace_claim
from arraynode.storage.prefix.statuses import FINAL_STATUS
from arraynode.storage.records.archive import Archive
from arraynode.storage.scan import Scan
from arraynode.storage.sources.shelf import Shelf
from copilot import storage
from copilot.formats import layout
from copilot.formats.table import ItemTable, write_table


def leave_items(spec: ArraySpec, renewal: str, items: Items) -> None:
    """Store a request's items beside the shelf, since a run folder's spec has no items."""
    task, prefix = task_and_prefix(spec)
    write_table(layout.sources_folder(prefix, renewal), task.signature.inputs, task.constants, items.rows())


def left_items(spec: ArraySpec, status: Status) -> Items | None:
    task, prefix = task_and_prefix(spec)
    if status.renewal and not status.has_begun:
        with suppress(FileNotFoundError):
            table = ItemTable(layout.sources_folder(prefix, status.renewal))
            return Items(
                {name: kind for name, kind in task.inputs.items() if name not in task.constants}, table.rows
            )
    return None


def make_way(spec: ArraySpec, status: Status, scan: Scan) -> None:
    """Remove what belongs to the old table. The new claim is written last, so this can be repeated."""
    task, prefix = task_and_prefix(spec)
    if not status.renewal or claim_on(prefix) == status.claim:
        return
    check_owner(prefix, spec.uid)
    for url in layout.results_url(prefix), storage.join(prefix, FINAL_STATUS), notes_url(prefix):
        storage.remove_file(url)
    remove_tables(prefix, task)
    with Archive(prefix, spec.uid, writable=True) as archive:
        scan.run(lambda each: archive.wipe(*each), Shelf.read(prefix, status).garbage, prefix)
        archive.sync()
    _keep_only(layout.sources_folder(prefix, status.renewal))
    if task.digest:
        _keep_only(layout.function_folder(prefix, task.digest))
    replace_claim(prefix, spec.uid, status.claim)


def remove_left_items(spec: ArraySpec, status: Status) -> None:
    """Remove the items that a request left beside the shelf, once the map has staged them."""
    if status.renewal:
        for url in layout.table_urls(layout.sources_folder(task_and_prefix(spec)[1], status.renewal)):
            storage.remove_file(url)


def _keep_only(folder: str) -> None:
    """Remove the other folders that lie beside `folder`."""
    above, _, name = folder.rpartition("/")
    for other in set(storage.names_in(above)) - {name}:
        with suppress(NotADirectoryError):
            storage.remove(storage.join(above, other))
