"""A store in a PostgreSQL database.

A write reads the map's row, compares it, and then changes it by one statement that names the row's `version`.
No transaction spans two requests, so a host that is paused holds no lock that another would wait for.
"""

import hashlib
import json
import secrets
from typing import Any
from weakref import WeakValueDictionary

from arraynode.core.spec import ArraySpec
from arraynode.core.status import Status
from arraynode.hosting.stores import columns
from arraynode.hosting.stores.postgres_connection import PostgresConnection
from arraynode.hosting.stores.store import SavedMap, conflict_over
from copilot.formats.documents import refuse_newer

FORMAT_VERSION = 1
# These statements are one transaction. Without the lock, two replicas would both find no table, and collide.
# `version` and `spec_id` are random, since a counter may repeat itself after a failover or a restore.
# PostgreSQL keeps a long `spec` outside its row, so that a statement which does not name it leaves it alone.
_SCHEMA = f"""
SELECT pg_advisory_xact_lock({0x41524E44});
CREATE TABLE IF NOT EXISTS arraynode_maps (
    key text PRIMARY KEY,
    position bigint GENERATED ALWAYS AS IDENTITY,
    uid text NOT NULL,
    version text NOT NULL,
    done boolean NOT NULL,
    status text NOT NULL,
    abort_reason text NOT NULL,
    submitted text NOT NULL,
    spec_id text NOT NULL,
    spec text NOT NULL
);
CREATE INDEX IF NOT EXISTS arraynode_unfinished ON arraynode_maps (position) WHERE NOT done;
CREATE TABLE IF NOT EXISTS arraynode_format AS SELECT {FORMAT_VERSION} AS version;
"""
_IF_UNCHANGED = "WHERE key = %(key)s AND version = %(expected)s RETURNING 1"


class PostgresStore:
    """A store for any number of maps and any number of hosts. Once it is closed it can still be read.

    `url` is like `postgresql://user:password@host/database`. It needs the extra `postgres`. A call raises
    `ConnectionError` while the server is out of reach, and `ValueError` if the server refuses the login.
    """

    def __init__(self, url: str) -> None:
        self._db = PostgresConnection(url)
        self._specs: WeakValueDictionary[str, ArraySpec] = WeakValueDictionary()
        try:
            # A role that may not create tables can still use those that are there.
            if self._db.select("SELECT to_regclass('arraynode_format')") == [(None,)]:
                self._db.execute(_SCHEMA)
            for (version,) in self._db.select("SELECT version FROM arraynode_format"):
                refuse_newer(self._db.name, version, FORMAT_VERSION)
        except BaseException:
            self.close()
            raise

    def __repr__(self) -> str:
        return f"PostgresStore({self._db.name!r})"

    def close(self) -> None:
        self._db.close()

    def uids(self) -> list[str]:
        rows = self._db.select("SELECT uid FROM arraynode_maps ORDER BY position")
        return [json.loads(uid) for (uid,) in rows]

    def unfinished(self) -> list[str]:
        rows = self._db.select("SELECT uid FROM arraynode_maps WHERE NOT done ORDER BY position")
        return [json.loads(uid) for (uid,) in rows]

    def status(self, uid: str) -> Status | None:
        row = self._row(uid, "status")
        with columns.decoding(self._db.name, uid):
            return Status.from_dict(json.loads(row[0])) if row else None

    def read(self, uid: str) -> SavedMap | None:
        return self._versioned(uid)[1]

    def write(self, saved: SavedMap, *, replacing: SavedMap | None) -> None:
        values = columns.encode(saved) | {"version": secrets.token_hex(16)}
        if replacing is None or saved.spec is not replacing.spec:
            spec_id = secrets.token_hex(16)
            values |= {"spec_id": spec_id, "spec": json.dumps(saved.spec.to_dict())}
            self._specs[spec_id] = saved.spec
        names, places = ", ".join(values), ", ".join(f"%({name})s" for name in values)
        if replacing is None:
            insert = f"INSERT INTO arraynode_maps (key, {names}) VALUES (%(key)s, {places})"
            self._swap(saved, None, f"{insert} ON CONFLICT (key) DO NOTHING RETURNING 1", **values)
        else:
            update = f"UPDATE arraynode_maps SET ({names}) = ({places})"
            self._swap(saved, replacing, f"{update} {_IF_UNCHANGED}", **values)

    def delete(self, saved: SavedMap) -> None:
        self._swap(saved, saved, f"DELETE FROM arraynode_maps {_IF_UNCHANGED}")

    def _swap(self, saved: SavedMap, expected: SavedMap | None, statement: str, **values: object) -> None:
        if self._db.is_closed:
            raise ValueError(f"{self._db.name} is closed: change the map through a host that has it open")
        uid = saved.spec.uid
        version, current = self._versioned(uid)
        if current != expected or not self._db.execute(statement, key=_key(uid), expected=version, **values):
            raise conflict_over(saved)

    def _versioned(self, uid: str) -> tuple[str | None, SavedMap | None]:
        names = "version, spec_id, status, abort_reason, submitted"
        row = self._row(uid, names)
        if (spec := row and self._specs.get(row[1])) is None and row:
            # The whole row is read again, as another host may have replaced the spec meanwhile.
            row = self._row(uid, f"{names}, spec")
        if row is None:
            return None, None
        with columns.decoding(self._db.name, uid):
            spec = spec or self._specs.setdefault(row[1], ArraySpec.from_dict(json.loads(row[5])))
            return row[0], columns.decode(spec, row[2:5])

    def _row(self, uid: str, names: str) -> Any:
        rows = self._db.select(f"SELECT {names} FROM arraynode_maps WHERE key = %(key)s", key=_key(uid))
        return rows[0] if rows else None


def _key(uid: str) -> str:
    """Return a digest of the uid, which may itself be too long for an entry of an index."""
    return hashlib.sha256(json.dumps(uid).encode()).hexdigest()
