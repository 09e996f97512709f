"""Who pays for each way in which an attempt can fail."""

import errno
import os
import signal
from collections.abc import Callable, Iterable

from copilot.formats.records import ErrorRecord, Verdict
from copilot.limits.capacity import is_shortage
from copilot.storage import (
    NO_SPACE,
    DiskError,
    MissingDriver,
    NoSuchBucket,
    StorageRefused,
    StorageUnavailable,
)

TAIL_BYTES = 4 << 10
"""How much of the end of its stderr goes into a failed attempt's record."""
STILL_WRITING = "it left a process that was still writing"
WAIT_ADVICE = "The task exited before a process that it had started was done. End the script with `wait`."

_FROM_OUTSIDE = {signal.SIGKILL, signal.SIGTERM, signal.SIGHUP, signal.SIGINT}
_FULL_BYTES = 64 << 10
_LOW_BYTES = 1 << 30


class Failure(Exception):
    """Ends an attempt. `cause` is shared by many items, and `message` is this attempt's own."""

    def __init__(self, verdict: Verdict, cause: str, message: object = "") -> None:
        super().__init__(f"{cause}\n{message}".strip())
        self.record = ErrorRecord(verdict, cause, str(message))


class blame:  # noqa: N801 - used like `suppress`, and a third of the cost of a generator
    """Turns an error in the block into a Failure, unless it is one that no attempt pays for."""

    def __init__(self, failure_of: Callable[[Exception], Failure]) -> None:
        self._failure_of = failure_of

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, OSError | ValueError) and not (
            isinstance(error, StorageUnavailable) or is_shortage(error) or is_disk_trouble(error)
        ):
            raise self._failure_of(error) from error


def is_disk_trouble(error: Exception) -> bool:
    return isinstance(error, DiskError) or (isinstance(error, OSError) and error.errno in NO_SPACE)


def of_exit(code: int, stderr: str) -> Failure:
    """Return the failure for an exit code. A code below 0 is minus the signal that killed the task."""
    if code > 0:
        return Failure("user", f"exit code {code}", stderr)
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    return Failure("system" if -code in _FROM_OUTSIDE else "user", f"killed by {name}", stderr)


def of_timeout(seconds: float, stderr: str = "") -> Failure:
    return Failure("user", "timed out", f"It was stopped after {seconds:g} s.\n{stderr}".strip())


def of_cut_result(stderr: str) -> Failure:
    return Failure("user", STILL_WRITING, f"{WAIT_ADVICE}\n{stderr}".strip())


def of_program(program_word: str, detail: object, cause: str = "command not found") -> Failure:
    """Return the failure for a program that cannot run: fatal, unless a placeholder names the program."""
    if "{{" in program_word:
        return Failure("permanent", cause, detail)
    return Failure("fatal", f"{cause}: {program_word}", detail)


def of_long_command(detail: object) -> Failure:
    return Failure("permanent", "the command line is too long", detail)


def of_value(error: Exception) -> Failure:
    return Failure("permanent", "a value cannot be put in the command", error)


def of_spawn(error: OSError | ValueError, program_word: str, cwd: str) -> Failure:
    if not isinstance(error, OSError):
        return of_value(error)
    if error.errno == errno.E2BIG:
        return of_long_command(error)
    if error.filename == cwd and not os.access(f"{cwd}/.", os.X_OK):
        return Failure("fatal", "the working folder cannot be entered", error)
    if error.errno == errno.ETXTBSY:
        return Failure("system", "the command's file is being written", error)
    if error.errno == errno.ENOENT:
        return of_program(program_word, error)
    advice = ". Does it start with a line such as #!/bin/sh?" if error.errno == errno.ENOEXEC else ""
    return of_program(program_word, f"{error}{advice}", "command cannot be run")


def of_table(error: Exception) -> Failure:
    if isinstance(error, MissingDriver):
        return of_download(error)
    if isinstance(error, FileNotFoundError | NotADirectoryError | ValueError):
        return Failure("fatal", "the item table cannot be read", error)
    return of_download(error)


def of_function_files(error: Exception) -> Failure:
    if isinstance(error, FileNotFoundError):
        return Failure("fatal", "the function's files are missing from the output prefix", error)
    return of_download(error)


def of_input(error: Exception) -> Failure:
    if isinstance(error, FileNotFoundError):
        return Failure("permanent", "an input file is missing", error)
    if isinstance(error, StorageRefused):
        return Failure("permanent", f"an input cannot be read: {error.reason}", error)
    if isinstance(error, PermissionError | ValueError) and not isinstance(error, MissingDriver):
        return Failure("permanent", "an input cannot be read", error)
    return of_download(error)


def of_download(error: Exception) -> Failure:
    return _of_refusal(error) or Failure("system", "download failed", error)


def of_upload(error: Exception) -> Failure:
    return _of_refusal(error) or Failure("system", "upload failed", error)


def _of_refusal(error: Exception) -> Failure | None:
    if isinstance(error, MissingDriver):
        return Failure("fatal", str(error))
    if isinstance(error, StorageRefused):
        return Failure("fatal", f"storage refuses the output prefix: {error.reason}", error)
    if isinstance(error, NoSuchBucket):
        return Failure("fatal", error.strerror or "no such bucket", error)
    if isinstance(error, PermissionError):
        return Failure("fatal", "no permission to use the output prefix", error)
    return None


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
