"""Does a map's work on storage in the background, so that a round does not wait for it."""

import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from typing import Any

from attrs import Factory, define, evolve, field

from arraynode.background import InBackground, in_background
from arraynode.core.intake import Intake
from arraynode.core.phases import MapPhase
from arraynode.core.spec import ArraySpec
from arraynode.core.status import Status
from arraynode.core.step import Transfer
from arraynode.storage.arrivals.intake import Arrivals
from arraynode.storage.cache.keys import Surroundings
from arraynode.storage.cache.lookup import look_up
from arraynode.storage.cache.scan import Scan
from arraynode.storage.cache.writer import CacheWriter
from arraynode.storage.inputs.staging import (
    OtherRun,
    items_of,
    outdated_copy,
    rows_of_constants,
    task_and_prefix,
)
from arraynode.storage.prefix.final_status import FINAL_STATUS
from arraynode.storage.prefix.leftovers import clear_leftovers
from arraynode.storage.prefix.owner import REFUSED, claim_and_stage, claim_on, own_table
from arraynode.storage.records import recent
from arraynode.storage.repeated import RETRY_SECONDS
from arraynode.storage.results.reading import Result, gather, read_results
from copilot import storage
from copilot.formats import layout
from copilot.formats.task import TaskFile

log = logging.getLogger(__name__)

_OUTDATED_COPY = (
    "item %d runs on the copy of its input %r that was uploaded at the start, though the file has changed "
    "since: to use changed files, start a new map"
)


