"""A run folder: what is in it, and how to open one.

    run.db      the plan and the status
    events.db   the events
    data/       the output prefix, unless the plan names another
    work/       scratch space of the attempts that run

No file names the folder's own path, so it can be moved or copied.
"""

import os
import shlex
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NoReturn, Self

from arraynode.core.status import Status
from arraynode.hosting.places.place import Place
from arraynode.hosting.plan import Plan
from arraynode.hosting.stores import lock
from arraynode.hosting.stores.folder import DEFAULT_PREFIX, Damaged, FolderStore
from arraynode.sinks.sqlite import SqliteSink, recent_rate
from arraynode.storage.inputs.staging import given_table
from arraynode.storage.prefix import owner
from arraynode.storage.records.archive import Archive
from arraynode.storage.results.calls import CallJournal
from arraynode.storage.results.publish import Publisher
from copilot import storage

STORE = "run.db"
EVENTS = "events.db"
PYTHON_MAP = "python-map.json"
"""Marks a folder in which `arraynode.map` keeps its results."""
UNNAMED_RUNS = ".arraynode"
"""Holds the runs that were given no folder."""
CALL_AGAIN = "repeat its arraynode.map or imap call, which runs what has no result"
_WORK = "work"


def stored_prefix(given: str | None, folder: Path) -> str:
    """The output prefix as a plan keeps it: relative if it is inside the run folder."""
    if given is None:
        return DEFAULT_PREFIX
    if not storage.is_local(given):
        return given.rstrip("/")
    place, home = Path(os.path.expanduser(storage.local_path(given))).resolve(), folder.resolve()
    if not place.is_relative_to(home):
        return os.fspath(place)
    inside = place.relative_to(home)
    if not inside.parts or inside.parts[0].startswith((STORE, EVENTS)) or inside.parts[0] == _WORK:
        raise ValueError(f"the output prefix {given} is in the way of the run folder's own files")
    return os.fspath(inside)


def stored_location(what: str, given: str) -> str:
    """A path or URL as a plan keeps it, so that it is the same place from any folder."""
    if not given:
        raise ValueError(f"{what} needs a folder or a URL")
    if not storage.is_local(given):
        return given.rstrip("/")
    return os.path.abspath(os.path.expanduser(storage.local_path(given)))


def own_places(folder: Path, prefix: str | None) -> list[str]:
    """The full names of what a run keeps. `prefix` is as a plan has it."""
    names = (STORE, EVENTS, _WORK, prefix or DEFAULT_PREFIX)
    return [os.path.abspath(folder / name) if storage.is_local(name) else name for name in names]


class RunFolder(Place):
    store: FolderStore

    def __init__(self, path: Path) -> None:
        """Open the store and nothing else. All but set-up should use `open`."""
        self.path = path
        """As it was given, for messages."""
        self.home = path.absolute()
        self.address = os.path.abspath(path)
        store = FolderStore(path / STORE)
        super().__init__(store, store.plan().spec.uid)
        self.is_driven_here = False
        """Whether this process drives the map, and so may reuse the commits that its executor has read."""

    @classmethod
    def open(cls, path: Path) -> Self:
        """Check that the folder is whole, and take no lock. A remote prefix may be out of reach."""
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
    def plan(self) -> Plan:
        return self.store.plan()

    @property
    def ref(self) -> str:
        return shlex.quote(str(self.path))

    @property
    def work_dir(self) -> str:
        return os.fspath(self.home / _WORK)

    def has_runner(self) -> bool:
        return lock.is_locked(self.home)

    def recent_rate(self, status: Status) -> float | None:
        return recent_rate(self.home / EVENTS, status.uid, status.generation, time.time())

    @contextmanager
    def taken(self) -> Iterator[None]:
        """Become the folder's one runner, or raise `Busy`."""
        storage.note_login_has_worked(self.prefix)
        with lock.locked(self.home, name=self.path), self.prefix_taken():
            self.check_resumable()
            if not (self.status.phase.final or self.store.saved().abort_reason):
                self.kind.check(self.plan)
            yield

    @contextmanager
    def prefix_taken(self, *, to_remove: bool = False) -> Iterator[None]:
        """A copy of a run folder shares an outside prefix with the original, so that is locked too."""
        with ExitStack() as stack:
            if storage.is_local(self.prefix):
                stack.enter_context(lock.locked(Path(self.prefix), to_remove=to_remove))
            yield

    def open_sink(self) -> SqliteSink:
        return SqliteSink(self.home / EVENTS)

    def open_archive(self) -> Archive:
        return (
            self.open_journal()
            if self.plan.function
            else Archive(self.prefix, self.spec.uid, uses_recent=self.is_driven_here)
        )

    def open_journal(self) -> CallJournal:
        """For a function's map."""
        assert self.plan.function is not None
        return CallJournal(storage.join(self.prefix, self.plan.function.journal))

    def refuse_for_function(self) -> NoReturn:
        raise ValueError(f"{self.path} holds the map of a Python function: {CALL_AGAIN}")

    def publisher(self) -> Publisher:
        return Publisher(self.plan.publication, self.plan.task, self.prefix, self.status)

    def check_data(self) -> None:
        if self.plan.function:
            return  # Its journal is checked as it is read.
        owner.check_owner(self.prefix, self.plan.spec.uid)
        try:
            table = given_table(self.prefix, self.plan.task)
        except FileNotFoundError as error:
            raise Damaged(self.prefix, "its item table is missing") from error
        if self.plan.is_listed and table.digest != self.plan.items_digest:
            raise Damaged(self.prefix, "its item table is not this run's")
        if table.size and not table.is_chained:
            table.row(table.size - 1)  # A file that was cut short has lost its end.

    def check_resumable(self) -> None:
        """Find damage before more work is done on top of it."""
        if self.plan.function:
            return
        events = self.home / EVENTS
        if not events.is_file() or events.stat().st_size == 0:
            raise Damaged(self.path / EVENTS, "it is missing or empty")
        self.open_sink().close()
