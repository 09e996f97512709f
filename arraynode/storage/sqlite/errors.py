"""What SQLite's errors mean to a user."""

import errno
import os
import sqlite3
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from copilot.storage import NO_SPACE, DiskError

_DAMAGE_CODES = {sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR}
_DISK_CODES = {sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN}
_PROBE_BYTES = 64 << 10


@contextmanager
def plain_errors(
    path: str | os.PathLike[str], damaged: Callable[[object, str], ValueError] | None = None
) -> Iterator[None]:
    """Tell a damaged file (a ValueError, made by `damaged` if given) from a disk that fails or is full."""
    try:
        yield
    except (sqlite3.Error, UnicodeDecodeError) as error:
        # A decoding error has no code. Nor has the use of a closed database, which is not damage.
        is_misuse = isinstance(error, sqlite3.ProgrammingError)
        code = getattr(error, "sqlite_errorcode", 0 if is_misuse else sqlite3.SQLITE_CORRUPT) & 0xFF
        if code in _DAMAGE_CODES:
            detail = "it holds garbage" if isinstance(error, UnicodeDecodeError) else f"{error!s:.60}"
            raise (
                damaged(path, detail) if damaged else ValueError(f"{path} is damaged: {detail}")
            ) from error
        if code in _DISK_CODES and (lack := _lack_of_space(path)):
            raise DiskError(lack, os.strerror(lack), os.fspath(path)) from error
        number = errno.ENOSPC if code == sqlite3.SQLITE_FULL else errno.EIO
        raise DiskError(number, str(error), os.fspath(path)) from error


def _lack_of_space(path: str | os.PathLike[str]) -> int | None:
    """Try a write beside the file, and return the errno if the disk has no room.

    SQLite does not name a quota, a lack of inodes, or a full disk that NFS reports only at the sync.
    """
    try:
        with tempfile.TemporaryFile(dir=os.path.dirname(os.path.realpath(path))) as probe:
            probe.write(os.urandom(_PROBE_BYTES))
            probe.flush()
            os.fsync(probe.fileno())
    except OSError as error:
        return error.errno if error.errno in NO_SPACE else None
    return None
