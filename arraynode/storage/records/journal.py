"""One SQLite file for the small records and logs of a map on a local disk.

A write survives the death of the process at once, and a power cut only after `sync`. That lets
many short attempts share one fsync. That sharing needs SQLite's write-ahead log. On a network disk the file
has no such log, and each write is synced by itself.
"""

import os
import sqlite3
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from arraynode.storage.sqlite.errors import plain_errors
from arraynode.storage.sqlite.files import opening
from copilot import storage
from copilot.formats.entries import Entry

FILE_NAME = "journal.sqlite"
VERSION = 1

Part = Literal["record", "stdout", "stderr"]

_SCHEMA = f"""
BEGIN EXCLUSIVE;
CREATE TABLE IF NOT EXISTS attempts (
    item INTEGER, attempt INTEGER, record BLOB, stdout BLOB, stderr BLOB, PRIMARY KEY (item, attempt)
) WITHOUT ROWID;
PRAGMA user_version = {VERSION};
COMMIT;
"""
_ROWS_AT_ONCE = 2000
ROWS_AHEAD = 256
"""How many rows are read ahead. With the longest stdout that a journal holds, they take 16 MiB."""


class Journal:
    """A journal that threads may share. Damage raises ValueError, and a failing disk raises DiskError."""

    def __init__(self, folder: str, *, writable: bool) -> None:
        self._path = Path(folder, FILE_NAME).absolute()
        self._wal = f"{self._path}-wal"
        self._has_wal = False
        self._lock = threading.Lock()
        self._db: sqlite3.Connection | None = None
        self._ahead: dict[Part, dict[tuple[int, int], object]] = {}
        if writable:
            with plain_errors(self._path):
                self._db = self._open_to_write()

    def read_ahead(self, indexes: range) -> None:
        """Fetch some items' records and stdout in one query, for a reader of attempts that have ended."""
        query = "SELECT item, attempt, record, stdout FROM attempts WHERE item >= ? AND item < ? LIMIT ?"
        rows = []
        # `get` will meet the damage again, and raise it for the item that it hurts.
        with suppress(ValueError):
            rows = self._execute(query, indexes.start, indexes.stop, ROWS_AHEAD)
        keys = [row[:2] for row in rows]
        self._ahead = {
            "record": dict(zip(keys, [row[2] for row in rows], strict=True)),
            "stdout": dict(zip(keys, [row[3] for row in rows], strict=True)),
        }

    def get(self, index: int, attempt: int, part: Part) -> bytes | None:
        try:
            data = self._ahead[part][index, attempt]
        except KeyError:
            query = f"SELECT {part} FROM attempts WHERE item = ? AND attempt = ?"
            data = rows[0][0] if (rows := self._execute(query, index, attempt)) else None
        if data is not None and not isinstance(data, bytes):
            raise ValueError(f"{self._path} is damaged: the {part} of item {index} is not bytes")
        return data

    def records(self) -> Iterator[tuple[int, int, bytes]]:
        """Yield (index, attempt, record) for each record. Short reads let the writer fold in its log."""
        query = (
            "SELECT item, attempt, record FROM attempts WHERE (item, attempt) > (?, ?)"
            " AND typeof(record) = 'blob' ORDER BY item, attempt LIMIT ?"
        )
        after = (-1, -1)
        while rows := self._execute(query, *after, _ROWS_AT_ONCE):
            yield from rows
            after = rows[-1][:2]

    def put(
        self, index: int, attempt: int, record: bytes | None, stdout: bytes | None, stderr: bytes | None
    ) -> None:
        """Replace all that is held for the attempt."""
        if self._db is None:
            raise ValueError(f"{self._path} is not open for writing")
        self._execute("REPLACE INTO attempts VALUES (?, ?, ?, ?, ?)", index, attempt, record, stdout, stderr)

    def put_entries(self, entries: Iterable[Entry]) -> None:
        """Do what `put` does for many attempts, in one transaction."""
        if self._db is None:
            raise ValueError(f"{self._path} is not open for writing")
        rows = ((index, number, *parts) for index, number, _, _, *parts in entries)
        with self._lock, plain_errors(self._path), self._db:
            self._db.execute("BEGIN EXCLUSIVE")
            self._db.executemany("REPLACE INTO attempts VALUES (?, ?, ?, ?, ?)", rows)

    def items(self) -> set[int]:
        return {index for (index,) in self._execute("SELECT DISTINCT item FROM attempts")}

    def delete(self, index: int, attempt: int | None) -> None:
        """Remove one attempt of the item, or with None all its attempts."""
        self._execute("DELETE FROM attempts WHERE item = ? AND attempt = ifnull(?, attempt)", index, attempt)

    def sync(self) -> None:
        # Every write is in the write-ahead log, or was moved on by a checkpoint, which syncs.
        # Syncing the log from outside SQLite does not hold up the writers.
        if self._has_wal:
            storage.sync(self._wal)

    def close(self) -> None:
        with self._lock:
            if self._db is not None:
                self._db.close()

    def _execute(self, statement: str, *values: object) -> list[Any]:
        with self._lock, plain_errors(self._path):
            self._db = self._db or self._open_to_read()
            return self._db.execute(statement, values).fetchall() if self._db else []

    def _open_to_write(self) -> sqlite3.Connection:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with opening(self._path, "rwc", VERSION) as (db, version):
            if version == 0:
                db.prefer_write_ahead_log()
            self._has_wal = db.execute("PRAGMA journal_mode").fetchone() == ("wal",)
            db.execute(f"PRAGMA synchronous = {'NORMAL' if self._has_wal else 'EXTRA'}")
            if version == 0:
                db.executescript(_SCHEMA)
            storage.sync(self._path.parent)
        return db

    def _open_to_read(self) -> sqlite3.Connection | None:
        """Open the journal to read, or return None if no writer has made it yet."""
        if not self._path.exists():
            return None
        try:
            return self._connect_to_read(is_immutable=False)
        except sqlite3.OperationalError:
            # A reader needs a side file, which a full or read-only disk refuses. With no log to
            # replay or undo, the main file holds everything.
            if any(
                os.path.exists(log) and os.path.getsize(log) for log in (self._wal, f"{self._path}-journal")
            ):
                raise
            return self._connect_to_read(is_immutable=True)

    def _connect_to_read(self, *, is_immutable: bool) -> sqlite3.Connection | None:
        with opening(self._path, "ro", VERSION, is_immutable=is_immutable) as (db, version):
            if version == 0:
                db.close()
                return None
        return db
