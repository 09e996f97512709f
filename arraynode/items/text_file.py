"""A user's text file, pipe or URL, in whatever encoding it was saved, readable any number of times."""

import codecs
import io
import logging
import os
import re
import stat
import sys
import tempfile
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from arraynode.core.spec import MAX_ITEMS
from copilot import storage

log = logging.getLogger(__name__)

SLOW_PIPE_SECONDS = 3.0
MAX_LINE_CHARS = 16 << 20
MAX_PIPE_BYTES = 1 << 30
MAX_LINES = 2 * MAX_ITEMS

_CHUNK_BYTES = 1 << 20
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or zip file: save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook: save the sheet as CSV",
    b"\x1f\x8b": "compressed: unpack it first",
}
# Western text has accents among plain letters. A run of them is another alphabet; a valid pair is UTF-8.
_NOT_WINDOWS_1252 = re.compile(rb"[\xc0-\xff]{4}|[\x81\x8d\x8f\x90\x9d]|[\xc2\xc3][\x80-\xbf]|\xe2\x80")


class Text(ABC):
    """`name` is for messages, `folder` is what paths inside are relative to, `size` is in bytes."""

    is_whole = True
    size = line_breaks = 0

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = path = storage.local_path(os.fspath(path))
        self.name = "standard input" if path == "-" else path
        self.suffix = Path(path).suffix.lower()
        nowhere = path == "-" or path.startswith(("/dev/stdin", "/dev/fd/", "/proc/"))
        self.folder = "" if nowhere else str(Path(path).parent)
        if not storage.is_local(path):
            self.folder = path.rpartition("/")[0]

    @abstractmethod
    def lines(self) -> Iterator[str]:
        """Each line with its ending, which is always a line feed."""

    @abstractmethod
    def read(self, characters: int = -1) -> str:
        """The text from its start."""

    def _checked_lines(self, stream: io.TextIOWrapper) -> Iterator[str]:
        for number, line in enumerate(iter(partial(stream.readline, MAX_LINE_CHARS + 1), ""), 1):
            if len(line) > MAX_LINE_CHARS:
                raise ValueError(
                    f"{self.name}, line {number}: longer than the limit of {MAX_LINE_CHARS:,} characters"
                )
            if "\0" in line:
                raise ValueError(f"{self.name}, line {number}: text cannot hold a NUL character")
            yield line

    def _refuse_binary(self, head: bytes) -> None:
        for magic, advice in _NOT_TEXT.items():
            if head.startswith(magic):
                raise ValueError(f"{self.name} is {advice}")


class TextFile(Text):
    def __init__(
        self, path: str | os.PathLike[str], *, what: str = "items", max_bytes: int | None = None
    ) -> None:
        super().__init__(path)
        self._max_bytes = max_bytes
        advice = (
            "arraynode: %s is still open, and nothing starts until it ends. To start at once: run --stream"
        )
        hint = threading.Timer(SLOW_PIPE_SECONDS, log.warning, [advice, self.name])
        if (
            what == "items"
            and storage.is_local(self._path)
            and (self._path == "-" or not os.path.isfile(self._path))
        ):
            hint.start()
        try:
            self._descriptor = self._spool(sys.stdin.buffer) if self._path == "-" else self._hold(self._path)
        except storage.StorageUnavailable:
            raise
        except OSError as error:
            raise ValueError(f"cannot read {what} from {self.name}: {error.strerror or error}") from None
        finally:
            hint.cancel()
        weakref.finalize(self, os.close, self._descriptor)
        self.size = os.fstat(self._descriptor).st_size
        self._check_size(self.size)
        for chunk in self._chunks():
            self.line_breaks += chunk.count(b"\n")
            self._check_lines(self.line_breaks)
        self._encoding = self._find_encoding()

    def lines(self) -> Iterator[str]:
        with self._open() as stream:
            yield from self._checked_lines(stream)

    def read(self, characters: int = -1) -> str:
        with self._open() as stream:
            return stream.read(characters)

    def _open(self) -> io.TextIOWrapper:
        return io.TextIOWrapper(io.BufferedReader(_Cursor(self._descriptor)), self._encoding)

    def _chunks(self) -> Iterator[bytes]:
        return iter(partial(_Cursor(self._descriptor).read, _CHUNK_BYTES), b"")

    def _hold(self, path: str) -> int:
        with storage.reading(path) as stream:
            if storage.is_local(path) and stat.S_ISREG(os.fstat(stream.fileno()).st_mode):
                return os.dup(stream.fileno())
            return self._spool(stream)

    def _spool(self, pipe: BinaryIO) -> int:
        with tempfile.TemporaryFile() as spool:
            line_breaks = 0
            while chunk := pipe.read(_CHUNK_BYTES):
                line_breaks += chunk.count(b"\n")
                self._check_lines(line_breaks)
                self._check_size(spool.tell() + len(chunk))
                if spool.tell() + len(chunk) > MAX_PIPE_BYTES:
                    raise ValueError(
                        f"{self.name}: past a pipe's limit of {MAX_PIPE_BYTES:,} bytes; use a file"
                    )
                spool.write(chunk)
            return os.dup(spool.fileno())

    def _check_size(self, size: int) -> None:
        if self._max_bytes is not None and size > self._max_bytes:
            raise ValueError(f"{self.name}: past the limit of {self._max_bytes:,} bytes")

    def _check_lines(self, count: int) -> None:
        if count > MAX_LINES:
            raise ValueError(f"{self.name}: over {MAX_LINES:,} lines; the limit is {MAX_ITEMS:,} items a map")

    def _find_encoding(self) -> str:
        head = os.pread(self._descriptor, 4096, 0)
        self._refuse_binary(head)
        declared = declared_encoding(head)
        line = self._first_bad_line(declared or "utf-8")
        if line is None:
            return declared or "utf-8"
        if declared is None and not any(map(_NOT_WINDOWS_1252.search, self._chunks())):
            return "cp1252"
        raise ValueError(
            f"{self.name}, line {line}: the text is in a mixed or unknown encoding; save it as UTF-8"
        )

    def _first_bad_line(self, encoding: str) -> int | None:
        decoder, line = codecs.getincrementaldecoder(encoding)(), 1
        try:
            for chunk in self._chunks():
                line += decoder.decode(chunk).count("\n")
            decoder.decode(b"", final=True)
        except UnicodeDecodeError as error:
            return line + error.object.count(b"\n", 0, error.start)
        return None


def declared_encoding(head: bytes) -> str | None:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    # UTF-16 with no mark. Asking for a line break tells it from short names separated by NULs.
    for encoding, high_bytes in (("utf-16-le", head[1::2]), ("utf-16-be", head[::2])):
        if 2 * high_bytes.count(0) > len(high_bytes) and "\n" in head.decode(encoding, "ignore"):
            return encoding
    return None


class _Cursor(io.RawIOBase):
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
