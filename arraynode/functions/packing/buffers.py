"""Large buffers, each stored once for each content in a file that workers map."""

import hashlib
import itertools
import os
import pickle
import weakref
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, BinaryIO

from arraynode.functions.worker.held_results import new_memory
from arraynode.functions.worker.settings import Packed, Pickled, Submitted
from arraynode.functions.worker.unpacking import view_of_file

LARGE_BYTES = 1 << 20
_MOST_FILES = 128
"""Each takes a descriptor. Further buffers travel as copies."""
_BLOCK_BYTES = 256 << 10


class SharedFile(str):
    """The name by which a worker finds the file, which lasts for as long as this object does."""

    file: BinaryIO
    path: str
    serial: int
    """A name may come again, for other content. This does not."""
    needs: Sequence["SharedFile"] = ()
    """The files that this one names."""

    def __reduce__(self) -> Any:
        return str, (str(self),)

    @cached_property
    def digest(self) -> str:
        with open(self.path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def holds(self, data: memoryview) -> bool:
        return all(
            os.pread(self.file.fileno(), _BLOCK_BYTES, start).startswith(data[start : start + _BLOCK_BYTES])
            for start in range(0, len(data), _BLOCK_BYTES)
        )


class SharedFiles:
    """With `by_digest`, the files are to be copied elsewhere, so each is named by its content."""

    def __init__(self, *, by_digest: bool) -> None:
        self._by_digest = by_digest
        self._files: weakref.WeakValueDictionary[tuple[int, int], SharedFile] = weakref.WeakValueDictionary()
        self._serials = itertools.count()

    def share(self, data: memoryview, *, must: bool = False) -> SharedFile | None:
        """Returns None for a buffer that is to travel as a copy."""
        if not must and len(data) < LARGE_BYTES:
            return None
        if (found := self._find(data)) or (len(self._files) >= _MOST_FILES and not must):
            return found
        file, path = new_memory()
        file.write(data)
        file.flush()
        shared = SharedFile(hashlib.sha256(data).hexdigest() if self._by_digest else path)
        shared.file, shared.path, shared.serial = file, path, next(self._serials)
        if self._by_digest:
            shared.digest = str(shared)
        weakref.finalize(shared, file.close).atexit = False
        self._files[_sample(data), shared.serial] = shared
        return shared

    def digest(self, data: memoryview) -> str:
        """SHA-256. Comparing with a file whose digest is known is several times as fast."""
        found = self._find(data) if len(data) >= LARGE_BYTES else None
        return found.digest if found else hashlib.sha256(data).hexdigest()

    def _find(self, data: memoryview) -> SharedFile | None:
        sample = _sample(data)
        return next(
            (each for key, each in list(self._files.items()) if key[0] == sample and each.holds(data)), None
        )


def _sample(data: memoryview) -> int:
    return len(data) << 32 | zlib.crc32(data[:: len(data) // 251 + 1].tobytes())


def files_of(packed: Packed) -> Iterator[SharedFile]:
    if type(packed) is Submitted:
        yield from (file for each in packed for file in files_of(each))
    elif type(packed) is Pickled:
        for each in (packed.data, *packed.buffers, *(packed.modules or ())):
            if isinstance(each, SharedFile):
                yield from (each, *each.needs)


def reduce_array(numpy: Any, array: Any, *, shares_disk: bool) -> Any:
    """A memmap is the same file, and a large array with gaps is made whole so that it can be shared."""
    whole = array
    while isinstance(whole.base, numpy.ndarray):
        whole = whole.base
    is_mapped = isinstance(whole, numpy.memmap) and whole.mode in ("r", "r+", "w+")
    if is_mapped and shares_disk and array.size and _is_still_there(whole):
        mode = "r+" if array.flags.writeable else "r"
        start = array.ctypes.data - whole.ctypes.data
        file = whole.filename, "u1", mode, whole.offset, whole.nbytes
        return view_of_file, (file, type(array), array.shape, array.dtype, start, array.strides)
    if is_mapped and array.size:
        # A write would go to the copy, so the worker gets one that refuses it.
        array = numpy.asarray(array if array.flags.forc else array.copy()).view()
        array.flags.writeable = False
    elif type(array) is numpy.ndarray and array.nbytes >= LARGE_BYTES and not array.flags.forc:
        array = array.copy("K")
    return array.__reduce_ex__(pickle.HIGHEST_PROTOCOL)


def _is_still_there(memmap: Any) -> bool:
    with suppress(OSError, TypeError):
        return bool(os.path.getsize(memmap.filename) >= memmap.offset + memmap.nbytes)
    return False
