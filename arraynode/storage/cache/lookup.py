"""Looks up the due items of a pending map, and makes each hit the item's next attempt."""

from array import array
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from arraynode.core.jobs import Attempt
from arraynode.core.phases import SubtaskPhase
from arraynode.core.spec import ArraySpec
from arraynode.core.status import Status
from arraynode.storage.archive import Archive
from arraynode.storage.cache.contents import Hasher
from arraynode.storage.cache.entries import Entries, Miss, Unreadable
from arraynode.storage.cache.keys import KEY_BYTES, NO_NOTE, Keys, Surroundings, notes_url, read_notes
from arraynode.storage.cache.scan import FailureLimit, Scan, items_per_thread
from arraynode.storage.staging import task_and_prefix
from copilot import storage
from copilot.formats.table import ItemTable

BEGUN = "cache-used"
"""An empty file under the prefix, there before any hit is."""
_PAGE = 4096


def look_up(
    spec: ArraySpec, status: Status, surroundings: Surroundings, scan: Scan, *, may_have_checkpoints: bool
) -> Sequence[int]:
    """Return the hits, ascending. Only trouble with the prefix raises: any with the cache is a miss.

    An earlier look-up may have left hits that no status recorded, and that are hits no longer. A commit
    among those would pass for the task's own, so they are wiped, even if the map has lost its cache since.
    """
    (task, prefix), hits = task_and_prefix(spec), array("I")
    repeated = storage.exists(storage.join(prefix, BEGUN))
    if not (repeated or spec.cache):
        return hits
    with Archive(prefix, spec.uid, writable=True) as archive:
        if repeated:
            scan.run(lambda each: archive.wipe(*each), _next_attempts(status), prefix)
        if spec.cache:
            storage.write_bytes(storage.join(prefix, BEGUN), b"")
            table = ItemTable(prefix)
            keys = Keys(spec, task, table, surroundings)
            finder = _Finder(
                keys, Entries(spec.cache, task, archive, scan.tick), archive, may_have_checkpoints
            )
            due = _with_rows(_next_attempts(status), table)
            per_thread = (
                1 if keys.has_files or task.outputs else min(map(items_per_thread, (prefix, spec.cache)))
            )
            with storage.writing(notes_url(prefix)) as notes:
                for index, note in scan.each(finder.find, due, per_thread):
                    if note is None:
                        hits.append(index)
                    else:
                        notes.seek(index * len(note))
                        notes.write(note)
        archive.sync()
    return hits


class _Finder:
    def __init__(self, keys: Keys, entries: Entries, archive: Archive, may_have_checkpoints: bool) -> None:
        self._may_have_checkpoints = may_have_checkpoints
        self._keys, self._entries, self._archive = keys, entries, archive
        self._hasher = Hasher()
        self._inputs = FailureLimit("items whose files cannot be read run without the cache")
        self._cache = FailureLimit("the cache cannot be read, so items run that it may hold")

    def find(self, item: tuple[Attempt, dict[str, Any]]) -> tuple[int, bytes | None]:
        """The index, with None for a hit and otherwise the note to keep."""
        attempt, row = item
        note = self._note(attempt.index, row)
        if note != NO_NOTE and not self._cache.is_reached and self._restore(note[:KEY_BYTES], attempt):
            return attempt.index, None
        # A retry may go on from a checkpoint that was made from the files as they were before.
        may_go_on = attempt.number and self._may_have_checkpoints
        if may_go_on and self._keys.has_files and note != self._earlier_note(attempt.index):
            return attempt.index, NO_NOTE
        return attempt.index, note

    def _earlier_note(self, index: int) -> bytes:
        try:
            return read_notes(self._archive.prefix, index, index)(index)
        except FileNotFoundError:
            return NO_NOTE

    def _note(self, index: int, row: dict[str, Any]) -> bytes:
        if self._inputs.is_reached:
            return NO_NOTE
        try:
            note = self._keys.note(index, row, self._hasher)
        except storage.StorageUnavailable as error:
            self._inputs.fail(error)
        except (OSError, ValueError) as error:
            self._inputs.warn(error)
        else:
            self._inputs.reset()
            return note
        return NO_NOTE

    def _restore(self, key: bytes, attempt: Attempt) -> bool:
        entry = None
        try:
            entry = self._entries.read(key)
            self._entries.restore(entry, attempt)
        except Miss as miss:
            if entry:
                self._archive.wipe(*attempt)
            if isinstance(miss, Unreadable):
                self._cache.fail(miss)
            else:
                self._cache.reset()
            return False
        self._cache.reset()
        return True


def _next_attempts(status: Status) -> Iterator[Attempt]:
    due = status.columns.due.nonzero()
    while page := list(islice(due, _PAGE)):
        for subtask in status.subtasks_at(page):
            yield Attempt(subtask.index, subtask.attempt + (subtask.phase is SubtaskPhase.RETRYING))


def _with_rows(attempts: Iterator[Attempt], table: ItemTable) -> Iterator[tuple[Attempt, dict[str, Any]]]:
    rows = enumerate(table.rows())
    for attempt in attempts:
        yield attempt, next(row for index, row in rows if index == attempt.index)
