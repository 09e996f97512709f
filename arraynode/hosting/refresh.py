"""Brings a map up to date: decides whether anything is new or stale, and makes the generation that runs it.

A repeated `run`, `submit(refresh=True)` and the retry of a map whose upstream has changed all come here.
"""

from collections.abc import Iterator
from itertools import chain

from attrs import Factory, evolve, frozen

from arraynode.core.generations import renewed
from arraynode.core.spec import ArraySpec
from arraynode.core.status import Status
from arraynode.hosting.stores.store import SavedMap
from arraynode.items.sources import Items
from arraynode.storage.inputs.staging import task_and_prefix
from arraynode.storage.prefix.owner import claim_on, own_table
from arraynode.storage.prefix.renewal import leave_items
from arraynode.storage.scan import Scan
from arraynode.storage.sources.book import SourceBook
from arraynode.storage.sources.checking import Checker
from arraynode.storage.sources.shelf import ItemNames, Matching, Shelf
from arraynode.storage.sources.shelving import next_shelf
from arraynode.storage.sources.survey import mended_items, tally_of_successes
from arraynode.storage.surroundings import Surroundings
from copilot import storage
from copilot.sources.observer import Stamps
from copilot.sources.tally import Tally

ENDED_FOR_REFRESH = "it is being brought up to date"
"""Why a generation that had not ended is aborted."""


@frozen
class Refresh:
    """A request for the results of `spec`, made to a map that may so far have had other items."""

    spec: ArraySpec
    surroundings: Surroundings
    keeps_stale: bool
    changed: Stamps = Factory(dict)
    """The facts that the request itself changes, for every result."""

    def survey(self, saved: SavedMap, *, is_dry: bool = False) -> tuple[bool, Tally]:
        """Return whether a changed source makes any of the same items run, and a tally of the successes."""
        status = saved.status
        if not status.has_begun:
            return False, Tally()
        own_table(evolve(saved.spec, items=None), status)
        book, scan = self._book(saved, is_dry), Scan()
        tally = tally_of_successes(book, self.spec, status, scan, keeps_stale=self.keeps_stale)
        is_mended = next(mended_items(book, self.spec, status, scan), None) is not None
        return bool(tally.stale or is_mended or self.changed), tally

    def applied_to(self, saved: SavedMap, items: Items | None = None) -> SavedMap:
        """Return the next generation of a map that is done. `items` are those that the spec does not hold."""
        status, (_, prefix) = saved.status, task_and_prefix(saved.spec)
        if status.has_begun:
            own_table(evolve(saved.spec, items=None), status)
        if status.has_begun or status.renewal or (status.claim and claim_on(prefix) == status.claim):
            renewal = self._shelf(saved, is_dry=False).write(prefix)
            if items:
                leave_items(self.spec, renewal, items)
            following = renewed(status, self.spec, renewal)
        else:  # The map never took its prefix.
            following = Status.initial(self.spec)
            following = evolve(following, revision=status.revision + 1, generation=status.generation + 1)
        return evolve(saved, spec=self.spec, status=following, abort_reason=None)

    def indexes_to_run(self, saved: SavedMap, items: Items, tally: Tally) -> Iterator[int]:
        """Yield the indexes of the items that the next generation would run. Nothing is written."""
        constants, matching = (
            task_and_prefix(self.spec)[0].constants,
            Matching(self._shelf(saved, is_dry=True)),
        )
        names = ItemNames(self.spec, self.surroundings, storage.absolute(self.surroundings.cwd))
        checker = Checker(self.spec, self.surroundings, constants, facts=names.facts_of(constants))
        for index, row in enumerate(items.rows()):
            row = dict(chain(constants.items(), row.items()))
            if matching.take(names.of(index, row), index, row, checker, tally) is None:
                yield index

    def _shelf(self, saved: SavedMap, *, is_dry: bool) -> Shelf:
        shelf = next_shelf(self._book(saved, is_dry), saved.spec, saved.status, self.changed)
        return evolve(shelf, keeps_stale=self.keeps_stale)

    def _book(self, saved: SavedMap, is_dry: bool) -> SourceBook:
        """Open the map's sources, read-only until the map is done, since until then its node writes them."""
        is_read_only = is_dry or not saved.status.done
        return SourceBook(saved.spec, saved.status, self.surroundings, is_read_only=is_read_only)
