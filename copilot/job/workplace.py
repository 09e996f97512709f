"""What an attempt needs from the place where it runs: a way to run its task, and a home for its record."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Protocol

from copilot import storage
from copilot.formats import layout
from copilot.formats.records import Record, Span, read_record, write_record
from copilot.job.control import JobControl
from copilot.job.logs import Log
from copilot.job.resident import Resident, Sinks, Spawned, dismiss
from copilot.job.steps import Steps

SmallLogs = tuple[bytes | None, bytes | None]
"""The stdout and the stderr. None stands for a log that has its own file."""


class Checkpoint(Protocol):
    """An attempt calls `restore` before its task, and then `discard` if it committed, or else `save`."""

    folder: str

    def restore(self) -> None: ...

    def save(self) -> None: ...

    def discard(self) -> None: ...


class Execution(ABC):
    """One attempt's folders, the run of its task in them, and the logs of that run."""

    inputs: str
    outputs: str
    checkpoint: Checkpoint
    stdout: Log
    stderr: Log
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

    @abstractmethod
    def spawn_python(self, arguments: list[str], folder: str, sinks: Sinks) -> Spawned:
        """Start a resident in this attempt's slot. Its own `folder` is its last argument."""

    def note_call(self) -> None:  # noqa: B027 - optional
        """Hear that the slot's resident begins to work for this attempt, in place of `run`."""

    def show(self) -> None:  # noqa: B027 - optional
        """Let readers follow the logs of the running task."""

    def may_have_outputs(self) -> bool:
        """Whether the outputs folder has to be read after an exit code of 0."""
        return True

    @abstractmethod
    def close(self) -> None:
        """Give up the attempt's folders."""


class Workplace(ABC):
    """What the attempts of one map share. Several threads may use it at once.

    By default each record and log is a file, so that many machines can share the prefix.
    """

    def __init__(self, prefix: str, uid: str | None, folder: str, disks: Sequence[str] = ()) -> None:
        """`folder` is scratch space. A task that fails while one of `disks` is full does not pay for that."""
        self.prefix, self.uid, self.folder, self.disks = prefix, uid, folder, disks
        self.is_local = storage.is_local(prefix)
        self.residents: dict[int | None, Resident] = {}
        """By slot, the residents that wait for a call. Whoever ends the slots calls `dismiss_residents`."""
        self.fetching_function = threading.Lock()

    @abstractmethod
    def execution(self, control: JobControl, steps: Steps, index: int, attempt: int) -> Execution:
        """Take folders for an attempt. The caller closes what this returns."""

    @abstractmethod
    def discard_checkpoint(self, index: int) -> None:
        """Remove the checkpoint of an item that committed just before its runner died, if that is cheap."""

    def dismiss_residents(self, control: JobControl, slots: Iterable[int | None] | None = None) -> None:
        """Return once the residents of these idle slots, or of all slots, have exited."""
        residents = (
            self.residents.pop(slot, None) for slot in list(self.residents if slots is None else slots)
        )
        dismiss(list(filter(None, residents)), control)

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
