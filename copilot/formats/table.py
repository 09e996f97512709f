"""The item table, which is read a row at a time.

A table that grows has version 2, and its rows are in segments. A list's has version 1, and is written once.

There, `items.rows` has one JSON array a line. `items.index` has an entry of fixed width for each: offset,
length and checksum. The checksum covers the row's number and the table's digest too, so a row that is intact
but in the wrong place, or from another table, fails it. `items.json` is the header, and is written last.
"""

import bisect
import hashlib
import io
import itertools
import json
import struct
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any
from zlib import crc32

from copilot import storage
from copilot.formats import layout
from copilot.formats.documents import compact_json, parse_document
from copilot.formats.segments import BLOCK, RUN_BYTES, Segments
from copilot.formats.segments import MAX_ROW_BYTES as MAX_ROW_BYTES
from copilot.formats.types import Signature, ValueType
from copilot.formats.values import checked

VERSION = 1
GROWING_VERSION = 2

_ENTRY = struct.Struct("<QII")
_BLOCK_BYTES = _ENTRY.size * 4096
# The header is as long for a million items as for one.
_SIZE_WIDTH = 12


class ItemTable:
    """A stored table of items. Opening raises FileNotFoundError if absent, and ValueError if damaged."""

    def __init__(self, prefix: str) -> None:
        header_url, self._rows_url, self._index_url = layout.table_urls(prefix)
        self.prefix, self._what = prefix, f"the item table in {prefix}"
        header = parse_document(storage.read_bytes(header_url), self._what, GROWING_VERSION, VERSION)
        if header.pop("checksum", None) != _header_checksum(header):
            raise self._damaged("its header fails its checksum")
        self.grows = header["version"] == GROWING_VERSION
        self.is_chained = bool(header.get("upstream"))
        """In a chained table, an item has no row until its upstream item has succeeded."""
        if not self.grows:
            self.size = int(header["size"])
        self.inputs = Signature.parse(header["inputs"], {}).inputs
        self.constants: Mapping[str, Any] = header["constants"]
        self.digest: str = header["digest"]
        self._columns = _columns(self.inputs, self.constants)
        self._seal = _seal(self.digest)
        self._segments = Segments(layout.segments_folder(prefix), self._seal, self._damaged)

    @cached_property
    def size(self) -> int:
        """In a table that grows, how many rows a stream had stored when this was first asked."""
        return self._segments.size()

    def row(self, index: int) -> dict[str, Any]:
        """One item's inputs, constants included. Reads only its own index entry and line."""
        return self.run_of_rows(index, index)[0]

    def run_of_rows(self, first: int, last: int) -> list[dict[str, Any]]:
        """Return the rows from `first` to `last` in two reads, or fewer rows if they are large or run out."""
        if self.grows:
            run = next(self._segments.runs(first, min(last + 1, first + BLOCK))) if first >= 0 else [None]
            if run[0] is None:
                raise ValueError(f"there is no item {first} in {self._what}")
            return [self._values(line) for line in run if line]
        if not 0 <= first < self.size:
            raise ValueError(f"there is no item {first}: the map has {self.size}")
        last = min(last, self.size - 1)
        try:
            block = storage.read_bytes(self._index_url, first * _ENTRY.size, (last + 1) * _ENTRY.size)
            entries = [
                self._entry(first + at, block[at * _ENTRY.size : (at + 1) * _ENTRY.size])
                for at in range(last + 1 - first)
            ]
            start = entries[0][0]
            ends = list(itertools.accumulate(length for _, length, _ in entries))
            del entries[max(1, bisect.bisect(ends, RUN_BYTES)) :]
            lines = io.BytesIO(storage.read_bytes(self._rows_url, start, start + ends[len(entries) - 1]))
        except FileNotFoundError as error:
            raise self._damaged(f"{error.filename} is missing") from None
        return [
            self._decode(index, lines.read(length), length, checksum)
            for index, (_, length, checksum) in enumerate(entries, first)
        ]

    def rows_between(self, start: int, stop: int) -> Iterator[dict[str, Any] | None]:
        """Yield the rows from `start` up to `stop`, with None for a row that a growing table lacks."""
        if self.grows:
            for run in self._segments.runs(start, stop):
                yield from (None if line is None else self._values(line) for line in run)
        elif (start, stop) == (0, self.size):
            yield from self.rows()
        else:
            while start < stop:
                yield from (rows := self.run_of_rows(start, min(stop, start + BLOCK) - 1))
                start += len(rows)

    def rows_at(self, indexes: Sequence[int]) -> Iterator[tuple[int, dict[str, Any] | None]]:
        """Each ascending index with its row, or with None as in `rows_between`."""
        if self.grows:
            for index, line in self._segments.lines_at(indexes):
                yield index, None if line is None else self._values(line)
        elif wanted := set(indexes):
            rows = enumerate(self.rows_between(indexes[0], indexes[-1] + 1), indexes[0])
            yield from ((index, row) for index, row in rows if index in wanted)

    def add(self, rows: Mapping[int, Mapping[str, Any]]) -> None:
        """Store checked rows in a growing table, by ascending index. A row that is stored must not differ."""
        self._segments.add({index: _line(self._columns, index, row) for index, row in rows.items()})

    def rows(self) -> Iterator[dict[str, Any]]:
        if self.grows:
            for index, row in enumerate(self.rows_between(0, self.size)):
                yield self.row(index) if row is None else row
            return
        try:
            with storage.reading(self._index_url) as entries, storage.reading(self._rows_url) as lines:
                for index in range(self.size):
                    _, length, checksum = self._entry(index, entries.read(_ENTRY.size))
                    yield self._decode(index, lines.read(length), length, checksum)
        except FileNotFoundError as error:
            raise self._damaged(f"{error.filename} is missing") from None

    def _entry(self, index: int, data: bytes) -> tuple[int, int, int]:
        if len(data) == _ENTRY.size:
            offset, length, checksum = _ENTRY.unpack(data)
            if 0 < length <= MAX_ROW_BYTES and offset <= index * MAX_ROW_BYTES:
                return offset, length, checksum
        raise self._damaged(f"its index has no usable entry for item {index}")

    def _decode(self, index: int, line: bytes, length: int, checksum: int) -> dict[str, Any]:
        if len(line) != length or crc32(line, index) ^ self._seal != checksum:
            raise self._damaged(f"item {index} fails its checksum")
        return self._values(line)

    def _values(self, line: bytes) -> dict[str, Any]:
        values = dict(zip(self._columns, json.loads(line.decode()), strict=True), **self.constants)
        return {name: values[name] for name in self.inputs}

    def _damaged(self, reason: str) -> ValueError:
        return ValueError(f"{self._what} is damaged: {reason}")


