"""A user's text file, pipe or URL, in whatever encoding it was saved, readable any number of times."""

import gzip
import io
import logging
import os
import re
import stat
import sys
import tempfile
import threading
import weakref
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, cast

from attrs import frozen

from arraynode.background import in_background
from arraynode.core.spec import MAX_ITEMS
from arraynode.items.limits import MAX_JSON_BYTES, MAX_LINE_CHARS, MAX_UNPACKED_BYTES
from arraynode.items.names import same_name
from arraynode.items.table_cells import first_line
from arraynode.items.text_encoding import NOT_WINDOWS_1252, UTF_8, WINDOWS_1252, encoding_of, first_fault
from arraynode.items.workbook import workbook_lines
from copilot import storage

log = logging.getLogger(__name__)

SLOW_PIPE_SECONDS = 3.0
MAX_PIPE_BYTES = 1 << 30
MAX_LINES = 2 * MAX_ITEMS
GZIP = b"\x1f\x8b"
GZIP_FAULTS = (gzip.BadGzipFile, EOFError, zlib.error)

_CHUNK_BYTES = 1 << 20
_ZIP = b"PK\x03\x04"
_NOT_TEXT = {
    _ZIP: "a workbook or zip file, which cannot be streamed or read here: save the sheet as CSV",
    b"PAR1\x15": "Parquet that is streamed, compressed or cut short: give the whole file, with no --stream",
    b"\xd0\xcf\x11\xe0": "an old or encrypted Excel workbook: save the sheet as .xlsx or CSV",
    **dict.fromkeys([GZIP, b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"BZh91AY"], "compressed: unpack it first"),
}


@frozen(kw_only=True)
class ReadingOptions:
    """What the user has said about how an items file is written."""

    no_header: bool = False
    comment: str | None = None
    """The start of a line to skip. It is empty if no line is skipped, and None if the user has not said."""
    null_separated: bool = False
    tells_title: bool = True
    """Whether a title gets a note even when the command confirms the header below it."""
    used: Collection[str] | None = None
    """The names that the map uses, or None for any name. A fault in another column refuses no table."""

    def uses(self, column: str) -> bool:
        return self.used is None or same_name(column, self.used) is not None


USUAL = ReadingOptions()


class Text(ABC):
    """A user's text. `name` is for messages, paths inside are relative to `folder`, `size` is in bytes."""

    is_whole = True
    is_workbook = False
    size = line_breaks = 0
    separator: str | None = None
    """The separator of cells, if it is known."""

    def __init__(self, path: str | os.PathLike[str], reading: ReadingOptions) -> None:
        self._path = path = storage.local_path(os.fspath(path))
        self.reading = reading
        self._noted: set[str] = set()
        path = storage.without_secrets(path)
        self.name = "standard input" if path == "-" else path
        self.suffix = Path(path.lower().removesuffix(".gz")).suffix
        nowhere = path == "-" or path.startswith(("/dev/stdin", "/dev/fd/", "/proc/"))
        self.folder = "" if nowhere else str(Path(path).parent)
        if not storage.is_local(path):
            # A neighbouring file needs the URL's login, but a signature in the query holds for one name only.
            self.folder = (self._path.partition("?")[0] if storage.is_http(path) else path).rpartition("/")[0]

    @abstractmethod
    def written_lines(self) -> Iterator[str]:
        """Yield each line as it is in the file, with its ending."""

    @abstractmethod
    def _written(self, characters: int) -> str: ...

    def lines(self) -> Iterator[str]:
        """Yield each line with its ending turned into a line feed. A comment becomes a blank line."""
        return map(self.plain, self.written_lines())

    def read(self, characters: int = -1) -> str:
        """Return the text from its start, in the form that `lines` gives."""
        return self.plain(self._written(characters))

    def plain(self, text: str) -> str:
        if "\r" in text:
            text = text.replace("\r\n", "\n").replace("\r", "\n")
        comment = self.reading.comment
        return re.sub(f"(?m)^{re.escape(comment)}.*", "", text) if comment and comment in text else text

    def note(self, message: str, line: int | None = None) -> None:
        """Tell the user of a guess, once, however often it is made."""
        if message not in self._noted:
            self._noted.add(message)
            log.warning("arraynode: %s%s: %s", self.name, f", line {line}" if line else "", message)

    def note_hash(self, line: int) -> None:
        if self.reading.comment is None:
            self.note(
                "a row that starts with # is an item; --comment '#' skips it, --comment '' keeps it", line
            )

    def _checked_lines(self, data: io.BufferedIOBase, encoding: str, errors: str = "strict") -> Iterator[str]:
        if self.reading.null_separated:
            comment = self.reading.comment
            lines: Iterator[str] = (
                "" if comment and each.startswith(comment) else each for each in _null_separated(data)
            )
        else:
            text = io.TextIOWrapper(cast(BinaryIO, data), encoding, errors, newline="")
            lines = iter(partial(text.readline, MAX_LINE_CHARS + 1), "")
        for number, line in enumerate(lines, 1):
            if len(line) > MAX_LINE_CHARS:
                raise ValueError(
                    f"{self.name}, line {number}: longer than the limit of {MAX_LINE_CHARS:,} characters"
                )
            if "\0" in line:
                raise ValueError(
                    f"{self.name}, line {number}: text cannot hold a NUL character, unless -0 splits it there"
                )
            if number > MAX_LINES:
                self._check_lines(number)
            yield line

    def _check_lines(self, count: int) -> None:
        if count > MAX_LINES:
            raise ValueError(f"{self.name}: over {MAX_LINES:,} lines; the limit is {MAX_ITEMS:,} items a map")

    def _refuse_binary(self, head: bytes) -> None:
        for magic, advice in _NOT_TEXT.items():
            if head.startswith(magic):
                raise ValueError(f"{self.name} is {advice}")


