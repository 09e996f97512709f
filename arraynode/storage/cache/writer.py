"""Stores the successes that saved statuses show, in passes, while the map goes on."""

import math
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import filterfalse, groupby

from bitarray.util import zeros

from arraynode.background import InBackground
from arraynode.core.jobs import Attempt
from arraynode.core.phases import MapPhase, SubtaskPhase
from arraynode.core.spec import ArraySpec
from arraynode.core.status import Status
from arraynode.storage.cache.contents import stamp_of
from arraynode.storage.cache.entries import Entries
from arraynode.storage.cache.keys import KEY_BYTES, NO_NOTE, PAGE, Keys, Surroundings, read_notes
from arraynode.storage.cache.scan import FailureLimit, Scan, ScanStopped
from arraynode.storage.inputs.staging import task_and_prefix
from arraynode.storage.records.archive import Archive
from arraynode.storage.repeated import RepeatedWork
from copilot.formats.table import ItemTable

ABORT_SECONDS = 3.0
"""How long an aborted map waits for what is left to store."""
STALL_SECONDS = 300.0
"""How long any other map that has ended waits while nothing gets stored."""
_PAUSE_SECONDS = 0.5
_PAUSE_AFTER_FAILURE_SECONDS = 30.0
# A pass begins by going through all successes, so a large map makes fewer passes.
_PAUSE_SECONDS_PER_ITEM = 5e-6


class CacheWriter:
    """Fills the cache for one generation of one map. Whatever goes wrong here is only a warning."""

    def __init__(self, status: Status, surroundings: Surroundings, background: InBackground) -> None:
        self.generation = status.generation
        self._surroundings, self._passes = surroundings, RepeatedWork(background)
        self._settled = zeros(status.size)
        """The subtasks that are stored, or never will be."""
        self._inherited = status.columns.phase
        """The phases when this host came. An earlier host may have stored those successes."""
        self._scan = Scan()
        self._failures = FailureLimit("some results are not stored in the cache")
        self._started_at, self._is_last, self._failed = -math.inf, False, False
        self._progress: tuple[object, float] = (None, 0.0)

    def advance(self, spec: ArraySpec, status: Status, now: float, *, aborting: bool) -> bool:
        """Start a pass if one is due. Returns whether the map need wait no longer."""
        self._settled.extend(zeros(status.size - len(self._settled)))
        # A job that is being stopped may yet turn out to have committed.
        is_over = status.phase.final and not status.columns.held.count(1)
        self._passes.result()
        if not self._passes.is_running:
            if self._is_last or (status.phase.final and not status.counts()[SubtaskPhase.SUCCEEDED]):
                return is_over
            if is_over or self._is_due(status, now):
                self._started_at, self._is_last, self._failed = now, is_over, False
                self._failures.reset()
                self._passes.start(partial(self._run, spec, status), now)
        return is_over and self._gives_up(now, aborting or status.phase is MapPhase.ABORTED)

    def _is_due(self, status: Status, now: float) -> bool:
        pause = _PAUSE_AFTER_FAILURE_SECONDS if self._failed else _PAUSE_SECONDS
        rested = not 0 <= now - self._started_at < pause + status.size * _PAUSE_SECONDS_PER_ITEM
        return rested and status.columns.phase.count(SubtaskPhase.SUCCEEDED.value) > self._settled.count()

    def _gives_up(self, now: float, aborting: bool) -> bool:
        mark = "abort" if aborting else self._scan.ticks
        if mark != self._progress[0] or now < self._progress[1]:
            self._progress = mark, now
        if now - self._progress[1] >= (ABORT_SECONDS if aborting else STALL_SECONDS):
            self._scan.stopped = True
            self._failures.warn("the map was aborted" if aborting else "it does not answer")
        return self._scan.stopped

    def _run(self, spec: ArraySpec, status: Status) -> None:
        try:
            self._store_all(spec, status)
        except ScanStopped:
            pass
        except Exception as error:
            self._fail(error)

    def _store_all(self, spec: ArraySpec, status: Status) -> None:
        task, prefix = task_and_prefix(spec)
        table = ItemTable(prefix)
        keys = Keys(spec, task, table, self._surroundings)
        with Archive(prefix, spec.uid) as archive:
            entries = Entries(str(spec.cache), task, archive, self._scan.tick)
            for page in self._pages(status):
                # Stamps are taken after the status was saved, so they hold for each of its successes.
                store = partial(self._store, table, keys, entries, cache(stamp_of))
                for _ in self._scan.each(store, self._noted(table, status, page)):
                    if self._failures.is_reached:
                        return

    def _pages(self, status: Status) -> Iterator[list[int]]:
        left = filterfalse(self._settled.__getitem__, status.columns.phase.find(SubtaskPhase.SUCCEEDED.value))
        return (list(page) for _, page in groupby(left, lambda index: index // PAGE))

    def _noted(self, table: ItemTable, status: Status, page: list[int]) -> Iterator[tuple[Attempt, bytes]]:
        """Yield each success of the page with its note. A hit has no note, nor has an item with no key."""
        try:
            note_of = read_notes(table.prefix, page[0], page[-1], self.generation if table.grows else None)
        except FileNotFoundError:
            if table.grows:
                self._settled[page] = 1
                return
            raise ValueError("the map began without a cache") from None
        for subtask in status.subtasks_at(page):
            if (note := note_of(subtask.index)) == NO_NOTE:
                self._settled[subtask.index] = 1
            else:
                yield Attempt(subtask.index, subtask.attempt), note

    def _store(
        self,
        table: ItemTable,
        keys: Keys,
        entries: Entries,
        stamps: Callable[[str, str], str],
        item: tuple[Attempt, bytes],
    ) -> None:
        (attempt, note), index = item, item[0].index
        key = note[:KEY_BYTES]
        try:
            row = table.row(index) if keys.has_files else {}
            if keys.sealed(index, row, key, stamps) != note:
                raise ValueError(f"the inputs of item {index} changed after the map began, or its task did")
            inherited = index < self._inherited.size and self._inherited.take([index]) == [
                SubtaskPhase.SUCCEEDED.value
            ]
            if not (inherited and entries.holds(key)):
                entries.store(key, attempt)
            self._failures.reset()
        except (ValueError, FileNotFoundError) as error:
            self._failures.warn(error)
        except OSError as error:
            self._fail(error)
            return
        self._settled[index] = 1

    def _fail(self, error: Exception) -> None:
        self._failed = True
        self._failures.fail(error)
