"""Writing to this process's stdout and stderr."""

import os
import select
from contextlib import suppress

STDOUT, STDERR = 1, 2


def describe(error: BaseException) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error)


def say(text: str, *, end: str = "\n") -> None:
    """Write to stderr. A terminal that hung up is no reason to skip the rest of a clean stop."""
    with suppress(OSError):
        write_all(STDERR, (text + end).encode(errors="backslashreplace"))


def write_all(descriptor: int, data: bytes) -> None:
    """Write with no buffer, whose lock a thread stuck on a full pipe would hold as Python exits."""
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:  # Some parents hand over a non-blocking pipe.
            select.select([], [descriptor], [])
