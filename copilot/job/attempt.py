"""One attempt, from its inputs to its record. It blocks, so each slot has a thread."""

from collections.abc import Callable
from functools import partial

from attrs import evolve

from copilot.formats.layout import STDOUT_FILE
from copilot.formats.records import Commit, ErrorRecord, Record
from copilot.job import failures
from copilot.job.control import GaveWay, JobControl, Stopped
from copilot.job.failures import Failure, blame
from copilot.job.function_call import FunctionCall
from copilot.job.steps import Steps, earlier_record
from copilot.job.workplace import Workplace

STOPPED = ErrorRecord("stopped", "stopped", "")
"""The record of an attempt that was cut short. It is never stored, so that the attempt may run again."""


class AttemptRun:
    def __init__(self, control: JobControl, place: Workplace, steps: Steps, index: int, number: int) -> None:
        self._control, self._place, self._steps = control, place, steps
        self._index, self._number = index, number
        self._call: FunctionCall | None = None

    def run(self, *, may_have_begun: bool, read_up_to: int) -> Record | None:
        """Return how the attempt ended, or None if it was stopped before its task began.

        Raise OSError if the disk is full, and GaveWay if the control does.
        """
        control = self._control
        try:
            if may_have_begun and (record := control.retry(self._look_up, stoppable=False)):
                return record
            self._execution = control.retry(
                partial(self._place.execution, control, self._steps, self._index, self._number)
            )
        except Stopped:
            return None
        except Failure as failure:
            return failure.record
        try:
            return self._run(may_have_begun, read_up_to)
        finally:
            self._execution.close()

    def _run(self, may_have_begun: bool, read_up_to: int) -> Record | None:
        control, execution = self._control, self._execution
        try:
            run_task = control.retry(partial(self._prepare, may_have_begun, read_up_to))
            control.await_start()
            record = self._judge(run_task())
        except Stopped:
            return self._save(STOPPED) if execution.span else None
        except GaveWay:
            raise
        except Exception as error:
            record = _record_of(error)
        if isinstance(record, ErrorRecord):
            failures.raise_if_disk_is_full(self._place.disks, execution.stderr.tail)
        return self._save(record)

    def _look_up(self) -> Record | None:
        record = earlier_record(partial(self._place.record, self._index, self._number))
        if isinstance(record, Commit):
            self._place.discard_checkpoint(self._index)
        return record

    def _prepare(self, may_have_begun: bool, read_up_to: int) -> Callable[[], int]:
        """Make the folders and inputs ready, and return a function that runs the task to its exit code."""
        execution = self._execution
        if may_have_begun:
            with blame(failures.of_upload):
                self._place.wipe(self._index, self._number)
        execution.clear_folders()
        self._control.row = self._steps.row(self._index, read_up_to)
        if self._steps.function:
            self._call = call = FunctionCall(
                self._place, execution, self._control, self._steps, self._index, self._number
            )
            call.prepare(self._control.row)
            execution.checkpoint.restore()
            return call.run
        argv = self._steps.prepare(
            self._index,
            execution.inputs,
            execution.outputs,
            read_up_to=read_up_to,
            link_from=execution.link_from,
            slot=self._control.slot,
        )
        execution.checkpoint.restore()
        return partial(execution.run, argv)

    def _judge(self, exit_code: int) -> Record:
        execution = self._execution
        record: Record = Commit({})
        if self._control.was_killed_for_memory():
            # A script may exit 0 though one of its programs was killed.
            record = ErrorRecord("user", "out of memory", execution.stderr.tail)
        elif exit_code or execution.may_have_outputs():
            arguments = (self._index, self._number, exit_code, execution.outputs, execution.stderr.tail)
            record = self._control.retry(partial(self._steps.judge, *arguments, move=self._place.is_local))
        if self._control.is_stopped:
            raise Stopped
        return record

    def _save(self, record: Record) -> Record:
        """Store the record, and return how the attempt ended. A commit that is refused is a failure."""
        is_stopped, execution = record is STOPPED, self._execution
        if isinstance(record, Commit):
            # The result of a task that declares no output is its stdout.
            printed = {} if self._steps.outputs else {STDOUT_FILE: execution.stdout.checksum}
            made_from = self._call.made_from if self._call else None
            record = evolve(
                record, span=execution.span, files={**record.files, **printed}, made_from=made_from
            )
        elif not is_stopped:
            record = evolve(record, span=execution.span)
        try:
            # A write that got no answer may have landed, so a stop cannot call this off.
            self._control.retry(partial(self._store, None if is_stopped else record), stoppable=False)
        except Stopped:
            return STOPPED
        except Failure as failure:
            # A failure stands even if storage refuses its record.
            return self._save(failure.record) if isinstance(record, Commit) else record
        return record

    def _store(self, record: Record | None) -> None:
        execution = self._execution
        # Only a task that ran has a checkpoint that is newer than the stored one.
        if execution.span and not isinstance(record, Commit):
            execution.checkpoint.save()
        with blame(failures.of_upload):
            execution.stdout.store()
            execution.stderr.store()
            logs = execution.stdout.small, execution.stderr.small
            self._place.save(self._index, self._number, logs, record, bool(self._steps.outputs))
        if isinstance(record, Commit):
            execution.checkpoint.discard()


def _record_of(error: Exception) -> ErrorRecord:
    if isinstance(error, Failure):
        return error.record
    if failures.is_disk_trouble(error):
        raise error
    return ErrorRecord("system", f"executor error: {type(error).__name__}", str(error))
