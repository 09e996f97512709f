"""Looks up the due items of a pending map, and makes each hit the item's next attempt."""

import threading
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

from attrs import evolve, frozen

from arraynode.core.generations import forced_items
from arraynode.core.jobs import Attempt
from arraynode.core.phases import SubtaskPhase
from arraynode.core.spec import ArraySpec
from arraynode.core.status import Status
from arraynode.storage.cache.entries import BEFORE, Entries, Miss, StoredResult, UnreadableEntry
from arraynode.storage.cache.keys import (
    KEY_BYTES,
    NO_NOTE,
    PAGE,
    Keys,
    add_notes,
    notes_url,
    read_notes,
)
from arraynode.storage.inputs.staging import given_table, task_and_prefix
from arraynode.storage.records.archive import Archive
from arraynode.storage.scan import FailureLimit, Scan
from arraynode.storage.sources.book import SourceBook
from arraynode.storage.sources.checking import Checker, Finding
from arraynode.storage.sources.contents import Hasher
from copilot import storage
from copilot.formats import layout
from copilot.formats.table import ItemTable
from copilot.sources.tally import Tally

_BEGUN = "cache-used"
"""An empty file under the prefix, which is written before any hit is."""


def has_used_cache(prefix: str) -> bool:
    return storage.exists(storage.join(prefix, _BEGUN))


@frozen
class CacheLookUp:
    """A look-up whose methods return the hits, ascending. Errors of the prefix raise, and others are misses.

    An earlier look-up may have left hits that no status recorded, and that are hits no longer. A commit
    among those would pass for the task's own, so they are wiped, even if the map has lost its cache since.
    """

    spec: ArraySpec
    status: Status
    book: SourceBook
    tally: Tally
    scan: Scan

    def find_all(self, may_have_checkpoints: bool) -> Sequence[int]:
        (_, prefix), spec, hits = task_and_prefix(self.spec), self.spec, array("I")
        repeated = has_used_cache(prefix)
        if not (repeated or spec.cache):
            return hits
        with Archive(prefix, spec.uid, writable=True) as archive:
            if repeated:
                self.scan.run(lambda each: archive.wipe(*each), _next_attempts(self.status), prefix)
            if spec.cache and not spec.has_late_rows:
                finder = _HitFinder(self, archive, lambda _: may_have_checkpoints, [None])
                due = _with_rows(_next_attempts(self.status), enumerate(finder.table.rows()))
                with storage.writing(notes_url(prefix)) as notes:
                    for index, note in finder.find_all(due):
                        if note is None:
                            hits.append(index)
                        else:
                            notes.seek(index * len(note))
                            notes.write(note)
            archive.sync()
        return hits

    def find(self, due: list[int], looked_up: int) -> Sequence[int]:
        """Look up some items of an open or chained map. Those below `looked_up` are wiped first."""
        (_, prefix), status = task_and_prefix(self.spec), self.status
        notes: dict[int, bytes | None] = {}
        repeated = [index for index in due if index < looked_up]
        if not (repeated or self.spec.cache):
            return ()
        with Archive(prefix, self.spec.uid, writable=True) as archive:
            self.scan.run(lambda each: archive.wipe(*each), _next_attempts(status, repeated), prefix)
            if self.spec.cache:
                generations = [status.generation, status.generation - 1]
                finder = _HitFinder(self, archive, partial(_has_checkpoint, prefix), generations)
                rows = finder.table.rows_at(due)
                found = ((at, finder.table.row(at) if row is None else row) for at, row in rows)
                notes = dict(finder.find_all(_with_rows(_next_attempts(status, due), found)))
            archive.sync()
        add_notes(prefix, status.generation, {index: note or NO_NOTE for index, note in notes.items()})
        return [index for index, note in notes.items() if note is None]


def _has_checkpoint(prefix: str, index: int) -> bool:
    places = layout.checkpoint_url(prefix, index), storage.join(layout.checkpoint_folders(prefix), str(index))
    return any(map(storage.exists, places))


class _HitFinder:
    """Finds and restores hits. An item's earlier note is sought in each of `generations`, by `read_notes`."""

    def __init__(
        self,
        look_up: CacheLookUp,
        archive: Archive,
        may_have_checkpoint: Callable[[int], bool],
        generations: Sequence[int | None],
    ) -> None:
        spec, surroundings, scan = look_up.spec, look_up.book.surroundings, look_up.scan
        (task, prefix), cache = task_and_prefix(spec), str(spec.cache)
        if not has_used_cache(prefix):
            storage.write_bytes(storage.join(prefix, _BEGUN), b"")
        self.table = ItemTable(prefix)
        self._may_have_checkpoint, self._generations = may_have_checkpoint, generations
        self._keys, self._archive, self._scan = Keys(spec, task, self.table, surroundings), archive, scan
        self._entries = Entries(cache, task, archive, scan.tick)
        has_bulk = self._keys.has_files or task.outputs
        self._is_quick = archive.is_local and storage.is_local(cache) and not has_bulk
        self._hasher, self._tally, self._tally_lock = Hasher(), look_up.tally, threading.Lock()
        self._checker = Checker(spec, surroundings, given_table(prefix, task).constants)
        self._forced = set(forced_items(look_up.status))
        self._keeps_stale = spec.reuse == "always"
        self._inputs = FailureLimit("items whose files cannot be read run without the cache")
        self._cache = FailureLimit("the cache cannot be read, so items run that it may hold")

    def find_all(self, due: Iterable[tuple[Attempt, dict[str, Any]]]) -> Iterator[tuple[int, bytes | None]]:
        """Yield each item's index, with None for a hit and otherwise with the note to keep."""
        return self._scan.each(self._find, due, is_quick=self._is_quick)

    def _find(self, item: tuple[Attempt, dict[str, Any]]) -> tuple[int, bytes | None]:
        attempt, row = item
        note = self._note(attempt.index, row)
        if note != NO_NOTE and attempt.index in self._forced:
            self._entries.discard(note[:KEY_BYTES])
        elif note != NO_NOTE and not self._cache.is_reached and self._restore(note[:KEY_BYTES], attempt, row):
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

    def _restore(self, key: bytes, attempt: Attempt, row: dict[str, Any]) -> bool:
        entry = None
        try:
            entry = self._usable(key, attempt.index, row)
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

    def _usable(self, key: bytes, index: int, row: dict[str, Any]) -> StoredResult:
        """Return the key's entry or the entry before it, whichever may be served. Otherwise raise Miss."""
        entry, finding = self._checked(key, "", index, row)
        if finding.is_stale:
            with suppress(Miss):
                if not (before := self._checked(key, BEFORE, index, row))[1].is_stale:
                    entry, finding = before
        is_kept = not finding.is_stale or (self._keeps_stale and not finding.is_of_another)
        with self._tally_lock:
            finding.count_in(self._tally, is_kept=is_kept)
        if not is_kept:
            self._entries.set_aside(key)
            raise Miss
        return evolve(entry, commit=evolve(entry.commit, made_from=finding.made_from))

    def _checked(
        self, key: bytes, suffix: str, index: int, row: dict[str, Any]
    ) -> tuple[StoredResult, Finding]:
        entry = self._entries.read(key, suffix)
        assert entry.commit.made_from is not None
        try:
            return entry, self._checker.check(entry.commit.made_from, index, row)
        except storage.StorageUnavailable as error:
            raise UnreadableEntry(error) from error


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