def write_table(
    prefix: str,
    inputs: Mapping[str, ValueType],
    constants: Mapping[str, Any],
    rows: Iterable[Mapping[str, Any]],
) -> ItemTable:
    """Store checked rows as a stream. `inputs` has the constants' types too."""
    _, rows_url, index_url = layout.table_urls(prefix)
    header = _header(inputs, constants)
    digest, size, offset = _digest_of_header(header), 0, 0
    with tempfile.TemporaryFile() as unsealed:
        with storage.writing(rows_url) as lines:
            for line in _lines(_columns(inputs, constants), rows):
                lines.write(line)
                digest.update(line)
                unsealed.write(_ENTRY.pack(offset, len(line), crc32(line, size)))
                size, offset = size + 1, offset + len(line)
        seal = _seal(digest.hexdigest())
        unsealed.seek(0)
        with storage.writing(index_url) as entries:
            while block := unsealed.read(_BLOCK_BYTES):
                entries.writelines(_ENTRY.pack(at, n, crc ^ seal) for at, n, crc in _ENTRY.iter_unpack(block))
    header = {"version": VERSION, "size": f"{size:0{_SIZE_WIDTH}}", "digest": digest.hexdigest(), **header}
    return _write_header(prefix, header)


def start_table(
    prefix: str, inputs: Mapping[str, ValueType], constants: Mapping[str, Any], upstream: str = ""
) -> ItemTable:
    """Store the header of a table that grows. `upstream` is a digest of a chained map's sources."""
    header = {"version": GROWING_VERSION, "digest": growing_digest(inputs, constants, upstream)}
    return _write_header(prefix, header | {"upstream": upstream} | _header(inputs, constants))


def growing_digest(inputs: Mapping[str, ValueType], constants: Mapping[str, Any], upstream: str = "") -> str:
    """The digest that `start_table` would give."""
    digest = _digest_of_header(_header(inputs, constants))
    digest.update(f"grows {upstream}".encode())
    return digest.hexdigest()


def _write_header(prefix: str, header: dict[str, Any]) -> ItemTable:
    header_url = layout.table_urls(prefix)[0]
    storage.write_bytes(
        header_url, f"{compact_json(header | {'checksum': _header_checksum(header)})}\n".encode()
    )
    return ItemTable(prefix)


def table_digest(
    inputs: Mapping[str, ValueType], constants: Mapping[str, Any], rows: Iterable[Mapping[str, Any]]
) -> str:
    """The digest that `write_table` would give. The order of the inputs plays no part."""
    digest = _digest_of_header(_header(inputs, constants))
    for line in _lines(_columns(inputs, constants), rows):
        digest.update(line)
    return digest.hexdigest()


def _header(inputs: Mapping[str, ValueType], constants: Mapping[str, Any]) -> dict[str, Any]:
    values = {}
    for name in sorted(constants):
        if name not in inputs:
            raise ValueError(f"the constant {name!r} has no type")
        try:
            values[name] = checked(constants[name], inputs[name])
        except ValueError as error:
            raise ValueError(f"the constant {name!r}: {error}") from None
    if len(compact_json(values)) > MAX_ROW_BYTES:
        raise ValueError(f"the constants are over {MAX_ROW_BYTES >> 20} MiB: pass large data as a file")
    return {"inputs": {name: str(type) for name, type in inputs.items()}, "constants": values}


def _digest_of_header(header: Mapping[str, Any]) -> "hashlib._Hash":
    return hashlib.sha256(compact_json([sorted(header["inputs"].items()), header["constants"]]).encode())


def _header_checksum(header: Mapping[str, Any]) -> str:
    return f"{crc32(json.dumps(header).encode()):08x}"


def _seal(digest: str) -> int:
    return int(digest[:8], 16)


def _columns(inputs: Mapping[str, ValueType], constants: Mapping[str, Any]) -> list[str]:
    return sorted(inputs.keys() - constants.keys())


def _lines(columns: list[str], rows: Iterable[Mapping[str, Any]]) -> Iterator[bytes]:
    return (_line(columns, index, row) for index, row in enumerate(rows))


def _line(columns: list[str], index: int, row: Mapping[str, Any]) -> bytes:
    try:
        line = f"{compact_json([row[name] for name in columns])}\n".encode()
    except KeyError as error:
        raise ValueError(f"item {index} has no value for {error}") from None
    except (TypeError, ValueError) as error:
        raise ValueError(f"item {index} cannot be stored: {error}") from None
    if len(line) > MAX_ROW_BYTES:
        raise ValueError(f"item {index} is over {MAX_ROW_BYTES >> 20} MiB: pass large data as a file")
    return line
