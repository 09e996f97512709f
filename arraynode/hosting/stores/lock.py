"""One runner to a folder, and one host to a store, on all the machines that share the disk.

A lock is an `flock` on a file. NFS passes that on to its server, provided that the file is open for writing,
whereas it keeps the lock of a folder to one machine. The kernel frees a lock when its holder dies, and tasks
do not inherit it. The holder removes the file, and a file that a killed holder left means nothing.
"""

import errno
import fcntl
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from copilot.errors import Error
from copilot.storage import LOCK_FILE, NO_SPACE

# `is_locked` holds a lock for an instant, which must not turn a runner away.
_TRIES = 25
_RETRY_SECONDS = 0.02
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


class Busy(ValueError, Error):
    """Another runner holds the folder's lock."""


@contextmanager
def locked(folder: Path, name: object = None, *, to_remove: bool = False) -> Iterator[None]:
    """Hold the folder's lock, or raise Busy. The folder itself is locked too, which holds on this machine
    even if a task deletes the lock's file.

    With `to_remove`, a disk that has no room for the file is no obstacle: nobody holds an absent file.
    """
    with _opened(folder, os.O_RDONLY) as descriptor, ExitStack() as held:
        _insist(lambda: _try_lock(descriptor, fcntl.LOCK_EX, folder), name or folder)
        try:
            held.enter_context(locked_file(folder / LOCK_FILE, name or folder))
        except OSError as error:
            if not (to_remove and error.errno in NO_SPACE):
                raise
        yield


@contextmanager
def locked_file(path: Path, name: object) -> Iterator[None]:
    """Make the file and hold its lock, or raise Busy. `name` is what the lock stands for."""
    with ExitStack() as held:
        _insist(lambda: _try_to_hold(path.absolute(), held), name)
        yield


def is_locked(folder: Path) -> bool:
    # Opening the folder also makes NFS forget that it once found no lock file there.
    with _opened(folder, os.O_RDONLY) as descriptor:
        if not _try_lock(descriptor, fcntl.LOCK_SH, folder):
            return True
    with _unless_removed(), _opened(folder / LOCK_FILE, os.O_RDONLY) as descriptor:
        return not _try_lock(descriptor, fcntl.LOCK_SH, folder)
    return False


def _insist(take: Callable[[], bool], name: object) -> None:
    for _ in range(_TRIES):
        if take():
            return
        time.sleep(_RETRY_SECONDS)
    raise Busy(f"{name} is in use: another arraynode is already running there")


def _try_to_hold(path: Path, held: ExitStack) -> bool:
    with ExitStack() as opened:
        descriptor = opened.enter_context(_opened(path, os.O_RDWR | os.O_CREAT))
        with _unless_removed():
            # The last holder may have removed the file since it was opened here.
            if _try_lock(descriptor, fcntl.LOCK_EX, path.parent) and _is_at(path, descriptor):
                opened.callback(_remove, path, descriptor)
                held.push(opened.pop_all())
                return True
    return False


def _remove(path: Path, descriptor: int) -> None:
    with suppress(OSError):
        if _is_at(path, descriptor):
            path.unlink()


def _is_at(path: Path, descriptor: int) -> bool:
    """Return whether the path still names the open file. Opening the folder refreshes NFS's name cache."""
    with _opened(path.parent, os.O_RDONLY):
        return os.path.samestat(os.fstat(descriptor), path.stat())


@contextmanager
def _unless_removed() -> Iterator[None]:
    """Suppress the error for a removed file. NFS calls a file stale if another machine has removed it."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ESTALE):
            raise


@contextmanager
def _opened(path: Path, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _try_lock(descriptor: int, kind: int, folder: Path) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno in _NO_LOCKS:
            raise OSError(error.errno, "its file system has no locks: use another", str(folder)) from None
        raise
    return True
