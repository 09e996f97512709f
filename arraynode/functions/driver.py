"""One call of `map` or `imap`: a map on a loop of its own, which the caller's thread keeps going."""

import hashlib
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

from attrs import evolve

from arraynode.core.generations import taken_over
from arraynode.core.phases import MapPhase
from arraynode.core.rate import per_second
from arraynode.core.spec import ArraySpec
from arraynode.core.status import Status
from arraynode.executors import BackendExecutor, Executor, traits_of
from arraynode.executors.cpus import cpu_count
from arraynode.functions import folder_v1
from arraynode.functions.as_commands import CommandBackend, spec_of_jobs, sweep
from arraynode.functions.backend import CallBackend
from arraynode.functions.calls import Calls
from arraynode.functions.fingerprint import Fingerprint
from arraynode.functions.folder import FunctionFolder
from arraynode.functions.in_workers import WorkerBackend
from arraynode.functions.items import Described, Encoder, ListedItems, StreamedItems
from arraynode.functions.options import MapOptions, chunk_size, describe, is_local, workers
from arraynode.functions.packing import Packer
from arraynode.functions.retrying import retry_test
from arraynode.functions.worker.forwarding import describe_listeners
from arraynode.functions.worker.pool import WorkerPool
from arraynode.functions.worker.settings import Settings
from arraynode.hosting.loop.loop import Loop
from arraynode.hosting.places.folder import STORE, UNNAMED_RUNS, RunFolder
from arraynode.hosting.places.place import Place
from arraynode.hosting.run import Run
from arraynode.hosting.settings.record import Function, RunSettings
from arraynode.hosting.stores.folder import DEFAULT_PREFIX, FolderStore
from arraynode.hosting.stores.store import LOOK_SECONDS, MemoryStore, SavedMap, Store, read_existing
from arraynode.report.progress import ProgressLine
from copilot import storage

_SHORTEST_TURN_SECONDS = 0.001
_LONGEST_TURN_SECONDS = 0.02
_STATUS_SECONDS = 0.005


