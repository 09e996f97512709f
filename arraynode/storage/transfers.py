"""Does a map's work on storage in the background, so that a round does not wait for it."""

import logging
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

from attrs import define, evolve, field

from arraynode.background import InBackground, in_background
from arraynode.core.intake import Intake
from arraynode.core.phases import MapPhase
from arraynode.core.sizes import ItemSizes
from arraynode.core.spec import ArraySpec
from arraynode.core.status import Status
from arraynode.core.step import Transfer
from arraynode.storage.arrivals.intake import Arrivals
from arraynode.storage.arrivals.stream import RowStream
from arraynode.storage.inputs.sizes import SizeReader
from arraynode.storage.inputs.staging import (
    OtherRun,
    copy_mended_files,
    items_of,
    outdated_copies,
    remove_unused_copies,
    rows_of_constants,
    stage_function,
    task_and_prefix,
)
from arraynode.storage.keeping import Keeper
from arraynode.storage.lookup import Found, LookUp
from arraynode.storage.prefix.leftovers import clear_leftovers
from arraynode.storage.prefix.owner import REFUSED, claim_and_stage, claim_on, own_table
from arraynode.storage.prefix.renewal import left_items, make_way, remove_left_items
from arraynode.storage.prefix.statuses import FINAL_STATUS
from arraynode.storage.records import recent
from arraynode.storage.repeated import RepeatedWork
from arraynode.storage.results.reading import Result, gather, read_results
from arraynode.storage.scan import Scan, ScanStopped
from arraynode.storage.sources.book import SourceBook
from arraynode.storage.surroundings import Surroundings
from copilot import storage
from copilot.formats import layout
from copilot.formats.task import TaskFile
from copilot.storage import fence
from copilot.storage.fence import Fence

log = logging.getLogger(__name__)

_STOP_SECONDS = 5.0
"""How long a map that has ended waits for a transfer that hangs."""
_OUTDATED_COPY = (
    "item %d runs on the copy of a file that has changed since it was uploaded: "
    "to use changed files, bring the map up to date"
)


