"""A map's records and logs in storage. They, and not the pod, decide how each attempt ended."""

import os
import shutil
import tempfile
import threading
from collections.abc import Iterable, Mapping
from typing import Any

from arraynode.core.jobs import COMMITTED, Attempt, Job, Outcome, Verdict
from arraynode.executors.kubernetes.endings import Ending
from arraynode.storage.archive import Archive
from copilot import storage
from copilot.formats import layout, records
from copilot.formats.records import Commit, ErrorRecord, Record
from copilot.formats.table import ItemTable

_SMALL_LOG_BYTES = 64 << 10
_TAIL_BYTES = 2000
_TAIL_LINES = 20
_KINDS: dict[Verdict, records.Verdict] = {Verdict.USER: "user", Verdict.SYSTEM: "system"}
_UNRECORDED = Ending(
    Verdict.SYSTEM, "its outputs were not committed", "Its pod ended well, but left no record."
)
_DAMAGED = Outcome(Verdict.PERMANENT, "its record is damaged")
_LAST_OF_ITS_POD = "\nThe rest of its batch did not start."
"""Ends the record of the attempt that a pod died in, so that a second reading does not charge the next."""


class Log:
    """A container's log, on disk if it is large."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._file = tempfile.SpooledTemporaryFile(_SMALL_LOG_BYTES)  # noqa: SIM115 - see close
        try:
            for chunk in chunks:
                self._file.write(chunk)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._file.close()

    def tail(self) -> str:
        self._file.seek(max(0, self._file.seek(0, os.SEEK_END) - _TAIL_BYTES))
        return "\n".join(self._file.read().decode(errors="replace").splitlines()[-_TAIL_LINES:])

    def spill(self, url: str) -> bytes | None:
        """Return a small log. Store a large one at `url`."""
        is_small = self._file.seek(0, os.SEEK_END) <= _SMALL_LOG_BYTES
        self._file.seek(0)
        if is_small:
            return self._file.read()
        with storage.writing(url) as target:
            shutil.copyfileobj(self._file, target)
        return None


class Evidence:
    """Shared by the threads that work for one map. It opens nothing until it is used."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._archive: Archive | None = None
        self._table: ItemTable | None = None

    def close(self) -> None:
        if self._archive:
            self._archive.close()

    def row(self, prefix: str, index: int) -> dict[str, Any]:
        self._table = self._table or ItemTable(prefix)
        return self._table.row(index)

    def read(self, prefix: str, job: Job, known: Mapping[int, Outcome]) -> tuple[dict[int, Outcome], bool]:
        """The outcomes up to the first attempt with no record, and whether they account for the whole job."""
        outcomes = dict(known)
        if not prefix:
            return outcomes, False
        for index, number in job.attempts[len(known) :]:
            try:
                record = self._open(prefix).record(index, number)
            except ValueError:
                outcomes[index] = _DAMAGED
                continue
            if record is None:
                return outcomes, False
            if isinstance(record, Commit):
                outcomes[index] = COMMITTED
                continue
            outcomes[index] = Outcome(Verdict(record.verdict), record.cause)
            if record.message.endswith(_LAST_OF_ITS_POD):
                break
        return outcomes, True

    def write(
        self, prefix: str, job: Job, attempt: Attempt, ending: Ending, log: Log | None, *, has_copilot: bool
    ) -> Outcome:
        """Store the log and then the record of the attempt that the job ended in."""
        if not prefix:
            return ending.outcome
        if has_copilot and ending.verdict is Verdict.COMMITTED:
            ending = _UNRECORDED
        stdout_url, stderr_url = (layout.log_url(prefix, *attempt, name) for name in ("stdout", "stderr"))
        # A copilot's own logs are better than the pod's, which mixes both streams and all of a batch.
        is_covered = has_copilot and (
            len(job.attempts) > 1 or storage.exists(stdout_url) or storage.exists(stderr_url)
        )
        stdout = log.spill(stdout_url) if log and not is_covered else None
        stderr = f"{ending.message}\n".encode() if ending.message and not (log or is_covered) else None
        archive = self._open(prefix)
        archive.save(*attempt, stdout, stderr, _record_of(ending, log, is_last=attempt == job.attempts[-1]))
        archive.sync()
        return ending.outcome

    def _open(self, prefix: str) -> Archive:
        with self._lock:
            self._archive = self._archive or Archive(prefix, writable=True)
            return self._archive


def _record_of(ending: Ending, log: Log | None, *, is_last: bool) -> Record | None:
    if ending.verdict is Verdict.COMMITTED:
        return Commit({}, span=ending.span)
    if ending.verdict is Verdict.STOPPED:
        # Why it was stopped, and so who pays, is the node's to say.
        return None
    tail = log.tail() if log else ""
    # The kubelet may have put the end of the log into the message already.
    message = ending.message + (f"\nThe log ends with:\n{tail}" if tail.strip() not in ending.message else "")
    kind = _KINDS.get(ending.verdict, "permanent")
    message += "" if is_last else _LAST_OF_ITS_POD
    return ErrorRecord(kind, ending.cause, message, span=ending.span)
