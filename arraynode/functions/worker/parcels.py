"""The task that runs a mapped function on an executor. Its item is a *parcel* of one or more calls."""

import atexit
import pickle
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from arraynode.functions.worker.pool import WorkerPool
from arraynode.functions.worker.settings import Packed, Settings
from copilot.formats.calls import Kind, Message, append_block

PARCEL_SECONDS = 0.25
"""A parcel holds about this much work. After twice as long, its calls that have not begun are left out."""
_TURN_SECONDS = 0.05


class ParcelDesk:
    """One to a slot. Its worker makes the calls, so a call that crashes or hangs costs no other."""

    def __init__(self) -> None:
        self._pool: WorkerPool | None = None
        self._answers: Any = tempfile.NamedTemporaryFile()  # noqa: SIM115 - it goes with the process
        self._first, self._items, self._began, self._at_once = 0, list[Packed](), 0.0, 0

    def answer(self, calls: Path, shared: list[Path]) -> Path:
        """`shared` has the settings, and then the files that those and the calls name."""
        if self._pool is None:
            settings: Settings = pickle.loads(shared[0].read_bytes())
            self._pool = WorkerPool(replace(settings, folder=str(shared[0].parent)), self._pack)
            self._at_once = settings.concurrency
            atexit.register(lambda pool: _echoed(pool.close()), self._pool)
        self._first, attempt, self._items = pickle.loads(calls.read_bytes())
        self._pool.queue.add(range(self._first, self._first + len(self._items)), attempt)
        self._began, messages = 0.0, list[Message]()
        self._answers.seek(self._answers.truncate(0))
        while not (self._pool.is_idle or any(each.kind == Kind.REFUSED for each in messages)):
            append_block(self._answers, messages := _echoed(self._pool.turn(_TURN_SECONDS)))
        append_block(self._answers, [Message(Kind.FINISHED, seconds=time.monotonic() - self._began)])
        return Path(self._answers.name)

    def _pack(self, indexes: range, _attempt: int) -> list[Packed]:
        self._began, start = self._began or time.monotonic(), indexes.start - self._first
        is_late = time.monotonic() > self._began + 2 * PARCEL_SECONDS and start >= self._at_once
        return [] if is_late else self._items[start : start + len(indexes)]


def answer_parcel(desk: ParcelDesk, calls: Path, shared: list[Path]) -> Path:
    return desk.answer(calls, shared)


def _echoed(messages: list[Message]) -> list[Message]:
    """The caller gets prints with the answers. Until then they are in the job's own log."""
    for message in messages:
        if message.kind in (Kind.STDOUT, Kind.STDERR):
            stream = sys.stdout if message.kind == Kind.STDOUT else sys.stderr
            stream.buffer.write(message.body)
            stream.flush()
    return messages
