"""A connection to PostgreSQL that is made again when it breaks, and whose errors are built-in ones.

psycopg is imported only when it is needed, as it is in an extra. Its errors are never chained to ours, since
some of them quote the URL, with its password.
"""

import errno
import re
import threading
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from copilot.storage import DiskError

if TYPE_CHECKING:
    import psycopg

SCHEMES = ("postgresql://", "postgres://")
# Without these timeouts, a server whose machine has vanished would hold up a call for many minutes.
_TIMEOUTS = {"connect_timeout": 10, "keepalives_idle": 10, "tcp_user_timeout": 30_000}
# libpq gives no code for a failed login, so the refusals that no wait will mend are told by their words.
_REFUSAL = re.compile(
    "authentication failed|no password supplied|does not exist|pg_hba.conf|permission denied|not permitted"
    "|invalid .*value|certificate|does not support SSL"
)
_DISK_FULL = "53100"
# These states pass: a lost connection, a read-only server after a failover, a collision, a shortage, a lock
# and a shutdown.
_PASSING_STATES = ("08", "25006", "40", "53", "55P03", "57")


class PostgresConnection:
    """A connection for any thread. Each statement commits by itself. Once closed, it connects per call."""

    def __init__(self, url: str) -> None:
        given = _parameters(url)
        self._parameters: dict[str, Any] = _TIMEOUTS | given | {"client_encoding": "utf8"}
        port = f":{given['port']}" if "port" in given else ""
        self.name = f"postgresql://{given.get('host', '')}{port}/{given.get('dbname', '')}"
        self.is_closed = False
        self._lock = threading.RLock()
        self._db: psycopg.Connection[Any] | None = None

    def close(self) -> None:
        with self._lock:
            self.is_closed = True
            self._disconnect()

    def select(self, query: str, **values: object) -> list[Any]:
        """Return a query's rows. If the connection has broken since the last call, try a new one once."""
        with self._lock:
            if self._db:
                with suppress(ConnectionError):
                    return self.execute(query, **values)
            return self.execute(query, **values)

    def execute(self, statement: str, **values: object) -> list[Any]:
        """Send the statement once and return its rows. It may have taken effect despite a ConnectionError."""
        import psycopg

        with self._lock:
            try:
                # A pooler such as PgBouncer may lose prepared statements.
                self._db = self._db or psycopg.connect(
                    autocommit=True, prepare_threshold=None, **self._parameters
                )
                cursor = self._db.execute(statement, values or None)
                return cursor.fetchall() if cursor.description else []
            except BaseException as error:
                # An interrupt too may leave the connection in the middle of a statement.
                self._disconnect()
                if isinstance(error, psycopg.Error):
                    raise self._plain(error) from None
                raise
            finally:
                if self.is_closed:
                    self._disconnect()

    def _disconnect(self) -> None:
        if self._db:
            self._db.close()
        self._db = None

    def _plain(self, error: "psycopg.Error") -> Exception:
        import psycopg

        words = error.diag.message_primary or " ".join(str(error).split())
        if error.sqlstate == _DISK_FULL:
            return DiskError(errno.ENOSPC, words, self.name)
        if error.sqlstate:
            is_passing = error.sqlstate.startswith(_PASSING_STATES)
        else:
            is_passing = isinstance(error, psycopg.OperationalError) and not _REFUSAL.search(words)
        return (ConnectionError if is_passing else ValueError)(f"{self.name}: {words}")


def _parameters(url: str) -> dict[str, Any]:
    try:
        import psycopg.conninfo
    except ImportError as error:
        raise ImportError("a store in PostgreSQL needs psycopg: pip install 'arraynode[postgres]'") from error
    # libpq would take the rest of a password with a bare @ or / for a host or a database, and quote that.
    if url.startswith(SCHEMES) and not re.search("[@/].*@|\0", url.partition("://")[2], re.DOTALL):
        with suppress(psycopg.Error, UnicodeError):
            parameters = psycopg.conninfo.conninfo_to_dict(url)
            if re.fullmatch(r"[\d,]*", str(parameters.get("port", ""))):
                return parameters
    raise ValueError(
        "the store's URL is not like postgresql://USER:PASSWORD@HOST:PORT/DATABASE?PARAMETER=VALUE, with"
        " only libpq's parameters, and with each @, / and % of a value percent-encoded"
    )
