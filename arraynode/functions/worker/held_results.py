"""Plain results of very quick calls, which a worker leaves in memory that its pool shares.

They need no message each. Yet none is lost if a later call kills the worker, and none waits for a later call
that is slow.
"""

import io
import marshal
import mmap
import os
import struct
from contextlib import suppress
from typing import Any, BinaryIO

PLAIN = frozenset({type(None), bool, int, float, str})
LONGEST_CHUNK = 16_384
LARGEST_BYTES = 256
_HEADER = struct.Struct("II")
"""The index of the first result, and how many there are."""
SIZE = _HEADER.size + LONGEST_CHUNK * LARGEST_BYTES


def new_memory() -> tuple[BinaryIO, str]:
    """A file that goes when it is closed, and the path by which the user's other processes open it."""
    import ctypes
    import tempfile

    # The `os` of conda's Pythons has no such call, though their system does.
    if (create := getattr(ctypes.CDLL(None, use_errno=True), "memfd_create", None)) is None:
        file: Any = tempfile.NamedTemporaryFile(prefix="arraynode-")  # noqa: SIM115 - the caller closes it
        return file, file.name
    if (descriptor := create(b"arraynode", 1)) < 0:  # 1 closes it on exec.
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return os.fdopen(descriptor, "r+b"), f"/proc/{os.getpid()}/fd/{descriptor}"


class HeldResults:
    """The worker's side. It writes each result with `marshal` to `memory`, and then sets the `header`."""

    def __init__(self, descriptor: int) -> None:
        self.memory = mmap.mmap(descriptor, SIZE)
        self.header = memoryview(self.memory)[: _HEADER.size].cast("I")
        self.values: list[Any] = []

    def begin(self, index: int) -> None:
        self.header[1], self.header[0] = 0, index
        self.memory.seek(_HEADER.size)


def peek(memory: BinaryIO, wanted: range) -> tuple[int, list[Any]]:
    """The pool's side: the first index and the values, unless none is wanted or the worker has moved on."""
    first, count = _HEADER.unpack(os.pread(memory.fileno(), _HEADER.size, 0))
    if count and first + count - 1 in wanted:
        data = os.pread(memory.fileno(), count * LARGEST_BYTES, _HEADER.size)
        if _HEADER.unpack(os.pread(memory.fileno(), _HEADER.size, 0)) == (first, count):
            with suppress(EOFError, ValueError, TypeError):
                stream = io.BytesIO(data)
                return first, [marshal.load(stream) for _ in range(count)]
    return first, []
