"""Reads version 1 of a Python map's folder: `<fingerprint>.results` for each function and list of items.

A record is a checksum of the rest, an index, a length, and a pickle of that length.
"""

import struct
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from arraynode.functions.fingerprint_v1 import fingerprint
from arraynode.functions.folder import FunctionFolder
from arraynode.functions.items import ListedItems

SUFFIX = ".results"
_CHECKSUM = struct.Struct("<I")
_PLACE = struct.Struct("<QQ")


def take_results(
    folder: FunctionFolder, function: Callable[..., Any] | None, listed: ListedItems | None
) -> None:
    """Take the results of a version 1 file, and remove it. `listed` is None if version 1 had no such call."""
    if not (files := list(folder.home.glob(f"*{SUFFIX}"))):
        return
    if (
        function
        and listed
        and (file := folder.home / (fingerprint(function, listed.values) + SUFFIX)) in files
    ):
        folder.add_results(read_results(file))
        file.unlink()
    elif folder.is_first_map:
        folder.say("the results of an older release are not used, since the code or the items have changed")


def read_results(path: Path) -> Iterator[tuple[int, bytes]]:
    """Yield each index and its pickle, up to the first damaged record."""
    size = path.stat().st_size
    with open(path, "rb") as file:
        while size - file.tell() >= _CHECKSUM.size + _PLACE.size:
            (checksum,), place = _CHECKSUM.unpack(file.read(_CHECKSUM.size)), file.read(_PLACE.size)
            index, length = _PLACE.unpack(place)
            if length > size or zlib.crc32(body := file.read(length), zlib.crc32(place)) != checksum:
                return
            yield index, body
