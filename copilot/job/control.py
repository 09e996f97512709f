"""How a job's attempts are told to stop, tell of their progress, and wait out what is not a failure."""

import contextlib
import os
import select
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from copilot import storage
from copilot.formats.sizes import filled, seconds_in
from copilot.limits.backoff import backoff_seconds
from copilot.limits.capacity import is_shortage

T = TypeVar("T")


class Stopped(Exception):
    """The job was told to stop."""


class GaveWay(Exception):
    """The task may not start now, or it lacked what other tasks held. It is to run later, at no cost."""


class JobControl:
    """Joins the attempts of one slot to whoever started them. Only `stop` and `wake` are for other threads.

    The owner calls `close`, since a control holds a pipe.
    """

    def __init__(self) -> None:
        self.is_stopped = self.is_abandoned = False
        self.slot: int | None = None
        self.row: Mapping[str, Any] = {}
        """The inputs of the attempt that runs."""
        self.wake_reader, writer = os.pipe()
        """A descriptor that `wake` makes readable. Whoever polls it then calls `clear_wake`."""
        os.set_blocking(writer, False)
        # A file object, unlike a bare descriptor, refuses a thread that writes to it after `close`.
        self._wake_writer = open(writer, "wb", buffering=0)  # noqa: SIM115 - see close

    def stop(self, *, abandon: bool = False) -> None:
        """Stop the job, even from a signal handler. With `abandon`, not even a record waits for storage."""
        self.is_stopped, self.is_abandoned = True, self.is_abandoned or abandon
        self.wake()

    def wake(self) -> None:
        """Make the slot's thread look again at its stop and its timeout."""
        with contextlib.suppress(ValueError):
            self._wake_writer.write(b"!")

    def clear_wake(self) -> None:
        os.read(self.wake_reader, 4096)

    def pause(self, seconds: float) -> None:
        """Sleep that long, or until `wake`."""
        poll = select.poll()
        poll.register(self.wake_reader, select.POLLIN)
        if poll.poll(seconds * 1000):
            self.clear_wake()

    def close(self) -> None:
        self._wake_writer.close()
        os.close(self.wake_reader)

    def timeout(self) -> float | str | None:
        """The map's timeout, which may be a placeholder."""
        return None

    def timeout_seconds(self) -> float | None:
        """The limit of the attempt that runs."""
        if not isinstance(limit := self.timeout(), str):
            return limit
        # The host has checked each row, unless the timeout changed under an attempt that was running.
        with contextlib.suppress(ValueError):
            return seconds_in(filled(limit, self.row))
        return None

    def await_start(self) -> None:
        """Return when the next task may start, or the job is stopped. May raise GaveWay."""

    def note_shortage(self) -> None:
        """Hear that a task could not be started. Raises GaveWay if running fewer at once may help."""

    def was_killed_for_memory(self) -> bool:
        """Whether any process of the task that just ended was killed for memory."""
        return False

    def note_running(self, index: int, started_at: float) -> None:
        """Hear that a task has started."""

    def note_not_running(self, waiting: str = "") -> None:
        """Hear that no task runs, and so no timeout. `waiting` is what holds the job up, if anything."""

    def retry(self, action: Callable[[], T], *, stoppable: bool = True) -> T:
        """Call `action` until it is past any outage or shortage."""
        tries = 0
        while True:
            if stoppable and self.is_stopped:
                raise Stopped
            try:
                result = action()
            except OSError as error:
                self.wait_out(error, tries := tries + 1, stoppable=stoppable)
            else:
                if tries:
                    self.note_not_running()
                return result

    def wait_out(self, error: OSError, tries: int, *, stoppable: bool = True) -> None:
        """Pause before the next try, or raise an error that waiting does not mend."""
        if isinstance(error, storage.StorageUnavailable):
            self.note_not_running(error.reason)
        elif is_shortage(error):
            self.note_not_running(f"no process can be started: {error.strerror}")
        else:
            raise error
        if not (self.is_abandoned or (stoppable and self.is_stopped)):
            self.pause(backoff_seconds(tries, first=0.1))
        if self.is_abandoned:
            raise Stopped
