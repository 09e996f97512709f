"""A simulated pod's task: a function stands in for the command, and all else is as in a real attempt."""

import os
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import cache, cached_property
from typing import Any

from attrs import evolve

from arraynode.core.jobs import COMMITTED, Attempt, Outcome, Verdict
from arraynode.core.spec import ArraySpec
from arraynode.core.task import LiveCall
from arraynode.executors.table.records import outcome_of
from arraynode.storage.inputs.staging import task_and_prefix
from arraynode.storage.records.archive import Archive
from copilot.formats.checksums import checksum_of
from copilot.formats.output_files import UnwritableOutput, write_outputs
from copilot.formats.records import Commit, ErrorRecord, Record, Span
from copilot.formats.table import ItemTable
from copilot.formats.types import ValueType
from copilot.formats.values import checked, map_files
from copilot.job import failures
from copilot.job.download import download_inputs
from copilot.job.failures import Failure, blame
from copilot.job.upload import upload_outputs

RunTask = Callable[[ArraySpec, int, dict[str, Any]], Mapping[str, Any] | str | None]

_ROWS_AT_ONCE = 256
_ROWS_KEPT = 8192


class _SetupFailed(Exception):
    """A function's setup failed. The message is the cause with which the map fails."""


class LiveFunctions:
    """A `RunTask` that calls each map's own function, which only a spec that was never stored has."""

    def __init__(self) -> None:
        self._calls: dict[tuple[str, str | None], Callable[[], LiveCall]] = {}

    def remember(self, spec: ArraySpec) -> None:
        if spec.task and spec.task.function and spec.task.function.set_up:
            self._calls.setdefault((spec.uid, spec.task.digest), cache(spec.task.function.set_up))

    def lack(self, spec: ArraySpec) -> bool:
        return bool(spec.task and (spec.uid, spec.task.digest) not in self._calls)

    def __call__(self, spec: ArraySpec, _index: int, inputs: dict[str, Any]) -> Mapping[str, Any]:
        try:
            call = self._calls[spec.uid, task_and_prefix(spec)[0].digest]()
        except Exception as error:
            raise _SetupFailed(f"the function's setup failed: {type(error).__name__}: {error}") from error
        return call(inputs)


class TaskRecords:
    """Runs the attempts of a map that has a task, and records them under its prefix."""

    def __init__(self, latest_spec: Callable[[], ArraySpec], run: RunTask) -> None:
        self._latest_spec, self._run, self._opened = latest_spec, run, ExitStack()
        (task, self._prefix), self._uid = task_and_prefix(latest_spec()), latest_spec().uid
        self._types = task.signature
        self._rows: dict[int, dict[str, Any]] = {}

    def close(self) -> None:
        self._opened.close()

    __del__ = close

    def finish(self, attempt: Attempt, outcome: Outcome) -> Outcome:
        """Record an attempt. If it is fated to commit, first run the task, which may fail after all."""
        if outcome is not COMMITTED:
            return self._save(attempt, error_record(outcome))
        with ExitStack() as stack:
            try:
                return self._attempt(attempt, lambda: stack.enter_context(tempfile.TemporaryDirectory()))
            except Failure as failure:
                return self._save(attempt, failure.record)

    def _attempt(self, attempt: Attempt, new_folder: Callable[[], str]) -> Outcome:
        inputs, started_at = self._inputs(attempt.index, new_folder), time.time()
        stdout = stderr = ""
        try:
            returned = self._run(self._latest_spec(), attempt.index, inputs)
            if not isinstance(returned, Mapping | str | None):
                raise TypeError(f"run returned {returned!r:.60}, not its outputs by name, its stdout or None")
        except KeyboardInterrupt:
            raise
        except _SetupFailed as failure:
            raise Failure("fatal", str(failure), traceback.format_exc()) from None
        except BaseException as error:  # `sys.exit` and `pytest.fail` would end the host's thread.
            stderr = traceback.format_exc()
            is_function = task_and_prefix(self._latest_spec())[0].function
            cause = f"raised {type(error).__name__}" if is_function else "exit code 1"
            if isinstance(error, SystemExit) and isinstance(error.code, int) and error.code > 0:
                cause = f"exit code {error.code}"
            record: Record = ErrorRecord("user", cause, stderr[-failures.TAIL_BYTES :].strip())
        else:
            stdout = returned if isinstance(returned, str) else ""
            record = self._commit(attempt, returned if isinstance(returned, Mapping) else {}, new_folder)
        return self._save(attempt, evolve(record, span=Span.since(started_at)), stdout, stderr)

    def _inputs(self, index: int, new_folder: Callable[[], str]) -> dict[str, Any]:
        def fetch(url: str, kind: str) -> Any:
            paths = download_inputs({kind: url}, {kind: ValueType(kind)}, new_folder(), link_from=os.getcwd())
            return paths[kind]

        if index not in self._rows:
            with blame(failures.of_table):
                rows = ItemTable(self._prefix).run_of_rows(index, index + _ROWS_AT_ONCE)
            # Pods take turns at different places in the table, so other pods' rows are kept up to a limit.
            if len(self._rows) > _ROWS_KEPT:
                self._rows.clear()
            self._rows.update(enumerate(rows, index))
        row = self._rows[index]
        with blame(failures.of_input):
            # `checked` copies, so a task that changes a constant does not change it for the next item.
            return {
                name: map_files(checked(row[name], type), type, fetch)
                for name, type in self._types.inputs.items()
            }

    def _commit(self, attempt: Attempt, outputs: Mapping[str, Any], new_folder: Callable[[], str]) -> Commit:
        if not (types := self._types.outputs):
            return Commit({})
        folder = new_folder()
        with blame(failures.of_upload):
            try:
                write_outputs(folder, outputs, types)
            except UnwritableOutput as error:
                raise Failure("user", str(error), error.__cause__) from None
            return upload_outputs(folder, types, self._prefix, *attempt, move=True)

    def _save(self, attempt: Attempt, record: Record, stdout: str = "", stderr: str = "") -> Outcome:
        logs = stdout.encode(errors="surrogateescape"), stderr.encode(errors="backslashreplace")
        if isinstance(record, Commit) and not self._types.outputs:
            record = record.with_stdout(checksum_of(logs[:1]))
        self._writer.save(*attempt, *logs, record, has_outputs=bool(self._types.outputs))
        return outcome_of(record)

    @cached_property
    def _writer(self) -> Archive:
        return self._opened.enter_context(Archive(self._prefix, self._uid, writable=True))


def error_record(outcome: Outcome) -> ErrorRecord:
    assert outcome.verdict is not Verdict.COMMITTED
    return ErrorRecord(outcome.verdict.value, outcome.cause, "")