@define
class Transfers:
    """Serves one map. Every transfer can be repeated, so a new host just starts again."""

    _on_change: Callable[[str], None] | None
    _surroundings: Surroundings
    _needs_uploads: bool
    _background: InBackground = in_background

    _claim: str = field(init=False, default="")
    """Known here before a saved status has it."""
    _items_digest: str = field(init=False, default="")
    _purpose: object = field(init=False, default=None)
    _future: "Future[Sequence[int]] | None" = field(init=False, default=None)
    _scan: Scan = field(init=False, default=Factory(Scan))
    _cache_writer: CacheWriter | None = field(init=False, default=None)
    _arrivals: Arrivals | None = field(init=False, default=None)
    _in_flight: "list[Future[Any]]" = field(init=False, factory=list)
    _started_at: float = field(init=False, default=0.0)
    _waiting: str = field(init=False, default="")

    @property
    def is_busy(self) -> bool:
        """Whether some work on storage had not ended when this round looked."""
        return bool(self._in_flight)

    def advance(self, spec: ArraySpec, status: Status, now: float, *, aborting: bool = False) -> Transfer:
        """Start the transfers that the saved status calls for, and say how they are going."""
        self._in_flight = [future for future in self._in_flight if not future.done()]
        if spec.task is None:
            return Transfer(finished=True)
        return evolve(self._advance(spec, status, now, aborting), claim=self._claim)

    def intake(self, spec: ArraySpec, status: Status, now: float, *, aborting: bool = False) -> Intake:
        """The same for the items of an open or chained map, which come while it runs."""
        if not (spec.has_late_rows and spec.task):
            return Intake()
        if self._arrivals is None:
            submit = partial(self._submit, spec.uid)
            wake = partial(self._on_change or (lambda _: None), spec.uid)
            self._arrivals = Arrivals(spec, self._surroundings, submit, self._background, wake)
        if status.phase is MapPhase.RUNNING and not aborting:
            return self._arrivals.advance(spec, status, now)
        self._arrivals.pause()
        return Intake(ready=0)

    def results(self, spec: ArraySpec, status: Status) -> Iterator[Result]:
        return read_results(spec, status, items_digest=self._items_digest)

    def _advance(self, spec: ArraySpec, status: Status, now: float, aborting: bool) -> Transfer:
        if status.phase is MapPhase.PENDING:
            # A map that is aborted before it has begun leaves the prefix as it is.
            return Transfer() if aborting and not status.has_begun else self._follow(spec, status, now)
        self._scan.stopped = True
        stored = self._store_in_cache(spec, status, now, aborting)
        return Transfer(finished=stored) if status.phase.final else self._follow(spec, status, now)

    def _store_in_cache(self, spec: ArraySpec, status: Status, now: float, aborting: bool) -> bool:
        if not spec.cache or status.done:
            return True
        if self._cache_writer is None or self._cache_writer.generation != status.generation:
            self._cache_writer = CacheWriter(status, self._surroundings, partial(self._submit, spec.uid))
        return self._cache_writer.advance(spec, status, now, aborting=aborting)

    def _follow(self, spec: ArraySpec, status: Status, now: float) -> Transfer:
        purpose = (status.generation, status.phase, spec.task, spec.timeout_seconds)
        if self._future is None or self._purpose != purpose:
            self._purpose, self._future = purpose, self._start(spec, status, now)
        if not self._future.done():
            return Transfer(waiting=self._waiting)
        try:
            hits = self._future.result()
        except storage.StorageUnavailable as error:
            self._waiting = str(error)
            if not 0 <= now - self._started_at < RETRY_SECONDS:
                self._future = self._start(spec, status, now)
            return Transfer(waiting=self._waiting)
        except (ValueError, FileNotFoundError, PermissionError) as error:
            return Transfer(error=str(error))
        except Exception:
            # A full disk, say. It is the host's to report, and the next round tries again.
            self._purpose = None
            raise
        self._waiting = ""
        return Transfer(finished=True, hits=hits)

    def _start(self, spec: ArraySpec, status: Status, now: float) -> "Future[Sequence[int]]":
        self._scan.stopped = True
        self._started_at, self._scan = now, Scan()
        earlier, scan = self._future, self._scan

        def transfer() -> Sequence[int]:
            # The work for an earlier phase or generation may still be writing the same files.
            wait([earlier] if earlier else [])
            claimed = evolve(status, claim=self._claim or status.claim)
            if status.phase is MapPhase.PENDING:
                return self._prepare(spec, claimed, scan)
            if not self._claim:
                recent.forget(task_and_prefix(spec)[1])  # Another process may have staged the prefix anew.
            if status.phase is MapPhase.RUNNING:
                self._confirm(spec, claimed)
            else:
                gather(spec, claimed, items_digest=self._items_digest)
            return ()

        return self._submit(spec.uid, transfer)

    def _submit(self, uid: str, work: Callable[[], Any]) -> "Future[Any]":
        self._in_flight.append(future := self._background(work))
        if on_change := self._on_change:
            future.add_done_callback(lambda _: on_change(uid))
        return future

    def _prepare(self, spec: ArraySpec, status: Status, scan: Scan) -> Sequence[int]:
        (_, prefix), cwd = task_and_prefix(spec), self._surroundings.cwd
        items = items_of(spec, cwd) or rows_of_constants(spec)
        uploads = self._needs_uploads or spec.pod is not None
        try:
            self._items_digest = claim_and_stage(spec, items, status, uploads=uploads, cwd=cwd).digest
        except OtherRun:
            self._claim = status.claim or REFUSED
            raise
        self._claim = claim_on(prefix)
        if status.generation and (outdated := outdated_copy(spec, status, cwd)):
            log.warning(_OUTDATED_COPY, *outdated)
        if not scan.stopped:  # Otherwise this generation may have ended, and left its own.
            storage.remove_file(storage.join(prefix, FINAL_STATUS))
        has_no_checkpoints = clear_leftovers(spec, status, self._surroundings, scan)
        recent.forget(prefix)
        _write_task_file(spec)
        return look_up(spec, status, self._surroundings, scan, may_have_checkpoints=not has_no_checkpoints)

    def _confirm(self, spec: ArraySpec, status: Status) -> None:
        """For a map that runs, which does not wait for this. Only a prefix that is another's fails it."""
        try:
            own_table(evolve(spec, items=None), status, adopt=True)
            self._claim = claim_on(task_and_prefix(spec)[1])
            _write_task_file(spec)
        except (OtherRun, storage.StorageUnavailable):
            raise
        except (OSError, ValueError) as error:
            log.warning("the prefix of map %s cannot be checked: %s", spec.uid, error)


def _write_task_file(spec: ArraySpec) -> None:
    """It holds what `arraynode-copilot run` needs beside the item table."""
    task, prefix = task_and_prefix(spec)
    data = f"{TaskFile(spec.uid, task.command, task.outputs, spec.timeout_seconds).encode()}\n".encode()
    with suppress(FileNotFoundError):
        if storage.read_bytes(layout.task_url(prefix)) == data:
            return
    storage.write_bytes(layout.task_url(prefix), data)
