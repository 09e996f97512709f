"""What SQLite's errors mean to a user."""

import errno
import os
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from copilot.storage import DiskError

_DAMAGE_CODES = {sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR}


@contextmanager
def plain_errors(
    path: str | os.PathLike[str], damaged: Callable[[object, str], ValueError] | None = None
) -> Iterator[None]:
    """Tell a damaged file (a ValueError, made by `damaged` if given) from a disk that fails or is full."""
    try:
        yield
    except (sqlite3.Error, UnicodeDecodeError) as error:
        # Text that cannot be decoded has no code. Nor has the use of a closed database, which is no damage.
        is_misuse = isinstance(error, sqlite3.ProgrammingError)
        code = getattr(error, "sqlite_errorcode", 0 if is_misuse else sqlite3.SQLITE_CORRUPT) & 0xFF
        if code in _DAMAGE_CODES:
            detail = "it holds garbage" if isinstance(error, UnicodeDecodeError) else f"{error!s:.60}"
            raise (
                damaged(path, detail) if damaged else ValueError(f"{path} is damaged: {detail}")
            ) from error
        # SQLite names a full disk only in some of the ways it meets one.
        number = errno.ENOSPC if code == sqlite3.SQLITE_FULL else errno.EIO
        raise DiskError(number, str(error), os.fspath(path)) from error
