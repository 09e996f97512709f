"""Runs an attempt's task as a child of this process."""

import contextlib
import itertools
import os
import shutil
import sys
import time
from collections.abc import Mapping
from functools import partial
from typing import Literal

from copilot import storage
from copilot.command.placeholders import SLOT
from copilot.formats import layout
from copilot.formats.records import Span
from copilot.job import failures, orphans
from copilot.job.checkpoints import CheckpointFolders, FolderCheckpoint, PackedCheckpoint
from copilot.job.control import JobControl, Stopped
from copilot.job.leftovers import Leftovers
from copilot.job.logs import Log
from copilot.job.meter import TaskMeter
from copilot.job.process import Process, follow_in_time
from copilot.job.resident import Sinks
from copilot.job.scratch import Scratch, is_empty
from copilot.job.steps import Steps
from copilot.job.workplace import Execution, SmallLogs, Workplace
from copilot.limits.backoff import backoff_seconds
from copilot.limits.capacity import is_shortage

_SCRATCH_NUMBERS = itertools.count()
"""One count for the whole process, since a workplace that is opened again has the same folder."""


class MachineWorkplace(Workplace):
    """Runs tasks with scratch space in `folder`. With no `checkpoints`, checkpoints are packed and stored."""

    small_log_bytes = 0

    def __init__(
        self,
        prefix: str,
        uid: str,
        *,
        folder: str,
        checkpoints: CheckpointFolders | None,
        cwd: str,
        env: Mapping[str, str],
        mark: str,
    ) -> None:
        on_disk = [storage.local_path(prefix)] if storage.is_local(prefix) else []
        super().__init__(prefix, uid, folder, [folder, cwd, *on_disk])
        self.cwd = cwd
        added = {**env, "PWD": cwd, orphans.MARK: mark}
        self.environment = {**os.environb, **{os.fsencode(name): os.fsencode(added[name]) for name in added}}
        self._with_slot = {name: value for name, value in env.items() if SLOT in value}
        self._checkpoints = checkpoints
        self._programs: dict[str, str] = {}
        self.free_scratches: list[Scratch] = []

    def execution(self, control: JobControl, steps: Steps, index: int, attempt: int) -> Execution:
        spare = None
        with contextlib.suppress(IndexError):
            spare = self.free_scratches.pop()
        scratch = Scratch(f"{self.folder}/{next(_SCRATCH_NUMBERS)}", spare)
        return _ChildExecution(self, control, steps, index, attempt, scratch)

    def slot_variables(self, slot: int | None) -> dict[bytes, bytes]:
        return {
            os.fsencode(name): os.fsencode(value.replace(SLOT, str(slot)))
            for name, value in self._with_slot.items()
            if slot is not None
        }

    def checkpoint(self, index: int, attempt: int, scratch: Scratch) -> FolderCheckpoint | PackedCheckpoint:
        if self._checkpoints:
            return self._checkpoints.of(index)
        return PackedCheckpoint(self.prefix, self.uid, index, attempt, scratch.folder)

    def discard_checkpoint(self, index: int) -> None:
        if self._checkpoints:
            self._checkpoints.of(index).discard()

    def program(self, word: str, *, is_shared: bool) -> str:
        """Search PATH once for a program that all items share."""
        if found := self._programs.get(word):
            return found
        folders = os.fsdecode(self.environment.get(b"PATH", os.defpath)).split(os.pathsep)
        path = os.pathsep.join(os.path.join(self.cwd, folder) for folder in folders)
        found = word if "/" in word else shutil.which(word, path=path) or shutil.which(word, os.F_OK, path)
        if found and is_shared:
            self._programs[word] = found
        return found or word

    def show(self, index: int, attempt: int, logs: SmallLogs) -> None:
        """Let readers follow a running task."""


