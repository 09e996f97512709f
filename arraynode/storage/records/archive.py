"""The records and logs that attempts leave under a prefix.

On a local disk, small logs and the records of a task with no outputs share the journal. All else is in the
attempt's own folder. In a bucket only workers have a journal, which is made of pieces. Readers need not know
where a record is kept.
"""

import math
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Literal, Self, TypeVar

from arraynode.background import overlapped
from arraynode.storage.records import recent
from arraynode.storage.records.journal import FILE_NAME, ROWS_AHEAD, Journal, Part
from arraynode.storage.records.pieces import Pieces, write_pieces
from copilot import storage
from copilot.errors import Error
from copilot.formats import layout, records
from copilot.formats.checksums import Checksum, check
from copilot.formats.entries import Entry
from copilot.formats.orders import listed_reports, read_report
from copilot.formats.records import Commit, Origin, Record, origin_of
from copilot.storage import fence, names_in

Stream = Literal["stdout", "stderr"]

_T = TypeVar("_T")


class LostResult(ValueError, Error):
    """The status says that an item succeeded, but storage does not have its result."""


class reading_result:  # noqa: N801 - used like `suppress`, and a third of the cost of a generator
    """Wraps the reading of a success, so that whatever is missing or damaged raises LostResult."""

    __slots__ = ("_index",)

    def __init__(self, index: int) -> None:
        self._index = index

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if error is None or isinstance(error, LostResult):
            return
        if isinstance(error, ValueError | FileNotFoundError):
            lost = f"item {self._index} succeeded, but its result is lost"
            raise LostResult(f"{lost}: {error}; `retry --only {self._index}` runs it again") from error


def numbers_in(folder: str, size: float = math.inf) -> set[int]:
    """Return the numbers below `size` that name something in the folder, such as items or attempts."""
    names = (name for name in names_in(folder) if name.isdecimal() and name == str(int(name)))
    return {index for index in map(int, names) if index < size}


def verified(chunks: Iterable[bytes], url: str, committed: Checksum | None) -> Iterator[bytes]:
    """Yield a file's chunks. The last waits for the checksum, so nothing of a small damaged file gets out."""
    found, last = Checksum(), b""
    for chunk in chunks:
        yield from filter(None, [last])
        found, last = found.after(chunk), chunk
    check(url, committed or found, found)
    yield from filter(None, [last])


def head_of(chunks: Iterable[bytes], size: int) -> bytes:
    head = b""
    for chunk in chunks:
        if len(head := head + chunk) >= size:
            break
    return head[:size]


