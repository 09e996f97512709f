"""Converts Parquet to JSON Lines, so that the reader of JSON Lines does the rest.

Errors of pyarrow are passed on unchanged.
"""

import json
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any, BinaryIO

import pyarrow as pa
from pyarrow import compute, parquet

from arraynode.core.spec import MAX_ITEMS
from arraynode.items.columns import Column
from arraynode.items.limits import MAX_COLUMNS, MAX_LINE_CHARS, MAX_UNPACKED_BYTES
from arraynode.items.names import same_name, usable_name
from arraynode.items.parquet_int96 import Int96Column
from arraynode.items.parquet_values import value_of
from arraynode.items.table_cells import check_unpacked, first_line, left_out
from copilot.formats.types import check_name, parse_type

_BATCH_ROWS = 1024
_SMALL_BATCH_ROWS = 16
_to_json = json.JSONEncoder(ensure_ascii=False).encode


def parquet_lines(file: BinaryIO, used: Collection[str] | None, note: Callable[[str], None]) -> Iterator[str]:
    """Yield each row as a line of JSON. `used` are the names that the map uses, or None for any name."""
    table = _ParquetTable(file)
    unmatched = [name for name in used or () if name not in table.counts]
    needed = [name for name in table.counts if used is None or name in used or same_name(name, unmatched)]
    check_unpacked(sum(map(table.unpacked_bytes, needed)), MAX_UNPACKED_BYTES, "bytes")
    kept = {*needed, *_harmless(table, needed, note)}
    names = [name for name in table.counts if name in kept]
    for _, *row in zip(range(table.size), *map(table.values, names), strict=True):
        yield _to_json(dict(zip(names, row, strict=True))) + "\n"


def _harmless(table: "_ParquetTable", needed: list[str], note: Callable[[str], None]) -> Iterator[str]:
    """Yield the unused columns that can be kept for the results without getting the file refused."""
    unused = [name for name in table.counts if name not in needed]
    inputs = {usable_name(name) for name in needed}
    sizes = [_json_size(table, name) for name in needed] if unused else []
    total, longest = sum(size for size, _ in sizes), sum(size for _, size in sizes)
    for name in unused:
        try:
            check_name(usable_name(name))
            if usable_name(name) in inputs:
                raise ValueError("another column gives the same name")
            check_unpacked(total + table.unpacked_bytes(name), MAX_UNPACKED_BYTES, "bytes")
            own_total, own_longest = _json_size(table, name, Column(parse_type("json")).value)
            check_unpacked(total + own_total, MAX_UNPACKED_BYTES, "bytes")
            check_unpacked(longest + own_longest, MAX_LINE_CHARS, "bytes in a row")
        except Exception as error:  # pyarrow raises errors of every class for a damaged column.
            note(left_out(name, f"it cannot be read: {first_line(error)}"))
        else:
            total, longest = total + own_total, longest + own_longest
            inputs.add(usable_name(name))
            yield name


def _json_size(
    table: "_ParquetTable", name: str, check: Callable[[Any], Any] = lambda value: value
) -> tuple[int, int]:
    """Return how many bytes a column adds to all lines together, and the most that it adds to one line."""
    key, total, longest = len(_to_json(name).encode()) + len(": ,{}\n"), 0, 0
    for value in table.values(name):
        size = key + len(_to_json(check(value)).encode())
        total, longest = total + size, max(longest, size)
        check_unpacked(total, MAX_UNPACKED_BYTES, "bytes")
    return total, longest


class _ParquetTable:
    """Reads each column separately, so that a fault in one column does not affect the others."""

    def __init__(self, file: BinaryIO) -> None:
        self._about = about = parquet.read_metadata(file)
        # Some writers leave the file's own count of rows at 0.
        self.size: int = sum(about.row_group(at).num_rows for at in range(about.num_row_groups))
        check_unpacked(self.size, MAX_ITEMS, "items")
        check_unpacked(about.num_columns, MAX_COLUMNS, "columns")
        leaves = range(about.num_columns)
        # Reading a column as a dictionary holds a repeated text once, but a delta encoding does not allow it.
        shared = [at for at in leaves if not _has_deltas(self._chunks([at]))]
        options = {"metadata": about, "read_dictionary": shared, "pre_buffer": False}
        self._file = parquet.ParquetFile(file, coerce_int96_timestamp_unit="us", **options)
        self._in_nanoseconds = parquet.ParquetFile(file, **options)
        self.counts = Counter[str](self._file.schema_arrow.names)
        """How many columns have each name, in the file's order."""
        self._leaves: dict[str, list[int]] = {name: [] for name in self.counts}
        for at, (name, *_) in enumerate(self._file.reader.column_paths):
            self._leaves[name].append(at)

    def unpacked_bytes(self, name: str) -> int:
        chunks = self._chunks(self._leaves[name])
        return sum(max(chunk.total_uncompressed_size, 2 * chunk.num_values) for chunk in chunks)

    def values(self, name: str) -> Iterator[Any]:
        if self.counts[name] > 1:
            raise ValueError(f"two columns are called {name!r:.60}")
        row = 1
        try:
            for value in self._values(name):
                yield value
                row += 1
        except UnicodeDecodeError:
            raise ValueError(f"row {row}, column {name!r:.60}: its bytes are not UTF-8 text") from None
        except (ValueError, OverflowError) as error:
            raise ValueError(f"row {row}, column {name!r:.60}: {error}") from None

    def _values(self, name: str) -> Iterator[Any]:
        is_int96 = any(chunk.physical_type == "INT96" for chunk in self._chunks(self._leaves[name]))
        int96 = Int96Column(self._about, name) if is_int96 else None
        in_nanoseconds, size = self._arrays(self._in_nanoseconds, name), 0
        for array, field in self._arrays(self._file, name):
            if isinstance(array, pa.DictionaryArray) and array.type.value_type in ("string", "binary"):
                size += compute.binary_length(array.dictionary).take(array.indices).sum().as_py() or 0
                check_unpacked(size, MAX_UNPACKED_BYTES, "bytes")
            if array.type == "float":  # By way of text, a 32-bit 0.1 stays 0.1 as a double.
                array = array.cast("string").cast("double")
            if int96:
                yield from map(partial(int96.value, field=field), array, next(in_nanoseconds)[0])
            else:
                yield from (value_of(scalar, field) for scalar in array)

    def _arrays(self, file: Any, name: str) -> Iterator[tuple[Any, Any]]:
        # A delta encoding can repeat a long text in each row, at no cost in the file.
        rows = _SMALL_BATCH_ROWS if _has_deltas(self._chunks(self._leaves[name])) else _BATCH_ROWS
        for batch in file.iter_batches(rows, columns=[name], use_threads=False):
            yield batch.column(name), batch.schema.field(name)

    def _chunks(self, leaves: list[int]) -> Iterator[Any]:
        groups = map(self._about.row_group, range(self._about.num_row_groups))
        return (group.column(at) for group in groups for at in leaves)


def _has_deltas(chunks: Iterator[Any]) -> bool:
    return any(each.endswith("BYTE_ARRAY") for chunk in chunks for each in chunk.encodings)
