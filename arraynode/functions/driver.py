"""One call of `map` or `imap`, or one `Pool`: its items, its folder, and where its calls are made."""

import hashlib
import os
import pickle
import shutil
import time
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
from arraynode.executors import traits_of
from arraynode.functions import folder_v1
from arraynode.functions.calls import STARTED, Calls
from arraynode.functions.fingerprint import Fingerprint
from arraynode.functions.folder import FunctionFolder
from arraynode.functions.freshness import Freshness
from arraynode.functions.inline import InlineCalls
from arraynode.functions.items import ArrivingItems, Described, Encoder, ListedItems, Unsendable
from arraynode.functions.ledger import CallLedger, Venue
from arraynode.functions.options import MapOptions, describe, is_local, map_spec, worker_settings
from arraynode.functions.packing.packer import Packer
from arraynode.functions.remote import jobs
from arraynode.functions.remote.inherited import noted_keys
from arraynode.functions.remote.parcels import RemoteCalls
from arraynode.functions.retrying import retry_test
from arraynode.functions.worker.named_files import full_path
from arraynode.functions.worker.own_code import package_of
from arraynode.functions.worker.pool import WorkerPool
from arraynode.functions.worker.settings import Packed, Watching
from arraynode.hosting.places.folder import FUNCTIONS_JOBS, STORE, UNNAMED_RUNS
from arraynode.hosting.settings.record import Function
from arraynode.hosting.stores.folder import FolderStore
from arraynode.hosting.stores.store import MemoryStore, SavedMap, Store
from arraynode.report.progress import ProgressLine
from copilot.sources.observer import Observer

_TURN_SECONDS = 0.05
_REST_PER_ROUND = 10
"""While calls run, rounds take at most about a tenth of the caller's time."""


