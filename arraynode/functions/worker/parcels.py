"""The task that runs a mapped function on an executor. Its item is a *parcel* of one or more calls."""

import atexit
import pickle
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from arraynode.functions.worker.pool import WorkerPool
from arraynode.functions.worker.settings import Packed, Settings
from copilot.formats.calls import Kind, Message, append_block

PARCEL_SECONDS = 0.4
"""A parcel holds about this much work. After twice as long, its calls that have not begun are left out."""
_TURN_SECONDS = 0.05


class ParcelDesk:
    """Answers one slot's parcels. A worker makes the calls, so a crash or a hang costs no other call."""

    def __init__(self) -> None:
        self._pool: WorkerPool | None = None
        self._folder = tempfile.TemporaryDirectory(prefix="arraynode-")
        self._settings_name, self._at_once = "", 0
        self._first, self._items, self._began = 0, list[Packed](), 0.0
        atexit.register(self._close_pool)

    def answer(self, calls: Path, shared: list[Path]) -> Path:
        """Make a parcel's calls, and return the answers' file. `shared` has the settings, then the rest."""
        pool, answers = self._pool_for(shared), Path(self._folder.name, "answers")
        self._first, attempt, self._items = pickle.loads(calls.read_bytes())
        pool.queue.add(range(self._first, self._first + len(self._items)), attempt)
        self._began, messages = 0.0, list[Message]()
        with answers.open("wb") as file:
            while not (pool.is_idle or any(each.kind == Kind.REFUSED for each in messages)):
                append_block(file, messages := _echoed(pool.turn(_TURN_SECONDS)))
            append_block(file, [Message(Kind.FINISHED, seconds=time.monotonic() - self._began)])
        return answers

    def _pool_for(self, shared: list[Path]) -> WorkerPool:
        """Return the pool, which is made anew if a caller that took over the jobs has other settings."""
        for link in Path(self._folder.name).iterdir():
            link.unlink()
        for file in shared:
            Path(self._folder.name, file.name).symlink_to(file)
        if self._pool is None or shared[0].name != self._settings_name:
            self._close_pool()
            settings: Settings = pickle.loads(shared[0].read_bytes())
            self._settings_name, self._at_once = shared[0].name, settings.concurrency
            self._pool = WorkerPool(replace(settings, folder=self._folder.name), self._pack)
        return self._pool

    def _close_pool(self) -> None:
        if self._pool:
            _echoed(self._pool.close())

    def _pack(self, indexes: range, _attempt: int) -> list[Packed]:
        self._began, start = self._began or time.monotonic(), indexes.start - self._first
        is_late = time.monotonic() > self._began + 2 * PARCEL_SECONDS and start >= self._at_once
        return [] if is_late else self._items[start : start + len(indexes)]


def answer_parcel(desk: ParcelDesk, calls: Path, shared: list[Path]) -> Path:
    return desk.answer(calls, shared)


def _echoed(messages: list[Message]) -> list[Message]:
    """Copy the prints to the job's own log, since the caller gets them only with the answers."""
    for message in messages:
        if message.kind in (Kind.STDOUT, Kind.STDERR):
            stream = sys.stdout if message.kind == Kind.STDOUT else sys.stderr
            stream.buffer.write(message.body)
            stream.flush()
    return messages
