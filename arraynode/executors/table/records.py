"""A map's records and logs in storage. They, and not the backend, decide how each attempt ended."""

import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterable, Mapping

from arraynode.core.jobs import COMMITTED, Attempt, Job, Outcome, Outcomes, Verdict
from arraynode.core.spec import ArraySpec
from arraynode.executors.backend import Ending
from arraynode.storage.records import recent
from arraynode.storage.records.archive import Archive
from copilot import storage
from copilot.formats import layout
from copilot.formats.checksums import Checksum
from copilot.formats.records import Commit, ErrorRecord, Origin, Record, encode

_SMALL_LOG_BYTES = 64 << 10
_TAIL_BYTES = 2000
_TAIL_LINES = 20
_UNRECORDED = Ending(
    Verdict.SYSTEM, "its outputs were not committed", "Its job ended well, but left no record."
)
# A damaged record may have been a commit, so its attempt must not run again. The next attempt may.
_DAMAGED = Outcome(Verdict.SYSTEM, "its record is damaged")


def outcome_of(record: Record) -> Outcome:
    return COMMITTED if isinstance(record, Commit) else Outcome(Verdict(record.verdict), record.cause)


def recorded_outcome(read: Callable[[int, int], Record | None], attempt: Attempt) -> Outcome | None:
    try:
        record = read(*attempt)
    except ValueError:
        return _DAMAGED
    return outcome_of(record) if record else None


def storage_failure(error: Exception, prefix: str | None) -> Ending | None:
    """The failure for an error of storage, unless it is one to wait out."""
    if isinstance(error, storage.NoSuchBucket):
        cause = f"there is no bucket for {prefix}: create it, or name another"
    elif isinstance(error, storage.StorageRefused):
        cause = f"storage refuses {prefix}: {error.reason}"
    elif isinstance(error, PermissionError):
        cause = f"no permission to use {prefix}: check its owner and mode"
    elif isinstance(error, FileNotFoundError | NotADirectoryError):
        cause = f"the map's items are missing from {prefix}"
    elif isinstance(error, ValueError):
        return Ending(Verdict.PERMANENT, "its stored data is damaged", str(error))
    else:
        return None
    return Ending(Verdict.FATAL, cause, str(error))


class JobLog:
    """What a backend kept of a job's output, which goes to disk if it is large."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._file = tempfile.SpooledTemporaryFile(_SMALL_LOG_BYTES)  # noqa: SIM115 - see close
        self.checksum = Checksum()
        try:
            for chunk in chunks:
                self.checksum = self.checksum.after(chunk)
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


class MapRecords:
    """A map's records, shared by the threads that work for the map. Nothing is opened until first use."""

    def __init__(self, spec: ArraySpec) -> None:
        self._prefix, self._uid = spec.output_prefix, spec.uid
        self._lock = threading.Lock()
        self._archives: dict[bool, Archive] = {}

    def close(self) -> None:
        for archive in self._archives.values():
            archive.close()

    def read(self, job: Job, known: Mapping[int, Outcome]) -> tuple[Outcomes, Attempt | None]:
        """Return the outcomes so far, and the first unrecorded attempt, or None if the job is settled."""
        if job.is_worker:
            return Outcomes.of(known), None if known else job.key
        outcomes = {}
        for attempt in job.attempts:
            if outcome := known.get(attempt.index):
                if outcome.verdict in (Verdict.FATAL, Verdict.STOPPED):
                    break
                continue
            try:
                record = self._load(attempt)
            except ValueError:
                outcomes[attempt.index] = _DAMAGED
                continue
            if record is None:
                return Outcomes.of(known) | outcomes, attempt
            outcomes[attempt.index] = outcome_of(record)
            if isinstance(record, ErrorRecord):
                if record.is_last_of_job:
                    break
            elif self._prefix and not storage.is_local(self._prefix):
                recent.remember(self._prefix, Origin(self._uid, *attempt), record)
        return Outcomes.of(known) | outcomes, None

    def refresh(self, attempt: Attempt) -> None:
        """Open each folder above the attempt's record. NFS then forgets which names it found missing."""
        if prefix := self._prefix:
            item = layout.item_prefix(prefix, attempt.index)
            for folder in (prefix, item, layout.attempt_prefix(prefix, *attempt)):
                storage.refresh(folder)

    def write(
        self, job: Job, attempt: Attempt, ending: Ending, log: JobLog | None, *, is_bare: bool
    ) -> Outcome:
        """Store the log and then the record of the attempt that the job ended in."""
        if ending.verdict is Verdict.COMMITTED and self._prefix and not is_bare:
            ending = _UNRECORDED
        self._store(job, attempt, ending, log, is_bare=is_bare)
        return ending.outcome

    def _load(self, attempt: Attempt) -> Record | None:
        return self._open(self._prefix).record(*attempt) if self._prefix else None

    def _store(
        self, job: Job, attempt: Attempt, ending: Ending, log: JobLog | None, *, is_bare: bool
    ) -> None:
        if not (prefix := self._prefix):
            return
        if job.is_worker:
            if record := record_of(ending, log):
                storage.write_bytes(layout.ending_url(prefix, attempt.index), encode(record))
            return
        stdout_url, stderr_url = (layout.log_url(prefix, *attempt, name) for name in ("stdout", "stderr"))
        # An attempt's own logs are better than its job's, which mix both streams and a whole batch.
        is_covered = not is_bare and (
            (bool(log) and len(job.indexes) > 1) or storage.exists(stdout_url) or storage.exists(stderr_url)
        )
        stdout = log.spill(stdout_url) if log and not is_covered else None
        stderr = f"{ending.message}\n".encode() if ending.message and not (log or is_covered) else None
        archive = self._open(prefix, writable=True)
        archive.save(*attempt, stdout, stderr, record_of(ending, log))
        archive.sync()

    def _open(self, prefix: str, *, writable: bool = False) -> Archive:
        with self._lock:
            if writable not in self._archives:
                self._archives[writable] = Archive(prefix, self._uid, writable=writable)
            return self._archives[writable]


def record_of(ending: Ending, log: JobLog | None) -> Record | None:
    if ending.verdict is Verdict.COMMITTED:
        return Commit({}, span=ending.span).with_stdout(log.checksum if log else Checksum())
    if ending.verdict is Verdict.STOPPED:
        # Only the node can say why the job was stopped, and so who pays.
        return None
    tail = log.tail() if log else ""
    # The backend may have put the end of the log into the message already.
    message = ending.message + (f"\nThe log ends with:\n{tail}" if tail.strip() not in ending.message else "")
    return ErrorRecord(ending.verdict.value, ending.cause, message, span=ending.span, ends_job=True)