class MapCall:
    """One running map. Closing `stack` ends the map if it has not ended, and closes all that it opened.

    Items are made with `encoder`, and then given to `start`. A pool's function is None.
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
        self.is_inline, self._hides_setup = options.get("executor") == "inline", hides_setup
        self._spec, self._settings = describe(function, options)
        self._display = stack.enter_context(ProgressLine(bar=options.get("progress"), stays=True))
        self.calls = Calls(retry_test(options.get("retry_on")), self._display)
        self._folder = folder = self._open_folder()
        self._cluster: jobs.Cluster | None = None
        if folder and not is_local(options):
            self._cluster = jobs.Cluster(folder.home, options["executor"], self._spec, self._settings, stack)
            self._spec, self._settings = self._cluster.spec, self._cluster.settings
        shares_disk = not (self._cluster and traits_of(self._cluster.executor).needs_uploads)
        self.packer = Packer(is_local=is_local(options), shares_disk=shares_disk, is_live=not function)
        stack.callback(self.packer.close, self.calls.drawn)
        self._package = (b"", []) if self.is_inline else self.packer.package(function, options.get("setup"))
        digest = None
        self._watching = self._open_sources(folder) if folder else None
        if folder and (function or options.get("dir")):  # No later pool could find an unnamed folder.
            digest = partial(folder.code.of_item, hash_buffer=self.packer.files.digest)
        self.encoder = Encoder(
            (lambda item: item) if self.is_inline else self.packer.dump_item, digest, spreads
        )
        self._keys: list[str] = []
        """The keys of the items so far, which are kept only for an executor's jobs."""
        self._round_at = self._round_seconds = 0.0

    def start(self, items: ListedItems | ArrivingItems, *, keep_going: bool) -> None:
        self._items, self._keeps_going = items, keep_going
        listed = items if isinstance(items, ListedItems) else None
        self._arriving = arriving = items if isinstance(items, ArrivingItems) else None
        size = listed.size if listed else None
        self.calls.states += bytes(size or 0)
        self.calls.results += [None] * (size or 0)
        store = self._open_store(map_spec(self._spec, self._options, size, keep_going=keep_going), listed)
        venue = self._open_venue(size)
        intake = (lambda: arriving.intake) if arriving else None
        self._ledger = CallLedger(store, next(iter(store.uids())), self.calls, venue, intake)
        self._stack.callback(self._end)
        if arriving:
            arriving.on_news = venue.wake

    @property
    def status(self) -> Status:
        return self._ledger.status

    def advance(self, *, waits: bool = True) -> None:
        """Make a round if one is due, and wait a moment for news. Raises whatever ends the whole map."""
        ledger, calls, arriving = self._ledger, self.calls, self._arriving
        if arriving:
            self._take_new_items(arriving)
        # Calls go on without the engine, which is needed at once only for a failure or for the map's end.
        rest = max(_REST_PER_ROUND * self._round_seconds, 0 if calls.failures else _TURN_SECONDS)
        if (not arriving or arriving.has_ended) and STARTED not in calls.states:
            rest = 0
        if (began := time.monotonic()) >= self._round_at + rest:
            waits = not ledger.make_round() and waits
            self._round_at = time.monotonic()
            self._round_seconds = min(self._round_at - began, _TURN_SECONDS)
            self._display.update(self.status)
        if ledger.venue:
            seconds = min(rest, _TURN_SECONDS) if calls.failures else _TURN_SECONDS
            calls.take(ledger.venue.turn(seconds * waits))

    def why_it_ended(self) -> BaseException:
        """Return the exception to raise for a map that is done and has not given all its results."""
        if self.calls.failed and not self._keeps_going:
            return self.calls.results[min(self.calls.failed)]  # type: ignore[no-any-return]
        if self._arriving and self._arriving.error and self.status.phase is not MapPhase.ABORTED:
            return self._arriving.error
        return RuntimeError(f"the map ended as {self.status.phase.label}: {self.status.reason}")

    def _pack(self, indexes: range, attempt: int) -> list[Packed]:
        if (items := self._items.pack(indexes)) and type(items[0]) is Unsendable:
            self.calls.refuse(indexes.start, attempt, items[0].error)
            return []
        return items

    def _open_folder(self) -> FunctionFolder | None:
        options, given = self._options, self._options.get("dir")
        if given is None and is_local(options):
            return None
        # Jobs outlive a caller that is killed. A repeat of the call finds this folder, and so finds the jobs.
        place = os.fsencode((self._function and self._spec.output_prefix) or self._spec.uid)
        path = Path(
            f"{UNNAMED_RUNS}/map-{hashlib.sha256(place).hexdigest()[:12]}" if given is None else given
        )
        code, reuses_any = Fingerprint(self._function, options.get("setup")), options.get("reuse") == "always"
        removal = self._stack.enter_context(ExitStack())
        folder = FunctionFolder(path, code, self.calls, self._stack, reuses_any=reuses_any)
        if given is None:
            removal.callback(_remove_unnamed, folder.home)
        return folder

    def _open_sources(self, folder: FunctionFolder) -> Watching | None:
        """Give the folder the workers' view of files and variables, and say how workers are to watch."""
        options, ours = self._options, (os.fspath(folder.home),)
        traits = traits_of(self._cluster.executor if self._cluster else None)
        given = {} if self.is_inline else dict(options.get("env", {}))
        env = given if traits.needs_uploads else {**os.environ, **(traits.env or {}), **given}
        observer = Observer(traits.cwd or os.getcwd(), env, ours)
        labels = [
            observer.label_of(full_path(os.fspath(each)), "tree") for each in options.get("depends_on", ())
        ]
        folder.check_with(freshness := Freshness(observer, labels))
        if not (self._function or options.get("dir")):
            return None
        names = tuple(given) if traits.needs_uploads else None
        return Watching(ours, package_of(self._function), tuple(freshness.given.items()), names)

    def _open_store(self, spec: ArraySpec, listed: ListedItems | None) -> Store:
        status = Status.initial(spec)
        if (folder := self._folder) is None:
            (memory := MemoryStore()).write(SavedMap(spec=spec, status=status), replacing=None)
            return memory
        latest, described = folder.latest, listed.described if listed else Described([], [])
        self._keys += described.keys if self._cluster else ()
        if listed and latest and not latest.spec.open and folder.go_on_with_latest(described.keys):
            spec = evolve(spec, uid=latest.spec.uid, batch=latest.spec.batch)
            status = taken_over(latest.status)
        else:
            folder.begin_map()
            folder.add_items(0, described)
        is_of_v1 = not (self._options.get("setup") or self.encoder.spreads)
        folder_v1.take_results(folder, self._function, listed if is_of_v1 else None)
        folder.say_what_is_kept(has_all_items=listed is not None)
        self._stack.callback(folder.say_what_is_kept, has_all_items=True)
        settings = evolve(self._settings, function=Function(name=spec.name, journal=folder.journal_name))
        FolderStore.create(folder.path / STORE, SavedMap(spec=spec, status=status, settings=settings))
        self._stack.callback(folder.remove_old_journals)
        return self._stack.enter_context(closing(FolderStore(folder.path / STORE)))

    def _open_venue(self, size: int | None) -> Venue:
        options, folder, cluster, (package, files) = self._options, self._folder, self._cluster, self._package
        kinds = {
            "spreads": self.encoder.spreads,
            "passes_setup": not self._hides_setup,
            "is_kept": bool(folder),
            "watching": self._watching,
        }
        settings = worker_settings(options, package, size, **kinds)
        if folder:
            self._settle_earlier_jobs(folder, has_all_items=size is not None)
        if self.is_inline:
            setup, generators_of = options.get("setup"), self.packer.generators_of
            reached = folder.code.installed if folder else set()
            return InlineCalls(
                self._function, setup, settings, self._pack, self.calls, generators_of, reached
            )
        if cluster is None or folder is None:
            return WorkerPool(settings, self._pack)
        first = self.packer.files.share(memoryview(pickle.dumps(settings)), must=True)
        assert first is not None
        return RemoteCalls(
            cluster,
            [first, *files],
            settings.concurrency,
            self._pack,
            self._keys,
            folder.freshness,
            self._stack,
        )

    def _settle_earlier_jobs(self, folder: FunctionFolder, *, has_all_items: bool) -> None:
        """Take over the jobs that a killed caller left if they make calls that we need, or else end them."""
        cluster, limits = (
            self._cluster,
            [self._options.get(name) for name in ("timeout", "rate", "concurrency")],
        )
        name = hashlib.sha256(repr((folder.code.parts, limits, self.encoder.spreads)).encode()).hexdigest()[
            :16
        ]
        sent = {key for keys in noted_keys(folder.home).values() for key in keys.values()}
        is_wanted = folder.has_same_sources and not (has_all_items and sent.isdisjoint(self._keys))
        if cluster and is_wanted and cluster.take_over(name):
            return
        if not jobs.end_jobs(folder.home, cluster.executor if cluster else None):
            folder.say("the jobs of its earlier map are out of reach, and are left")
            jobs.remove_jobs(folder.home, keeps_prefix=True)
        if cluster:
            cluster.begin(name)

    def _take_new_items(self, arriving: ArrivingItems) -> None:
        indexes, described = arriving.take_new()
        self.calls.states += bytes(len(indexes))
        self._keys += described.keys if self._cluster else ()
        if self._folder and indexes:
            nameless = Described([""] * len(indexes), [b"null"] * len(indexes))
            self._folder.add_items(indexes.start, described if described.keys else nameless)
        if self._folder:
            self._folder.say_what_is_kept(has_all_items=arriving.intake.ended)
        self._ledger.start(indexes, 0)

    def _end(self) -> None:
        """End the map. An error here is dropped, since it must not hide the error that ended the call."""
        with suppress(Exception):
            self._ledger.end("the caller stopped")


def _remove_unnamed(home: Path) -> None:
    """Remove an unnamed folder, unless it still has jobs, which can be found only through it."""
    if not (home / FUNCTIONS_JOBS).exists():
        shutil.rmtree(home)
        with suppress(OSError):
            home.parent.rmdir()
