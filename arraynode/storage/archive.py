"""The records and logs that attempts leave under a prefix.

On a local disk, small logs and the records of a task with no outputs share the journal. All else is
in the attempt's own folder. Readers need not know which.
"""

import math
import os
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Literal, Self, TypeVar

from arraynode.storage.journal import Journal
from arraynode.storage.overlap import overlapped
from arraynode.storage.recent import RecentCommits
from copilot import remote, storage
from copilot.formats import layout, records
from copilot.formats.records import Commit, Origin, Record, origin_of

Stream = Literal["stdout", "stderr"]

_T = TypeVar("_T")
_CHUNK_BYTES = 1 << 20


class LostResult(ValueError):
    """The status says that an item succeeded, but storage does not have its result."""


@contextmanager
def reading_result(index: int) -> Iterator[None]:
    """Around the reading of a success: whatever is missing or damaged raises LostResult."""
    try:
        yield
    except LostResult:
        raise
    except (ValueError, FileNotFoundError) as error:
        raise LostResult(f"item {index} succeeded, but its result is lost: {error}") from error


def names_in(folder: str) -> list[str]:
    """The files and folders directly in a local or remote folder, which need not exist."""
    try:
        if storage.is_local(folder):
            return os.listdir(storage.local_path(folder))
        with remote.file_system(folder) as (fs, path):
            return [name.rpartition("/")[2] for name in fs.ls(path, detail=False) if name[-1] != "/"]
    except (FileNotFoundError, NotADirectoryError):
        return []


def indexes_in(folder: str, size: float = math.inf) -> set[int]:
    """The items of a map that have something in the folder under their index."""
    names = (name for name in names_in(folder) if name.isdecimal() and name == str(int(name)))
    return {index for index in map(int, names) if index < size}


def chunks_of(url: str, start: int = 0) -> Iterator[bytes]:
    with storage.reading(url) as file:
        if start:  # A pipe cannot seek.
            file.seek(start)
        while chunk := file.read(_CHUNK_BYTES):
            yield chunk


class Archive:
    """Any number of processes may read while one writes. A reader never creates the prefix.

    With the map's `uid`, records are written with their origin, and one from elsewhere reads as damaged.
    """

    def __init__(
        self,
        prefix: str,
        uid: str | None = None,
        *,
        writable: bool = False,
        recent: RecentCommits | None = None,
    ) -> None:
        self.prefix, self._uid, self._recent = prefix, uid, recent
        self.is_local = storage.is_local(prefix)
        self._journal = Journal(storage.local_path(prefix), writable=writable) if self.is_local else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._journal:
            self._journal.close()

    def in_order(self, reads: Iterable[Callable[[], _T]]) -> Generator[_T, None, None]:
        """Make the calls and yield their results. Those on a bucket overlap."""
        return (read() for read in reads) if self.is_local else overlapped(reads)

    def record(self, index: int, attempt: int) -> Record | None:
        """Return how the attempt ended, or None if it left no record. Damage raises ValueError."""
        if self._journal and (data := self._journal.get(index, attempt, "record")) is not None:
            origin = origin_of(self._uid, index, attempt)
            return records.decode(data, f"the record of item {index} in {self.prefix}", origin)
        return self._record_file(index, attempt)

    def commit(self, index: int, attempt: int) -> Commit:
        """The record of an attempt that is known to have succeeded. Raises LostResult."""
        with reading_result(index):
            if not isinstance(record := self.record(index, attempt), Commit):
                raise ValueError(f"attempt {attempt} has no commit record under {self.prefix}")
        return record

    def named_items(self, size: int) -> set[int]:
        """The items that may have left something. A folder of the user's can have an item's name too."""
        return indexes_in(self.prefix, size) | (self._journal.items() if self._journal else set())

    def has_attempts(self, size: int) -> bool:
        """Whether any attempt has left something."""
        if self._journal and self._journal.items():
            return True
        return any(map(self._attempts_with_folders, indexes_in(self.prefix, size)))

    def _attempts_with_folders(self, index: int) -> list[int]:
        item = layout.item_prefix(self.prefix, index)
        return [number for number in indexes_in(item) if names_in(storage.join(item, str(number)))]

    def _record_file(self, index: int, attempt: int) -> Record | None:
        known = self._recent and self._recent.get(self.prefix, Origin(self._uid or "", index, attempt))
        return known or records.read_record(self.prefix, index, attempt, self._uid)

    def journaled_records(self) -> Iterator[tuple[int, int, Record]]:
        """Each sound record in the journal, after its index and attempt. Far quicker than asking for each."""
        for index, attempt, data in self._journal.records() if self._journal else ():
            with suppress(ValueError):
                yield index, attempt, records.decode(data)

    def log(self, index: int, attempt: int, stream: Stream, *, start: int = 0) -> Iterator[bytes]:
        """Yield in pieces what the attempt has printed so far, from byte `start` on."""
        if (data := self._small_log(index, attempt, stream)) is not None:
            if rest := data[start:]:
                yield rest
            return
        with suppress(FileNotFoundError):
            yield from chunks_of(layout.log_url(self.prefix, index, attempt, stream), start)

    def log_head(self, index: int, attempt: int, stream: Stream, size: int) -> bytes:
        """The first `size` bytes of a log, or all of a shorter one."""
        head = b""
        for chunk in self.log(index, attempt, stream):
            if len(head := head + chunk) >= size:
                break
        return head[:size]

    def log_tail(self, index: int, attempt: int, stream: Stream, size: int) -> bytes:
        """The last `size` bytes of a log, without reading the rest."""
        if (data := self._small_log(index, attempt, stream)) is not None:
            return data[-size:]
        try:
            with storage.reading(layout.log_url(self.prefix, index, attempt, stream)) as log:
                log.seek(max(log.seek(0, os.SEEK_END) - size, 0))
                return log.read(size)
        except FileNotFoundError:
            return b""

    def _small_log(self, index: int, attempt: int, stream: Stream) -> bytes | None:
        """A log that has no file of its own: it is in the journal, or in the commit record."""
        if self._journal and (data := self._journal.get(index, attempt, stream)) is not None:
            return data
        if stream == "stdout":
            with suppress(ValueError):
                record = self._record_file(index, attempt)
                if isinstance(record, Commit) and record.stdout is not None:
                    return record.stdout.encode()
        return None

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

        It is durable after the next `sync`.
        """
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

    def wipe(self, index: int, attempt: int | None = None) -> None:
        """Remove what an attempt left, or all attempts of the item, so that it can run again."""
        if self._journal:
            self._journal.delete(index, attempt)
        for number in self._attempts_with_folders(index) if attempt is None else [attempt]:
            storage.remove(layout.attempt_prefix(self.prefix, index, number))

    def sync(self) -> None:
        if self._journal:
            self._journal.sync()
