"""The size and checksum that a commit record holds for each file that it commits."""

from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple
from zlib import crc32

from copilot.storage import chunks_of


class Checksum(NamedTuple):
    """A file's size and CRC-32. The defaults describe an empty file."""

    size: int = 0
    crc32: int | None = 0
    """None for a file that was too large to read: only its size is known."""

    def after(self, data: bytes) -> "Checksum":
        return Checksum(self.size + len(data), crc32(data, self.crc32 or 0))


def checksum_of(chunks: Iterable[bytes]) -> Checksum:
    return reduce(Checksum.after, chunks, Checksum())


def checksum_of_file(url: str) -> Checksum:
    return checksum_of(chunks_of(url))


def check(url: str, committed: Checksum | None, found: Checksum | None) -> None:
    """Raises ValueError unless a file is as it was committed. None stands for no file."""
    if found is None:
        raise ValueError(f"{url} is missing")
    if committed is None:
        raise ValueError(f"{url} was added after the commit")
    if found.size != committed.size:
        raise ValueError(f"{url} has {found.size:,} bytes, not {committed.size:,}")
    if None not in (found.crc32, committed.crc32) and found.crc32 != committed.crc32:
        raise ValueError(f"{url} was altered: its checksum differs")
