"""A map's calls as their caller knows them: their states and results. Only the caller's thread uses this."""

import json
import marshal
import math
import pickle
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from arraynode.core.jobs import Attempt, Outcome, Verdict
from arraynode.core.phases import SubtaskPhase
from arraynode.core.status import Status
from arraynode.functions.retrying import retry_after_seconds
from arraynode.functions.worker.errors import describe
from arraynode.functions.worker.failures import failure
from arraynode.functions.worker.forwarding import handle_record, handle_warning
from arraynode.report.progress import ProgressLine, write_text
from copilot.formats.calls import FAILURES, RESULTS, Kind, Message

UNSTARTED, STARTED, RETURNED = range(3)
_FLAGS_OF = [bytes(each == state for each in range(256)) for state in range(3)]
_KEPT = FAILURES | {
    Kind.STDOUT,
    Kind.STDERR,
    Kind.IMPORTED,
    Kind.DREW,
    Kind.SOURCES,
    Kind.MADE_FROM,
    Kind.USED,
}


class Calls:
    def __init__(self, is_retried: Callable[[Exception], bool], display: ProgressLine) -> None:
        self.states = bytearray()
        """Each item's state, as a byte. A failed item stays STARTED until a saved status shows that."""
        self.results: list[Any] = []
        """For a listed map, each item's result, or its exception if the item is in `failed`."""
        self.ended: dict[int, Any] = {}
        """For a stream, the results and exceptions by index, in order of ending. The consumer takes them."""
        self.failed: set[int] = set()
        self.failures: dict[Attempt, Outcome] = {}
        """The failures that no saved status shows yet."""
        self.drawn: set[int] = set()
        """The numbers of the captured generators that calls have drawn from."""
        self.live: dict[int, Any] = {}
        """The unpickled result or exception of an inline call, by index, until its message is taken."""
        self.not_before: dict[int, float] = {}
        """For each item whose exception asked for a pause, the pause's end on the monotonic clock."""
        self.keep: Callable[[list[Message]], None] = lambda messages: None
        """The callback that is given the messages that a folder stores."""
        self._is_retried, self._display = is_retried, display
        self._errors: dict[int, Exception] = {}
        self._warnings_seen: dict[Any, Any] = {}

    def runs(self, state: int, indexes: range) -> Iterator[range]:
        """Yield the runs of consecutive indexes whose items are in `state`."""
        flags, stop = self.states[indexes.start : indexes.stop].translate(_FLAGS_OF[state]) + b"\0", 0
        while (start := flags.find(1, stop)) >= 0:
            yield indexes[start : (stop := flags.find(0, start))]

    def mark(self, run: range, state: int) -> None:
        self.states[run.start : run.stop] = bytes([state]) * len(run)

    @property
    def returned(self) -> int:
        return self.states.count(RETURNED)

    def restore(self, message: Message) -> None:
        """Take the result or results in a message. Raises whatever their unpickling raises."""
        if message.kind in (Kind.RETURNED_MANY, Kind.HELD):
            values: list[Any] = (marshal if message.kind == Kind.HELD else json).loads(message.body)
        else:
            values = [
                self.live.pop(message.index) if message.index in self.live else pickle.loads(message.body)
            ]
        self._end(message.index, values)
        self.mark(range(message.index, message.index + len(values)), RETURNED)

    def refuse(self, index: int, attempt: int, error: Exception) -> None:
        """Fail an item without making its call."""
        self.live[index] = error
        self.take([failure(Kind.UNSENDABLE, index, attempt, error)])

    def take(self, messages: Iterable[Message]) -> None:
        """Take workers' messages. If the function cannot be loaded or set up, raise its exception."""
        kept: list[Message] = []
        try:
            for message in messages:
                if message.kind not in RESULTS and message.kind != Kind.BORROWED:
                    kept += self._take_other(message)
                    continue
                try:
                    self.restore(message)
                    kept.append(message)
                except Exception as cause:
                    error = pickle.UnpicklingError(f"the result cannot be unpickled: {describe(cause)}")
                    kept += self._take_other(failure(Kind.UNSENDABLE, message.index, message.attempt, error))
        finally:
            self.keep(kept)

    def note_failed(self, status: Status) -> None:
        """End each item that a saved status has given up on, with that item's last exception."""
        self._errors = {index: each for index, each in self._errors.items() if self.states[index] != RETURNED}
        indexes = sorted(index for index in self._errors if index < status.size)
        for index, phase in zip(indexes, status.columns.phases(indexes), strict=True):
            if phase is SubtaskPhase.FAILED:
                self._end(index, [self._errors.pop(index)])
                self.failed.add(index)

    def is_paused(self, index: int) -> bool:
        if self.not_before.get(index, math.inf) <= time.monotonic():
            del self.not_before[index]
        return index in self.not_before

    def _end(self, first: int, values: list[Any]) -> None:
        if self.results:
            self.results[first : first + len(values)] = values
        else:
            self.ended.update(enumerate(values, first))

    def _take_other(self, message: Message) -> Iterator[Message]:
        """Handle a message that is not a result, and yield it if a folder stores it."""
        kind = message.kind
        if kind in _KEPT:
            yield message
        if kind in FAILURES:
            self._fail(message)
        elif kind == Kind.REFUSED:
            raise _exception(message, "the function could not be set up")
        elif kind in (Kind.STDOUT, Kind.STDERR):
            self._display.make_way(ends_line=message.body.endswith(b"\n"))
            write_text(
                sys.stdout if kind == Kind.STDOUT else sys.stderr, message.body.decode(errors="replace")
            )
        elif kind == Kind.DREW:
            self.drawn.add(message.index)
        elif kind == Kind.LOGGED:
            self._display.make_way()
            handle_record(message.body)
        elif kind == Kind.WARNED:
            self._display.make_way()
            handle_warning(message.body, self._warnings_seen)

    def _fail(self, message: Message) -> None:
        index = message.index
        error = self.live.pop(index) if index in self.live else _exception(message, f"item {index} failed")
        self._errors[index] = error
        is_retried = message.kind != Kind.UNSENDABLE and self._is_retried(error)
        cause = "cannot be pickled or unpickled" if message.kind == Kind.UNSENDABLE else ""
        verdict = Verdict.USER if is_retried else Verdict.PERMANENT
        self.failures[Attempt(index, message.attempt)] = Outcome(verdict, cause or message.cause_and_trace[0])
        if is_retried and 0 < (seconds := retry_after_seconds(error)) < math.inf:
            self.not_before[index] = time.monotonic() + seconds


def _exception(message: Message, what: str) -> Exception:
    try:
        error: Exception = pickle.loads(message.body)
    except Exception as cause:
        error = pickle.UnpicklingError(f"the exception cannot be unpickled: {describe(cause)}")
    _, trace = message.cause_and_trace
    note = f"arraynode.map: {what}" + (f". In its worker:\n{trace}" if trace else "")
    # `add_note` fails on an exception that is a frozen dataclass.
    vars(error)["__notes__"] = [*vars(error).get("__notes__", ()), note]
    return error
