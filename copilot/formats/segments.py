"""The rows of an item table that grows.

A segment, `items/<name>.rows`, holds rows that were stored together, and never changes. Each block of 4,096
items has an index, `items/<block>.index`, which is replaced whole and ends with the block's last row. An
entry gives a row's segment, offset, length and checksum, or is a hole that may be filled later. So any row is
two reads away, and there is no list of segments to keep.
"""

import bisect
import hashlib
import struct
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from itertools import groupby
from typing import NamedTuple
from zlib import crc32

from attrs import frozen

from copilot import storage

BLOCK = 4096
MAX_ROW_BYTES = 16 << 20
RUN_BYTES = 1 << 20
"""About the most that one read of several rows fetches."""

_MAX_BLOCKS = 4096
_ENTRY = struct.Struct("<8sQII")


class _RowPlace(NamedTuple):
    segment: bytes
    offset: int
    length: int
    checksum: int


@frozen
class Segments:
    folder: str
    seal: int
    """A number that goes into every checksum, so that another table's files fail the check."""
    damaged: Callable[[str], ValueError]

    def size(self) -> int:
        """One more than the last row's index, in a table that has some row in each of its blocks."""
        blocks = bisect.bisect(range(_MAX_BLOCKS), False, key=lambda at: not storage.exists(self._index(at)))
        return blocks and (blocks - 1) * BLOCK + len(self._places((blocks - 1) * BLOCK, blocks * BLOCK))

    def runs(self, start: int, stop: int) -> Iterator[list[bytes | None]]:
        """The lines from `start` up to `stop`, one read's worth at a time. None is an absent row."""
        while start < stop:
            end = min(stop, start - start % BLOCK + BLOCK)
            yield from self._runs(start, end, range(start, end))
            start = end

    def lines_at(self, indexes: Iterable[int]) -> Iterator[tuple[int, bytes | None]]:
        """Each ascending index with its line. The segments of the rows in between are not read."""
        for _, group in groupby(indexes, lambda index: index // BLOCK):
            first = min(wanted := set(group))
            lines = (line for run in self._runs(first, max(wanted) + 1, wanted) for line in run)
            yield from ((index, line) for index, line in enumerate(lines, first) if index in wanted)

    def add(self, lines: Mapping[int, bytes]) -> None:
        """Store the lines, by ascending index. A line that is stored already must be the same."""
        for block, group in groupby(lines, lambda index: index // BLOCK):
            base, indexes = block * BLOCK, list(group)
            entries = bytearray(self._entries(base, base + BLOCK))
            new = {}
            for index, line in self.lines_at(indexes):
                if line is None:
                    new[index] = lines[index]
                elif line != lines[index]:
                    given, kept = (each.decode().strip() for each in (lines[index], line))
                    raise ValueError(f"item {index} differs from the stored one: {given:.60}, not {kept:.60}")
            if not new:
                continue
            data, offset = b"".join(new.values()), 0
            name = hashlib.sha256(data).digest()[:8]
            for index in range(base + len(entries) // _ENTRY.size, max(new) + 1):
                entries += _ENTRY.pack(*self._hole(index))
            for index, line in new.items():
                place = name, offset, len(line), self._checksum(index, line)
                _ENTRY.pack_into(entries, (index - base) * _ENTRY.size, *place)
                offset += len(line)
            storage.write_bytes(self._segment(name), data)
            storage.write_bytes(self._index(block), bytes(entries))

    def _runs(self, start: int, stop: int, wanted: Container[int]) -> Iterator[list[bytes | None]]:
        """Yield runs of lines from one block. A row that is not wanted counts as absent."""
        places = [
            at if index in wanted else None for index, at in enumerate(self._places(start, stop), start)
        ]
        places += [None] * (stop - start - len(places))
        for _, group in groupby(places, lambda at: at and (at.segment, at.offset // RUN_BYTES)):
            run = list(group)
            yield self._read(start, [place for place in run if place]) or [None] * len(run)
            start += len(run)

    def _entries(self, start: int, stop: int) -> bytes:
        offset = start % BLOCK * _ENTRY.size
        try:
            data = storage.read_bytes(
                self._index(start // BLOCK), offset, offset + (stop - start) * _ENTRY.size
            )
        except FileNotFoundError:
            return b""
        if len(data) % _ENTRY.size:
            raise self.damaged(f"its index has no usable entry for item {start + len(data) // _ENTRY.size}")
        return data

    def _places(self, start: int, stop: int) -> list[_RowPlace | None]:
        """Return where rows of one block are, with None for a hole. The list ends where the index does."""
        places: list[_RowPlace | None] = []
        for index, place in enumerate(
            map(_RowPlace._make, _ENTRY.iter_unpack(self._entries(start, stop))), start
        ):
            if 0 < place.length <= MAX_ROW_BYTES and place.offset <= BLOCK * MAX_ROW_BYTES:
                places.append(place)
            elif place == self._hole(index):
                places.append(None)
            else:
                raise self.damaged(f"its index has no usable entry for item {index}")
        return places

    def _read(self, first: int, places: list[_RowPlace]) -> list[bytes | None]:
        if not places:
            return []
        # Equal rows that were stored twice share one segment, so the offsets need not ascend.
        start, url = min(place.offset for place in places), self._segment(places[0].segment)
        try:
            data = storage.read_bytes(url, start, max(place.offset + place.length for place in places))
        except FileNotFoundError:
            raise self.damaged(f"{url}, which holds item {first}, is missing") from None
        lines: list[bytes | None] = []
        for index, (_, offset, length, checksum) in enumerate(places, first):
            lines.append(line := data[offset - start : offset - start + length])
            if len(line) != length or self._checksum(index, line) != checksum:
                raise self.damaged(f"item {index} fails its checksum")
        return lines

    def _checksum(self, index: int, line: bytes) -> int:
        return crc32(line, index) ^ self.seal

    def _hole(self, index: int) -> _RowPlace:
        """Return the entry of an absent row. The entry is not all zeros, since damage could be."""
        return _RowPlace(b"no row\0\0", 0, 0, self._checksum(index, b""))

    def _index(self, block: int) -> str:
        return storage.join(self.folder, f"{block}.index")

    def _segment(self, name: bytes) -> str:
        return storage.join(self.folder, f"{name.hex()}.rows")
