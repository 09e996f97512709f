"""A store in one SQLite file."""

import json
import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from weakref import WeakValueDictionary

from arraynode.core.spec import ArraySpec
from arraynode.core.status import Status
from arraynode.hosting.stores import lock
from arraynode.hosting.stores.store import Conflict, SavedMap
from arraynode.storage.sqlite.errors import plain_errors
from arraynode.storage.sqlite.files import PatientConnection, connect
from copilot.formats.documents import refuse_newer

FORMAT_VERSION = 1
_APPLICATION_ID = 0x41524E44
# Each text is JSON. A spec holds all the items. It has a table of its own, so that a save leaves it alone.
_SCHEMA = f"""
BEGIN EXCLUSIVE;
CREATE TABLE specs (id INTEGER PRIMARY KEY AUTOINCREMENT, spec TEXT NOT NULL);
CREATE TABLE maps (
    uid TEXT PRIMARY KEY,
    spec_id INTEGER NOT NULL,
    status TEXT NOT NULL,
    abort_reason TEXT NOT NULL,
    submitted TEXT NOT NULL
);
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


class SqliteStore:
    """Any number of maps, for one host at a time. Once it is closed it can still be read."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path).absolute()
        if self._path.is_dir():
            raise ValueError(f"{self._path} is a folder: give the host a file of its own")
        self._lock = threading.RLock()
        self._specs: WeakValueDictionary[int, ArraySpec] = WeakValueDictionary()
        with ExitStack() as opened, plain_errors(self._path):
            # Not the file itself: closing any descriptor of that would drop SQLite's own locks.
            opened.enter_context(lock.locked_file(Path(f"{self._path}.lock"), self._path))
            self._db: PatientConnection | None = opened.enter_context(closing(connect(self._path, "rwc")))
            self._set_up(self._db)
            self._opened = opened.pop_all()

    def close(self) -> None:
        with self._lock:
            self._db = None
            self._opened.close()

    def uids(self) -> list[str]:
        with self._connected() as db:
            return [json.loads(uid) for (uid,) in db.execute("SELECT uid FROM maps ORDER BY rowid")]

    def read(self, uid: str) -> SavedMap | None:
        with self._connected() as db:
            query = "SELECT spec_id, status, abort_reason, submitted FROM maps WHERE uid = ?"
            if not (row := db.execute(query, [json.dumps(uid)]).fetchone()):
                return None
            try:
                status, abort_reason, submitted = map(json.loads, row[1:])
                spec, status = self._spec(db, row[0]), Status.from_dict(status)
            except (ValueError, TypeError) as error:
                raise ValueError(f"{self._path}: the map {uid!r:.60} cannot be read: {error}") from error
            return SavedMap(spec=spec, status=status, abort_reason=abort_reason, submitted=submitted)

    def write(self, saved: SavedMap, *, replacing: SavedMap | None) -> None:
        uid = json.dumps(saved.spec.uid)
        with self._connected() as db:
            if self._db is None:
                raise ValueError(f"{self._path} is closed: change the map through a host that has it open")
            if self.read(saved.spec.uid) != replacing:
                raise Conflict(f"the map {saved.spec.uid} has changed since it was read")
            (spec_id,) = db.execute("SELECT spec_id FROM maps WHERE uid = ?", [uid]).fetchone() or [None]
            with db:
                db.execute("BEGIN EXCLUSIVE")
                if replacing is None or saved.spec is not replacing.spec:
                    db.execute("DELETE FROM specs WHERE id = ?", [spec_id])
                    text = json.dumps(saved.spec.to_dict())
                    spec_id = db.execute("INSERT INTO specs (spec) VALUES (?)", [text]).lastrowid
                parts = saved.status.to_dict(), saved.abort_reason, saved.submitted
                db.execute(
                    "INSERT INTO maps VALUES (?, ?, ?, ?, ?) ON CONFLICT (uid) DO UPDATE SET"
                    " (spec_id, status, abort_reason, submitted) ="
                    " (excluded.spec_id, excluded.status, excluded.abort_reason, excluded.submitted)",
                    [uid, spec_id, *map(json.dumps, parts)],
                )
            self._specs[spec_id] = saved.spec

    def _spec(self, db: sqlite3.Connection, spec_id: int) -> ArraySpec:
        if (spec := self._specs.get(spec_id)) is None:
            (text,) = db.execute("SELECT spec FROM specs WHERE id = ?", [spec_id]).fetchone()
            spec = self._specs[spec_id] = ArraySpec.from_dict(json.loads(text))
        return spec

    def _set_up(self, db: PatientConnection) -> None:
        ((application,), (version,), (tables,)) = (
            db.execute(query).fetchone()
            for query in (
                "PRAGMA application_id",
                "PRAGMA user_version",
                "SELECT count(*) FROM sqlite_master",
            )
        )
        if tables and application != _APPLICATION_ID:
            raise ValueError(f"{self._path} is not a store of maps: give the host a file of its own")
        refuse_newer(self._path, version, FORMAT_VERSION)
        if not tables:
            db.prefer_write_ahead_log()
            db.executescript(_SCHEMA)

    @contextmanager
    def _connected(self) -> Iterator[sqlite3.Connection]:
        with self._lock, plain_errors(self._path), ExitStack() as stack:
            yield self._db or stack.enter_context(closing(connect(self._path, "ro")))
