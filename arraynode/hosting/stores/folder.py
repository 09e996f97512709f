"""The SQLite file that holds a run folder's spec, settings and status, as a store of one map."""

import json
import os
import sqlite3
import threading
import weakref
from contextlib import closing
from pathlib import Path
from typing import Any

import cattrs
from attrs import evolve

from arraynode.core.spec import ArraySpec
from arraynode.core.status import Status
from arraynode.hosting.settings import NAMED
from arraynode.hosting.settings.record import Description, RunSettings
from arraynode.hosting.stores.folder_v1_to_v3 import upgraded
from arraynode.hosting.stores.store import Conflict, SavedMap
from arraynode.storage.sqlite.errors import plain_errors
from arraynode.storage.sqlite.files import connect
from copilot import storage
from copilot.errors import Error
from copilot.formats.documents import is_altered, refuse_newer, with_checksum

FORMAT_VERSION = 4
DEFAULT_PREFIX = "data"
_SCHEMA = """
CREATE TABLE run (
    plan TEXT NOT NULL,
    set_up INTEGER NOT NULL,
    abort_reason TEXT,
    revision INTEGER NOT NULL,
    status TEXT NOT NULL
)
"""


class Damaged(ValueError, Error):
    """A file of a run is missing, or is not what was written."""

    def __init__(self, place: object, detail: object) -> None:
        super().__init__(f"{place} is damaged ({detail}): restore it, or start again with another --dir")


def _described(saved: SavedMap, home: Path) -> str:
    """Return the spec and settings as JSON. A prefix in the folder is relative, so the folder can move."""
    spec, prefix = saved.spec, Path(saved.spec.output_prefix or home / DEFAULT_PREFIX)
    if prefix.is_relative_to(home):
        spec = evolve(spec, output_prefix=os.fspath(prefix.relative_to(home)))
    settings = {"executor": saved.settings.traits.name, "settings": cattrs.unstructure(saved.settings)}
    return with_checksum(json.dumps({"spec": spec.to_dict(), **settings}))


class FolderStore:
    """A run folder's store. Any number of processes may have it open, and it closes when dropped.

    It keeps SQLite's rollback journal: unlike a write-ahead log, this mode leaves one file to copy, and can
    be read on a network or read-only disk.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._home = path, path.absolute().parent
        self._lock = threading.RLock()
        self._last_read: tuple[int, SavedMap] | None = None
        """The last map read, with SQLite's `data_version` then, which only others' writes change."""
        with plain_errors(path, Damaged):
            self._db = connect(path, "rw")
        self.close = weakref.finalize(self, self._db.close)
        self.close.atexit = False  # A runner's thread may still be saving.
        try:
            self._check_format()
            self.saved()
        except BaseException:
            self.close()
            raise

    @staticmethod
    def create(path: Path, saved: SavedMap) -> None:
        """Write a new store in one step, so it is whole or absent. A function's map needs no set-up."""
        described, status = _described(saved, path.absolute().parent), saved.status
        with closing(sqlite3.connect(":memory:", isolation_level=None)) as db:
            db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
            db.execute(_SCHEMA)
            row = described, bool(saved.settings.function), status.revision, json.dumps(status.to_dict())
            db.execute("INSERT INTO run VALUES (?, ?, NULL, ?, ?)", row)
            storage.write_bytes(os.fspath(path), db.serialize())

    def uids(self) -> list[str]:
        return [self.saved().spec.uid]

    def read(self, uid: str) -> SavedMap | None:
        saved = self.saved()
        return saved if saved.spec.uid == uid else None

    def write(self, saved: SavedMap, *, replacing: SavedMap | None) -> None:
        with self._lock:
            with plain_errors(self._path, Damaged), self._db:
                self._db.execute("BEGIN EXCLUSIVE")
                current, version = self.saved(), self._row("PRAGMA data_version")[0]
                if current is not replacing and current != replacing:
                    raise Conflict(f"{self._path} has changed since it was read")
                if saved.spec is not current.spec or saved.settings is not current.settings:
                    self._set(plan=_described(saved, self._home))
                    self._db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
                status = json.dumps(saved.status.to_dict())
                self._set(abort_reason=saved.abort_reason, revision=saved.status.revision, status=status)
            self._last_read = version, saved

    def saved(self) -> SavedMap:
        """Return the one map, whose output prefix is a full path or a URL."""
        with self._lock:
            (version,) = self._row("PRAGMA data_version")
            if self._last_read is None or self._last_read[0] != version:
                described, text, reason = self._row("SELECT plan, status, abort_reason FROM run")
                (spec, settings), status = self._description(described), self._status(text)
                self._last_read = (
                    version,
                    SavedMap(spec=spec, status=status, abort_reason=reason, settings=settings),
                )
            return self._last_read[1]

    def is_set_up(self) -> bool:
        """Return whether all the run's other files were written. From then on, a missing file is damage."""
        return bool(self._row("SELECT set_up FROM run")[0])

    def mark_set_up(self) -> None:
        self._set(set_up=1)

    def _description(self, text: str) -> Description:
        try:
            if is_altered(text.encode(), document := json.loads(text)):
                raise ValueError("its checksum differs")
            document = document if "settings" in document else upgraded(document)
            spec = ArraySpec.from_dict(document["spec"])
            settings = cattrs.structure(document["settings"], NAMED.get(document["executor"], RunSettings))
        except (ValueError, TypeError, AttributeError, KeyError, cattrs.BaseValidationError) as error:
            raise Damaged(self._path, "its plan cannot be read") from error
        prefix = spec.output_prefix or DEFAULT_PREFIX
        return evolve(
            spec, output_prefix=os.fspath(self._home / prefix) if storage.is_local(prefix) else prefix
        ), settings

    def _status(self, text: str) -> Status:
        try:
            return Status.from_dict(json.loads(text))
        except (json.JSONDecodeError, TypeError) as error:
            raise Damaged(self._path, "its status cannot be read") from error
        except ValueError as error:
            raise ValueError(f"{self._path}: {error}") from error

    def _check_format(self) -> None:
        (version,) = self._row("PRAGMA user_version")
        refuse_newer(self._path, version, FORMAT_VERSION)
        if version < 1 or self._row("PRAGMA quick_check")[0] != "ok":
            raise Damaged(self._path, "it is not a whole run store")

    def _row(self, query: str) -> Any:
        with self._lock, plain_errors(self._path, Damaged):
            rows = self._db.execute(query).fetchall()
        if not rows:
            raise Damaged(self._path, "it holds no run")
        return rows[0]

    def _set(self, **columns: object) -> None:
        with self._lock, plain_errors(self._path, Damaged):
            self._last_read = None
            self._db.execute(f"UPDATE run SET {', '.join(f'{name} = :{name}' for name in columns)}", columns)
