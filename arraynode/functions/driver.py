"""One call of `map` or `imap`: a map on a loop of its own, which the caller's thread keeps going."""

import hashlib
import os
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

from attrs import evolve

from arraynode.core.generations import taken_over
from arraynode.core.phases import MapPhase
from arraynode.core.status import Status
from arraynode.executors import BackendExecutor, Executor, traits_of
from arraynode.functions import folder_v1
from arraynode.functions.as_commands import CommandBackend, spec_of_jobs, sweep
from arraynode.functions.backend import CallBackend
from arraynode.functions.calls import Calls
from arraynode.functions.fingerprint import Fingerprint
from arraynode.functions.folder import FunctionFolder
from arraynode.functions.in_workers import WorkerBackend
from arraynode.functions.items import Described, Encoder, ListedItems, StreamedItems
from arraynode.functions.packing import Packer
from arraynode.functions.request import Request
from arraynode.functions.retrying import retry_test
from arraynode.functions.worker.pool import WorkerPool
from arraynode.hosting.executors import kind_of
from arraynode.hosting.loop.loop import LOOK_SECONDS, Loop
from arraynode.hosting.places.folder import STORE, UNNAMED_RUNS
from arraynode.hosting.plan import Function, Plan
from arraynode.hosting.run import Run
from arraynode.hosting.stores.folder import DEFAULT_PREFIX, FolderStore
from arraynode.hosting.stores.store import MemoryStore, SavedMap, Store, read_existing
from arraynode.report.progress import Progress
from copilot import storage

_SHORTEST_TURN_SECONDS = 0.001
_LONGEST_TURN_SECONDS = 0.02
_STATUS_SECONDS = 0.005


