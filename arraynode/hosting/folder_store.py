"""The SQLite file that holds a run's plan and its status."""

import json
import os
import sqlite3
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path
from typing import Any

import cattrs
from attrs import evolve

from arraynode.core.status import Status
from arraynode.hosting.plan import Plan
from arraynode.storage import sqlite_errors
from copilot import storage

FORMAT_VERSION = 1
_BUSY_TIMEOUT_SECONDS = 60
_SCHEMA = """
CREATE TABLE run (
    plan TEXT NOT NULL,
    set_up INTEGER NOT NULL,
    abort_reason TEXT,
    revision INTEGER NOT NULL,
    status TEXT NOT NULL
)
"""


class Damaged(ValueError):
    """A file of a run is missing, or is not what was written."""

    def __init__(self, place: object, detail: object) -> None:
        super().__init__(f"{place} is damaged ({detail}): restore it, or start again with another --dir")


class StaleStatus(ValueError):
    """The status in the store is not the one that the round began with."""


class Store:
    """One run's row. Any number of processes may have it open.

    It keeps SQLite's rollback journal: unlike a write-ahead log, that leaves one file to copy, and
    can be read on a network or read-only disk.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._data_version: int | None = None
        with plain_errors(self._path):
            self._db = sqlite3.connect(
                f"{path.absolute().as_uri()}?mode=rw",
                uri=True,
                timeout=_BUSY_TIMEOUT_SECONDS,
                isolation_level=None,
            )
        try:
            self._check()
        except BaseException:
            self.close()
            raise

    @staticmethod
    def create(path: Path, plan: Plan) -> None:
        """Write a new store in one step, so that it is whole or absent."""
        status = Status.initial(plan.spec)
        with closing(sqlite3.connect(":memory:", isolation_level=None)) as db:
            db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
            db.execute(_SCHEMA)
            db.execute(
                "INSERT INTO run VALUES (?, 0, NULL, ?, ?)",
                (json.dumps(cattrs.unstructure(plan)), status.revision, json.dumps(status.to_dict())),
            )
            storage.write_bytes(os.fspath(path), db.serialize())

    def close(self) -> None:
        self._db.close()

    def plan(self) -> Plan:
        text = self._read("plan")
        try:
            return cattrs.structure(json.loads(text), Plan)
        except (ValueError, TypeError, cattrs.BaseValidationError) as error:
            raise Damaged(self._path, "its plan cannot be read") from error

    def replace_plan(self, plan: Plan) -> None:
        self._write("plan = ?", json.dumps(cattrs.unstructure(plan)))

    def set_parallelism(self, parallelism: int) -> None:
        """Takes no lock on the folder: its runner finds the change."""
        with self._transaction():
            plan = self.plan()
            self.replace_plan(evolve(plan, spec=evolve(plan.spec, parallelism=parallelism)))

    def changed_elsewhere(self) -> bool:
        """Whether another process may have written since the last call."""
        before, self._data_version = self._data_version, int(self._one("PRAGMA data_version"))
        return before != self._data_version

    def begin_generation(self, plan: Plan, status: Status, *, replacing: Status) -> None:
        """Save both in one step, and forget a request to abort the generation before."""
        with self._transaction():
            self.save(status, replacing=replacing)
            self.replace_plan(plan)
            self._write("abort_reason = NULL")

    def status(self) -> Status:
        text = self._read("status")
        try:
            return Status.from_dict(json.loads(text))
        except (json.JSONDecodeError, TypeError) as error:
            raise Damaged(self._path, "its status cannot be read") from error
        except ValueError as error:
            raise ValueError(f"{self._path}: {error}") from error

    def save(self, status: Status, *, replacing: Status) -> None:
        """Compare and swap: save `status` only if the store still holds `replacing`."""
        changed = self._write(
            "revision = ?, status = ? WHERE revision = ?",
            status.revision,
            json.dumps(status.to_dict()),
            replacing.revision,
        )
        if not changed:
            raise StaleStatus(f"another process changed {self._path} while this one ran the map")

    def is_set_up(self) -> bool:
        """Whether every other file of the run was written. From then on, a missing one is damage."""
        return bool(self._read("set_up"))

    def mark_set_up(self) -> None:
        self._write("set_up = 1")

    def abort_reason(self) -> str | None:
        reason = self._read("abort_reason")
        return None if reason is None else str(reason)

    def request_abort(self, reason: str) -> None:
        """Ask whichever runner has the map, now or later, to abort it."""
        self._write("abort_reason = ? WHERE abort_reason IS NULL", reason)

    def _check(self) -> None:
        version = self._one("PRAGMA user_version")
        if version > FORMAT_VERSION:
            raise ValueError(
                f"{self._path} has format version {version}, and this arraynode reads up to "
                f"{FORMAT_VERSION}: upgrade arraynode"
            )
        if version != FORMAT_VERSION or self._one("PRAGMA quick_check") != "ok":
            raise Damaged(self._path, "it is not a whole run store")

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        with plain_errors(self._path), self._db:
            self._db.execute("BEGIN IMMEDIATE")
            yield

    def _read(self, column: str) -> Any:
        return self._one(f"SELECT {column} FROM run")

    def _one(self, query: str) -> Any:
        with plain_errors(self._path):
            rows = self._db.execute(query).fetchall()
        if not rows:
            raise Damaged(self._path, "it holds no run")
        return rows[0][0]

    def _write(self, change: str, *values: object) -> bool:
        with plain_errors(self._path):
            return self._db.execute(f"UPDATE run SET {change}", values).rowcount > 0


def plain_errors(path: Path) -> AbstractContextManager[None]:
    return sqlite_errors.plain_errors(path, Damaged)
