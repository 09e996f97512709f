"""Opens SQLite files that other processes use too, perhaps from other machines.

SQLite's rollback journal needs only file locks, which reach an NFS server. Its write-ahead log (WAL) is far
quicker, but needs memory that all users of the file share. So a file has that log only on a machine's own
disk, and whoever finds such a file on any other disk first turns it back to the rollback journal.
"""

import functools
import logging
import os
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Literal, TypeVar

from copilot.formats.documents import refuse_newer
from copilot.storage import StorageUnavailable

log = logging.getLogger(__name__)

Mode = Literal["ro", "rw", "rwc"]
_T = TypeVar("_T")

_OWN_DISKS = {
    "apfs",
    "bcachefs",
    "btrfs",
    "ext2",
    "ext3",
    "ext4",
    "f2fs",
    "hfs",
    "overlay",
    "tmpfs",
    "xfs",
    "zfs",
}
_TRY_SECONDS = 1.0
_PAUSE_SECONDS = 0.2
"""A writer that waits keeps new readers out, so it lets them pass between its tries."""
_QUIET_TRIES = 4


class PatientConnection(sqlite3.Connection):
    """Waits for another process's lock however long that takes, so that no reader makes a writer fail.

    Begin a transaction with BEGIN EXCLUSIVE. No later statement of it can then meet a lock.
    """

    path: Path

    def execute(self, sql: str, parameters: Any = (), /) -> sqlite3.Cursor:
        return _when_unlocked(self.path, super().execute, sql, parameters)

    def executescript(self, script: str, /) -> sqlite3.Cursor:
        return _when_unlocked(self.path, super().executescript, script)

    def prefer_write_ahead_log(self) -> None:
        """Switch a new file to WAL if it is on a local disk. An older file may be open on another machine."""
        if is_on_own_disk(self.path):
            self.execute("PRAGMA journal_mode = WAL")


def connect(path: Path, mode: Mode, *, is_immutable: bool = False) -> PatientConnection:
    """Open a connection that any thread may use. A statement outside a transaction commits by itself.

    In the mode `ro`, this raises StorageUnavailable while the disk's own machine uses the file's write-ahead
    log.
    """
    path = path.absolute()
    is_shared = not is_immutable and path.exists() and not is_on_own_disk(path)
    if is_shared and mode == "ro":
        _end_write_ahead_log_to_read(path)
    elif is_shared:
        _when_unlocked(path, _end_write_ahead_log, path)
    # A reader must be able to undo the half of a commit that a killed writer left. SQLite opens a
    # write-protected file for reading all the same.
    if mode == "ro" and (is_shared or os.path.exists(f"{path}-journal")):
        mode = "rw"
    db = sqlite3.connect(
        f"{path.as_uri()}?mode={mode}&immutable={is_immutable:d}",
        uri=True,
        timeout=_TRY_SECONDS,
        isolation_level=None,
        check_same_thread=False,
        factory=PatientConnection,
    )
    db.path = path
    return db


@contextmanager
def opening(
    path: Path, mode: Mode, newest_version: int, *, is_immutable: bool = False
) -> Iterator[tuple[PatientConnection, int]]:
    """Yield a connection and the file's format version, which is 0 if new. A newer format is refused.

    The connection stays open after the block, unless the block raises.
    """
    db = connect(path, mode, is_immutable=is_immutable)
    try:
        (version,) = db.execute("PRAGMA user_version").fetchone()
        refuse_newer(path, version, newest_version)
        yield db, version
    except BaseException:
        db.close()
        raise


def is_on_own_disk(path: Path) -> bool:
    """Whether the file's file system is of a kind that is known to serve one machine."""
    return _file_system_of(os.path.dirname(os.path.realpath(path)), path.stat().st_dev) in _OWN_DISKS


@functools.lru_cache(maxsize=256)
def _file_system_of(folder: str, _device: int) -> str:
    """Return the kind of file system. The device is in the cache's key, as a mount may be replaced."""
    import psutil

    kinds = {each.mountpoint: each.fstype for each in psutil.disk_partitions(all=True)}
    return next((kinds[name] for name in (folder, *map(str, Path(folder).parents)) if name in kinds), "")


def _end_write_ahead_log(path: Path) -> None:
    """Turn the write-ahead log off. In exclusive mode SQLite reads the log without shared memory, and only if
    nobody else has the file open.
    """
    with closing(sqlite3.connect(f"{path.as_uri()}?mode=rw", uri=True, timeout=_TRY_SECONDS)) as db:
        db.execute("PRAGMA locking_mode = EXCLUSIVE")
        db.execute("PRAGMA journal_mode = DELETE")


def _end_write_ahead_log_to_read(path: Path) -> None:
    """Turn WAL off for a reader, which goes on if the file is read-only or a writer without WAL is busy."""
    try:
        _end_write_ahead_log(path)
    except sqlite3.OperationalError as error:
        if _is_locked(error) and os.path.exists(f"{path}-wal"):
            raise StorageUnavailable(
                f"{path} is open on the machine that has its disk: read it there, or once the run has ended"
            ) from None


def _when_unlocked(path: Path, call: Callable[..., _T], *arguments: object) -> _T:
    tries = 0
    while True:
        try:
            return call(*arguments)
        except sqlite3.OperationalError as error:
            if not _is_locked(error):
                raise
        if (tries := tries + 1) == _QUIET_TRIES:
            log.warning("waiting: another process holds a lock on %s", path)
        time.sleep(_PAUSE_SECONDS)


def _is_locked(error: sqlite3.OperationalError) -> bool:
    return error.sqlite_errorcode & 0xFF == sqlite3.SQLITE_BUSY
