"""Makes items ready to run: finds the results that they have already, and marks the sources of the rest.

A result is looked for on the map's own shelf first, and then in the cache.
"""

import logging
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import NamedTuple

from attrs import evolve

from arraynode.core.generations import Placed, with_placed
from arraynode.core.jobs import Attempt
from arraynode.core.phases import SubtaskPhase
from arraynode.core.spec import ArraySpec
from arraynode.core.status import Status
from arraynode.storage.cache.lookup import CacheLookUp
from arraynode.storage.inputs.staging import given_table, task_and_prefix
from arraynode.storage.records.archive import Archive, LostResult
from arraynode.storage.scan import Scan
from arraynode.storage.sources.book import SourceBook
from arraynode.storage.sources.checking import Checker
from arraynode.storage.sources.forced import note_forced
from arraynode.storage.sources.pages import Success, by_page
from arraynode.storage.sources.shelf import ItemNames, Matching, Shelf, Shelved
from arraynode.storage.sources.survey import tally_of_successes
from copilot import storage
from copilot.sources.observer import MadeFrom
from copilot.sources.tally import Tally

log = logging.getLogger(__name__)


class Found(NamedTuple):
    placed: Sequence[Placed] = ()
    hits: Sequence[int] = ()


class LookUp:
    """Finds existing results for one generation under one host. Calls can be repeated, and never overlap."""

    def __init__(self, spec: ArraySpec, status: Status, book: SourceBook) -> None:
        self.generation = status.generation
        self.book, self._name, self._inherited = book, spec.name, status
        self._has_looked = False
        self._prefix, self._tally = task_and_prefix(spec)[1], Tally()

    @property
    def is_needed_by_each_item(self) -> bool:
        return bool(self._inherited.renewal) or self.book.named.has_own

    def open(self, spec: ArraySpec, scan: Scan) -> None:
        """Stamp the shared sources, and say if the successes that the map has already are stale."""
        status = self._inherited
        shelf = Shelf() if status.has_begun else self._shelf
        self.book.open(scan, shelf.written, shelf.changed_under_attempts())
        if status.counts()[SubtaskPhase.SUCCEEDED] and not self._has_looked:
            self._has_looked = True
            tally = tally_of_successes(self.book, spec, status, scan, keeps_stale=True)
            if tally.has_news:
                log.warning("%s: %s", self._name, tally.line())

    def find_all(self, spec: ArraySpec, status: Status, scan: Scan, *, may_have_checkpoints: bool) -> Found:
        """Look up all due items of a PENDING map. The items of an open or chained map are left to `find`."""
        note_forced(self._prefix, status)
        due = list(status.columns.due.nonzero()) if status.renewal else []
        placed = [] if spec.has_late_rows else self._seed(spec, status, due, scan)
        status = with_placed(status, placed or list(self._numbered(status, due)))
        if not spec.has_late_rows:
            self.book.mark(status.columns.due.nonzero(), scan)
        hits = CacheLookUp(spec, status, self.book, self._tally, scan).find_all(may_have_checkpoints)
        if not spec.has_late_rows:
            self.say()
        return Found(placed, hits)

    def find(
        self, spec: ArraySpec, status: Status, scan: Scan, due: list[int], failed: list[int], looked_up: int
    ) -> Found:
        """Look up some items of an open or chained map. Below `looked_up`, the cache may have left a hit."""
        placed = sorted([*self._seed(spec, status, due, scan), *self._numbered(status, failed)])
        status, kept = with_placed(status, placed), {each.index for each in placed if each.is_kept}
        if not (due := [index for index in due if index not in kept]):
            return Found(placed)
        self.book.mark(due, scan)
        return Found(placed, CacheLookUp(spec, status, self.book, self._tally, scan).find(due, looked_up))

    def say(self) -> None:
        """Say once what was kept, and why the rest has run."""
        tally, self._tally = self._tally, Tally()
        if tally.has_news or (self._inherited.renewal and (tally.kept or tally.new)):
            log.warning("%s: %s", self._name, tally.line())

    @cached_property
    def _shelf(self) -> Shelf:
        return Shelf.read(self._prefix, self._inherited)

    @cached_property
    def _matching(self) -> Matching:
        return Matching(self._shelf)

    def _numbered(self, status: Status, indexes: list[int]) -> Iterator[Placed]:
        """Give an unused attempt number to each item whose next number an earlier table has used."""
        for index, phase, attempt, _ in status.subtasks_at(indexes) if status.renewal else ():
            if attempt + (phase is SubtaskPhase.RETRYING) < (first := self._shelf.first_attempt(index)):
                yield Placed(index, first)

    def _seed(self, spec: ArraySpec, status: Status, due: list[int], scan: Scan) -> list[Placed]:
        """Give due items their results from the shelf, unless they have had an attempt in this table."""
        if not status.renewal:
            return []
        table, surroundings = given_table(self._prefix, task_and_prefix(spec)[0]), self.book.surroundings
        names = ItemNames(spec, surroundings, storage.absolute(surroundings.cwd))
        checker = Checker(spec, surroundings, table.constants, facts=names.facts_of(table.constants))
        placed = {each.index: each for each in self._numbered(status, due)}
        with Archive(self._prefix, spec.uid, writable=True) as archive:
            for page in by_page(due):
                rows = dict(table.rows_at(page))
                taken = []
                for index, phase, attempt, _ in status.subtasks_at(page):
                    here = Attempt(index, self._shelf.first_attempt(index))
                    if attempt + (phase is SubtaskPhase.RETRYING) > here.number:
                        continue
                    if phase is SubtaskPhase.PENDING and (row := rows[index]) is not None:
                        item = names.of(index, row)
                        taken.append((here, self._matching.take(item, index, row, checker, self._tally)))
                    else:
                        taken.append((here, None))
                kept = scan.each(partial(_place, archive), taken, is_quick=archive.is_local)
                successes = {}
                for each, made_from in filter(None, kept):
                    placed[each.index], successes[each.index] = each, Success(each.attempt, made_from)
                self.book.put(successes)
            archive.sync()
        return sorted(placed.values())


def _place(archive: Archive, taken: tuple[Attempt, Shelved | None]) -> tuple[Placed, MadeFrom] | None:
    """Give an item its result, as its index's first unused attempt. With no result, clear that attempt."""
    here, shelved = taken
    try:
        if shelved and shelved.home.index == here.index:
            here = shelved.home
        elif shelved:
            archive.save(*here, None, None, evolve(archive.commit(*shelved.home), home=shelved.home))
    except LostResult as error:
        log.warning("item %d runs again: %s", here.index, error.__cause__)
        shelved = None
    if shelved is None:
        # A look-up whose findings were never saved may have left a commit.
        archive.wipe(*here)
        return None
    return Placed(*here, True, shelved.generation, shelved.is_cached), _without_constants(shelved.made_from)


def _without_constants(made_from: MadeFrom) -> MadeFrom:
    """Drop the constants from a result's sources, since they cannot change within one table."""
    if not any(label.startswith("constant:") for label in made_from.shared):
        return made_from
    shared = {label: each for label, each in made_from.shared.items() if not label.startswith("constant:")}
    return MadeFrom(shared, made_from.own)