class MapCall:
    """All that it opens is closed with `stack`, which first ends the map if that has not ended."""

    def __init__(
        self, request: Request, items: list[Any] | Iterator[Any], stack: ExitStack, *, keep_going: bool
    ) -> None:
        self._request, self._stack = request, stack
        size = len(items) if isinstance(items, list) else None
        plan = request.plan(size, keep_going=keep_going)
        self._display = stack.enter_context(Progress(bar=request.progress, stays=True))
        self.calls = Calls(retry_test(request.retry_on), self._display)
        self._folder, code = self._open_folder(plan)
        self._executor: Executor | None = None
        if not request.is_local:
            self._executor, plan = self._open_executor(plan)
        packer = Packer(request.function, request.setup, elsewhere=traits_of(self._executor).needs_uploads)
        encoder = Encoder(packer.dump_item, code.of_item if code else None, request.spreads)
        self.calls.states += bytes(size or 0)
        store, plan = self._open_store(plan, items if isinstance(items, list) else None, encoder)

        self.stream: StreamedItems | None = None
        source: ListedItems | StreamedItems
        if isinstance(items, list):
            source = ListedItems(items, encoder)
        else:
            source = self.stream = StreamedItems(items, encoder, request.window(plan.spec))
            stack.callback(source.close)
        settings = request.settings(packer.packed, size, is_kept=self._folder is not None)
        self._backend: CallBackend
        if self._executor:
            self._jobs = spec_of_jobs(plan.spec, self._jobs_root(plan), _python_of(self._executor))
            self._backend = CommandBackend(self.calls, source.pack, settings, self._executor, self._jobs)
        else:
            self._backend = WorkerBackend(self.calls, WorkerPool(settings, source.pack))
        self.status: Status = read_existing(store, plan.spec.uid).status
        self._news_at, self._read_at = time.monotonic(), 0.0
        self._start(store, plan.spec.uid)

    def advance(self, *, waits: bool = True) -> None:
        """Do what is to be done, and wait a moment for news. Raises what ends the whole map."""
        if self.stream:
            self._take_new_items(self.stream)
        # The loop answers news within milliseconds, so turns are short after news and grow from there.
        quiet_seconds = time.monotonic() - self._news_at
        seconds = min(max(quiet_seconds / 4, _SHORTEST_TURN_SECONDS), _LONGEST_TURN_SECONDS)
        if self._backend.work(seconds * waits):
            self._news_at = time.monotonic()
        if time.monotonic() >= self._read_at + _STATUS_SECONDS:
            self._read_at, before, self.status = time.monotonic(), self.status, self._run.status
            self._loop.check(self.status.uid)
            self._display.update(self.status)
            if self.status is not before:
                self.calls.note_failed(self.status)

    def why_it_ended(self) -> BaseException:
        """For a map that is done, and has not given all its results."""
        if self.calls.failed and not self._run.spec.keep_going:
            return self.calls.ended[min(self.calls.failed)]  # type: ignore[no-any-return]
        if self.stream and self.stream.error and self.status.phase is not MapPhase.ABORTED:
            return self.stream.error
        return RuntimeError(f"the map ended as {self.status.phase.label}: {self.status.reason}")

    def _open_folder(self, plan: Plan) -> tuple[FunctionFolder | None, Fingerprint | None]:
        request = self._request
        if request.dir is None and request.is_local:
            return None, None
        if request.dir is None:
            # Jobs outlive a caller that is killed. The same call again finds this folder, and so them.
            place = _function_of(plan).jobs_root or plan.spec.uid
            path = Path(UNNAMED_RUNS, f"map-{hashlib.sha256(os.fsencode(place)).hexdigest()[:12]}")
        else:
            path = Path(request.dir)
        code = Fingerprint(request.function, request.setup)
        self._is_swept, home = True, path.absolute()
        removal = self._stack.enter_context(ExitStack())
        folder = FunctionFolder(path, code, self.calls, self._stack, reuses_any=request.reuse == "always")
        if request.dir is None:
            self._is_swept = folder.latest is None
            removal.callback(self._remove_folder, home)
        return folder, code

    def _remove_folder(self, path: Path) -> None:
        if self._is_swept:
            shutil.rmtree(path)
            with suppress(OSError):
                path.parent.rmdir()

    def _open_executor(self, plan: Plan) -> tuple[Executor, Plan]:
        assert self._folder is not None
        if isinstance(executor := self._request.executor, str):
            latest, kind = self._folder.latest, kind_of(plan)
            earlier = latest.plan if latest and latest.plan.executor == plan.executor else None
            _check_root(plan, needs_uploads=kind.needs_uploads)
            of_jobs = evolve(plan, spec=spec_of_jobs(plan.spec, self._jobs_root(plan), "python3"))
            kind.check(evolve(of_jobs, function=None))
            settled = kind.settle(of_jobs, lambda: None if latest and latest.status.done else earlier)
            plan = evolve(settled, spec=evolve(plan.spec, pod=settled.spec.pod))
            executor = self._stack.enter_context(kind.open(plan, ""))
        _check_root(plan, needs_uploads=traits_of(executor).needs_uploads)
        return executor, plan

    def _jobs_root(self, plan: Plan) -> str:
        assert self._folder is not None
        return storage.absolute(_function_of(plan).jobs_root or os.fspath(self._folder.path / DEFAULT_PREFIX))

    def _open_store(self, plan: Plan, items: list[Any] | None, encoder: Encoder) -> tuple[Store, Plan]:
        if (folder := self._folder) is None:
            memory = MemoryStore()
            memory.write(SavedMap(spec=plan.spec, status=Status.initial(plan.spec)), replacing=None)
            return memory, plan
        request, latest, status = self._request, folder.latest, None
        described = Described([], []) if items is None else encoder.describe(items)
        may_go_on = items is not None and latest is not None and self._is_in_same_place(latest.plan, plan)
        if latest and may_go_on and folder.go_on_with_latest(described.keys):
            plan = evolve(plan, spec=evolve(plan.spec, uid=latest.spec.uid, batch=latest.spec.batch))
            status = taken_over(latest.status)
        else:
            self._end_jobs_of_latest()
            folder.begin_map()
            folder.add_items(0, described)
            folder.say_what_is_unused(has_all_items=items is not None)
        folder_v1.take_results(folder, request.function, None if request.setup or request.spreads else items)
        plan = evolve(plan, function=evolve(_function_of(plan), journal=folder.journal_name))
        FolderStore.create(folder.path / STORE, plan, status)
        self._stack.callback(folder.remove_copied_journals)
        return self._stack.enter_context(closing(FolderStore(folder.path / STORE))), plan

    def _is_in_same_place(self, earlier: Plan, plan: Plan) -> bool:
        """Whether this call's executor would find the jobs of the earlier map, and take its batches."""
        is_batch_free = self._request.is_local or self._request.batch == "auto"
        return (
            not earlier.spec.open
            and (is_batch_free or earlier.spec.batch == plan.spec.batch)
            and (earlier.executor, earlier.context, earlier.namespace)
            == (plan.executor, plan.context, plan.namespace)
            and _function_of(earlier).jobs_root == _function_of(plan).jobs_root
        )

    def _end_jobs_of_latest(self) -> None:
        if not (self._folder and (latest := self._folder.latest)) or not latest.status.live:
            return
        with ExitStack() as stack:
            executor = self._executor
            if latest.kind.outlives_host:
                executor = stack.enter_context(latest.kind.open(latest.plan, ""))
            if executor and not sweep(
                executor, spec_of_jobs(latest.spec, self._jobs_root(latest.plan), "python3")
            ):
                self._folder.say("the jobs of its earlier map are out of reach, and are left")

    def _start(self, store: Store, uid: str) -> None:
        intake = (lambda: stream.intake) if (stream := self.stream) else None
        executor = self._stack.enter_context(BackendExecutor(self._backend))
        self._loop = self._stack.enter_context(closing(Loop(executor, store, intake=intake)))
        self._loop.poll_seconds = LOOK_SECONDS  # An `arraynode abort` wakes nobody.
        self._run, self._is_swept = Run(store, uid, self._loop), False
        self._loop.start()
        self._stack.callback(self._end)

    def _take_new_items(self, stream: StreamedItems) -> None:
        before = stream.intake
        indexes, described = stream.take_new()
        if stream.intake != before:
            self.calls.states += bytes(len(indexes))
            if self._folder:
                self._folder.add_items(indexes.start, described)
            self._backend.start_early(indexes)
            self._news_at = time.monotonic()
            self._loop.wake_soon(self.status.uid)

    def _end(self) -> None:
        """An error here must not hide the one that ended the call."""
        with suppress(Exception):
            self._run.abort("the caller stopped")
            self.stream = None
            while not self.status.done and (self._executor is None or not self.status.waiting):
                self.advance()
        with suppress(Exception):
            self._is_swept = self._executor is None or sweep(self._executor, self._jobs)


def _function_of(plan: Plan) -> Function:
    if plan.function is None:
        raise ValueError("the folder holds a command's run: give arraynode.map a folder of its own")
    return plan.function


def _python_of(executor: Executor) -> str:
    return "python3" if traits_of(executor).needs_uploads else sys.executable


def _check_root(plan: Plan, *, needs_uploads: bool) -> None:
    if needs_uploads and storage.is_local(_function_of(plan).jobs_root or ""):
        raise ValueError('this executor cannot reach a local folder: give output_prefix="s3://BUCKET/PATH"')
