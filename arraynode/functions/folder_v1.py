"""Reads version 1 of a Python map's folder: `<fingerprint>.results` for each function and list of items.

A record is a checksum of the rest, an index, a length, and a pickle of that length.
"""

import struct
import zlib
from collections.abc import Iterator
from pathlib import Path

SUFFIX = ".results"
_CHECKSUM = struct.Struct("<I")
_PLACE = struct.Struct("<QQ")


def read_results(path: Path) -> Iterator[tuple[int, bytes]]:
    """Each index and its pickle. A record that is damaged, or follows damage, is as good as missing."""
    size = path.stat().st_size
    with open(path, "rb") as file:
        while size - file.tell() >= _CHECKSUM.size + _PLACE.size:
            (checksum,), place = _CHECKSUM.unpack(file.read(_CHECKSUM.size)), file.read(_PLACE.size)
            index, length = _PLACE.unpack(place)
            if length > size or zlib.crc32(body := file.read(length), zlib.crc32(place)) != checksum:
                return
            yield index, body
