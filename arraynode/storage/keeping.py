"""Settles the sources of the successes that saved statuses show, and stores them in the cache, in passes."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import filterfalse

from attrs import evolve
from bitarray.util import zeros

from arraynode.background import InBackground
from arraynode.core.phases import MapPhase, SubtaskPhase
from arraynode.core.spec import ArraySpec
from arraynode.core.status import Status
from arraynode.storage.cache.writer import CacheWriter
from arraynode.storage.inputs.staging import task_and_prefix
from arraynode.storage.prefix.owner import own_table
from arraynode.storage.records.archive import Archive
from arraynode.storage.repeated import RepeatedWork
from arraynode.storage.scan import FailureLimit, Scan, ScanStopped
from arraynode.storage.sources.book import SourceBook
from arraynode.storage.sources.pages import by_page

ABORT_SECONDS = 3.0
"""How long an aborted map waits for what is left to store."""
STALL_SECONDS = 300.0
"""How long any other map that has ended waits while nothing gets stored."""
_PAUSE_SECONDS = 0.5
_PAUSE_AFTER_FAILURE_SECONDS = 30.0
# A pass begins by going through all successes, so a large map makes fewer passes.
_PAUSE_SECONDS_PER_ITEM = 5e-6


class Keeper:
    """Keeps one generation's successes. A failure is only a warning, since the next request settles too."""

    def __init__(self, spec: ArraySpec, status: Status, book: SourceBook, background: InBackground) -> None:
        self.book, self._passes = book, RepeatedWork(background)
        self._settled = zeros(status.size)
        """The subtasks that are stored, or never will be."""
        self._inherited, self._scan = status, Scan()
        place = "stored in the cache" if spec.cache else "recorded with their sources"
        self._failures = FailureLimit(f"some results are not {place}")
        self._started_at, self._is_last, self._failed = -math.inf, False, False
        self._progress: tuple[object, float] = (None, 0.0)

    def advance(self, spec: ArraySpec, status: Status, now: float, *, aborting: bool) -> bool:
        """Start a pass if one is due. Return True once the map need not wait for any more passes."""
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
        book, scan = self.book, self._scan
        if not book.named.is_empty:
            own_table(evolve(spec, items=None), status)
            book.open(scan)
        with Archive(task_and_prefix(spec)[1], spec.uid) as archive:
            writer = CacheWriter(spec, self._inherited, book, archive, scan) if spec.cache else None
            for page in self._pages(status):
                made = book.settled(status, page, scan)
                if writer is None:
                    self._settled[page] = 1
                    continue
                for index, is_dealt_with in writer.store(status, made, self._failures):
                    self._settled[index] = is_dealt_with
                    self._failed |= not is_dealt_with
                    if self._failures.is_reached:
                        return

    def _pages(self, status: Status) -> Iterator[list[int]]:
        successes = status.columns.phase.find(SubtaskPhase.SUCCEEDED.value)
        return by_page(filterfalse(self._settled.__getitem__, successes))

    def _fail(self, error: Exception) -> None:
        self._failed = True
        self._failures.fail(error)
