"""Stores a page of a map's successes in the cache."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial

from arraynode.core.jobs import Attempt
from arraynode.core.phases import SubtaskPhase
from arraynode.core.spec import ArraySpec
from arraynode.core.status import Status
from arraynode.storage.cache.entries import Entries
from arraynode.storage.cache.keys import KEY_BYTES, NO_NOTE, Keys, read_notes
from arraynode.storage.inputs.staging import task_and_prefix
from arraynode.storage.records.archive import Archive
from arraynode.storage.scan import FailureLimit, Scan
from arraynode.storage.sources.book import SourceBook
from arraynode.storage.sources.checking import for_keeping
from arraynode.storage.sources.contents import stamp_of
from copilot.formats.table import ItemTable
from copilot.sources.observer import MadeFrom, described


class CacheWriter:
    """Stores results during one pass. `inherited` is the status that this host found, whose successes may be
    in the cache already.
    """

    def __init__(
        self, spec: ArraySpec, inherited: Status, book: SourceBook, archive: Archive, scan: Scan
    ) -> None:
        task, prefix = task_and_prefix(spec)
        self._table, self._inherited, self._book, self._scan = ItemTable(prefix), inherited, book, scan
        self._keys = Keys(spec, task, self._table, book.surroundings)
        self._entries = Entries(str(spec.cache), task, archive, scan.tick)

    def store(
        self, status: Status, made: Mapping[int, MadeFrom], failures: FailureLimit
    ) -> Iterator[tuple[int, bool]]:
        """Store the results. Yield each index and whether it is dealt with, or is left for a later pass."""
        page, grows = sorted(made), self._table.grows
        try:
            note_of = read_notes(self._table.prefix, page[0], page[-1], status.generation if grows else None)
        except FileNotFoundError:
            if not grows:
                failures.warn("the map began without a cache")
            return ((index, True) for index in page)
        # Stamps are taken after the status was saved, so they hold for each of its successes.
        store = partial(self._store, failures, cache(stamp_of))
        subtasks = status.subtasks_at(page)
        return self._scan.each(
            store,
            ((Attempt(each.index, each.attempt), note_of(each.index), made[each.index]) for each in subtasks),
        )

    def _store(
        self, failures: FailureLimit, stamps: Callable[[str, str], str], item: tuple[Attempt, bytes, MadeFrom]
    ) -> tuple[int, bool]:
        """Store one success, unless it has no note. A hit has no note, and nor has an item with no key."""
        (attempt, note, made_from), index = item, item[0].index
        if note == NO_NOTE:
            return index, True
        key = note[:KEY_BYTES]
        try:
            row = self._table.row(index) if self._keys.has_files else {}
            if self._keys.sealed(index, row, key, stamps) != note:
                raise ValueError(f"the inputs of item {index} changed after the map began, or its task did")
            made_from = self._beside_the_key(made_from, index)
            before = self._inherited
            is_inherited = index < before.size and before.subtask(index).phase is SubtaskPhase.SUCCEEDED
            if not (is_inherited and self._entries.holds(key, made_from)):
                self._entries.store(key, attempt, made_from)
            failures.reset()
        except (ValueError, FileNotFoundError) as error:
            failures.warn(error)
        except OSError as error:
            failures.fail(error)
            return index, False
        return index, True

    def _beside_the_key(self, made_from: MadeFrom, index: int) -> MadeFrom:
        """Return the sources without the typed inputs, whose content the key covers whatever their path."""
        shared, own = (
            {label: stamp for label, stamp in stamps.items() if not label.startswith("input:")}
            for stamps in for_keeping(made_from, index, self._book.written)
        )
        for label, stamp in (shared | own).items():
            if not stamp.content:
                raise ValueError(f"{described(label)} changed while item {index} ran")
        return MadeFrom(shared, own)
