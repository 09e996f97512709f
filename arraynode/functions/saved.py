"""The folder in which `arraynode.map` keeps results.

    python-map.json         the format's version
    <fingerprint>.results   one function's results on one list of items, appended as they come

A record is a checksum of the rest, an index, a length, and a pickle of that length.
"""

import os
import pickle
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from arraynode.hosting import lock
from arraynode.hosting.folder import PYTHON_MAP as MARKER
from copilot import storage
from copilot.formats.documents import parse_document

FORMAT_VERSION = 1
_UNFINISHED_MARKERS = (f"{MARKER}.new", storage.PARTIAL_PREFIX)
_CHECKSUM = struct.Struct("<I")
_PLACE = struct.Struct("<QQ")


class SavedResults:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def load(self) -> dict[int, Any]:
        """A result that is damaged, follows damage or can no longer be unpickled is as good as missing."""
        file, results = self._file, {}
        size, end = file.seek(0, os.SEEK_END), file.seek(0)
        while size - end >= _CHECKSUM.size + _PLACE.size:
            (checksum,), place = _CHECKSUM.unpack(file.read(_CHECKSUM.size)), file.read(_PLACE.size)
            index, length = _PLACE.unpack(place)
            if length > size - end or zlib.crc32(body := file.read(length), zlib.crc32(place)) != checksum:
                break
            end += _CHECKSUM.size + _PLACE.size + length
            with suppress(Exception):
                results[index] = pickle.loads(body)
        file.seek(end)
        file.truncate()
        return results

    def add(self, index: int, body: bytes) -> None:
        place = _PLACE.pack(index, len(body))
        self._file.write(_CHECKSUM.pack(zlib.crc32(body, zlib.crc32(place))) + place + body)
        self._file.flush()


@contextmanager
def open_saved(folder: Path, fingerprint: str) -> Iterator[SavedResults]:
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is not a folder")
    folder.mkdir(parents=True, exist_ok=True)
    with lock.locked(folder):
        if not (marker := folder / MARKER).exists():
            if not all(name.startswith(_UNFINISHED_MARKERS) for name in os.listdir(folder)):
                raise ValueError(f"{folder} holds other files: give arraynode.map a folder of its own")
            storage.write_bytes(str(marker), b'{"version": %d}\n' % FORMAT_VERSION)
        parse_document(marker.read_bytes(), str(marker), FORMAT_VERSION)
        with open(folder / f"{fingerprint}.results", "a+b") as file:
            yield SavedResults(file)
