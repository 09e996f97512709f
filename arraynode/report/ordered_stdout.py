"""What `run` shows while it runs: each item's stdout in index order, and progress."""

import os
from collections.abc import Iterator
from functools import partial

from attrs import evolve

from arraynode.core.phases import SubtaskPhase
from arraynode.core.status import Status, Subtask
from arraynode.hosting.places.place import Place
from arraynode.report.progress import ProgressLine
from arraynode.report.streams import STDOUT, write_all, write_stderr
from arraynode.storage.records.archive import Archive, head_of
from arraynode.storage.results.following import StatusFollower
from copilot.storage import StorageUnavailable

_HEAD_BYTES = 1 << 20


class OrderedStdout(StatusFollower):
    def __init__(self, place: Place) -> None:
        super().__init__(place.status, ordered=True)
        self._place = place
        self._progress = self._held.enter_context(ProgressLine(lines=True, write=write_stderr))
        self._shares_terminal = os.isatty(STDOUT)
        self._offset = 0
        """How much of the next item's stdout is printed, in case storage fails in the middle of it."""

    def _catch_up(self, status: Status) -> None:
        try:
            # An archive that stayed open would stop the executor from folding the journal into one file.
            with self._place.open_archive() as archive:
                self._print_finished(archive, status)
        except StorageUnavailable as error:
            self._progress.update(evolve(self._status, waiting=str(error)))
            raise
        if not status.done:
            self._progress.update(status)

    def _print_finished(self, archive: Archive, status: Status) -> None:
        reads = (partial(self._begin, archive, subtask) for subtask in self._finished(archive, status))
        for subtask, head in archive.in_order(reads):
            if self._is_leaving:
                return
            for chunk in self._unprinted(archive, subtask, head):
                self._write(chunk)
            self._cursor.mark_passed(subtask.index)
            self._offset = 0
            if not (archive.is_local or self._status.done):
                self._progress.update(self._status)

    def _finished(self, archive: Archive, status: Status) -> Iterator[Subtask]:
        """Yield the items that may be printed, each with its row of the journal at hand."""
        at_hand = range(0)
        for subtask in self._cursor.peek(status):
            if subtask.index not in at_hand:
                at_hand = next(archive.reading_ahead(subtask.index, status.size))
            yield subtask

    def _begin(self, archive: Archive, subtask: Subtask) -> tuple[Subtask, bytes]:
        """Read the start of an item's stdout, which for most items is all of it."""
        head = b""
        if subtask.phase is SubtaskPhase.SUCCEEDED:
            commit = archive.commit(subtask.index, subtask.attempt)
            head = head_of(archive.stdout(subtask.index, subtask.attempt, commit), _HEAD_BYTES)
        elif subtask.phase is SubtaskPhase.FAILED:
            head = archive.log_head(subtask.index, subtask.attempt, "stdout", _HEAD_BYTES)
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
