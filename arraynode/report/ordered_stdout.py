"""What `run` shows while it runs: each item's stdout in index order, and progress."""

import os
import threading
import time
from collections.abc import Iterator
from functools import partial
from itertools import takewhile
from typing import Self

from attrs import evolve

from arraynode.core.phases import SubtaskPhase
from arraynode.core.status import Status, Subtask
from arraynode.hosting.folder_run import FolderRun
from arraynode.report.progress import Progress
from arraynode.report.streams import STDOUT, say, write_all
from arraynode.storage.archive import Archive
from copilot.storage import StorageUnavailable

_LEAVE_SECONDS = 0.5
_RETRY_SECONDS = 1.0
_HEAD_BYTES = 1 << 20


class OrderedStdout:
    """Writes from a thread of its own, so that a slow reader or slow storage holds up no round."""

    def __init__(self, run: FolderRun) -> None:
        self._folder = run.folder
        self._progress = Progress(lines=True, write=partial(say, end=""))
        self._shares_terminal = os.isatty(STDOUT)
        self._status = run.status
        self._printed = 0
        self._offset = 0
        """How much of the next item's stdout is printed, in case storage fails in the middle of it."""
        self._error: Exception | None = None
        self._leaving = False
        self._news = threading.Event()
        self._thread = threading.Thread(target=self._work, name="arraynode-stdout", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_exception: object) -> None:
        self._leaving = True
        self._news.set()
        self._thread.join(_LEAVE_SECONDS)

    def show(self, status: Status) -> None:
        """Take the newest status. Raises whatever stopped the printing, such as a closed pipe."""
        self._status = status
        self._news.set()
        self._raise_error()

    def finish(self) -> None:
        """Once the map is done, wait until everything is printed."""
        while self._thread.is_alive():
            # A signal that lands on another thread is noticed only between waits.
            self._thread.join(_LEAVE_SECONDS)
        self._raise_error()

    def _raise_error(self) -> None:
        if self._error is not None:
            raise self._error

    def _work(self) -> None:
        try:
            with self._progress:
                while not (self._leaving or self._catch_up()):
                    self._news.wait()
        except Exception as error:
            self._error = error

    def _catch_up(self) -> bool:
        """Returns whether there is nothing more to print."""
        self._news.clear()
        status = self._status
        try:
            # Kept open, it would stop the executor from folding the journal into one file.
            with self._folder.open_archive() as archive:
                self._print_finished(archive, status)
        except StorageUnavailable as error:
            self._progress.update(evolve(self._status, waiting=str(error)))
            time.sleep(_RETRY_SECONDS)
            self._news.set()
            return False
        if not status.done:
            self._progress.update(status)
        return status.done or self._leaving

    def _print_finished(self, archive: Archive, status: Status) -> None:
        ended = takewhile(lambda subtask: subtask.phase.final or status.done, status.subtasks(self._printed))
        reads = (partial(self._begin, archive, subtask) for subtask in ended)
        for subtask, head in archive.in_order(reads):
            if self._leaving:
                return
            for chunk in self._unprinted(archive, subtask, head):
                self._write(chunk)
            self._printed, self._offset = self._printed + 1, 0
            if not (archive.is_local or self._status.done):
                self._progress.update(self._status)

    def _begin(self, archive: Archive, subtask: Subtask) -> tuple[Subtask, bytes]:
        """Read the start of an item's stdout, which for most items is all of it."""
        head = b""
        if subtask.phase in (SubtaskPhase.SUCCEEDED, SubtaskPhase.FAILED):
            head = archive.log_head(subtask.index, subtask.attempt, "stdout", _HEAD_BYTES)
        if not head:
            # A log that is missing reads as an empty one. The record tells them apart.
            self._folder.check_record(archive, subtask)
        return subtask, head

    def _unprinted(self, archive: Archive, subtask: Subtask, head: bytes) -> Iterator[bytes]:
        yield head[self._offset :]
        if len(head) == _HEAD_BYTES:
            yield from archive.log(subtask.index, subtask.attempt, "stdout", start=self._offset)

    def _write(self, chunk: bytes) -> None:
        if self._shares_terminal and chunk:
            self._progress.make_way(ends_line=chunk.endswith(b"\n"))
        write_all(STDOUT, chunk)
        self._offset += len(chunk)
