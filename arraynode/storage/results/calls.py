"""The journal of a Python function's map: its code, its items, and what became of its calls.

It is one file of blocks that only grows. A record and a row an item would cost many times a quick call.
Nothing here unpickles, except `Returned.load`.
"""

import json
import pickle
import re
from array import array
from bisect import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import compress, repeat
from typing import Any

from arraynode.core.phases import SubtaskPhase
from arraynode.core.status import Subtask
from arraynode.storage.records.archive import Archive, LostResult, Stream
from arraynode.storage.results.reading import Result, Usage, failure_of
from copilot.formats.calls import FAILURES, HEADER, UNCHECKED, Kind, Message, decode, read_blocks, single
from copilot.formats.documents import parse_document
from copilot.formats.records import Commit, ErrorRecord, Record, Span

VERSION = 2
"""The journal's format. Version 1 has no sources."""
_STREAMS: dict[Stream, int] = {"stdout": Kind.STDOUT, "stderr": Kind.STDERR}


def _last_words(cause: str, trace: str) -> str:
    """The traceback's line that names the exception, in the form of the cause."""
    named = re.findall(rf"^(?:\w+\.)*{re.escape(cause.removeprefix('raised '))}(: .*)", trace, re.MULTILINE)
    return cause + (named[-1] if named else "")


class Returned(dict[str, Any]):
    """The outputs of a call: its `result` if that is plain JSON, and else its `{"repr": ...}`."""

    def __init__(self, message: Message) -> None:
        super().__init__(result=json.loads(message.shown))
        self._pickled = message.body

    def load(self) -> Any:
        """The very value. This unpickles, which can run code: use it only on a folder that you trust."""
        return pickle.loads(self._pickled)


