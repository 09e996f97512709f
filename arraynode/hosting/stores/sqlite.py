"""A store in one SQLite file."""

import json
import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from arraynode.core.spec import ArraySpec
from arraynode.core.status import Status
from arraynode.hosting.stores import columns, lock
from arraynode.hosting.stores.store import SavedMap, conflict_over
from arraynode.storage.sqlite.errors import plain_errors
from arraynode.storage.sqlite.files import PatientConnection, connect
from copilot.formats.documents import refuse_newer

FORMAT_VERSION = 2
_APPLICATION_ID = 0x41524E44
# Each text is JSON. A spec holds all the items, so it has a table of its own, which a save leaves alone.
_VERSION_1 = f"""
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
PRAGMA user_version = 1;
COMMIT;
"""
# A status that is damaged counts as unfinished, so that a host reads it and reports the damage.
_TO_VERSION_2 = """
BEGIN EXCLUSIVE;
ALTER TABLE maps ADD COLUMN done INTEGER NOT NULL DEFAULT 0;
UPDATE maps SET done = 1 WHERE CASE WHEN json_valid(status) THEN json_extract(status, '$.done') END;
CREATE INDEX unfinished ON maps (done) WHERE done = 0;
PRAGMA user_version = 2;
COMMIT;
"""


class SqliteStore:
    """A store for any number of maps and one host at a time. Once it is closed it can still be read."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path).absolute()
        if self._path.is_dir():
            raise ValueError(f"{self._path} is a folder: give the host a file of its own")
        self._lock = threading.RLock()
        self._specs: WeakValueDictionary[int, ArraySpec] = WeakValueDictionary()
        with ExitStack() as opened, plain_errors(self._path):
            # The lock has a file of its own, since closing any descriptor of the database drops SQLite's
            # locks.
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

    def unfinished(self) -> list[str]:
        with self._connected() as db:
            query = "SELECT uid FROM maps WHERE done = 0 ORDER BY rowid"
            return [json.loads(uid) for (uid,) in db.execute(query)]

    def status(self, uid: str) -> Status | None:
        with self._connected() as db, columns.decoding(self._path, uid):
            row = db.execute("SELECT status FROM maps WHERE uid = ?", [json.dumps(uid)]).fetchone()
            return Status.from_dict(json.loads(row[0])) if row else None

    def read(self, uid: str) -> SavedMap | None:
        with self._connected() as db, columns.decoding(self._path, uid):
            query = "SELECT spec_id, status, abort_reason, submitted FROM maps WHERE uid = ?"
            row = db.execute(query, [json.dumps(uid)]).fetchone()
            return columns.decode(self._spec(db, row[0]), row[1:]) if row else None

    def write(self, saved: SavedMap, *, replacing: SavedMap | None) -> None:
        with self._lock:
            with self._swapping(saved, replacing) as (db, spec_id):
                if replacing is None or saved.spec is not replacing.spec:
                    db.execute("DELETE FROM specs WHERE id = ?", [spec_id])
                    text = json.dumps(saved.spec.to_dict())
                    spec_id = db.execute("INSERT INTO specs (spec) VALUES (?)", [text]).lastrowid
                db.execute(
                    "INSERT INTO maps VALUES (:uid, :spec_id, :status, :abort_reason, :submitted, :done)"
                    " ON CONFLICT (uid) DO UPDATE SET (spec_id, status, abort_reason, submitted, done) ="
                    " (:spec_id, :status, :abort_reason, :submitted, :done)",
                    columns.encode(saved) | {"spec_id": spec_id},
                )
            self._specs[spec_id] = saved.spec

    def delete(self, saved: SavedMap) -> None:
        with self._swapping(saved, saved) as (db, spec_id):
            db.execute("DELETE FROM specs WHERE id = ?", [spec_id])
            db.execute("DELETE FROM maps WHERE uid = ?", [json.dumps(saved.spec.uid)])

    @contextmanager
    def _swapping(
        self, saved: SavedMap, expected: SavedMap | None
    ) -> Iterator[tuple[sqlite3.Connection, Any]]:
        """Begin a transaction if the map is as expected. Yield the connection and the spec's id, if any."""
        with self._connected() as db:
            if self._db is None:
                raise ValueError(f"{self._path} is closed: change the map through a host that has it open")
            if self.read(saved.spec.uid) != expected:
                raise conflict_over(saved)
            row = db.execute(
                "SELECT spec_id FROM maps WHERE uid = ?", [json.dumps(saved.spec.uid)]
            ).fetchone()
            with db:
                db.execute("BEGIN EXCLUSIVE")
                yield db, row and row[0]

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
            db.executescript(_VERSION_1)
        if not tables or version < 2:
            db.executescript(_TO_VERSION_2)

    @contextmanager
    def _connected(self) -> Iterator[sqlite3.Connection]:
        with self._lock, plain_errors(self._path), ExitStack() as stack:
            yield self._db or stack.enter_context(closing(connect(self._path, "ro")))
