"""One call of `map` or `imap`, or one `Pool`: its items, its folder, and where its calls are made."""

import hashlib
import os
import pickle
import shutil
import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

from attrs import evolve

from arraynode.core.generations import taken_over
from arraynode.core.phases import MapPhase
from arraynode.core.spec import ArraySpec
from arraynode.core.status import Status
from arraynode.core.task import Task
from arraynode.executors import Executor, traits_of
from arraynode.functions import folder_v1, remote
from arraynode.functions.calls import STARTED, Calls
from arraynode.functions.fingerprint import Fingerprint
from arraynode.functions.folder import FunctionFolder
from arraynode.functions.inline import InlineCalls
from arraynode.functions.items import ArrivingItems, Described, Encoder, ListedItems, Unsendable
from arraynode.functions.ledger import CallLedger, Venue
from arraynode.functions.options import MapOptions, describe, is_local, map_spec, worker_settings
from arraynode.functions.packing.packer import Packer
from arraynode.functions.retrying import retry_test
from arraynode.functions.worker.parcels import ParcelDesk, answer_parcel
from arraynode.functions.worker.pool import WorkerPool
from arraynode.functions.worker.settings import Packed
from arraynode.hosting.places.folder import STORE, UNNAMED_RUNS, RunFolder
from arraynode.hosting.stores.folder import DEFAULT_PREFIX, FolderStore
from arraynode.hosting.stores.store import MemoryStore, SavedMap, Store
from arraynode.report.progress import ProgressLine
from copilot import storage

_TURN_SECONDS = 0.05
_REST_PER_ROUND = 10
"""While calls run, rounds take at most about a tenth of the caller's time."""