class CallJournal(Archive):
    """Knows where each message is, and reads it when asked. Messages after any damage count as missing."""

    def __init__(self, path: str) -> None:
        self.prefix, self.is_local = path, True
        self.code: dict[str, str] = {}
        self.imports: dict[str, str] = {}
        self.drawn: set[int] = set()
        """The numbers of the captured generators that its calls drew from."""
        self.size = self.end = 0
        """How many items the journal holds, and where its last sound block ends."""
        self.has_borrowed = False
        self.discarded: set[int] = set()
        """The items that lost a result to a forced retry, which a message of many results may still hold."""
        self.version = VERSION
        self._results, self._made_from, self._states = array("Q"), array("Q"), array("Q")
        self._used, self._used_by_failures = array("Q"), dict[tuple[int, int], int]()
        self._sources_at = lru_cache(1)(self._message)
        self._items: list[tuple[int, int]] = []
        self._failures: dict[tuple[int, int], int] = {}
        self._prints: defaultdict[tuple[int, int, int], list[int]] = defaultdict(list)
        self._shown_items = lru_cache(1)(lambda place: json.loads(self._message(place).shown))
        self._decoded = lru_cache(1)(self._with_values)
        try:
            self._file = open(path, "rb")  # noqa: SIM115 - see close
        except FileNotFoundError:
            raise LostResult(f"{path} is missing") from None
        self.catch_up()

    def close(self) -> None:
        self._file.close()

    def catch_up(self) -> None:
        for start, data in read_blocks(self._file, self.end):
            at = 0
            while at < len(data):
                kind, index, attempt, _, _, body_bytes, shown_bytes = HEADER.unpack_from(data, at)
                if kind <= Kind.BORROWED:
                    self.has_borrowed |= bool(kind)
                    self._results[index] = start + at
                else:
                    self._note(kind, index, attempt, start + at)
                at += HEADER.size + body_bytes + shown_bytes
            self.end = start + len(data)

    def keys(self) -> list[str]:
        return [key for _, place in self._items for key in json.loads(self._message(place).body)]

    def count_results(self) -> int:
        return self.size - self._results.count(0)

    def result(self, index: int) -> Message | None:
        if not (index < self.size and (place := self._results[index])):
            return None
        message, values = self._decoded(place)
        if message.kind != Kind.RETURNED_MANY:
            return message
        return single(message, index, values[index - message.index])

    def all_results(self) -> Iterator[Message]:
        """Yield the messages of all results as they were stored. A message may hold many results."""
        return map(self._message, filter(None, dict.fromkeys(self._results)))

    def used_by(self, answer: Message) -> Message | None:
        """The message with what an answer's call used, if that call was measured."""
        if answer.kind in FAILURES:
            place = self._used_by_failures.get((answer.index, answer.attempt))
        else:
            place = self._used[answer.index]
        return used if place and (used := self._message(place)).started_at == answer.started_at else None

    def made_from(self, index: int) -> Message | None:
        """The sources of a result, or None if they are lost."""
        return self._sources(self._made_from[index])

    def all_made_from(self) -> Iterator[Message | None]:
        return map(self._sources, dict.fromkeys(compress(self._made_from, self._results)))

    def states(self) -> Iterator[Message]:
        return map(self._message, self._states)

    def _sources(self, place: int) -> Message | None:
        if self.version == 1:
            return Message(Kind.MADE_FROM, body=UNCHECKED)
        return self._sources_at(place) if place else None

    def row(self, index: int) -> dict[str, Any]:
        if index >= self.size:
            raise LostResult(f"{self.prefix} has lost item {index}")
        first, place = self._items[bisect(self._items, (index + 1,)) - 1]
        return {"item": self._shown_items(place)[index - first]}

    def rows_between(self, start: int, stop: int) -> Iterator[dict[str, Any]]:
        return map(self.row, range(start, stop))

    def results(self, subtasks: Iterable[Subtask]) -> Iterator[Result]:
        """Yield the results of subtasks, which must come from a status that was read before this call."""
        self.catch_up()
        for subtask in subtasks:
            index, outputs, error = subtask.index, None, None
            if subtask.phase is not SubtaskPhase.SUCCEEDED:
                error, usage = failure_of(self, subtask)
            elif message := self.result(index):
                outputs, usage = Returned(message), Usage.of(self._span(message))
            else:
                raise LostResult(f"item {index} succeeded, but {self.prefix} has lost its result")
            yield Result(index, subtask.phase, subtask.attempts, self.row(index), outputs, error, usage=usage)

    def record(self, index: int, attempt: int) -> Record | None:
        if not (
            place := self._failures.get((index, attempt)) or (index < self.size and self._results[index])
        ):
            return None
        if (message := self._message(place)).kind == Kind.RETURNED_MANY:
            message = Message(Kind.RETURNED, index, started_at=message.started_at)
        if message.attempt not in (0, attempt):
            return None
        span = self._span(message)
        if message.kind not in FAILURES:
            return Commit({}, span=span)
        cause, trace = message.cause_and_trace
        return ErrorRecord("user", cause, _last_words(cause, trace), span=span)

    def log(self, index: int, attempt: int, stream: Stream, *, start: int = 0) -> Iterator[bytes]:
        """Yield what a call printed. The stderr of a failed call ends with its traceback."""
        self.catch_up()
        places = self._prints.get((index, attempt, _STREAMS[stream]), ())
        data = b"".join(self._message(place).body for place in places)
        if stream == "stderr" and (place := self._failures.get((index, attempt))):
            _, trace = self._message(place).cause_and_trace
            data += f"{trace}\n".encode() if trace else b""
        yield from filter(None, [data[start:]])

    def log_tail(self, index: int, attempt: int, stream: Stream, size: int) -> bytes:
        return b"".join(self.log(index, attempt, stream))[-size:]

    def _span(self, answer: Message) -> Span | None:
        if not answer.started_at:
            return None
        figures = json.loads(used.body) if (used := self.used_by(answer)) else ()
        return Span(answer.started_at, round(max(answer.seconds, 0), 6), *figures)

    def _note(self, kind: int, index: int, attempt: int, place: int) -> None:
        if kind in FAILURES:
            self._failures[index, attempt] = place
            self._used_by_failures[index, attempt] = self._used[index] if index < self.size else 0
        elif kind == Kind.USED:
            self._used[index] = place
        elif kind in _STREAMS.values():
            self._prints[index, attempt, kind].append(place)
        elif kind == Kind.RETURNED_MANY:
            self._results[index : index + attempt] = array("Q", [place]) * attempt
        elif kind == Kind.MADE_FROM:
            self._made_from[index : index + attempt] = array("Q", [place]) * attempt
        elif kind == Kind.DISCARDED:
            self._results[index] = 0
            self.discarded.add(index)
        elif kind == Kind.SOURCES:
            self._states.append(place)
        elif kind == Kind.ITEMS:
            self._items.append((index, place))
            self._results.extend(repeat(0, attempt))
            self._made_from.frombytes(bytes(self._made_from.itemsize * attempt))
            self._used.frombytes(bytes(self._used.itemsize * attempt))
            self.size += attempt
        else:
            self._note_of_code(kind, index, place)

    def _note_of_code(self, kind: int, index: int, place: int) -> None:
        if kind == Kind.IMPORTED:
            for file, digest in json.loads(self._message(place).body).items():
                # A file that changed between two workers' imports matches no version of itself.
                self.imports[file] = digest if self.imports.get(file, digest) == digest else ""
        elif kind == Kind.DREW:
            self.drawn.add(index)
        elif kind == Kind.CODE:
            document = parse_document(self._message(place).body, self.prefix, VERSION, 1)
            self.code, self.version = document["parts"], document["version"]

    def _with_values(self, place: int) -> tuple[Message, list[Any]]:
        message = self._message(place)
        return message, json.loads(message.body) if message.kind == Kind.RETURNED_MANY else []

    def _message(self, place: int) -> Message:
        self._file.seek(place)
        header = self._file.read(HEADER.size)
        with suppress(Exception):
            return decode(header + self._file.read(sum(HEADER.unpack(header)[-2:])))[0][0]
        raise LostResult(f"{self.prefix} was cut short while it was read")
