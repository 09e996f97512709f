"""Stages a map's items, uses its cache and gathers its results in the background. A round does not wait."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from functools import partial

from arraynode.core.phases import MapPhase
from arraynode.core.spec import ArraySpec
from arraynode.core.status import Status
from arraynode.core.step import Transfer
from arraynode.storage.cache.keys import Surroundings
from arraynode.storage.cache.lookup import look_up
from arraynode.storage.cache.scan import Scan
from arraynode.storage.cache.writer import CacheWriter
from arraynode.storage.overlap import in_background
from arraynode.storage.results import gather
from arraynode.storage.staging import stage, task_file_of, write_task_file
from copilot.formats.task import TaskFile
from copilot.storage import StorageUnavailable

RETRY_SECONDS = 2.0


class Transfers:
    """Serves one map. Every transfer can be repeated, so a new host just starts again."""

    def __init__(self, on_change: Callable[[str], None] | None, surroundings: Surroundings | None) -> None:
        self._on_change = on_change or (lambda _uid: None)
        self._surroundings = surroundings or Surroundings()
        self._purpose: tuple[int, MapPhase] | None = None
        self._future: Future[Sequence[int] | None] = Future()
        self._future.set_result(None)
        self._lookup = Scan()
        self._cache_writer: CacheWriter | None = None
        self._task_file: TaskFile | None = None
        self._started_at = 0.0
        self._waiting = ""

    def advance(self, spec: ArraySpec, status: Status, now: float, *, aborting: bool = False) -> Transfer:
        """Start the transfers that the saved status calls for, and say how they are going."""
        if spec.task is None or spec.output_prefix is None:
            return Transfer(finished=True)
        if status.phase is MapPhase.PENDING:
            return self._follow(spec, status, now)
        self._lookup.stopped = True
        if status.phase is MapPhase.RUNNING and self._future.done():
            task_file = task_file_of(spec, spec.task)
            if task_file != self._task_file or self._future.exception():
                self._task_file = task_file
                self._future = in_background(partial(write_task_file, spec.output_prefix, task_file))
        stored = self._keep(spec, status, now, aborting)
        if status.phase is MapPhase.GATHERING:
            return self._follow(spec, status, now)
        return Transfer(finished=stored)

    def _keep(self, spec: ArraySpec, status: Status, now: float, aborting: bool) -> bool:
        if not spec.cache or status.done:
            return True
        if self._cache_writer is None or self._cache_writer.generation != status.generation:
            self._cache_writer = CacheWriter(status, self._surroundings, partial(self._on_change, spec.uid))
        return self._cache_writer.advance(spec, status, now, aborting=aborting)

    def _follow(self, spec: ArraySpec, status: Status, now: float) -> Transfer:
        if self._purpose != (status.generation, status.phase):
            self._start(spec, status, now)
        if not self._future.done():
            return Transfer(waiting=self._waiting)
        try:
            hits = self._future.result()
        except StorageUnavailable as error:
            self._waiting = str(error)
            if not 0 <= now - self._started_at < RETRY_SECONDS:
                self._start(spec, status, now)
            return Transfer(waiting=self._waiting)
        except (ValueError, FileNotFoundError, PermissionError) as error:
            return Transfer(error=str(error))
        except Exception:
            # A full disk, say. It is the host's to report, and the next round tries again.
            self._purpose = None
            raise
        self._waiting = ""
        return Transfer(finished=True, hits=hits or ())

    def _start(self, spec: ArraySpec, status: Status, now: float) -> None:
        self._purpose, self._started_at = (status.generation, status.phase), now
        if status.phase is MapPhase.PENDING:
            self._lookup = Scan()
            self._future = in_background(partial(self._prepare, spec, status, self._lookup, self._future))
        else:
            self._future = in_background(partial(gather, spec, status))
        self._future.add_done_callback(lambda _: self._on_change(spec.uid))

    def _prepare(
        self, spec: ArraySpec, status: Status, scan: Scan, earlier: "Future[Sequence[int] | None]"
    ) -> Sequence[int]:
        # The look-up of an aborted generation may still be writing the same attempts.
        wait([earlier])
        stage(spec)
        if spec.task and spec.output_prefix:
            self._task_file = task_file_of(spec, spec.task)
            write_task_file(spec.output_prefix, self._task_file)
        return look_up(spec, status, self._surroundings, scan)