class MapCall:
    """All that it opens is closed with `stack`, which first ends the map if that has not ended.

    Its items are made with its `encoder`, and then given to `start`. A pool's function is None.
    """

    def __init__(
        self,
        function: Callable[..., Any] | None,
        options: MapOptions,
        stack: ExitStack,
        *,
        spreads: bool = False,
        hides_setup: bool = False,
    ) -> None:
        self._function, self._options, self._stack = function, options, stack
        self.is_inline = options.get("executor") == "inline"
        self._jobs_spec, self._settings, self._root = describe(function, options)
        self._display = stack.enter_context(ProgressLine(bar=options.get("progress"), stays=True))
        self.calls = Calls(retry_test(options.get("retry_on")), self._display)
        self._folder, self._code = self._open_folder()
        self._executor = None if is_local(options) else self._open_executor()
        shares_disk = not traits_of(self._executor).needs_uploads
        self.packer = packer = Packer(
            is_local=is_local(options), shares_disk=shares_disk, is_live=not function
        )
        stack.callback(packer.close, self.calls.drawn)
        self._package = (b"", []) if self.is_inline else packer.package(function, options.get("setup"))
        has_keys = self._code and (function or options.get("dir"))
        digest = (
            partial(self._code.of_item, hash_buffer=packer.files.digest) if self._code and has_keys else None
        )
        self.encoder = Encoder((lambda item: item) if self.is_inline else packer.dump_item, digest, spreads)
        self._keys: list[str] = []
        self._for_workers = {
            "spreads": spreads,
            "passes_setup": not hides_setup,
            "is_kept": bool(self._folder),
        }
        self._round_at, self._round_seconds = 0.0, 0.0

    def start(self, items: ListedItems | ArrivingItems, *, keep_going: bool) -> None:
        self._items, self._keeps_going = items, keep_going
        listed = items if isinstance(items, ListedItems) else None
        self._arriving = items if isinstance(items, ArrivingItems) else None
        self.calls.states += bytes(listed.size if listed else 0)
        spec = map_spec(
            self._jobs_spec, self._options, listed.size if listed else None, keep_going=keep_going
        )
        store, spec = self._open_store(spec, listed)
        venue = self._open_venue(listed)
        intake = (lambda: arriving.intake) if (arriving := self._arriving) else None
        self._ledger = CallLedger(store, spec.uid, self.calls, venue, intake)
        self._stack.callback(self._end)
        if self._arriving:
            self._arriving.on_news = venue.wake

    @property
    def status(self) -> Status:
        return self._ledger.status

    def advance(self, *, waits: bool = True) -> None:
        """Do what is to be done, and wait a moment for news. Raises what ends the whole map."""
        ledger, calls, arriving = self._ledger, self.calls, self._arriving
        if arriving:
            self._take_new_items(arriving)
        # A stream's calls start without the engine, which is needed at once only for a failure or an end.
        is_held_up = not (arriving and not arriving.has_ended) and STARTED not in calls.states
        rest = _REST_PER_ROUND * self._round_seconds * (not is_held_up)
        rest = rest if is_held_up or calls.failures else max(rest, _TURN_SECONDS)
        if (began := time.monotonic()) >= self._round_at + rest:
            waits = not ledger.make_round() and waits
            self._round_at = time.monotonic()
            self._round_seconds = min(self._round_at - began, _TURN_SECONDS)
            self._display.update(self.status)
        if ledger.venue:
            calls.take(
                ledger.venue.turn(waits * (min(rest, _TURN_SECONDS) if calls.failures else _TURN_SECONDS))
            )

    def why_it_ended(self) -> BaseException:
        """For a map that is done, and has not given all its results."""
        if self.calls.failed and not self._keeps_going:
            return self.calls.ended[min(self.calls.failed)]  # type: ignore[no-any-return]
        if self._arriving and self._arriving.error and self.status.phase is not MapPhase.ABORTED:
            return self._arriving.error
        return RuntimeError(f"the map ended as {self.status.phase.label}: {self.status.reason}")

    def _pack(self, indexes: range, attempt: int) -> list[Packed]:
        if (items := self._items.pack(indexes)) and type(items[0]) is Unsendable:
            self.calls.refuse(indexes.start, attempt, items[0].error)
            return []
        return items

    def _open_folder(self) -> tuple[FunctionFolder | None, Fingerprint | None]:
        options, given = self._options, self._options.get("dir")
        if given is None and is_local(options):
            return None, None
        # Jobs outlive a caller that is killed. The same call again finds this folder, and so them.
        place = (self._function and self._root) or self._jobs_spec.uid
        path = Path(given or f"{UNNAMED_RUNS}/map-{hashlib.sha256(os.fsencode(place)).hexdigest()[:12]}")
        code, removal = (
            Fingerprint(self._function, options.get("setup")),
            self._stack.enter_context(ExitStack()),
        )
        folder = FunctionFolder(
            path, code, self.calls, self._stack, reuses_any=options.get("reuse") == "always"
        )
        if given is None:
            removal.callback(_remove_unnamed, folder.home)
        return folder, code

    def _open_executor(self) -> Executor:
        assert self._folder is not None
        executor, settings = self._options["executor"], self._settings
        traits = settings.traits if isinstance(executor, str) else traits_of(executor)
        if traits.needs_uploads and storage.is_local(self._root or ""):
            raise ValueError(
                'this executor cannot reach a local folder: give output_prefix="s3://BUCKET/PATH"'
            )
        prefix = storage.join(
            self._root or os.fspath(self._folder.home / DEFAULT_PREFIX), self._jobs_spec.uid
        )
        task = Task.from_function(answer_parcel, setup=ParcelDesk)
        self._jobs_spec = spec = evolve(self._jobs_spec, task=task, output_prefix=prefix)
        if not isinstance(executor, str):
            traits.check(spec)
            return executor
        settings.check(spec)
        earlier = remote.earlier_jobs(self._folder.home)
        self._jobs_spec, self._settings = settings.settled(
            spec, (earlier.spec, earlier.settings) if earlier else None
        )
        return self._stack.enter_context(self._settings.open(self._jobs_spec))

    def _open_store(self, spec: ArraySpec, listed: ListedItems | None) -> tuple[Store, ArraySpec]:
        spec = evolve(spec, pod=self._jobs_spec.pod)
        if (folder := self._folder) is None:
            memory = MemoryStore()
            memory.write(SavedMap(spec=spec, status=Status.initial(spec)), replacing=None)
            return memory, spec
        latest, described = folder.latest, listed.described if listed else Described([], [])
        self._keys += described.keys if self._executor else ()
        if listed and latest and not latest.spec.open and folder.go_on_with_latest(described.keys):
            spec, status = (
                evolve(spec, uid=latest.spec.uid, batch=latest.spec.batch),
                taken_over(latest.status),
            )
        else:
            folder.begin_map()
            folder.add_items(0, described)
            folder.say_what_is_unused(has_all_items=listed is not None)
            status = Status.initial(spec)
        is_of_v1 = listed and not (self._options.get("setup") or self.encoder.spreads)
        folder_v1.take_results(folder, self._function, listed if is_of_v1 else None)
        settings = evolve(self._settings, function=folder.record(spec.name))
        FolderStore.create(folder.path / STORE, SavedMap(spec=spec, status=status, settings=settings))
        self._stack.callback(folder.remove_copied_journals)
        return self._stack.enter_context(closing(FolderStore(folder.path / STORE))), spec

    def _open_venue(self, listed: ListedItems | None) -> Venue:
        options, folder, (package, files) = self._options, self._folder, self._package
        settings = worker_settings(options, package, listed.size if listed else None, **self._for_workers)
        if folder and self._executor is None:
            self._end_earlier_jobs(folder)
        if self.is_inline:
            return InlineCalls(self._function, options.get("setup"), settings, self._pack, self.calls)
        if not (self._executor and folder and self._code):
            return WorkerPool(settings, self._pack)
        # Earlier jobs go on if they would do just what this call asks.
        asked = self._code.parts, self._root, evolve(self._jobs_spec, uid="-", output_prefix="-").to_dict()
        asked[2]["task"], limits = None, [options.get(name) for name in ("timeout", "rate", "concurrency")]
        spec = evolve(self._jobs_spec, name=hashlib.sha256(repr((asked, limits)).encode()).hexdigest()[:16])
        earlier, promised = remote.earlier_jobs(folder.home), remote.promised_keys(folder.home).values()
        is_wanted = not listed or {key for each in promised for key in each.values()} <= {*self._keys}
        is_same = earlier and (earlier.spec.name, earlier.settings) == (spec.name, self._settings)
        if not (earlier and is_same and is_wanted and earlier.status.open and not earlier.status.phase.final):
            self._end_earlier_jobs(folder)
        first = self.packer.files.share(memoryview(pickle.dumps(settings)), must=True)
        saved = SavedMap(spec=spec, status=Status.initial(spec), settings=self._settings)
        order = remote.Order(
            saved, [*filter(None, [first]), *files], settings.concurrency, self._pack, self._keys
        )
        return remote.RemoteCalls(folder.home, self._executor, order, self._stack)

    def _end_earlier_jobs(self, folder: FunctionFolder) -> None:
        if not remote.end_earlier_jobs(folder.home, self._executor):
            folder.say("the jobs of its earlier map are out of reach, and are left")
            remote.forget_jobs(folder.home)

    def _take_new_items(self, arriving: ArrivingItems) -> None:
        indexes, described = arriving.take_new()
        self.calls.states += bytes(len(indexes))
        self._keys += described.keys if self._executor else ()
        if self._folder and indexes:
            # A pool with no `dir` has no keys, and its folder serves only its jobs.
            self._folder.add_items(indexes.start, described if described.keys else _nameless(len(indexes)))
        self._ledger.start(indexes, 0)

    def _end(self) -> None:
        """An error here must not hide the one that ended the call."""
        with suppress(Exception):
            self._ledger.close_venue()
        with suppress(Exception):
            while not self.status.done and self._ledger.make_round("the caller stopped"):
                pass


def abort_without_caller(folder: RunFolder) -> None:
    """End the jobs that a killed caller has left, and record its map as aborted."""
    with folder.taken():
        if not remote.end_earlier_jobs(folder.home):
            raise ValueError(f"the jobs of {folder.path} are out of reach: try again")
        calls = Calls(bool, ProgressLine(bar=False))
        ledger = CallLedger(folder.store, folder.uid, calls, None)
        while not ledger.status.done and ledger.make_round("aborted by the user"):
            pass


def _nameless(count: int) -> Described:
    return Described([uuid.uuid4().hex] * count, [b"null"] * count)


def _remove_unnamed(home: Path) -> None:
    if not (home / remote.JOBS).exists():
        shutil.rmtree(home)
        with suppress(OSError):
            home.parent.rmdir()
