"""Large buffers, each stored once for each content in a file that workers map."""

import hashlib
import itertools
import os
import pickle
import sys
import weakref
import zlib
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, BinaryIO

from arraynode.functions.worker.held_results import new_memory
from arraynode.functions.worker.pickler import Reduced, base_of
from arraynode.functions.worker.settings import Packed, Pickled, Submitted
from arraynode.functions.worker.unpacking import view_of

LARGE_BYTES = 1 << 20
_MOST_FILES = 128
"""The most shared files, since each takes a descriptor. Further buffers travel as copies."""
_BLOCK_BYTES = 256 << 10


class SharedFile(str):
    """The name by which a worker finds the file, which lasts for as long as this object does."""

    file: BinaryIO
    path: str
    serial: int
    """A number that is never used again, whereas a name may come again for other content."""
    needs: Sequence["SharedFile"] = ()
    """The files that this file's content names."""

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
    """The shared files of one map. With `by_digest`, they go elsewhere and are named by their content."""

    def __init__(self, *, by_digest: bool) -> None:
        self._by_digest = by_digest
        self._files: weakref.WeakValueDictionary[tuple[int, int], SharedFile] = weakref.WeakValueDictionary()
        self._serials = itertools.count()

    def share(self, data: memoryview, *, must: bool = False) -> SharedFile | None:
        """Return a file that holds the data, or None for a buffer that is to travel as a copy."""
        if not must and len(data) < LARGE_BYTES:
            return None
        if found := self._find(data):
            return found
        if not must and len(self._files) >= _MOST_FILES:
            return None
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
        """Return the SHA-256. A shared file's digest is reused, as comparing is much faster than hashing."""
        found = self._find(data) if len(data) >= LARGE_BYTES else None
        return found.digest if found else hashlib.sha256(data).hexdigest()

    def _find(self, data: memoryview) -> SharedFile | None:
        sample = _sample(data)
        alike = (file for (its_sample, _), file in list(self._files.items()) if its_sample == sample)
        return next((file for file in alike if file.holds(data)), None)


def _sample(data: memoryview) -> int:
    """Return a number made of the data's length and a checksum of some 250 bytes from all over it."""
    return len(data) << 32 | zlib.crc32(data[:: len(data) // 251 + 1].tobytes())


class BufferList:
    """The files that hold the large buffers of one pickle."""

    def __init__(self, shared: SharedFiles) -> None:
        self._shared = shared
        self.files: list[SharedFile] = []
        self.known: dict[int, tuple[SharedFile | None, object]] = {}
        """Each buffer that was met, by the id of its owner. Holding the buffer keeps the id from being
        reused.
        """

    def take(self, buffer: pickle.PickleBuffer) -> bool:
        """A `buffer_callback`: returns whether the pickle must hold the buffer itself."""
        data = buffer.raw()
        if id(data.obj) not in self.known:
            self.known[id(data.obj)] = self._shared.share(data), data
        if file := self.known[id(data.obj)][0]:
            self.files.append(file)
        return file is None


def files_of(packed: Packed) -> Iterator[SharedFile]:
    if type(packed) is Submitted:
        yield from (file for each in packed for file in files_of(each))
    elif type(packed) is Pickled:
        for each in (packed.data, *packed.buffers, *(packed.modules or ())):
            if isinstance(each, SharedFile):
                yield from (each, *each.needs)


def shared_bases(arrays: list[Any], kinds: set[type]) -> set[int]:
    """Return the ids of the arrays to send in place of their views, so a write to one view shows in all.

    A base travels only if that makes the pickle no larger. `kinds` has the types in the pickle.
    """
    # pandas tables share memory until one is written to, and after unpickling they would not copy it then.
    if len(arrays) < 2 or any(str(kind.__module__).startswith("pandas") for kind in kinds):
        return set()
    views = defaultdict(list)
    for array in arrays:
        base = base_of(array)
        if type(base) is sys.modules["numpy"].ndarray and base.flags.forc and not base.dtype.hasobject:
            views[id(base), base.nbytes].append(array.nbytes)
    return {key for (key, size), sizes in views.items() if len(sizes) > 1 and sum(sizes) >= size > 0}


def reduce_array(array: Any, bases: Container[int], *, shares_disk: bool) -> Any:
    """Reduce an array. A memmap stays the same file, and a large array with gaps is packed for sharing."""
    numpy, base = sys.modules["numpy"], base_of(array)
    if array.size and id(base) in bases and array is not base:
        return _reduce_view(array, base, base)
    if array.size and isinstance(base, numpy.memmap) and base.mode in ("r", "r+", "w+"):
        if shares_disk and _is_still_there(base):
            file = base.filename, "u1", "r+" if array.flags.writeable else "r", base.offset, base.nbytes
            return _reduce_view(array, base, Reduced((numpy.memmap, file)))
        # A write would reach only the copy, so the worker gets a read-only array.
        array = numpy.asarray(array if array.flags.forc else array.copy()).view()
        array.flags.writeable = False
    elif type(array) is numpy.ndarray and array.nbytes >= LARGE_BYTES and not array.flags.forc:
        array = array.copy("K")
    return array.__reduce_ex__(pickle.HIGHEST_PROTOCOL)


def _reduce_view(view: Any, base: Any, pickled_as: object) -> Any:
    start = view.ctypes.data - base.ctypes.data
    return view_of, (
        pickled_as,
        type(view),
        view.shape,
        view.dtype,
        start,
        view.strides,
        view.flags.writeable,
    )


def _is_still_there(memmap: Any) -> bool:
    with suppress(OSError, TypeError):
        return bool(os.path.getsize(memmap.filename) >= memmap.offset + memmap.nbytes)
    return False
