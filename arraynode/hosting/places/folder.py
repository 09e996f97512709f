"""A run folder: what is in it, and how to open one.

    run.db      the spec, the settings and the status
    events.db   the events
    data/       the output prefix, unless the spec names another
    runner.log  what a detached runner has said
    work/       scratch space of the attempts that run

No file names the folder's own path, so it can be moved or copied.
"""

import os
import shlex
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Self

from attrs import evolve

from arraynode.core.spec import ArraySpec
from arraynode.core.status import Status
from arraynode.hosting.places.place import Place, ReadResults
from arraynode.hosting.places.recorded import with_records
from arraynode.hosting.stores import lock
from arraynode.hosting.stores.folder import DEFAULT_PREFIX, Damaged, FolderStore
from arraynode.hosting.stores.store import SavedMap
from arraynode.sinks.sqlite import SqliteSink, recent_rate
from arraynode.storage.inputs.staging import given_table
from arraynode.storage.prefix import owner
from arraynode.storage.records.archive import Archive
from arraynode.storage.results.calls import CallJournal
from arraynode.storage.results.reading import Result, with_origins
from copilot import storage

STORE = "run.db"
EVENTS = "events.db"
RUNNER_LOG = "runner.log"
PYTHON_MAP = "python-map.json"
"""The file that marks a folder in which `arraynode.map` keeps its results."""
FUNCTIONS_JOBS = "jobs.db"
"""In a folder of `arraynode.map`, the store of the map that an executor runs, until that map has ended."""
UNNAMED_RUNS = ".arraynode"
"""The folder that holds the runs that were given no `--dir`."""
CALL_AGAIN = "repeat its arraynode.map, imap or Pool, which runs what has no result"
_WORK = "work"


def stored_prefix(given: str | None, folder: Path) -> str:
    """Return the output prefix as the folder's store will give it back: a URL, or a resolved full path."""
    if given is None:
        return os.fspath(folder.absolute() / DEFAULT_PREFIX)
    if not storage.is_local(given):
        return given.rstrip("/")
    place, home = Path(os.path.expanduser(storage.local_path(given))).resolve(), folder.resolve()
    if not place.is_relative_to(home):
        return os.fspath(place)
    inside = place.relative_to(home)
    if (
        not inside.parts
        or inside.parts[0].startswith((STORE, EVENTS, RUNNER_LOG))
        or inside.parts[0] == _WORK
    ):
        raise ValueError(f"the output prefix {given} is in the way of the run folder's own files")
    return os.fspath(folder.absolute() / inside)


def stored_location(what: str, given: str) -> str:
    """Return a path or URL in a form that names the same place from any folder."""
    if not given:
        raise ValueError(f"{what} needs a folder or a URL")
    if not storage.is_local(given):
        return given.rstrip("/")
    return os.path.abspath(os.path.expanduser(storage.local_path(given)))


def own_places(folder: Path) -> list[str]:
    """Return the full paths of the files and folders that a run keeps beside its prefix."""
    return [os.path.abspath(folder / name) for name in (STORE, EVENTS, RUNNER_LOG, _WORK)]


