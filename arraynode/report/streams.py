"""Writing to this process's stdout and stderr."""

import io
import os
import re
import select
from collections.abc import Sequence
from contextlib import suppress
from itertools import zip_longest

STDOUT, STDERR = 1, 2
# Control characters, marks that break a line or reorder it, and bytes that were not UTF-8.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escaped(text: str, *, keep: str = "\n\t") -> str:
    """The text with whatever a terminal would obey, and not show, spelled as in Python."""
    return _UNPRINTABLE.sub(lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], text)


class _Terminal(io.TextIOWrapper):
    def write(self, text: str) -> int:
        return super().write(escaped(text))


def open_stdout(encoding: str = "utf-8") -> io.TextIOWrapper:
    """Open stdout. A terminal gets the text escaped, and anything else gets it exactly."""
    kind = _Terminal if os.isatty(STDOUT) else io.TextIOWrapper
    return kind(open(STDOUT, "wb", closefd=False), encoding, "surrogateescape", newline="")


def table(rows: Sequence[Sequence[str]]) -> str:
    """A line for each row, whatever its cells hold. A row's last cell widens no column."""
    cells = [[escaped(cell, keep="") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip_longest(*(row[:-1] for row in cells), fillvalue="")]
    return "\n".join("  ".join(map(str.ljust, row, [*widths, 0])).rstrip() for row in cells)


def describe(error: BaseException) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error)


def say(message: str) -> None:
    write_stderr(escaped(message) + "\n")


def write_stderr(text: str) -> None:
    """Write to stderr, ignoring errors, so that a terminal that hung up cannot spoil a clean stop."""
    with suppress(OSError):
        write_all(STDERR, text.encode(errors="backslashreplace"))


def write_all(descriptor: int, data: bytes) -> None:
    """Write with no buffer, whose lock a thread stuck on a full pipe would hold as Python exits."""
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:  # Some parents hand over a non-blocking pipe.
            select.select([], [descriptor], [])
