"""A slot's *resident*: a Python process that loads a map's function once, and calls it for each attempt.

Its program is `arraynode/functions/worker/resident.py`. The two talk in lines, through named pipes:

    calls     to it: the path of each call's JSON file, and at last an empty line, at which it exits.
              If the pipe ends before that line, the copilot has died, and the resident kills itself
    answers   from it, once it is set up and after each call: an empty line, or the cause of a failure

Before it answers a call, it brings the file `made-from` beside the pipes up to date with that call's sources.
Unless the call was too quick to measure, it also writes the file `usage` there.

Its stdout and stderr last as long as it does, and go to the logs of whichever attempt it serves.
"""

import json
import os
import select
import tempfile
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Protocol

from copilot.job import scratch
from copilot.job.call_meter import USAGE_FILE, Figures
from copilot.job.control import JobControl
from copilot.job.logs import Log
from copilot.job.meter import TaskMeter
from copilot.sources.observer import MadeFrom

Sinks = Sequence[Callable[[bytes], None]]
"""The functions that take a process's stdout and its stderr."""

_LOOK_SECONDS = 0.2
"""A process whose exit no descriptor shows is looked at this often."""


class Spawned(Protocol):
    """A process that a workplace has started in its usual way. `Process` describes the methods."""

    exit_code: int | None

    @property
    def descriptors(self) -> Collection[int]: ...

    def follow(self, seconds: float) -> None: ...

    def meter(self) -> TaskMeter: ...

    def drain(self) -> None: ...

    def terminate(self) -> None: ...

    def finish(self) -> None: ...

    def close(self) -> None: ...


class Resident:
    """A resident, for one thread at a time. `spawn` is given a new folder in `root`, with the pipes."""

    def __init__(self, function: str, root: str, spawn: Callable[[str, Sinks], Spawned]) -> None:
        self.function = function
        self.logs: Sequence[Log] = ()
        self.answer: str | None = None
        """The answer to the last thing that was asked, once that has come."""
        with ExitStack() as stack:
            folder = tempfile.mkdtemp(prefix="resident-", dir=root)
            stack.callback(scratch.remove, folder)
            self._made_from, self._usage = f"{folder}/made-from", f"{folder}/{USAGE_FILE}"
            os.chmod(folder, os.stat(root).st_mode)  # In a pod, the resident is another user.
            self._calls, self._answers = (
                _new_pipe(f"{folder}/{name}", stack) for name in ("calls", "answers")
            )
            self.process = spawn(folder, [partial(self._print, stream) for stream in range(2)])
            stack.callback(self.process.close)
            stack.callback(self.process.finish)
            self.close = stack.pop_all().close
            """Kills whatever is left of the resident, and gives up its pipes."""

    def ask(self, line: str) -> None:
        self.answer = None
        os.write(self._calls, os.fsencode(line) + b"\n")

    def made_from(self) -> MadeFrom | None:
        """The sources of the latest call. None from a pod's resident, or from an earlier release's."""
        try:
            with open(self._made_from, "rb") as file:
                return MadeFrom.from_json(json.load(file))
        except FileNotFoundError:
            return None

    def take_usage(self) -> Figures:
        """What the resident measured of its latest call. An earlier release's resident measures nothing."""
        with suppress(OSError, ValueError), open(self._usage, "rb") as file:
            os.unlink(self._usage)
            cpu_seconds, peak_bytes = json.load(file)
            return cpu_seconds, peak_bytes
        return None, None

    def follow(self, control: JobControl, seconds: float = _LOOK_SECONDS) -> None:
        """Wait at most that long for output, an answer, the exit or the control's wake-up, and take it in."""
        poll = select.poll()
        for descriptor in (self._answers, control.wake_reader, *self.process.descriptors):
            poll.register(descriptor, select.POLLIN)
        ready = dict(poll.poll(max(min(seconds, _LOOK_SECONDS), 0) * 1000))
        if control.wake_reader in ready:
            control.clear_wake()
        if self._answers in ready:
            # A line is one short write, and follows all that the call has printed.
            self.answer = os.read(self._answers, 4096).decode(errors="replace").strip()
            self.process.drain()
        else:
            self.process.follow(0)

    def _print(self, stream: int, data: bytes) -> None:
        if self.logs:
            self.logs[stream].write(data)


def dismiss(residents: Collection[Resident], control: JobControl) -> None:
    """Let idle residents exit as scripts do, however long that takes, unless the control is stopped."""
    with ExitStack() as stack:
        for resident in residents:
            stack.callback(resident.close)
            resident.ask("")
        for resident in residents:
            while resident.process.exit_code is None and not control.is_stopped:
                resident.follow(control)


def _new_pipe(path: str, stack: ExitStack) -> int:
    os.mkfifo(path)
    # Opening a pipe for both reading and writing never waits for the other side.
    stack.callback(os.close, pipe := os.open(path, os.O_RDWR))
    return pipe
