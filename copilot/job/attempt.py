"""One attempt whose task is a process of this machine, from its inputs to its record."""

import math
import os
import time
from collections.abc import Callable
from functools import partial
from typing import Literal, TypeVar

from attrs import evolve

from copilot import storage
from copilot.formats import layout
from copilot.formats.records import Commit, ErrorRecord, Record, Span
from copilot.job import failures
from copilot.job.failures import Failure, blame
from copilot.job.launcher import LauncherEnded
from copilot.job.leftovers import Leftovers
from copilot.job.logs import Log
from copilot.job.loop import EventLoop, Routine, wait
from copilot.job.process import Process
from copilot.job.scratch import is_empty
from copilot.job.steps import Steps, earlier_record
from copilot.job.workplace import SmallLogs, Workplace
from copilot.limits.backoff import Backoff, backoff_seconds
from copilot.limits.capacity import is_shortage

T = TypeVar("T")

STOPPED = ErrorRecord("stopped", "stopped", "")
"""Never stored: an attempt that was cut short may run again."""

_SHOW_SECONDS = 0.2
_RELAUNCH_SECONDS = 0.05
_TICK_SECONDS = 0.5
"""How often a task that has a timeout is looked at. A look that comes far later shows that we were paused."""


class Stopped(Exception):
    """The job was told to stop."""


class GaveWay(Exception):
    """The task's map is suspended, or it lacked what other tasks held. It is to run later, at no cost."""


class JobControl:
    """Joins a job's attempts to whoever started them: orders go in, and progress comes out."""

    def __init__(self, loop: EventLoop) -> None:
        self.loop = loop
        self.routine: Routine | None = None
        self.is_stopped = self.is_abandoned = False
        self.slot: int | None = None

    def stop(self, *, abandon: bool = False) -> None:
        """With `abandon`, not even a record or a log is worth waiting for storage."""
        self.is_stopped, self.is_abandoned = True, self.is_abandoned or abandon
        if self.routine:
            self.loop.wake(self.routine)

    def timeout_seconds(self) -> float | None:
        return None

    async def await_start(self) -> None:
        """Return when the next task may start, or the job is stopped. May raise GaveWay."""

    def note_shortage(self) -> None:
        """The task could not be started. Raises GaveWay if running fewer at once may mend that."""

    def was_killed_for_memory(self) -> bool:
        """Whether any process of the task that just ended was."""
        return False

    def note_running(self, index: int, started_at: float) -> None:
        """A task has started."""

    def note_not_running(self, waiting: str = "") -> None:
        """No task runs, so no timeout does. `waiting` is what holds the job up, if anything does."""

    async def retry(self, action: Callable[[], T], *, blocks: bool = True, stoppable: bool = True) -> T:
        """Wait out what is not a failure. An action that `blocks` runs on another thread."""
        tries = 0
        while True:
            if stoppable and self.is_stopped:
                raise Stopped
            try:
                result = await self.loop.in_background(action) if blocks else action()
            except OSError as error:
                await self.wait_out(error, tries := tries + 1, stoppable=stoppable)
            else:
                if tries:
                    self.note_not_running()
                return result

    async def wait_out(self, error: OSError, tries: int, *, stoppable: bool = True) -> None:
        """Pause before the next try, or raise an error that waiting does not mend."""
        if isinstance(error, storage.StorageUnavailable):
            self.note_not_running(error.reason)
        elif is_shortage(error):
            self.note_not_running(f"no process can be started: {error.strerror}")
        else:
            raise error
        if not (self.is_abandoned or (stoppable and self.is_stopped)):
            await wait(backoff_seconds(tries, first=0.1))
        if self.is_abandoned:
            raise Stopped