@define
class Transfers:
    """The work on storage of one map. Every transfer can be repeated, so a new host just starts again."""

    _on_change: Callable[[str], None] | None
    _surroundings: Surroundings
    _background: InBackground = in_background

    _claim: str = field(init=False, default="")
    """The map's claim on its prefix, which is known here before a saved status has it."""
    _items_digest: str = field(init=False, default="")
    _scan: Scan = field(init=False, factory=Scan)
    _work: RepeatedWork | None = field(init=False, default=None)
    _look_up: LookUp | None = field(init=False, default=None)
    _keeper: Keeper | None = field(init=False, default=None)
    _arrivals: Arrivals | None = field(init=False, default=None)
    _sizes: SizeReader | None = field(init=False, default=None)
    _staging_fence: Fence = field(init=False, factory=Fence)
    _stopping_since: float | None = field(init=False, default=None)
    _in_flight: "set[Future[Any]]" = field(init=False, factory=set)

    @property
    def is_busy(self) -> bool:
        """Whether some work on storage had not ended when this round looked."""
        return bool(self._in_flight)

    @property
    def writes(self) -> "list[Future[Any]]":
        return list(self._in_flight.copy())

    def advance(self, spec: ArraySpec, status: Status, now: float, *, aborting: bool = False) -> Transfer:
        """Start the transfers that the saved status calls for, and say how they are going."""
        self._in_flight -= {future for future in self._in_flight if future.done()}
        if spec.task is None:
            return Transfer(finished=True)
        if status.phase is not MapPhase.PENDING:
            self._scan.stopped |= status.phase is not MapPhase.RUNNING
            is_stored = self._keep_successes(spec, status, now, aborting)
            if status.phase.final:
                return Transfer(finished=self._has_stopped(status, now) and is_stored, claim=self._claim)
        elif aborting and not status.has_begun:
            # A map that is aborted before it has begun leaves the prefix as it is.
            return Transfer(claim=self._claim)

        work = self._work = self._work or RepeatedWork(self._waking(spec.uid))
        if work.begin((status.generation, status.phase, spec.task, spec.timeout_seconds)):
            self._scan.stopped, self._scan = True, Scan()
            self._staging_fence = Fence(within=fence.current())
        with self._staging_fence.applied():
            found = work.once(partial(self._transfer, spec, status, self._scan), now)
        if found is None:
            return Transfer(error=work.error, waiting=work.waiting, claim=self._claim)
        if self._sizes and spec.size_placeholders and status.phase is MapPhase.RUNNING:
            return Transfer(error=self._sizes.work.error, claim=self._claim)
        return Transfer(finished=True, placed=found.placed, hits=found.hits, claim=self._claim)

    def sizes(self, spec: ArraySpec, status: Status, now: float, worker_seconds: float) -> ItemSizes | str:
        """Return what the items ask for, or while that is being read, why storage is waited for."""
        self._sizes = self._sizes or SizeReader(self._waking(spec.uid), worker_seconds)
        return self._sizes.advance(spec, status, now) or self._sizes.work.waiting

    def intake(self, spec: ArraySpec, status: Status, now: float, *, aborting: bool = False) -> Intake:
        """Start the work that brings an open or chained map its items, and say which have come."""
        if not (spec.has_late_rows and spec.task):
            return Intake()
        if self._arrivals is None:
            submit, wake = self._waking(spec.uid), partial(self._on_change or (lambda _: None), spec.uid)
            stream = RowStream(spec, submit, self._background, wake, self._surroundings.cwd)
            self._arrivals = Arrivals(stream, self._surroundings, submit)
        if status.phase is MapPhase.RUNNING and not aborting:
            return self._arrivals.advance(spec, status, self._look_up_for(spec, status), now)
        self._arrivals.pause()
        if self._look_up and status.phase is not MapPhase.PENDING:
            self._look_up.say()
        return Intake(ready=0)

    def results(self, spec: ArraySpec, status: Status) -> Iterator[Result]:
        return read_results(spec, status, items_digest=self._items_digest)

    def _has_stopped(self, status: Status, now: float) -> bool:
        """Return whether the last phase's work is over or given up on. A first staging is broken off."""
        if not (self._work and self._work.is_under_way):
            self._stopping_since = None
            return True
        if not (status.has_begun or status.renewal):
            self._staging_fence.close()
        if self._stopping_since is None:
            self._stopping_since = now
        return not 0 <= now - self._stopping_since < _STOP_SECONDS

    def _look_up_for(self, spec: ArraySpec, status: Status) -> LookUp:
        if self._look_up is None or self._look_up.generation != status.generation:
            self._look_up = LookUp(spec, status, SourceBook(spec, status, self._surroundings))
        return self._look_up

    def _keep_successes(self, spec: ArraySpec, status: Status, now: float, aborting: bool) -> bool:
        if status.done or ((book := self._look_up_for(spec, status).book).named.is_empty and not spec.cache):
            return True
        if self._keeper is None or self._keeper.book is not book:
            self._keeper = Keeper(spec, status, book, self._waking(spec.uid))
        return self._keeper.advance(spec, status, now, aborting=aborting)

    def _waking(self, uid: str) -> InBackground:
        """Return a way into the background that counts as busy, and that wakes the map after each call."""
        # With no reference back to this object, a node that is dropped is freed at once.
        background, in_flight, on_change = self._background, self._in_flight, self._on_change

        def submit(work: Callable[[], Any]) -> "Future[Any]":
            in_flight.add(future := background(work))
            if on_change:
                future.add_done_callback(lambda _: on_change(uid))
            return future

        return submit

    def _transfer(self, spec: ArraySpec, status: Status, scan: Scan) -> Found:
        """Do the work of the map's phase. Only a PENDING map finds results."""
        status = evolve(status, claim=self._claim or status.claim)
        if status.phase is MapPhase.PENDING:
            return self._prepare(spec, status, scan)
        if not self._claim:
            recent.forget(task_and_prefix(spec)[1])  # Another process may have staged the prefix anew.
        if status.phase is MapPhase.RUNNING:
            self._confirm(spec, status, scan)
        else:
            gather(spec, status, items_digest=self._items_digest)
        return Found()

    def _prepare(self, spec: ArraySpec, status: Status, scan: Scan) -> Found:
        (_, prefix), cwd = task_and_prefix(spec), self._surroundings.cwd
        make_way(spec, status, scan)
        items = items_of(spec, cwd) or left_items(spec, status) or rows_of_constants(spec)
        uploads = self._surroundings.needs_uploads or spec.pod is not None
        try:
            self._items_digest = claim_and_stage(spec, items, status, uploads=uploads, cwd=cwd).digest
        except OtherRun:
            self._claim = status.claim or REFUSED
            raise
        self._claim = claim_on(prefix)
        self._renew_inputs(spec, status)
        if not scan.stopped:  # A generation that has ended meanwhile may have left its own final status.
            storage.remove_if_there(storage.join(prefix, FINAL_STATUS))
        has_no_checkpoints = clear_leftovers(spec, status, self._surroundings, scan)
        recent.forget(prefix)
        stage_function(spec, replace=True)
        _write_task_file(spec)
        look_up = self._look_up = LookUp(spec, status, SourceBook(spec, status, self._surroundings))
        look_up.open(spec, scan)
        return look_up.find_all(spec, status, scan, may_have_checkpoints=not has_no_checkpoints)

    def _renew_inputs(self, spec: ArraySpec, status: Status) -> None:
        if not status.generation:
            return
        due, cwd = list(status.columns.due.nonzero()), self._surroundings.cwd
        copy_mended_files(spec, due, cwd)
        if spec.has_late_rows and (index := next(outdated_copies(spec, due, cwd), None)) is not None:
            log.warning(_OUTDATED_COPY, index)
        if status.renewal and not status.has_begun:
            remove_left_items(spec, status)
            remove_unused_copies(spec)

    def _confirm(self, spec: ArraySpec, status: Status, scan: Scan) -> None:
        """Check that a RUNNING map owns its prefix. The map runs meanwhile, and only a takeover fails it."""
        try:
            own_table(evolve(spec, items=None), status, adopt=True)
            self._claim = claim_on(task_and_prefix(spec)[1])
            stage_function(spec, replace=False)
            _write_task_file(spec)
            if self._look_up:
                self._look_up.open(spec, scan)
        except ScanStopped:
            pass
        except (OtherRun, storage.StorageUnavailable):
            raise
        except (OSError, ValueError) as error:
            log.warning("the prefix of map %s cannot be checked: %s", spec.uid, error)


def _write_task_file(spec: ArraySpec) -> None:
    """Store what `arraynode-copilot run` needs beside the item table, unless that is there already."""
    task, prefix = task_and_prefix(spec)
    file = TaskFile(spec.uid, task.command, task.outputs, spec.timeout_seconds, task.digest)
    data = f"{file.encode()}\n".encode()
    with suppress(FileNotFoundError):
        if storage.read_bytes(layout.task_url(prefix)) == data:
            return
    storage.write_bytes(layout.task_url(prefix), data)
