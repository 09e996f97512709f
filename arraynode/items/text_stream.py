"""A user's text that is read once, a line at a time, while it is still being written."""

import gzip
import io
import os
import select
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, BinaryIO

from arraynode.items.text_encoding import UTF_8, WINDOWS_1252, encoding_of
from arraynode.items.text_file import GZIP, GZIP_FAULTS, ReadingOptions, Text
from copilot import storage


class TextStream(Text):
    """A stream that looks to a reader like a file of only its `head`, until `rest` is set."""

    is_whole = False

    def __init__(self, path: str | os.PathLike[str], reading: ReadingOptions) -> None:
        super().__init__(path, reading)
        self.head: list[str] = []
        self.rest: Iterator[str] = iter(())
        self.arriving = self._arriving()

    def written_lines(self) -> Iterator[str]:
        yield from self.head
        for line in self.rest:  # noqa: UP028  `yield from` would close it with this reading.
            yield line

    def _written(self, characters: int) -> str:
        return "".join(self.head)[: None if characters < 0 else characters]

    def _arriving(self) -> Iterator[str]:
        try:
            with ExitStack() as held:
                pipe = (
                    sys.stdin.buffer if self._path == "-" else held.enter_context(storage.reading(self._path))
                )
                data: io.BufferedReader | gzip.GzipFile = io.BufferedReader(_Unbuffered(pipe))
                if data.peek(2).startswith(GZIP):
                    data = gzip.GzipFile(fileobj=data)
                self._refuse_binary(start := data.peek(4096)[:4096])
                # Only a whole file can be checked for being Windows-1252.
                if (encoding := encoding_of(start)) == WINDOWS_1252:
                    encoding = UTF_8
                # A byte that is not UTF-8 must not cost the good lines that came in the same read.
                lines = self._checked_lines(data, encoding, "surrogateescape")
                for number, line in enumerate(lines, 1):
                    try:
                        line.encode(errors="surrogateescape" if self.reading.null_separated else "strict")
                    except UnicodeError:
                        raise ValueError(
                            f"{self.name}, line {number}: the text is not UTF-8; "
                            "save it as that, or leave out --stream"
                        ) from None
                    yield line
        except (OSError, UnicodeError, *GZIP_FAULTS) as error:
            cause = getattr(error, "strerror", None) or error
            raise ValueError(f"cannot read items from {self.name}: {cause}") from None


class _Unbuffered(io.RawIOBase):
    """Reads whatever has arrived. Python could not exit while a thread waited inside the buffer of stdin."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = getattr(stream, "raw", stream)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while (data := self._stream.read(len(buffer))) is None:  # A non-blocking pipe has no data yet.
            select.select([self._stream], [], [])
        buffer[: len(data)] = data
        return len(data)