class RunFolder(Place):
    store: FolderStore

    def __init__(self, path: Path) -> None:
        """Open the store and check nothing. Any caller but the set-up should use `open`."""
        self.path = path
        """The folder's path as it was given, for messages."""
        self.home = path.absolute()
        self.address = os.path.abspath(path)
        store = FolderStore(path / STORE)
        super().__init__(store, store.saved().spec.uid)
        self.is_driven_here = False
        """Whether this process drives the map, and so may reuse the commits that its executor has read."""
        self._caught_up: SavedMap | None = None

    @classmethod
    def open(cls, path: Path) -> Self:
        """Open the folder with no lock, and check that it is whole. A remote prefix is not checked."""
        if not path.exists():
            raise ValueError(f"there is no run folder at {path}")
        if (path / PYTHON_MAP).exists() and not (path / STORE).exists():
            raise ValueError(f"{path} holds results of arraynode.map: call that again to read or resume them")
        if not (path / STORE).is_file():
            raise ValueError(f"{path} is not a run folder, or is damaged: it has no {STORE}")
        folder = cls(path)
        if not folder.store.is_set_up():
            advice = "try again in a moment" if folder.has_runner() else "repeat its `arraynode run`"
            raise ValueError(f"{path} is not fully set up: {advice}")
        if storage.is_local(folder.prefix):
            folder.check_data()
        return folder

    @property
    def ref(self) -> str:
        return shlex.quote(str(self.path))

    @property
    def work_dir(self) -> str:
        return os.fspath(self.home / _WORK)

    def has_runner(self) -> bool:
        return lock.is_locked(self.home)

    @property
    def was_detached(self) -> bool:
        return (self.home / RUNNER_LOG).exists()

    @property
    def saved(self) -> SavedMap:
        return self._caught_up or super().saved

    def catch_up(self) -> None:
        saved = self.saved
        # A bucket is not read, as showing a status must not hang while the bucket is out of reach.
        leaves_records = saved.settings.traits.outlives_host and storage.is_local(self.prefix)
        if leaves_records and saved.status.in_flight and not (saved.settings.function or self.has_runner()):
            self._caught_up = evolve(saved, status=with_records(saved.spec, saved.status))

    def recent_rate(self, status: Status) -> float | None:
        return recent_rate(self.home / EVENTS, status.uid, status.generation, time.time())

    @contextmanager
    def taken(self) -> Iterator[None]:
        """Become the folder's one runner, or raise `Busy`."""
        storage.note_login_has_worked(self.prefix)
        with lock.locked(self.home, name=self.path), self.prefix_taken():
            self.check_resumable()
            if not (self.status.phase.final or self.saved.abort_reason):
                self.settings.check(self.spec)
            yield

    @contextmanager
    def prefix_taken(self, *, to_remove: bool = False) -> Iterator[None]:
        """Lock a local prefix too, because a copy of a run folder shares an outside prefix."""
        with ExitStack() as stack:
            if storage.is_local(self.prefix):
                stack.enter_context(lock.locked(Path(self.prefix), to_remove=to_remove))
            yield

    def open_sink(self) -> SqliteSink:
        return SqliteSink(self.home / EVENTS)

    def open_archive(self) -> Archive:
        if function := self.settings.function:
            return CallJournal(storage.join(self.prefix, function.journal))
        return Archive(self.prefix, self.uid, uses_recent=self.is_driven_here)

    def open_logs(self) -> Archive | None:
        return self.open_archive() if self.settings.function else super().open_logs()

    @contextmanager
    def open_results(self) -> Iterator[ReadResults]:
        def from_journal(_spec: ArraySpec, status: Status, indexes: Sequence[int] | None) -> Iterator[Result]:
            assert isinstance(journal, CallJournal)
            return with_origins(
                journal.results(status.subtasks() if indexes is None else status.subtasks_at(indexes)), status
            )

        if self.settings.function:
            with self.open_archive() as journal:
                yield from_journal
        else:
            with super().open_results() as read:
                yield read

    def check_commands(self, verb: str = "") -> None:
        if self.settings.function:
            advice = f", which cannot be {verb}: stop it, and later" if verb else ":"
            raise ValueError(f"{self.path} holds the map of a Python function{advice} {CALL_AGAIN}")

    def check_data(self) -> None:
        if self.settings.function:
            return  # A function's journal is checked as it is read.
        owner.check_owner(self.prefix, self.uid)
        if (status := self.status).renewal and not status.has_begun:
            return  # The runner has yet to stage the new table.
        try:
            table = given_table(self.prefix, self.task)
        except FileNotFoundError as error:
            raise Damaged(self.prefix, "its item table is missing") from error
        if not self.spec.has_late_rows and table.digest != self.settings.items_digest:
            raise Damaged(self.prefix, "its item table is not this run's")
        if table.size and not table.is_chained:
            table.row(table.size - 1)  # A file that was cut short has lost its end.

    def check_resumable(self) -> None:
        """Find damage before more work is done on top of it."""
        if self.settings.function:
            return
        events = self.home / EVENTS
        if not events.is_file() or events.stat().st_size == 0:
            raise Damaged(self.path / EVENTS, "it is missing or empty")
        self.open_sink().close()
