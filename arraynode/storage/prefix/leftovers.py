"""Removes from a map's own prefix what must not outlive the start of a generation."""

import hashlib
from contextlib import suppress
from itertools import zip_longest

from arraynode.core.phases import SubtaskPhase
from arraynode.core.spec import ArraySpec
from arraynode.core.status import Status
from arraynode.storage.cache.keys import setting_of
from arraynode.storage.inputs.staging import task_and_prefix
from arraynode.storage.records.archive import Archive, numbers_in
from arraynode.storage.records.pieces import remove_pieces
from arraynode.storage.scan import Scan
from arraynode.storage.surroundings import Surroundings
from copilot import storage
from copilot.formats import layout
from copilot.job import scratch

_TASK_DIGEST = "task-digest.v1"
"""The file with a digest of the command, image and environment under which the checkpoints were made."""


def clear_leftovers(spec: ArraySpec, status: Status, surroundings: Surroundings, scan: Scan) -> bool:
    """Clear a PENDING map's prefix of leftovers, and return whether the checkpoints were discarded."""
    task, prefix = task_and_prefix(spec)
    storage.remove_if_there(layout.results_url(prefix))
    url, before = storage.join(prefix, _TASK_DIGEST), None
    digest = hashlib.sha256(setting_of(spec, task, surroundings).encode()).hexdigest().encode()
    with suppress(FileNotFoundError):
        before = storage.read_bytes(url, 0, len(digest))
    discards = not status.has_begun or before not in (None, digest)
    if discards:
        _discard_checkpoints(prefix, status, spec.max_size, scan)
    if not (status.has_begun or status.renewal):
        # The same map has run here under a status that is lost. Its input files may have changed since.
        storage.remove(storage.join(prefix, layout.SOURCES_FOLDER))
        if spec.batch == "auto" or storage.is_local(prefix):
            storage.remove(layout.orders_folder(prefix))
            storage.remove(layout.reports_folder(prefix))
        if not storage.is_local(prefix):
            remove_pieces(prefix)
        with Archive(prefix, spec.uid) as archive:
            used = archive.named_items(spec.max_size)
        if used:
            with Archive(prefix, spec.uid, writable=True) as archive:
                scan.run(archive.wipe, used, prefix)
                archive.sync()
    if before != digest:
        storage.write_bytes(url, digest)
    return discards


def _discard_checkpoints(prefix: str, status: Status, size: int, scan: Scan) -> None:
    """Remove the checkpoints of all unfinished items. Those that this retry leaves out are included, since a
    later retry will find the task unchanged.
    """
    indexes = sorted(numbers_in(prefix, size))
    phases = zip_longest(indexes, status.columns.phases([index for index in indexes if index < status.size]))
    unfinished = [index for index, phase in phases if phase is not SubtaskPhase.SUCCEEDED]
    scan.run(lambda index: storage.remove_file(layout.checkpoint_url(prefix, index)), unfinished, prefix)
    if storage.is_local(prefix):
        folder = layout.checkpoint_folders(storage.local_path(prefix))
        for index in numbers_in(folder, size):
            scratch.remove(storage.join(folder, str(index)))
