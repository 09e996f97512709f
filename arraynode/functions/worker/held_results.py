"""Plain results of very quick calls, which a worker holds back to send many in one message.

It copies each into memory that its pool shares. So none is lost if a later call kills the worker, and none
waits for a later call that is slow.
"""

import io
import marshal
import mmap
import os
import struct
import tempfile
from contextlib import suppress
from typing import Any, BinaryIO

PLAIN = frozenset({type(None), bool, int, float, str})
MOST = 4096
_LARGEST_BYTES = 256
_HEADER = struct.Struct("II")
"""The index of the first result, and how many there are."""
_SIZE = _HEADER.size + MOST * _LARGEST_BYTES


def new_memory() -> BinaryIO:
    if hasattr(os, "memfd_create"):
        file: BinaryIO = os.fdopen(os.memfd_create("arraynode"), "r+b")
    else:
        file = tempfile.TemporaryFile()  # noqa: SIM115 - the caller closes it
    file.truncate(_SIZE)
    return file


class HeldResults:
    """The worker's side."""

    def __init__(self, descriptor: int) -> None:
        self._memory = mmap.mmap(descriptor, _SIZE)
        self._header = memoryview(self._memory)[: _HEADER.size].cast("I")
        self.values: list[Any] = []

    def hold(self, index: int, value: Any) -> bool:
        """Returns False if there is no room for it."""
        values, data = self.values, marshal.dumps(value)
        if len(data) > _LARGEST_BYTES or len(values) == MOST:
            return False
        if not values:
            self._header[1], self._header[0] = 0, index
            self._memory.seek(_HEADER.size)
        self._memory.write(data)
        values.append(value)
        self._header[1] = len(values)
        return True

    def take(self) -> tuple[int, list[Any]]:
        values, self.values = self.values, []
        return self._header[0], values


def peek(memory: BinaryIO, wanted: dict[int, int]) -> tuple[int, list[Any]]:
    """The pool's side: the first index and the values, unless none is wanted or the worker has moved on."""
    first, count = _HEADER.unpack(os.pread(memory.fileno(), _HEADER.size, 0))
    if count and first + count - 1 in wanted:
        data = io.BytesIO(os.pread(memory.fileno(), count * _LARGEST_BYTES, _HEADER.size))
        if _HEADER.unpack(os.pread(memory.fileno(), _HEADER.size, 0)) == (first, count):
            with suppress(EOFError, ValueError, TypeError):
                return first, [marshal.load(data) for _ in range(count)]
    return first, []
