"""A run folder: what is in it, and how to open one.

    run.db      the plan and the status
    events.db   the events
    data/       the output prefix, unless the plan names another
    work/       scratch space of the attempts that run

No file names the folder's own path, so it can be moved or copied.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Self

from attrs import evolve

from arraynode.core.phases import SubtaskPhase
from arraynode.core.spec import ArraySpec
from arraynode.core.status import Subtask
from arraynode.core.task import Task
from arraynode.hosting import lock
from arraynode.hosting.folder_store import Damaged, Store, plain_errors
from arraynode.sinks.sqlite import SqliteSink
from arraynode.storage import prefix
from arraynode.storage.archive import Archive
from arraynode.storage.staging import given_table
from copilot import storage

STORE = "run.db"
EVENTS = "events.db"
PYTHON_MAP = "python-map.json"
"""Marks a folder in which `arraynode.map` keeps its results."""
_DATA = "data"
_WORK = "work"
_RECORDS_SAMPLED = 20


def stored_prefix(given: str | None, folder: Path) -> str:
    """The output prefix as a plan keeps it: relative if it is inside the run folder."""
    if given is None:
        return _DATA
    if not storage.is_local(given):
        return given.rstrip("/")
    place, home = Path(storage.local_path(given)).resolve(), folder.resolve()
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
    names = (STORE, EVENTS, _WORK, prefix or _DATA)
    return [os.path.abspath(folder / name) if storage.is_local(name) else name for name in names]


class RunFolder:
    def __init__(self, path: Path) -> None:
        """Open the store and nothing else. All but set-up should use `open`."""
        self.path = path
        self.store = Store(path / STORE)
        try:
            self.plan = self.store.plan()
        except BaseException:
            self.store.close()
            raise

    @classmethod
    @contextmanager
    def open(cls, path: Path, *, offline: bool = False) -> Iterator[Self]:
        """Open a run folder for reading, which takes no lock, and check that it is whole.

        With `offline`, a prefix that is not on this machine goes unchecked, so it may be out of reach.
        """
        if not path.exists():
            raise ValueError(f"there is no run folder at {path}")
        if (path / PYTHON_MAP).exists():
            raise ValueError(f"{path} holds results of arraynode.map: call that again to read or resume them")
        if not (path / STORE).is_file():
            raise ValueError(f"{path} is not a run folder, or is damaged: it has no {STORE}")
        with cls(path) as folder:
            if not folder.store.is_set_up():
                advice = "try again in a moment" if folder.has_runner() else "repeat its `arraynode run`"
                raise ValueError(f"{path} is not fully set up: {advice}")
            if not offline or storage.is_local(folder.prefix):
                folder.check_data()
            yield folder

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.store.close()

    @property
    def prefix(self) -> str:
        stored = self.plan.spec.output_prefix or _DATA
        return os.fspath(self.path.absolute() / stored) if storage.is_local(stored) else stored

    @property
    def spec(self) -> ArraySpec:
        return evolve(self.plan.spec, output_prefix=self.prefix)

    @property
    def task(self) -> Task:
        if self.plan.spec.task is None:
            raise Damaged(self.path / STORE, "its plan has no task")
        return self.plan.spec.task

    @property
    def work_dir(self) -> str:
        return os.fspath(self.path.absolute() / _WORK)

    def has_runner(self) -> bool:
        return lock.is_locked(self.path)

    @contextmanager
    def taken(self) -> Iterator[None]:
        """Become the folder's one runner, or raise `Busy`."""
        with lock.locked(self.path), self.prefix_taken():
            self.plan = self.store.plan()
            self.check_resumable()
            yield

    @contextmanager
    def prefix_taken(self) -> Iterator[None]:
        """A copy of a run folder shares an outside prefix with the original, so that is locked too."""
        with ExitStack() as stack:
            if storage.is_local(self.prefix):
                stack.enter_context(lock.locked(Path(self.prefix)))
            yield

    def open_sink(self) -> SqliteSink:
        with plain_errors(self.path / EVENTS):
            return SqliteSink(self.path / EVENTS)

    def check_data(self) -> None:
        prefix.check_owner(self.prefix, self.plan.spec.uid)
        try:
            table = given_table(self.prefix, self.task)
        except FileNotFoundError as error:
            raise Damaged(self.prefix, "its item table is missing") from error
        if table.digest != self.plan.items_digest:
            raise Damaged(self.prefix, "its item table is not this run's")
        if table.size:
            table.row(table.size - 1)  # A file that was cut short has lost its end.

    def check_resumable(self) -> None:
        """Find damage before more work is done on top of it."""
        events = self.path / EVENTS
        if not events.is_file() or events.stat().st_size == 0:
            raise Damaged(events, "it is missing or empty")
        self.open_sink().close()
        with Archive(self.prefix) as archive:
            for subtask in self.store.status().subtasks(0, _RECORDS_SAMPLED):
                self.check_record(archive, subtask)

    def check_record(self, archive: Archive, subtask: Subtask) -> None:
        if subtask.phase is SubtaskPhase.SUCCEEDED and not archive.record(subtask.index, subtask.attempt):
            raise Damaged(self.prefix, f"the result of item {subtask.index} is missing")