class TextFile(Text):
    def __init__(
        self,
        path: str | os.PathLike[str],
        reading: ReadingOptions = USUAL,
        wanted: Collection[str] = (),
        *,
        what: str = "items",
        max_bytes: int | None = None,
    ) -> None:
        super().__init__(path, reading)
        self._max_bytes = max_bytes
        has_ended = threading.Event()
        if (
            what == "items"
            and storage.is_local(self._path)
            and (self._path == "-" or not os.path.isfile(self._path))
        ):
            in_background(partial(_advise_streaming, self.name, has_ended))
        try:
            self._descriptor = (
                self._spool(_chunks(sys.stdin.buffer)) if self._path == "-" else self._hold(self._path)
            )
        except storage.StorageUnavailable:
            raise
        except OSError as error:
            raise ValueError(f"cannot read {what} from {self.name}: {error.strerror or error}") from None
        finally:
            has_ended.set()
        weakref.finalize(self, os.close, self._descriptor)
        self._is_gzip = os.pread(self._descriptor, 2, 0) == GZIP
        if what == "items":
            self._convert_table(wanted)
        try:
            for chunk in _chunks(self._open()):
                self.size += len(chunk)
                self._check_size(self.size, MAX_UNPACKED_BYTES if self._is_gzip else None, "unpacked")
                self.line_breaks += self._count_breaks(chunk)
                self._check_lines(self.line_breaks)
                if self._is_gzip and not self.line_breaks:  # Only JSON may have so long a line.
                    self._check_size(self.size, MAX_JSON_BYTES, "in one line")
        except GZIP_FAULTS as error:
            raise ValueError(f"cannot unpack {self.name}: {error}") from None
        self._encoding = "utf-8" if reading.null_separated else self._find_encoding()

    def written_lines(self) -> Iterator[str]:
        with self._open() as data:
            yield from self._checked_lines(data, self._encoding)

    def _written(self, characters: int) -> str:
        with io.TextIOWrapper(cast(BinaryIO, self._open()), self._encoding) as text:
            return text.read(characters)

    def _open(self) -> io.BufferedIOBase:
        data = io.BufferedReader(_OffsetReader(self._descriptor))
        return gzip.GzipFile(fileobj=data) if self._is_gzip else data

    def _hold(self, path: str) -> int:
        with storage.reading(path) as stream:
            if storage.is_local(path) and stat.S_ISREG(os.fstat(stream.fileno()).st_mode):
                return os.dup(stream.fileno())
            return self._spool(_chunks(stream))

    def _convert_table(self, wanted: Collection[str]) -> None:
        """If the file is a workbook or Parquet, convert it to text and hold that text instead."""
        start, size = os.pread(self._descriptor, 4, 0), os.fstat(self._descriptor).st_size
        convert: Callable[[BinaryIO], Iterator[str]]
        if start == _ZIP:
            kind, self.suffix, self.separator = "an .xlsx workbook", ".csv", ","
            self.is_workbook = True
            convert = partial(workbook_lines, wanted=wanted, comment=self.reading.comment, note=self.note)
        elif start == b"PAR1" and os.pread(self._descriptor, 5, max(size - 5, 0)) == b"\0PAR1":
            kind, convert, self.suffix = "Parquet", self._parquet_lines, ".jsonl"
        else:
            return

        def converted() -> Iterator[bytes]:
            try:
                with open(self._descriptor, "rb", closefd=False) as table:
                    yield from map(str.encode, convert(table))
            except ModuleNotFoundError:
                raise ValueError(
                    f"{self.name} is {kind}, which needs: pip install 'arraynode[tables]'"
                ) from None
            except Exception as error:  # The libraries raise errors of every class for a damaged file.
                raise ValueError(f"cannot read {self.name} as {kind}: {first_line(error)}") from None

        text = self._spool(converted(), "as text")
        os.dup2(text, self._descriptor, inheritable=False)
        os.close(text)

    def _parquet_lines(self, table: BinaryIO) -> Iterator[str]:
        from arraynode.items.parquet import parquet_lines  # The module imports the optional pyarrow.

        return parquet_lines(table, self.reading.used, self.note)

    def _spool(self, chunks: Iterable[bytes], how: str = "in a pipe; use a file") -> int:
        with tempfile.TemporaryFile() as spool:
            size = line_breaks = 0
            for chunk in chunks:
                line_breaks += self._count_breaks(chunk)
                self._check_lines(line_breaks)
                self._check_size(size := size + len(chunk), MAX_PIPE_BYTES, how)
                spool.write(chunk)
            return os.dup(spool.fileno())

    def _count_breaks(self, chunk: bytes) -> int:
        if self.reading.null_separated:
            return chunk.count(0)
        return max((chunk.count(ending) for ending in b"\n\r" if ending in chunk), default=0)

    def _check_size(self, size: int, limit: int | None, how: str) -> None:
        if self._max_bytes is not None and size > self._max_bytes:
            raise ValueError(f"{self.name}: past the limit of {self._max_bytes:,} bytes")
        if limit is not None and size > limit:
            raise ValueError(f"{self.name}: past the limit of {limit:,} bytes {how}")

    def _find_encoding(self) -> str:
        head = self._open().read(4096)
        self._refuse_binary(head)
        fault = first_fault(_chunks(self._open()), UTF_8)
        if not fault and b"\0" not in head:
            return UTF_8
        # A file may be plain ASCII for a long way, so the sample is the piece that is not UTF-8.
        encoding = encoding_of(fault[1] if fault and b"\0" not in head else head)
        if encoding != WINDOWS_1252:
            fault = first_fault(_chunks(self._open()), encoding)
        elif any(map(NOT_WINDOWS_1252.search, _chunks(self._open()))):
            encoding = UTF_8
        else:
            self.note(
                "the text is not UTF-8, and is read as Windows-1252; if that is wrong, save it as UTF-8"
            )
            return encoding
        if fault:
            raise ValueError(
                f"{self.name}, line {fault[0]}: the text is in a mixed or unknown encoding; save it as UTF-8"
            )
        return encoding


def _chunks(data: BinaryIO | io.BufferedIOBase) -> Iterator[bytes]:
    return iter(partial(data.read, _CHUNK_BYTES), b"")


def _null_separated(data: io.BufferedIOBase) -> Iterator[str]:
    """Yield the pieces between NULs, up to one that is too long. Any bytes are kept, as in file names."""
    rest = b""
    while len(rest) <= 4 * MAX_LINE_CHARS and (chunk := data.read1(_CHUNK_BYTES)):
        *whole, rest = (rest + chunk).split(b"\0")
        yield from map(os.fsdecode, whole)
    yield os.fsdecode(rest)


class _OffsetReader(io.RawIOBase):
    """Reads a shared descriptor from its start, without moving anyone else's position."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._offset = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = os.pread(self._descriptor, len(buffer), self._offset)
        buffer[: len(data)] = data
        self._offset += len(data)
        return len(data)


def _advise_streaming(name: str, has_ended: threading.Event) -> None:
    if not has_ended.wait(SLOW_PIPE_SECONDS):
        advice = "To start at once: run --stream"
        log.warning("arraynode: %s is still open, and nothing starts until it ends. %s", name, advice)
