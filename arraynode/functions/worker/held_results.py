"""Plain results of very quick calls, which a worker leaves in memory that its pool shares.

They travel many to a message. Yet none is lost if a later call kills the worker, and none waits for a later
call that is slow.
"""

import mmap
import os
import struct
from typing import Any, BinaryIO

from copilot.formats.calls import Kind, Message

PLAIN = frozenset({type(None), bool, int, float, str})
LONGEST_CHUNK = 16_384
MARSHAL_VERSION = 2
"""In this version no value refers to an earlier one, so a count and the values make a list."""
SIZE = 1 << 20
_HEADER = struct.Struct("II")
"""The index of the first result, and how many there are."""


def new_memory() -> tuple[BinaryIO, str]:
    """A file that goes when it is closed, and the path by which the user's other processes open it."""
    import ctypes
    import tempfile

    # The `os` of conda's Pythons has no such call, though their system does.
    if (create := getattr(ctypes.CDLL(None, use_errno=True), "memfd_create", None)) is None:
        file: Any = tempfile.NamedTemporaryFile(prefix="arraynode-")  # noqa: SIM115 - the caller closes it
        return file, file.name
    if (descriptor := create(b"arraynode", 1)) < 0:  # The flag 1 is MFD_CLOEXEC.
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return os.fdopen(descriptor, "r+b"), f"/proc/{os.getpid()}/fd/{descriptor}"


class HeldResults:
    """The worker's side. It writes each result with `marshal` to `memory`, and then counts it in `header`."""

    def __init__(self, descriptor: int) -> None:
        self.memory = mmap.mmap(descriptor, SIZE)
        self.header = memoryview(self.memory)[: _HEADER.size].cast("I")

    def begin(self, index: int) -> None:
        self.header[1], self.header[0] = 0, index
        self.memory.seek(_HEADER.size)

    def take(self, started_at: float) -> Message:
        return _message(
            self.header[0], self.header[1], self.memory[_HEADER.size : self.memory.tell()], started_at
        )


def peek(memory: BinaryIO, wanted: range) -> list[Message]:
    """Read, in the pool, a worker's held results, unless none is wanted or the worker has moved on."""
    first, count = header = _HEADER.unpack(os.pread(memory.fileno(), _HEADER.size, 0))
    if count and first + count - 1 in wanted:
        data = os.pread(memory.fileno(), SIZE, _HEADER.size)
        if _HEADER.unpack(os.pread(memory.fileno(), _HEADER.size, 0)) == header:
            return [_message(first, count, data, 0)]
    return []


def _message(first: int, count: int, values: bytes, started_at: float) -> Message:
    return Message(Kind.HELD, first, count, started_at, body=b"[" + count.to_bytes(4, "little") + values)
