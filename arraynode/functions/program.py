"""What a worker runs, and the messages that it trades with its caller.

Each item is answered
before the next begins: whatever kills a worker, the first item with no answer is the one that ran.
"""

import io
import os
import pickle
import struct
import sys
import time
import traceback
from contextlib import suppress
from typing import BinaryIO

from arraynode.functions.worker.errors import describe
from arraynode.functions.worker.unpacking import Unpacker

HEADER = struct.Struct("<BQ")
"""An answer's kind, and the length of what follows."""
READY, RETURNED, RAISED, UNSENDABLE, PAUSED = range(5)
SCALARS = frozenset({type(None), bool, int, float, str, bytes})
"""Plain pickle is right for these, and several times as fast."""


class _Runner:
    def __init__(self, unpacker: Unpacker) -> None:
        self._unpacker, self._function = unpacker, unpacker.function

    def run(self, pickled_item: bytes) -> tuple[int, bytes]:
        try:
            item = self._unpacker.load_item(pickled_item)
        except Exception as error:
            return _unsendable(pickle.UnpicklingError, "the item cannot be unpickled", error)
        try:
            result = self._function(item)
        except BaseException as error:
            return self._raised(error)
        try:
            return RETURNED, self._dumps(result)
        except Exception as error:
            return _unsendable(pickle.PicklingError, "the result cannot be pickled", error)

    def _raised(self, error: BaseException) -> tuple[int, bytes]:
        trace = _trace(error)
        if not isinstance(error, Exception):
            # Raised in the caller, a SystemExit would end it without a word.
            error = RuntimeError(f"the function raised {error!r}")
        return RAISED, pickle.dumps((self._unpacker.dump_error(error), trace))

    def _dumps(self, value: object) -> bytes:
        if type(value) in SCALARS:
            return pickle.dumps(value)
        return self._unpacker.dump_result(value)


def _trace(error: BaseException) -> str:
    """Without the first frame, which is this file's."""
    frames = error.__traceback__ and error.__traceback__.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()


def _unsendable(kind: type[Exception], problem: str, cause: Exception) -> tuple[int, bytes]:
    return UNSENDABLE, pickle.dumps((pickle.dumps(kind(f"{problem}: {describe(cause)}")), _trace(cause)))


def _serve(requests: BinaryIO, answers: BinaryIO) -> None:
    pid, streams = os.getpid(), (sys.stdout, sys.stderr)

    def answer(kind: int, body: bytes = b"") -> None:
        for stream in streams:
            if not stream.closed:
                stream.flush()
        if os.getpid() != pid:
            os._exit(0)  # The function forked, and returned twice.
        answers.write(HEADER.pack(kind, len(body)))
        answers.write(body)
        answers.flush()

    packed = pickle.load(requests)
    try:
        runner = _Runner(Unpacker(packed))
    except Exception as error:
        answer(*_unsendable(pickle.UnpicklingError, "the function cannot be unpickled", error))
        return
    answer(READY)
    while True:
        items, slice_seconds = pickle.load(requests)
        deadline = time.monotonic() + slice_seconds
        for position, item in enumerate(items):
            if position and time.monotonic() > deadline:
                answer(PAUSED)
                break
            answer(*runner.run(item))


def _main() -> None:
    requests, answers = map(int, sys.argv[1:])
    for descriptor in (requests, answers):
        os.set_inheritable(descriptor, False)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace", line_buffering=True)
    with suppress(EOFError, BrokenPipeError), open(requests, "rb") as reader, open(answers, "wb") as writer:
        _serve(reader, writer)


if __name__ == "__main__":
    _main()