class _ChildExecution(Execution):
    checkpoint: FolderCheckpoint | PackedCheckpoint

    def __init__(
        self,
        place: MachineWorkplace,
        control: JobControl,
        steps: Steps,
        index: int,
        number: int,
        scratch: Scratch,
    ) -> None:
        self._place, self._control, self._steps, self._scratch = place, control, steps, scratch
        self._index, self._number = index, number
        self.inputs, self.outputs, self.link_from = scratch.inputs, scratch.outputs, place.cwd
        self.checkpoint = place.checkpoint(index, number, scratch)
        locate = partial(_locate_log, place, scratch, index, number)
        self.stdout = Log(place.small_log_bytes, partial(locate, "stdout"))
        self.stderr = Log(place.small_log_bytes, partial(locate, "stderr"))

    def clear_folders(self) -> None:
        self._scratch.reset()
        self._scratch.has_outputs = True
        for name in self._steps.output_folders:
            os.mkdir(f"{self.outputs}/{name}")

    def run(self, argv: list[str]) -> int:
        leftovers = Leftovers(self.outputs if self._steps.outputs else None)
        variables = {
            **self._scratch.variables,
            b"ARRAYNODE_CHECKPOINT": os.fsencode(self.checkpoint.folder),
            b"ARRAYNODE_INDEX": b"%d" % self._index,
            b"ARRAYNODE_ATTEMPT": b"%d" % self._number,
        }
        sinks = self.stdout.write, self.stderr.write
        process = self._spawn(argv, self._steps.command[0], variables, sinks, self._control)
        started_at, meter = time.time(), process.meter()
        try:
            self._scratch.note_session(process.pid)
            self._control.note_running(self._index, started_at)
            return self._follow(process, leftovers, meter)
        except Exception:
            process.kill()
            raise
        finally:
            self.span = process.measured(Span.since(started_at), meter)
            self._control.note_not_running()
            for each in (process, self.stdout, self.stderr):
                each.close()

    def spawn_python(self, arguments: list[str], folder: str, sinks: Sinks) -> Process:
        # A local resident outlasts the control of the lot that starts it, so that control cannot wake it.
        return self._spawn([sys.executable, *arguments, folder], sys.executable, {}, sinks, None)

    def show(self) -> None:
        self._place.show(self._index, self._number, (self.stdout.small, self.stderr.small))

    def may_have_outputs(self) -> bool:
        self._scratch.has_outputs = bool(self._steps.outputs) or not is_empty(self.outputs)
        return self._scratch.has_outputs

    def close(self) -> None:
        self._place.free_scratches.append(self._scratch)

    def _spawn(
        self,
        argv: list[str],
        program_word: str,
        variables: Mapping[bytes, bytes],
        sinks: Sinks,
        waker: JobControl | None,
    ) -> Process:
        place, control = self._place, self._control
        env = {**place.environment, **place.slot_variables(control.slot), **variables}
        tries = 0
        while not control.is_stopped:
            try:
                program = place.program(argv[0], is_shared=argv[0] == program_word)
                return Process(argv, program, env, place.cwd, sinks, waker)
            except (OSError, ValueError) as error:
                if not (isinstance(error, OSError) and is_shortage(error)):
                    raise failures.of_spawn(error, program_word, place.cwd) from error
                control.note_shortage()
                control.wait_out(error, tries := tries + 1)
        raise Stopped

    def _follow(self, process: Process, leftovers: Leftovers, meter: TaskMeter) -> int:
        """Return the exit code of a task that was left to run to its end."""
        control, logs = self._control, (self.stdout, self.stderr)
        deadline = follow_in_time(
            meter.during(process.follow), lambda: process.exit_code is not None, control, logs, self.show
        )
        if process.exit_code is None:
            was_stopped, limit = control.is_stopped, control.timeout_seconds() or 0
            meter.sample()
            process.terminate()
            raise Stopped if was_stopped else failures.of_timeout(limit, self.stderr.tail)
        self._end_leftovers(process, leftovers, meter, deadline)
        return process.exit_code

    def _end_leftovers(
        self, process: Process, leftovers: Leftovers, meter: TaskMeter, deadline: float
    ) -> None:
        """Wait for a task's leftovers, then kill them. Raises Failure if that cuts the result short."""
        must_kill, looks = process.may_have_leftovers(), 0
        # The writer of a declared output may have a group of its own, and hold neither pipe.
        while not process.exit_code and (must_kill or self._steps.outputs):
            was_open = process.is_stdout_open
            is_at_work = leftovers.are_at_work(process.pid, self.stdout.checksum.size if was_open else None)
            if not is_at_work or self._control.is_stopped or time.monotonic() >= deadline:
                break
            must_kill, looks = True, looks + 1
            next_look = time.monotonic() + backoff_seconds(looks, first=0.005, longest=0.2)
            while (seconds := next_look - time.monotonic()) > 0 and process.is_stdout_open == was_open:
                process.follow(min(seconds, meter.look()))
        if must_kill:
            meter.sample()
            process.finish()
        if self._control.is_stopped:
            raise Stopped
        if leftovers.would_cut_result:
            raise failures.of_cut_result(self.stderr.tail)


def _locate_log(
    place: Workplace, scratch: Scratch, index: int, number: int, stream: Literal["stdout", "stderr"]
) -> tuple[str, str]:
    url = layout.log_url(place.prefix, index, number, stream)
    return storage.local_path(url) if place.is_local else f"{scratch.folder}/{stream}", url
