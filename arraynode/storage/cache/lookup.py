"""Looks up the due items of a pending map, and makes each hit the item's next attempt."""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

from arraynode.core.jobs import Attempt
from arraynode.core.phases import SubtaskPhase
from arraynode.core.spec import ArraySpec
from arraynode.core.status import Status
from arraynode.storage.cache.contents import Hasher
from arraynode.storage.cache.entries import Entries, Miss, UnreadableEntry
from arraynode.storage.cache.keys import (
    KEY_BYTES,
    NO_NOTE,
    PAGE,
    Keys,
    Surroundings,
    add_notes,
    notes_url,
    read_notes,
)
from arraynode.storage.cache.scan import FailureLimit, Scan
from arraynode.storage.inputs.staging import task_and_prefix
from arraynode.storage.records.archive import Archive
from copilot import storage
from copilot.formats import layout
from copilot.formats.table import ItemTable

_BEGUN = "cache-used"
"""An empty file under the prefix, which is written before any hit is."""


def has_used_cache(prefix: str) -> bool:
    return storage.exists(storage.join(prefix, _BEGUN))


def look_up(
    spec: ArraySpec, status: Status, surroundings: Surroundings, scan: Scan, *, may_have_checkpoints: bool
) -> Sequence[int]:
    """Return the hits, ascending. Only trouble with the prefix raises. Trouble with the cache is a miss.

    An earlier look-up may have left hits that no status recorded, and that are hits no longer. A commit
    among those would pass for the task's own, so they are wiped, even if the map has lost its cache since.
    """
    (_, prefix), hits = task_and_prefix(spec), array("I")
    repeated = has_used_cache(prefix)
    if not (repeated or spec.cache):
        return hits
    with Archive(prefix, spec.uid, writable=True) as archive:
        if repeated:
            scan.run(lambda each: archive.wipe(*each), _next_attempts(status), prefix)
        if spec.cache and not spec.has_late_rows:
            finder = _HitFinder(spec, surroundings, archive, scan, lambda _: may_have_checkpoints, [None])
            due = _with_rows(_next_attempts(status), enumerate(finder.table.rows()))
            with storage.writing(notes_url(prefix)) as notes:
                for index, note in finder.find_all(due):
                    if note is None:
                        hits.append(index)
                    else:
                        notes.seek(index * len(note))
                        notes.write(note)
        archive.sync()
    return hits


def look_up_some(
    spec: ArraySpec, status: Status, surroundings: Surroundings, scan: Scan, due: list[int], stale: list[int]
) -> Sequence[int]:
    """Return the hits among some due items of an open or chained map. The `stale` items are wiped first."""
    _, prefix = task_and_prefix(spec)
    notes: dict[int, bytes | None] = {}
    wanted = set(due)
    with Archive(prefix, spec.uid, writable=True) as archive:
        scan.run(lambda each: archive.wipe(*each), _next_attempts(status, stale), prefix)
        if spec.cache:
            generations = [status.generation, status.generation - 1]
            has_checkpoint = partial(_has_checkpoint, prefix)
            finder = _HitFinder(spec, surroundings, archive, scan, has_checkpoint, generations)
            rows = enumerate(finder.table.rows_between(due[0], due[-1] + 1), due[0])
            found = ((at, finder.table.row(at) if row is None else row) for at, row in rows if at in wanted)
            notes = dict(finder.find_all(_with_rows(_next_attempts(status, due), found)))
        archive.sync()
    add_notes(prefix, status.generation, {index: note or NO_NOTE for index, note in notes.items()})
    return [index for index, note in notes.items() if note is None]


def _has_checkpoint(prefix: str, index: int) -> bool:
    places = layout.checkpoint_url(prefix, index), storage.join(layout.checkpoint_folders(prefix), str(index))
    return any(map(storage.exists, places))


class _HitFinder:
    """An item's earlier note is looked for in each of `generations`, as `read_notes` takes them."""

    def __init__(
        self,
        spec: ArraySpec,
        surroundings: Surroundings,
        archive: Archive,
        scan: Scan,
        may_have_checkpoint: Callable[[int], bool],
        generations: Sequence[int | None],
    ) -> None:
        (task, prefix), cache = task_and_prefix(spec), str(spec.cache)
        if not has_used_cache(prefix):
            storage.write_bytes(storage.join(prefix, _BEGUN), b"")
        self.table = ItemTable(prefix)
        self._may_have_checkpoint, self._generations = may_have_checkpoint, generations
        self._keys, self._archive, self._scan = Keys(spec, task, self.table, surroundings), archive, scan
        self._entries = Entries(cache, task, archive, scan.tick)
        has_bulk = self._keys.has_files or task.outputs
        self._is_quick = archive.is_local and storage.is_local(cache) and not has_bulk
        self._hasher = Hasher()
        self._inputs = FailureLimit("items whose files cannot be read run without the cache")
        self._cache = FailureLimit("the cache cannot be read, so items run that it may hold")

    def find_all(self, due: Iterable[tuple[Attempt, dict[str, Any]]]) -> Iterator[tuple[int, bytes | None]]:
        """Yield each item's index, with None for a hit and otherwise with the note to keep."""
        return self._scan.each(self._find, due, is_quick=self._is_quick)

    def _find(self, item: tuple[Attempt, dict[str, Any]]) -> tuple[int, bytes | None]:
        attempt, row = item
        note = self._note(attempt.index, row)
        if note != NO_NOTE and not self._cache.is_reached and self._restore(note[:KEY_BYTES], attempt):
            return attempt.index, None
        # A retry may go on from a checkpoint that was made from the files as they were before.
        may_go_on = attempt.number and self._keys.has_files and self._may_have_checkpoint(attempt.index)
        if may_go_on and note != self._earlier_note(attempt.index):
            return attempt.index, NO_NOTE
        return attempt.index, note

    def _earlier_note(self, index: int) -> bytes:
        for generation in self._generations:
            with suppress(FileNotFoundError):
                return read_notes(self._archive.prefix, index, index, generation)(index)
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
            if isinstance(miss, UnreadableEntry):
                self._cache.fail(miss)
            else:
                self._cache.reset()
            return False
        self._cache.reset()
        return True


def _next_attempts(status: Status, only: Iterable[int] | None = None) -> Iterator[Attempt]:
    due = status.columns.due.nonzero() if only is None else iter(only)
    while page := list(islice(due, PAGE)):
        for subtask in status.subtasks_at(page):
            yield Attempt(subtask.index, subtask.attempt + (subtask.phase is SubtaskPhase.RETRYING))


def _with_rows(
    attempts: Iterator[Attempt], rows: Iterator[tuple[int, dict[str, Any]]]
) -> Iterator[tuple[Attempt, dict[str, Any]]]:
    for attempt in attempts:
        yield attempt, next(row for index, row in rows if index == attempt.index)
