"""What became of a Python function's calls: as messages from a worker, and as blocks of them in a file.

A message is a header, a body, and what is shown of the body. The body of a result or an exception is a
pickle, and only the caller loads it. All other readers take what is shown. A block is a checksum, a length,
and whole messages. This module needs only the standard library, since workers import it.
"""

import enum
import json
import os
import pickle
import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple

from copilot.formats.shown import show

HEADER = struct.Struct("<BIIdfQQ")
"""A message's fields in their order, with the lengths of the last two."""
_BLOCK = struct.Struct("<IQ")


class Kind(enum.IntEnum):
    # The values are stored.
    RETURNED = 0
    """A call's result, which is shown as JSON."""
    BORROWED = 1
    """As RETURNED, for a result that other code made, and that `reuse="always"` kept."""
    RAISED = 2
    """A call's exception, which is shown as a line with its cause, then the traceback."""
    UNSENDABLE = 3
    """As RAISED, for an item or a result that cannot be pickled or unpickled."""
    DIED = 4
    """As RAISED, for a call that ended its worker."""
    STDOUT = 5
    STDERR = 6
    IMPORTED = 7
    """The body is JSON: files that a worker imported, with their digests."""
    CODE = 8
    """The body is JSON: the format's version, and the fingerprint of the code."""
    ITEMS = 9
    """Items from `index` on, as many as `attempt` says. The body is a JSON list of their keys."""
    RETURNED_MANY = 10
    """Results of first attempts from `index` on, as many as `attempt` says. The body is a JSON list."""
    REFUSED = 11
    """As RAISED, for a function that cannot be loaded or set up."""
    LOGGED = 12
    WARNED = 13
    # The next six kinds go no further than the worker's pool.
    READY = 14
    STARTED = 15
    FINISHED = 16
    PAUSED = 17
    AWAITS = 18
    """The worker has an event loop, and so cancels a late call itself."""
    EXITING = 19
    """The worker makes no more calls, and is left to exit by itself."""
    DREW = 20
    """A call has drawn from the captured generator whose number is `index`. A journal keeps this."""
    HELD = 21
    """As RETURNED_MANY, but the list is marshalled, which is quicker. This is never stored."""
    SOURCES = 22
    """A *state* of one worker's shared sources, with its id shown.

    The body is JSON: the id of the state before it, and by label each stamp that is new, or null for a source
    that is taken back. The empty id stands for no sources.
    """
    MADE_FROM = 23
    """Comes before the results from `index` on, as many as `attempt` says. The body is their state's id.

    What is shown, if anything, is JSON: the stamps of the files that the item names.
    """
    USED = 24
    """Comes before the answer with the same `started_at`. The body is JSON: CPU seconds and peak bytes."""
    DISCARDED = 25
    """A user has called the result of item `index` wrong, so its result so far does not count."""


UNCHECKED = b"unchecked"
"""In place of a state's id, for a result that was stored before sources were observed."""

FAILURES = frozenset({Kind.RAISED, Kind.UNSENDABLE, Kind.DIED})
RESULTS = frozenset({Kind.RETURNED, Kind.RETURNED_MANY, Kind.HELD})
ANSWERS = FAILURES | {Kind.RETURNED}


class Message(NamedTuple):
    kind: int
    index: int = 0  # type: ignore[assignment]  # hides tuple.index
    attempt: int = 0
    started_at: float = 0.0
    seconds: float = 0.0
    body: bytes = b""
    shown: bytes = b""

    @property
    def cause_and_trace(self) -> tuple[str, str]:
        cause, _, trace = self.shown.decode(errors="replace").partition("\n")
        return cause, trace


def many(first: int, values: list[Any], started_at: float = 0, seconds: float = 0) -> Message:
    """Join results that JSON gives back exactly. Surrogates stay unescaped, or a pair would be merged."""
    body = json.dumps(values, ensure_ascii=False, separators=(",", ":")).encode(errors="surrogatepass")
    return Message(Kind.RETURNED_MANY, first, len(values), started_at, seconds, body)


def single(message: Message, index: int, value: Any) -> Message:
    """Return the message for one of the results that `many` has joined."""
    return Message(Kind.RETURNED, index, 0, message.started_at, 0, pickle.dumps(value), show(value))


def encode(messages: Iterable[Message]) -> bytes:
    pack, parts = HEADER.pack, list[bytes]()
    for kind, index, attempt, started_at, seconds, body, shown in messages:
        parts += pack(kind, index, attempt, started_at, seconds, len(body), len(shown)), body, shown
    return b"".join(parts)


def decode(data: bytes) -> tuple[list[Message], int]:
    """The whole messages at the start of the data, and where they end."""
    unpack, make, header_bytes, size = HEADER.unpack_from, tuple.__new__, HEADER.size, len(data)
    messages, start = [], 0
    while (body := start + header_bytes) <= size:
        kind, index, attempt, started_at, seconds, body_bytes, shown_bytes = unpack(data, start)
        if (end := (shown := body + body_bytes) + shown_bytes) > size:
            break
        fields = kind, index, attempt, started_at, seconds, data[body:shown], data[shown:end]
        messages.append(make(Message, fields))
        start = end
    return messages, start


def first_length(data: bytes | bytearray) -> int:
    """Return the first message's length, or the header's length if the header is not whole yet."""
    return HEADER.size + (sum(HEADER.unpack_from(data)[-2:]) if len(data) >= HEADER.size else 0)


def append_block(file: BinaryIO, messages: Iterable[Message]) -> None:
    if data := encode(messages):
        file.writelines((_BLOCK.pack(zlib.crc32(data), len(data)), data))
        file.flush()


def read_blocks(file: BinaryIO, start: int = 0) -> Iterator[tuple[int, bytes]]:
    """Yield the offset and the messages of each block, up to the first block that is cut or altered."""
    size = file.seek(0, os.SEEK_END)
    while (first := start + _BLOCK.size) <= size:
        file.seek(start)
        checksum, length = _BLOCK.unpack(file.read(_BLOCK.size))
        if not 0 < length <= size - first or zlib.crc32(data := file.read(length)) != checksum:
            return
        yield first, data
        start = first + length
