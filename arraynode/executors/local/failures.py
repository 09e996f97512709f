"""Who pays for each way in which an attempt can fail."""

import errno
import os
import signal
from collections.abc import Callable, Iterable

from arraynode.core.jobs import COMMITTED, Outcome, Verdict
from copilot.formats.records import Commit, ErrorRecord, Record
from copilot.storage import DiskError, StorageUnavailable

_DISK_TROUBLE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_FROM_OUTSIDE = {signal.SIGKILL, signal.SIGTERM, signal.SIGHUP, signal.SIGINT}
_FULL_BYTES = 64 << 10
_LOW_BYTES = 1 << 30


class Failure(Exception):
    """Ends an attempt. `cause` is shared by many items, and `message` is this one's own."""

    def __init__(self, verdict: Verdict, cause: str, message: object = "") -> None:
        super().__init__(cause)
        self.outcome = Outcome(verdict, cause)
        self.message = str(message)

    @property
    def record(self) -> ErrorRecord:
        if self.outcome.verdict is Verdict.USER:
            return ErrorRecord("user", self.outcome.cause, self.message)
        if self.outcome.verdict is Verdict.SYSTEM:
            return ErrorRecord("system", self.outcome.cause, self.message)
        return ErrorRecord("permanent", self.outcome.cause, self.message)


class Blame:
    """Turns an error in its `with` block into a Failure, unless it is one that no attempt pays for."""

    def __init__(self, failure_of: Callable[[Exception], Failure]) -> None:
        self._failure_of = failure_of

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        if isinstance(error, OSError | ValueError) and not (
            isinstance(error, StorageUnavailable) or is_disk_trouble(error)
        ):
            raise self._failure_of(error) from error


def is_disk_trouble(error: Exception) -> bool:
    return isinstance(error, DiskError) or (isinstance(error, OSError) and error.errno in _DISK_TROUBLE)


def outcome_of(record: Record) -> Outcome:
    return COMMITTED if isinstance(record, Commit) else Outcome(Verdict(record.verdict), record.cause)


def of_exit(code: int, stderr: str) -> Failure:
    if code > 0:
        return Failure(Verdict.USER, f"exit code {code}", stderr)
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    return Failure(Verdict.SYSTEM if -code in _FROM_OUTSIDE else Verdict.USER, f"killed by {name}", stderr)


def of_spawn(error: OSError | ValueError, program_word: str, cwd: str) -> Failure:
    if not isinstance(error, OSError):
        return Failure(Verdict.PERMANENT, "an argument cannot be passed to a command", error)
    if error.errno == errno.E2BIG:
        return Failure(Verdict.PERMANENT, "the command line is too long", error)
    if error.filename == cwd and not os.access(f"{cwd}/.", os.X_OK):
        return Failure(Verdict.FATAL, "the working folder cannot be entered", error)
    if error.errno == errno.ETXTBSY:
        return Failure(Verdict.SYSTEM, "the command's file is being written", error)
    cause = "command not found" if error.errno == errno.ENOENT else "command cannot be run"
    detail = (
        f"{error}. Does it start with a line such as #!/bin/sh?" if error.errno == errno.ENOEXEC else error
    )
    if "{{" in program_word:
        return Failure(Verdict.PERMANENT, cause, detail)
    return Failure(Verdict.FATAL, f"{cause}: {program_word}", detail)


def of_download(error: Exception) -> Failure:
    if isinstance(error, FileNotFoundError):
        return Failure(Verdict.PERMANENT, "an input file is missing", error)
    if isinstance(error, PermissionError | ValueError):
        return Failure(Verdict.PERMANENT, "an input cannot be read", error)
    return Failure(Verdict.SYSTEM, "download failed", error)


def of_upload(error: Exception) -> Failure:
    if isinstance(error, PermissionError | FileNotFoundError):
        return Failure(Verdict.FATAL, "the output prefix cannot be written", error)
    return Failure(Verdict.SYSTEM, "upload failed", error)


def raise_if_disk_is_full(folders: Iterable[str], stderr: str) -> None:
    """Raise OSError if a task that just failed may have lacked space in one of these folders."""
    # Many programs remove their half-written file before they exit, so believe them while space is low.
    complained = os.strerror(errno.ENOSPC) in stderr
    for folder in folders:
        try:
            disk = os.statvfs(folder)
        except OSError:
            continue
        if disk.f_flag & os.ST_RDONLY or not disk.f_blocks:
            continue
        free = disk.f_bavail * disk.f_frsize
        if free < (_LOW_BYTES if complained else _FULL_BYTES) or (disk.f_files and not disk.f_favail):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), folder)