class AttemptRun:
    def __init__(self, control: JobControl, place: Workplace, steps: Steps, index: int, number: int) -> None:
        self._control, self._place, self._steps = control, place, steps
        self._index, self._number = index, number
        self._stdout = Log(place.small_log_bytes, partial(self._locate_log, "stdout"))
        self._stderr = Log(place.small_log_bytes, partial(self._locate_log, "stderr"))
        self._span: Span | None = None

    async def run(self, *, may_have_begun: bool, read_up_to: int) -> Record | None:
        """Return how it ended, or None if it was stopped before its task began.

        Raise OSError if the disk is full.
        """
        place, control = self._place, self._control
        try:
            if may_have_begun and (record := await control.retry(self._look_up, stoppable=False)):
                return record
            scratch = self._scratch = await control.retry(place.take_scratch, blocks=False)
        except Stopped:
            return None
        except Failure as failure:
            return failure.record
        self._checkpoint = place.checkpoint(self._index, self._number, scratch)
        blocks = may_have_begun or self._steps.may_fetch_files or scratch.has_outputs or not place.is_local
        try:
            return await self._run(partial(self._prepare, may_have_begun, read_up_to), blocks)
        finally:
            place.free_scratches.append(scratch)

    async def _run(self, prepare: Callable[[], list[str]], blocks: bool) -> Record | None:
        try:
            argv = await self._control.retry(prepare, blocks=blocks)
            record = await self._judge(await self._execute(argv))
        except Stopped:
            return await self._save(STOPPED) if self._span else None
        except GaveWay:
            raise
        except Exception as error:
            record = _record_of(error)
        if isinstance(record, ErrorRecord):
            failures.raise_if_disk_is_full(self._place.disks, self._stderr.tail)
        return await self._save(record)

    def _look_up(self) -> Record | None:
        record = earlier_record(partial(self._place.record, self._index, self._number))
        if isinstance(record, Commit):
            self._place.discard_checkpoint(self._index)
        return record

    def _prepare(self, may_have_begun: bool, read_up_to: int) -> list[str]:
        scratch, steps = self._scratch, self._steps
        if may_have_begun:
            with blame(failures.of_upload):
                self._place.wipe(self._index, self._number)
        scratch.reset()
        scratch.has_outputs = True
        for name in steps.output_folders:
            os.mkdir(f"{scratch.outputs}/{name}")
        argv = steps.prepare(
            self._index,
            scratch.inputs,
            scratch.outputs,
            read_up_to=read_up_to,
            link_from=self._place.cwd,
            slot=self._control.slot,
        )
        self._checkpoint.restore()
        return argv

    async def _execute(self, argv: list[str]) -> int:
        await self._control.await_start()
        leftovers = Leftovers(self._scratch.outputs if self._steps.outputs else None)
        process = await self._spawn(argv)
        started_at = time.time()
        try:
            self._scratch.note_session(process.pid)
            self._control.note_running(self._index, started_at)
            return await self._follow(process, leftovers)
        except Exception:
            await process.kill()
            raise
        finally:
            self._span = Span.since(started_at)
            self._control.note_not_running()
            for each in (process, self._stdout, self._stderr):
                each.close()

    async def _spawn(self, argv: list[str]) -> Process:
        place, control, program_word = self._place, self._control, self._steps.command[0]
        env = {
            **place.slot_variables(control.slot),
            **self._scratch.variables,
            b"ARRAYNODE_CHECKPOINT": os.fsencode(self._checkpoint.folder),
            b"ARRAYNODE_INDEX": b"%d" % self._index,
            b"ARRAYNODE_ATTEMPT": b"%d" % self._number,
        }
        tries = 0
        while not control.is_stopped:
            try:
                program = place.program(argv[0], is_shared=argv[0] == program_word)
                launch = partial(place.launcher.start, argv, program, place.environment, env, place.cwd)
                await (process := Process()).start(launch, (self._stdout.write, self._stderr.write))
                place.launcher.note_started()
                return process
            except LauncherEnded:
                await wait(_RELAUNCH_SECONDS)
            except (OSError, ValueError) as error:
                if not (isinstance(error, OSError) and is_shortage(error)):
                    raise failures.of_spawn(error, program_word, place.cwd) from error
                control.note_shortage()
                await control.wait_out(error, tries := tries + 1)
        raise Stopped

    async def _follow(self, process: Process, leftovers: Leftovers) -> int:
        """Return the exit code of a task that was left to run to its end."""
        control, stdout, stderr = self._control, self._stdout, self._stderr
        began = shown = now = time.monotonic()
        limit, is_late = control.timeout_seconds() or math.inf, False
        while process.exit_code is None and not (control.is_stopped or is_late):
            if (stdout.changed or stderr.changed) and now >= shown + _SHOW_SECONDS:
                self._place.show(self._index, self._number, self._small_logs)
                stdout.changed, stderr.changed, shown = False, False, now
            # A task is late only if it is seen to run past its limit: the loop may have been busy.
            is_late = now >= began + limit and now >= began + (limit := control.timeout_seconds() or math.inf)
            next_show = shown + _SHOW_SECONDS if stdout.changed or stderr.changed else math.inf
            next_tick = min(began + limit, now + _TICK_SECONDS) if limit < math.inf else math.inf
            await process.follow(min(next_tick, next_show) - now)
            before, now = now, time.monotonic()
            if now > next_tick + _TICK_SECONDS:
                # While we are paused, as by Ctrl-Z, a task blocks on its pipes. That time is not its own.
                began += now - before
        if process.exit_code is None:
            was_stopped = control.is_stopped
            await process.terminate()
            raise Stopped if was_stopped else failures.of_timeout(limit, stderr.tail)
        await self._end_leftovers(process, leftovers, deadline=began + limit)
        return process.exit_code

    async def _end_leftovers(self, process: Process, leftovers: Leftovers, deadline: float) -> None:
        """Raises Failure if a task that exited with 0 has left its result unfinished."""
        must_kill, looks = process.may_have_leftovers(), Backoff(first=0.005, longest=0.2)
        # The writer of a declared output may have a group of its own, and hold neither pipe.
        while not process.exit_code and (must_kill or self._steps.outputs):
            was_open = process.is_stdout_open
            is_at_work = leftovers.are_at_work(process.pid, self._stdout.checksum.size if was_open else None)
            if not is_at_work or self._control.is_stopped or time.monotonic() >= deadline:
                break
            must_kill, next_look = True, time.monotonic() + looks.next()
            while (seconds := next_look - time.monotonic()) > 0 and process.is_stdout_open == was_open:
                await process.follow(seconds)
        if must_kill:
            await process.finish()
        if self._control.is_stopped:
            raise Stopped
        if leftovers.would_cut_result:
            raise failures.of_cut_result(self._stderr.tail)

    async def _judge(self, exit_code: int) -> Record:
        scratch, steps = self._scratch, self._steps
        scratch.has_outputs = bool(steps.outputs) or not is_empty(scratch.outputs)
        record: Record = Commit({})
        if self._control.was_killed_for_memory():
            # A script may exit 0 though one of its programs was killed.
            record = ErrorRecord("user", "out of memory", self._stderr.tail)
        elif exit_code or scratch.has_outputs:
            arguments = (self._index, self._number, exit_code, scratch.outputs, self._stderr.tail)
            judge = partial(steps.judge, *arguments, move=self._place.is_local)
            record = await self._control.retry(judge, blocks=not exit_code)
        if self._control.is_stopped:
            raise Stopped
        return record

    async def _save(self, record: Record) -> Record:
        """Return how the attempt ended after all: one whose commit was refused has failed."""
        is_stopped, logs = record is STOPPED, self._small_logs
        if not is_stopped:
            record = evolve(record, span=self._span)
        if isinstance(record, Commit) and not self._steps.outputs:
            record = record.with_stdout(self._stdout.checksum)
        has_files = bool(self._steps.outputs) or None in logs or not is_empty(self._checkpoint.folder)
        store = partial(self._store, None if is_stopped else record)
        try:
            # A write that got no answer may have landed, so a stop cannot call this off.
            await self._control.retry(store, blocks=has_files or self._place.save_blocks, stoppable=False)
        except Stopped:
            return STOPPED
        except Failure as failure:
            # A failure stands even if storage refuses its record.
            return await self._save(failure.record) if isinstance(record, Commit) else record
        return record

    def _store(self, record: Record | None) -> None:
        # Only a task that ran has a checkpoint that is newer than the stored one.
        if self._span and not isinstance(record, Commit):
            self._checkpoint.save()
        with blame(failures.of_upload):
            self._stdout.store()
            self._stderr.store()
            self._place.save(self._index, self._number, self._small_logs, record, bool(self._steps.outputs))
        if isinstance(record, Commit):
            self._checkpoint.discard()

    @property
    def _small_logs(self) -> SmallLogs:
        return self._stdout.small, self._stderr.small

    def _locate_log(self, stream: Literal["stdout", "stderr"]) -> tuple[str, str]:
        url = layout.log_url(self._place.prefix, self._index, self._number, stream)
        return storage.local_path(url) if self._place.is_local else f"{self._scratch.folder}/{stream}", url


def _record_of(error: Exception) -> ErrorRecord:
    if isinstance(error, Failure):
        return error.record
    if failures.is_disk_trouble(error):
        raise error
    return ErrorRecord("system", f"executor error: {type(error).__name__}", str(error))
