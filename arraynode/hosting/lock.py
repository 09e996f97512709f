"""One runner to a folder.

The lock is on the folder itself, so there is no lock file to go stale or be deleted. The kernel
frees it when its holder dies, and tasks do not inherit it.
"""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# `is_locked` holds a lock for an instant, which must not turn a runner away.
_TRIES = 25
_RETRY_SECONDS = 0.02


class Busy(ValueError):
    """Another runner has the folder."""


@contextmanager
def locked(folder: Path, name: object = None) -> Iterator[None]:
    with _opened(folder) as descriptor:
        for _ in range(_TRIES):
            if _try_lock(descriptor, fcntl.LOCK_EX):
                break
            time.sleep(_RETRY_SECONDS)
        else:
            raise Busy(f"{name or folder} is in use: another arraynode is already running there")
        yield


def is_locked(folder: Path) -> bool:
    with _opened(folder) as descriptor:
        return not _try_lock(descriptor, fcntl.LOCK_SH)


@contextmanager
def _opened(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
