"""A sink that keeps each subtask's latest state, and the time of that state, in a SQLite file."""

import os
import sqlite3
import threading
import time
from contextlib import closing
from pathlib import Path
from typing import Any, Self

from arraynode.core.phases import MapPhase, SubtaskPhase
from arraynode.core.status import Subtask
from arraynode.sinks import Event, check_order
from arraynode.storage.sqlite.errors import plain_errors
from arraynode.storage.sqlite.files import connect, opening

FORMAT_VERSION = 1

_SCHEMA = f"""
BEGIN EXCLUSIVE;
CREATE TABLE IF NOT EXISTS maps (
    id INTEGER PRIMARY KEY, uid TEXT NOT NULL, generation INTEGER NOT NULL, phase TEXT NOT NULL,
    version INTEGER NOT NULL, reason TEXT NOT NULL, first_at REAL NOT NULL, last_at REAL NOT NULL,
    UNIQUE (uid, generation)
);
CREATE TABLE IF NOT EXISTS subtasks (
    map INTEGER NOT NULL REFERENCES maps, item INTEGER NOT NULL, phase TEXT NOT NULL,
    attempt INTEGER NOT NULL, cause TEXT NOT NULL, changed_at REAL NOT NULL,
    PRIMARY KEY (map, item)
) WITHOUT ROWID;
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""
_UPSERT_MAP = """
INSERT INTO maps VALUES (NULL, :uid, :generation, :phase, :version, :reason, :now, :now)
ON CONFLICT (uid, generation)
DO UPDATE SET phase = :phase, version = :version, reason = :reason, last_at = :now
RETURNING id
"""
# This table holds when each map's present host sent its first event. Earlier releases' files lack the table.
_HOSTS = "CREATE TABLE IF NOT EXISTS hosts (map INTEGER PRIMARY KEY REFERENCES maps, since REAL NOT NULL)"
# A new generation reports the attempts of earlier generations again. Those do not count as progress.
_ENDS = """
FROM subtasks AS new WHERE map = :map AND changed_at > :since AND phase IN ('succeeded', 'failed', 'aborted')
AND NOT EXISTS (
    SELECT 1 FROM subtasks WHERE map IN (SELECT id FROM maps WHERE uid = :uid AND id < :map)
    AND item = new.item AND attempt = new.attempt
)
"""
_RATE_SECONDS = 30.0
_RATE_EVENTS = 10


class SqliteSink:
    """Keeps flyteadmin's version rules, for any number of maps. Raises ValueError if the file is damaged."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path, self._lock = path, threading.Lock()
        self._greeted: set[int] = set()
        with plain_errors(path), opening(Path(path), "rwc", FORMAT_VERSION) as (self._db, version):
            if version == 0:
                self._db.executescript(_SCHEMA)

    def send(self, event: Event) -> None:
        now = time.time()
        with self._lock, plain_errors(self._path), self._db:
            self._db.execute("BEGIN EXCLUSIVE")
            last = self._db.execute(
                "SELECT phase, version FROM maps WHERE uid = ? AND generation = ?",
                (event.uid, event.generation),
            ).fetchone()
            if last:
                check_order(event, MapPhase[last[0].upper()], last[1])
            header = {"uid": event.uid, "generation": event.generation, "version": event.version}
            header |= {"phase": event.phase.label, "reason": event.reason, "now": now}
            [(map_id,)] = self._db.execute(_UPSERT_MAP, header).fetchall()
            if map_id not in self._greeted:
                self._db.execute(_HOSTS)
                self._db.execute("REPLACE INTO hosts VALUES (?, ?)", (map_id, now))
            self._db.executemany(
                "INSERT OR REPLACE INTO subtasks VALUES (?, ?, ?, ?, ?, ?)",
                [
                    (map_id, index, phase.label, attempt, cause, now)
                    for index, phase, attempt, cause in event.subtasks
                ],
            )
        self._greeted.add(map_id)

    def remove_generations(self, uid: str, *, before: int) -> None:
        """Forget the map's generations whose numbers are below `before`."""
        old = "SELECT id FROM maps WHERE uid = ? AND generation < ?"
        with self._lock, plain_errors(self._path), self._db:
            self._db.execute("BEGIN EXCLUSIVE")
            self._db.execute(_HOSTS)
            for table, column in ("subtasks", "map"), ("hosts", "map"), ("maps", "id"):
                self._db.execute(f"DELETE FROM {table} WHERE {column} IN ({old})", (uid, before))

    def phase_of(self, uid: str, generation: int = 0) -> MapPhase:
        row = self._read("SELECT phase FROM maps WHERE uid = ? AND generation = ?", uid, generation)
        return MapPhase[row[0].upper()] if row else MapPhase.PENDING

    def subtask_of(self, uid: str, index: int, generation: int = 0) -> Subtask:
        row = self._read(
            "SELECT subtasks.phase, attempt, cause FROM subtasks JOIN maps ON map = id"
            " WHERE uid = ? AND generation = ? AND item = ?",
            uid,
            generation,
            index,
        )
        phase, attempt, cause = row or ("pending", 0, "")
        return Subtask(index, SubtaskPhase[phase.upper()], attempt, cause)

    def _read(self, query: str, *parameters: object) -> Any:
        with self._lock, plain_errors(self._path):
            return self._db.execute(query, parameters).fetchone()

    def close(self) -> None:
        self._db.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def recent_rate(path: Path, uid: str, generation: int, now: float) -> float | None:
    """Return how many subtasks a second ended lately under the present host, or None if that is unknown."""
    try:
        with closing(connect(path, "ro")) as db:
            query = "SELECT map, since FROM hosts JOIN maps ON map = id WHERE uid = ? AND generation = ?"
            host = db.execute(query, (uid, generation)).fetchone()
            return _rate(db, uid, host[0], host[1], now) if host else None
    except (sqlite3.Error, OSError):
        return None


def _rate(db: sqlite3.Connection, uid: str, map_id: int, began: float, now: float) -> float | None:
    since = max(began, now - _RATE_SECONDS)
    scope = {"uid": uid, "map": map_id, "since": since}
    count = f"SELECT count(*), count(DISTINCT changed_at) {_ENDS}"
    ended, events = db.execute(count, scope).fetchone()
    if events < _RATE_EVENTS and since > began:
        # Few slow items end within the window, so count the last few events whatever their age.
        query = f"SELECT DISTINCT changed_at {_ENDS} ORDER BY 1 DESC LIMIT 1 OFFSET {_RATE_EVENTS}"
        (since,) = db.execute(query, scope | {"since": began}).fetchone() or (began,)
        ended, _ = db.execute(count, scope | {"since": since}).fetchone()
    return ended / (now - since) if ended and now > since else None