class MapCall:
    """All that it opens is closed with `stack`, which first ends the map if that has not ended."""

    def __init__(
        self,
        function: Callable[..., Any],
        items: list[Any] | Iterator[Any],
        options: MapOptions,
        stack: ExitStack,
        *,
        spreads: bool,
        keep_going: bool,
    ) -> None:
        self._function, self._options, self._stack, self._spreads = function, options, stack, spreads
        size = len(items) if isinstance(items, list) else None
        self._spec, self._settings = describe(function, options, size, keep_going=keep_going)
        self._display = stack.enter_context(ProgressLine(bar=options.get("progress"), stays=True))
        self.calls = Calls(retry_test(options.get("retry_on")), self._display)
        self._folder, code = self._open_folder()
        self._executor = None if is_local(options) else self._open_executor()
        packer = Packer(function, options.get("setup"), elsewhere=traits_of(self._executor).needs_uploads)
        encoder = Encoder(packer.dump_item, code.of_item if code else None, spreads)
        self.calls.states += bytes(size or 0)
        store = self._open_store(items if isinstance(items, list) else None, encoder)

        self.stream: StreamedItems | None = None
        source: ListedItems | StreamedItems
        if isinstance(items, list):
            source = ListedItems(items, encoder)
        else:
            # Two batches for each slot keep all the workers busy.
            batch = self._spec.batch_size if self._executor else chunk_size(options) or 1
            source = self.stream = StreamedItems(items, encoder, 2 * self._spec.parallelism * batch)
            stack.callback(source.close)
        for_workers = self._worker_settings(packer.packed, size)
        self._backend: CallBackend
        if self._executor:
            self._jobs = self._spec_of_jobs(self._spec, self._settings, _python_of(self._executor))
            self._backend = CommandBackend(self.calls, source.pack, for_workers, self._executor, self._jobs)
        else:
            self._backend = WorkerBackend(self.calls, WorkerPool(for_workers, source.pack))
        self.status: Status = read_existing(store, self._spec.uid).status
        self._news_at, self._read_at = time.monotonic(), 0.0
        self._start(store, self._spec.uid)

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

    def _worker_settings(self, function: bytes, size: int | None) -> Settings:
        """For the local pool, or for the pool of one of the executor's jobs."""
        options, count, is_here = self._options, workers(self._options), self._executor is None
        busy = max(1, count if size is None else min(count, size))
        return Settings(
            function=function,
            listeners=describe_listeners(),
            spreads=self._spreads,
            is_kept=self._folder is not None,
            processes=count if is_here else 1,
            concurrency=options.get("concurrency") or 1,
            chunk_size=chunk_size(options) if is_here else None,
            timeout_seconds=options.get("timeout"),
            per_second=per_second(rate) / (1 if is_here else count)
            if (rate := options.get("rate"))
            else None,
            gpus=tuple(map(str, options.get("gpus") or ())),
            library_threads=max(1, cpu_count() // busy) if is_here else None,
        )

    def _open_folder(self) -> tuple[FunctionFolder | None, Fingerprint | None]:
        options, given = self._options, self._options.get("dir")
        if given is None and is_local(options):
            return None, None
        if given is None:
            # Jobs outlive a caller that is killed. The same call again finds this folder, and so them.
            place = _function_of(self._settings).jobs_root or self._spec.uid
            path = Path(UNNAMED_RUNS, f"map-{hashlib.sha256(os.fsencode(place)).hexdigest()[:12]}")
        else:
            path = Path(given)
        code = Fingerprint(self._function, options.get("setup"))
        self._is_swept, home = True, path.absolute()
        removal = self._stack.enter_context(ExitStack())
        folder = FunctionFolder(
            path, code, self.calls, self._stack, reuses_any=options.get("reuse") == "always"
        )
        if given is None:
            self._is_swept = folder.latest is None
            removal.callback(self._remove_folder, home)
        return folder, code

    def _remove_folder(self, path: Path) -> None:
        if self._is_swept:
            shutil.rmtree(path)
            with suppress(OSError):
                path.parent.rmdir()

    def _open_executor(self) -> Executor:
        assert self._folder is not None
        executor, settings, latest = self._options["executor"], self._settings, self._folder.latest
        traits = settings.traits if isinstance(executor, str) else traits_of(executor)
        if traits.needs_uploads and storage.is_local(_function_of(settings).jobs_root or ""):
            raise ValueError(
                'this executor cannot reach a local folder: give output_prefix="s3://BUCKET/PATH"'
            )
        if not isinstance(executor, str):
            return executor
        settings.check(of_jobs := self._spec_of_jobs(self._spec, settings))
        earlier = (latest.spec, latest.settings) if latest and not latest.status.done else None
        of_jobs, self._settings = settings.settled(of_jobs, earlier)
        self._spec = evolve(self._spec, pod=of_jobs.pod)
        return self._stack.enter_context(self._settings.open(self._spec))

    def _spec_of_jobs(self, spec: ArraySpec, settings: RunSettings, python: str = "python3") -> ArraySpec:
        assert self._folder is not None
        root = _function_of(settings).jobs_root or os.fspath(self._folder.path / DEFAULT_PREFIX)
        return spec_of_jobs(spec, storage.absolute(root), python)

    def _open_store(self, items: list[Any] | None, encoder: Encoder) -> Store:
        if (folder := self._folder) is None:
            memory = MemoryStore()
            memory.write(SavedMap(spec=self._spec, status=Status.initial(self._spec)), replacing=None)
            return memory
        latest, described = folder.latest, Described([], []) if items is None else encoder.describe(items)
        if (
            items is not None
            and latest
            and self._is_in_same_place(latest)
            and folder.go_on_with_latest(described.keys)
        ):
            self._spec = evolve(self._spec, uid=latest.spec.uid, batch=latest.spec.batch)
            status = taken_over(latest.status)
        else:
            self._end_jobs_of_latest()
            folder.begin_map()
            folder.add_items(0, described)
            folder.say_what_is_unused(has_all_items=items is not None)
            status = Status.initial(self._spec)
        folder_v1.take_results(
            folder, self._function, None if self._options.get("setup") or self._spreads else items
        )
        function = evolve(_function_of(self._settings), journal=folder.journal_name)
        saved = SavedMap(spec=self._spec, status=status, settings=evolve(self._settings, function=function))
        FolderStore.create(folder.path / STORE, saved)
        self._stack.callback(folder.remove_copied_journals)
        return self._stack.enter_context(closing(FolderStore(folder.path / STORE)))

    def _is_in_same_place(self, earlier: RunFolder) -> bool:
        """Whether this call's executor would find the jobs of the earlier map, and take its batches."""
        is_batch_free = self._executor is None or chunk_size(self._options) is None
        return (
            not earlier.spec.open
            and (is_batch_free or earlier.spec.batch == self._spec.batch)
            and earlier.settings.whereabouts(earlier.spec) == self._settings.whereabouts(self._spec)
            and _function_of(earlier.settings).jobs_root == _function_of(self._settings).jobs_root
        )

    def _end_jobs_of_latest(self) -> None:
        if not (self._folder and (latest := self._folder.latest)) or not latest.status.live:
            return
        with ExitStack() as stack:
            executor = self._executor
            if latest.settings.traits.outlives_host:
                executor = stack.enter_context(latest.settings.open(latest.spec))
            if executor and not sweep(executor, self._spec_of_jobs(latest.spec, latest.settings)):
                self._folder.say("the jobs of its earlier map are out of reach, and are left")

    def _start(self, store: Store, uid: str) -> None:
        intake = (lambda: stream.intake) if (stream := self.stream) else None
        executor = self._stack.enter_context(BackendExecutor(self._backend))
        self._loop = self._stack.enter_context(closing(Loop(executor, store, intake=intake)))
        self._loop.poll_seconds = LOOK_SECONDS  # An `arraynode abort` wakes nobody.
        self._run, self._is_swept = Run(Place(store, uid), self._loop), False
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


def _function_of(settings: RunSettings) -> Function:
    if settings.function is None:
        raise ValueError("the folder holds a command's run: give arraynode.map a folder of its own")
    return settings.function


def _python_of(executor: Executor) -> str:
    return "python3" if traits_of(executor).needs_uploads else sys.executable
