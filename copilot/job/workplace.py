"""What an attempt needs from the place where it runs: a way to run its task, and a home for its record."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Protocol

from copilot import storage
from copilot.formats import layout
from copilot.formats.checksums import Checksum
from copilot.formats.records import Record, Span, read_record, write_record
from copilot.job.control import JobControl
from copilot.job.steps import Steps

SmallLogs = tuple[bytes | None, bytes | None]
"""The stdout and the stderr. None stands for a log that has its own file."""


class TaskLog(Protocol):
    """A task's stdout or stderr. It is empty if the task never ran."""

    @property
    def small(self) -> bytes | None:
        """The whole log, or None if the log has a file of its own."""

    @property
    def tail(self) -> str: ...

    @property
    def checksum(self) -> Checksum: ...

    def store(self) -> None:
        """If the log has a file of its own, make that durable under the prefix."""


class Checkpoint(Protocol):
    """An attempt calls `restore` before its task, and then `discard` if it committed, or else `save`."""

    def restore(self) -> None: ...

    def save(self) -> None: ...

    def discard(self) -> None: ...


class Execution(ABC):
    """One attempt's folders, the run of its task in them, and the logs of that run."""

    inputs: str
    outputs: str
    checkpoint: Checkpoint
    stdout: TaskLog
    stderr: TaskLog
    link_from: str | None = None
    """Where relative paths start, if the task sees this machine's files. Otherwise inputs are copied."""
    span: Span | None = None
    """`run` sets this if the task started, however the task ended."""

    @abstractmethod
    def clear_folders(self) -> None:
        """Make the folders ready for the inputs. This is called again after an outage."""

    @abstractmethod
    def run(self, argv: list[str]) -> int:
        """Return the exit code of a task that ran to its end. Raise Failure, Stopped or GaveWay otherwise.

        This heeds the control's stop and timeout, and tells the control when the task runs.
        """

    def may_have_outputs(self) -> bool:
        """Whether the outputs folder has to be read after an exit code of 0."""
        return True

    @abstractmethod
    def close(self) -> None:
        """Give up the folders."""


class Workplace(ABC):
    """What the attempts of one map share. Several threads may use it at once.

    By default each record and log is a file, so that many machines can share the prefix.
    """

    def __init__(self, prefix: str, uid: str | None, disks: Sequence[str] = ()) -> None:
        """A task that fails while one of the folders in `disks` is full does not pay for the failure."""
        self.prefix, self.uid, self.disks = prefix, uid, disks
        self.is_local = storage.is_local(prefix)

    @abstractmethod
    def execution(self, control: JobControl, steps: Steps, index: int, attempt: int) -> Execution:
        """Take folders for an attempt. The caller closes what this returns."""

    @abstractmethod
    def discard_checkpoint(self, index: int) -> None:
        """Remove the checkpoint of an item that committed just before its runner died, if that is cheap."""

    def record(self, index: int, attempt: int) -> Record | None:
        return read_record(self.prefix, index, attempt, self.uid)

    def wipe(self, index: int, attempt: int) -> None:
        """Remove what an interrupted attempt left, so that it can run again."""
        storage.remove(layout.attempt_prefix(self.prefix, index, attempt))

    def save(
        self, index: int, attempt: int, logs: SmallLogs, record: Record | None, has_outputs: bool
    ) -> None:
        """Store the small logs and then the record. An attempt that was stopped has no record."""
        if record:
            write_record(self.prefix, index, attempt, record, self.uid)