class Archive:
    """The records and logs under a prefix. Many processes may read while one writes. Reading creates nothing.

    With the map's `uid`, records are written with their origin, and a record from elsewhere reads as damaged.
    `uses_recent` is for the process that drives the map, which may reuse the commits that it has read.
    """

    def __init__(
        self, prefix: str, uid: str | None = None, *, writable: bool = False, uses_recent: bool = False
    ) -> None:
        self.prefix, self._uid, self._uses_recent = prefix, uid, uses_recent
        if writable:
            fence.check()
        self.is_local, self._is_writable = storage.is_local(prefix), writable
        self._journal_url = storage.join(prefix, FILE_NAME) if self.is_local else layout.pieces_folder(prefix)
        self._pieces = Pieces(prefix)
        self._journal = Journal(storage.local_path(prefix), writable=writable) if self.is_local else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._journal:
            self._journal.close()

    def in_order(self, reads: Iterable[Callable[[], _T]]) -> Generator[_T, None, None]:
        """Make the calls and yield their results. Calls to a bucket overlap."""
        return (read() for read in reads) if self.is_local else overlapped(reads)

    def reading_ahead(self, start: int, stop: int) -> Iterator[range]:
        """Yield the indexes in stretches, with the journal's rows for each stretch read in advance."""
        for first in range(start, stop, ROWS_AHEAD):
            indexes = range(first, min(first + ROWS_AHEAD, stop))
            if self._journal:
                self._journal.read_ahead(indexes)
            yield indexes

    def record(self, index: int, attempt: int) -> Record | None:
        """Return how the attempt ended, or None if it left no record. Damage raises ValueError."""
        if (data := self._journaled(index, attempt, "record")) is not None:
            origin = origin_of(self._uid, index, attempt)
            return records.decode(data, f"the record of item {index} in {self._journal_url}", origin)
        return self._record_file(index, attempt)

    def commit(self, index: int, attempt: int) -> Commit:
        """Return the record of an attempt that is known to have succeeded. Raises LostResult."""
        with reading_result(index):
            record = self.record(index, attempt)
            if not (isinstance(record, Commit) or self.is_local) and self._pieces.exists(is_fresh=True):
                record = self.record(index, attempt)
            if not isinstance(record, Commit):
                places = layout.commit_url(self.prefix, index, attempt)
                places += f" or {self._journal_url}" if self._journal else ""
                raise ValueError(f"attempt {attempt} has no commit record in {places}")
        return record

    def named_items(self, size: int) -> set[int]:
        """Return the items that may have left something. A user's folder named like an index counts too."""
        return numbers_in(self.prefix, size) | (self._journal.items() if self._journal else set())

    def has_attempts(self, size: int) -> bool:
        """Whether any attempt has left something."""
        if self._journal.items() if self._journal else self._pieces.exists(is_fresh=True):
            return True
        return any(map(self._attempts_with_folders, numbers_in(self.prefix, size)))

    def _attempts_with_folders(self, index: int) -> list[int]:
        item = layout.item_prefix(self.prefix, index)
        return [number for number in numbers_in(item) if names_in(storage.join(item, str(number)))]

    def _journaled(self, index: int, attempt: int, part: Part) -> bytes | None:
        data = (self._journal or self._pieces).get(index, attempt, part)
        return getattr(self._unfolded.get((index, attempt)), part, None) if data is None else data

    @cached_property
    def _unfolded(self) -> dict[tuple[int, int], Entry]:
        """The entries that workers have reported and no host has journaled. Only a local reader gets them."""
        entries: dict[tuple[int, int], Entry] = {}
        for name in listed_reports(self.prefix) if self.is_local and not self._is_writable else ():
            with suppress(FileNotFoundError, ValueError):
                if (report := read_report(self.prefix, *name)).uid == self._uid:
                    entries |= {(entry.index, entry.number): entry for entry in report.entries}
        return entries

    def _record_file(self, index: int, attempt: int) -> Record | None:
        known = self._uses_recent and recent.recall(self.prefix, Origin(self._uid or "", index, attempt))
        return known or records.read_record(self.prefix, index, attempt, self._uid)

    def journaled_records(self) -> Iterator[tuple[int, int, Record]]:
        """Yield (index, attempt, record) for each sound record in the journal, far quicker than `record`."""
        for index, attempt, data in self._journal.records() if self._journal else ():
            with suppress(ValueError):
                yield index, attempt, records.decode(data)

    def stdout(self, index: int, attempt: int, commit: Commit) -> Iterator[bytes]:
        """Yield in pieces what a success printed. Raises LostResult unless that is what it committed."""
        committed = commit.files.get(layout.STDOUT_FILE)
        with reading_result(index):
            index, attempt = commit.home or (index, attempt)
            if commit.stdout is not None:
                yield from filter(None, [commit.stdout.encode()])
            elif committed is None:
                yield from self._stored_log(index, attempt, "stdout")
            elif not committed.size:
                return
            elif (data := self._journaled(index, attempt, "stdout")) is not None:
                check(f"its stdout in {self._journal_url}", committed, Checksum().after(data))
                yield data
            else:
                url = layout.log_url(self.prefix, index, attempt, "stdout")
                try:
                    yield from verified(storage.chunks_of(url), url, committed)
                except FileNotFoundError:
                    check(url, committed, None)

    def check_stdout_size(self, index: int, attempt: int, committed: Checksum) -> None:
        """Check the size of a stdout that is too long to read. Raises ValueError or FileNotFoundError."""
        if (data := self._journaled(index, attempt, "stdout")) is not None:
            return check(f"its stdout in {self._journal_url}", committed, Checksum(len(data), None))
        with storage.reading(url := layout.log_url(self.prefix, index, attempt, "stdout")) as log:
            return check(url, committed, Checksum(log.seek(0, os.SEEK_END), None))

    def log(self, index: int, attempt: int, stream: Stream, *, start: int = 0) -> Iterator[bytes]:
        """Yield what the attempt has printed so far, from byte `start`. A success's stdout is verified."""
        if not (commit := self._commit_with(index, attempt, stream)):
            yield from self._stored_log(*self._home(index, attempt), stream, start)
            return
        for chunk in self.stdout(index, attempt, commit):
            yield from filter(None, [chunk[start:]])
            start = max(start - len(chunk), 0)

    def log_head(self, index: int, attempt: int, stream: Stream, size: int) -> bytes:
        """Return the first `size` bytes of a log, or all of a shorter one."""
        return head_of(self.log(index, attempt, stream), size)

    def log_tail(self, index: int, attempt: int, stream: Stream, size: int) -> bytes:
        """Return the last `size` bytes of a log, without reading the rest."""
        index, attempt = self._home(index, attempt)
        if (data := self._journaled(index, attempt, stream)) is not None:
            return data[-size:]
        if (commit := self._commit_with(index, attempt, stream)) and commit.stdout is not None:
            return commit.stdout.encode()[-size:]
        try:
            with storage.reading(layout.log_url(self.prefix, index, attempt, stream)) as log:
                log.seek(max(log.seek(0, os.SEEK_END) - size, 0))
                return log.read(size)
        except FileNotFoundError:
            return b""

    def small_logs(self, index: int, attempt: int) -> tuple[bytes | None, bytes | None]:
        """Return the stdout and the stderr that the journal holds."""
        return self._journaled(index, attempt, "stdout"), self._journaled(index, attempt, "stderr")

    def _home(self, index: int, attempt: int) -> tuple[int, int]:
        """Return the attempt that holds this attempt's logs, which differs if the result was moved."""
        with suppress(ValueError):
            if isinstance(record := self.record(index, attempt), Commit) and record.home:
                return record.home
        return index, attempt

    def _commit_with(self, index: int, attempt: int, stream: Stream) -> Commit | None:
        """Return the attempt's commit, if that holds this log or its checksum."""
        with suppress(ValueError):
            if stream == "stdout" and isinstance(record := self.record(index, attempt), Commit):
                return record if record.stdout is not None or layout.STDOUT_FILE in record.files else None
        return None

    def _stored_log(self, index: int, attempt: int, stream: Stream, start: int = 0) -> Iterator[bytes]:
        if (data := self._journaled(index, attempt, stream)) is not None:
            yield from filter(None, [data[start:]])
            return
        with suppress(FileNotFoundError):
            yield from storage.chunks_of(layout.log_url(self.prefix, index, attempt, stream), start)

    def save(
        self,
        index: int,
        attempt: int,
        stdout: bytes | None,
        stderr: bytes | None,
        record: Record | None = None,
        *,
        has_outputs: bool = False,
    ) -> None:
        """Store the attempt's small logs, then its record. None stands for a log that has its own file.

        Both are durable after the next `sync`.
        """
        fence.check()
        if self._journal and record and not has_outputs:
            encoded = records.encode(record, origin_of(self._uid, index, attempt))
            self._journal.put(index, attempt, encoded, stdout, stderr)
            return
        if self._journal:
            self._journal.put(index, attempt, None, stdout, stderr)
        else:
            logs: dict[Stream, bytes | None] = {"stdout": stdout, "stderr": stderr}
            for stream, data in logs.items():
                if data:
                    storage.write_bytes(layout.log_url(self.prefix, index, attempt, stream), data)
        if record:
            records.write_record(self.prefix, index, attempt, record, self._uid)

    def save_entries(self, entries: Sequence[Entry]) -> None:
        """Store workers' entries, which are durable after the next `sync`. Storing them twice is harmless."""
        fence.check()
        if self._journal:
            self._journal.put_entries(entries)
        else:
            write_pieces(self.prefix, entries)

    def wipe(self, index: int, attempt: int | None = None) -> None:
        """Remove what an attempt left, or all attempts of the item, so that the item can run again."""
        fence.check()
        if self._journal:
            self._journal.delete(index, attempt)
        for number in self._attempts_with_folders(index) if attempt is None else [attempt]:
            storage.remove(layout.attempt_prefix(self.prefix, index, number))

    def sync(self) -> None:
        if self._journal:
            self._journal.sync()
