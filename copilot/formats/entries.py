"""What a worker logs of each attempt: its small logs, and its record.

An entry is a header with a checksum, and then its parts. Logs are stored as they were printed.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple
from zlib import crc32

from copilot.formats.documents import refuse_newer

VERSION = 1
SMALL_LOG_BYTES = 16 << 10
"""A longer log has a file of its own."""
COMMITTED = "committed"

_CHECKSUM = struct.Struct("<I")
_HEADER = struct.Struct("<BII5i")
"""The version, the index, the attempt's number, and the length of each part, or -1 for a None."""


class Entry(NamedTuple):
    index: int  # type: ignore[assignment]  # hides tuple.index
    number: int
    verdict: str
    """`COMMITTED`, or the verdict of an error's record. It is empty if the attempt left only logs."""
    cause: str = ""
    record: bytes | None = None
    """The encoded record, or None if the record is a file, as for a task that declares outputs."""
    stdout: bytes | None = None
    stderr: bytes | None = None

    def encode(self) -> bytes:
        parts = (self.verdict.encode(), self.cause.encode(errors="backslashreplace"), *self[4:])
        lengths = [-1 if part is None else len(part) for part in parts]
        body = b"".join([_HEADER.pack(VERSION, self.index, self.number, *lengths), *filter(None, parts)])
        return _CHECKSUM.pack(crc32(body)) + body


def read_entries(data: bytes, what: str) -> Iterator[Entry]:
    """Yield the entries, and raise ValueError at the first entry that is cut short or altered."""
    at = 0
    while at < len(data):
        body_at = at + _CHECKSUM.size
        if (end := body_at + _HEADER.size) > len(data):
            raise ValueError(f"{what} is damaged: it is cut short")
        version, index, number, *lengths = _HEADER.unpack_from(data, body_at)
        parts = [None if length < 0 else data[end : (end := end + length)] for length in lengths]
        if _CHECKSUM.unpack_from(data, at)[0] != crc32(data[body_at:end]):
            raise ValueError(f"{what} is damaged: its checksum differs")
        refuse_newer(what, version, VERSION)
        yield Entry(index, number, (parts[0] or b"").decode(), (parts[1] or b"").decode(), *parts[2:])
        at = end
