"""A PostgreSQL server of the tests' own, which listens only on loopback."""

import os
import secrets
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import psycopg

from tests.waiting import until

PASSWORD = "sesame-of-the-tests"


def find_initdb():
    """Debian keeps the server's programs off PATH."""
    return shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)


class PostgresServer:
    def __init__(self, folder):
        self._folder, self._programs = Path(folder), Path(find_initdb()).resolve().parent
        self._as_user = {"cwd": folder}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            shutil.chown(folder, "nobody")
            self._as_user |= {"user": "nobody", "group": "nogroup", "extra_groups": []}
        (self._folder / "password").write_text(PASSWORD)
        (self._folder / "password").chmod(0o644)
        flags = "--no-sync", "--no-locale", "--auth=scram-sha-256", "--username=tests", "--pwfile=password"
        subprocess.run([self._programs / "initdb", *flags, "data"], check=True, **self._as_user)
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]

    def start(self):
        flags = "-F", "-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", ""
        self._process = subprocess.Popen([self._programs / "postgres", *flags], **self._as_user)
        until(self._is_ready)

    def stop(self):
        self._process.send_signal(signal.SIGINT)
        self._process.wait()

    def url(self, database="postgres", login=f"tests:{PASSWORD}"):
        return f"postgresql://{login}@127.0.0.1:{self.port}/{database}"

    def new_store_url(self):
        """A schema is far quicker to make than a database."""
        sql(self.url(), f"CREATE SCHEMA {(schema := f's{secrets.token_hex(8)}')}")
        return f"{self.url()}?options=-csearch_path%3D{schema}"

    def _is_ready(self):
        assert self._process.poll() is None, "PostgreSQL has exited"
        return psycopg.pq.PGconn.ping(self.url().encode()) == psycopg.pq.Ping.OK


def sql(url, statement):
    with psycopg.connect(url, autocommit=True, client_encoding="utf8") as db:
        cursor = db.execute(statement)
        return cursor.fetchall() if cursor.description else None
