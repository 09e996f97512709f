"""What a worker runs, and the messages that it trades with its caller.

It is run as a script and imports nothing from arraynode, so that it starts fast. Each item is answered
before the next begins: whatever kills a worker, the first item with no answer is the one that ran.
"""

import copy
import copyreg
import io
import os
import pickle
import pkgutil
import struct
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, BinaryIO

import cloudpickle

HEADER = struct.Struct("<BQ")
"""An answer's kind, and the length of what follows."""
READY, RETURNED, RAISED, UNSENDABLE, PAUSED = range(5)
SCALARS = frozenset({type(None), bool, int, float, str, bytes})
"""Plain pickle is right for these, and several times as fast."""


def describe(error: BaseException) -> str:
    return traceback.format_exception_only(error)[0].strip()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: BinaryIO, main_classes: set[str]) -> None:
        super().__init__(file)
        self._main_classes = main_classes

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) and value.__module__ == "__main__":
            # By value, a stored result would come back to a later process as an instance of a lookalike.
            name = value.__qualname__
            if name.partition(".")[0] in self._main_classes and "<locals>" not in name:
                return pkgutil.resolve_name, (f"__main__:{name}",)
        if isinstance(value, BaseException) and not _survives_copying(value):
            return copyreg.__newobj__, (type(value),), {**vars(value), "args": value.args}  # type: ignore[attr-defined]
        return super().reducer_override(value)


def _survives_copying(error: BaseException) -> bool:
    """Pickle calls an exception's class with its `args`, which many an `__init__` does not expect."""
    try:
        return str(copy.copy(error)) == str(error)
    except Exception:
        return False


class _Runner:
    def __init__(self, function: Callable[[Any], Any], main_classes: set[str]) -> None:
        self._function = function
        self._main_classes = main_classes

    def run(self, pickled_item: bytes) -> tuple[int, bytes]:
        try:
            item = pickle.loads(pickled_item)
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
        try:
            return RAISED, pickle.dumps((self._dumps(error), trace))
        except Exception as cause:
            problem = pickle.PicklingError(f"{describe(error)} cannot be pickled: {describe(cause)}")
            return RAISED, pickle.dumps((pickle.dumps(problem), trace))

    def _dumps(self, value: object) -> bytes:
        if type(value) in SCALARS:
            return pickle.dumps(value)
        file = io.BytesIO()
        _Pickler(file, self._main_classes).dump(value)
        return file.getvalue()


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

    sys.path[:], sys.argv[:], main_classes, function = pickle.load(requests)
    try:
        runner = _Runner(pickle.loads(function), main_classes)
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
