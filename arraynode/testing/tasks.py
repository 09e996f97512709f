"""A simulated pod's task: a function stands in for the command, and all else is as in a real attempt."""

import os
import shutil
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import cached_property
from pathlib import PurePath
from typing import Any

from attrs import evolve

from arraynode.core.jobs import COMMITTED, Attempt, Outcome, Verdict
from arraynode.core.spec import ArraySpec
from arraynode.executors.table.records import outcome_of
from arraynode.storage.inputs.staging import task_and_prefix
from arraynode.storage.records.archive import Archive
from copilot.formats.checksums import checksum_of
from copilot.formats.records import Commit, ErrorRecord, Record, Span
from copilot.formats.table import ItemTable
from copilot.formats.types import PATHS, ValueType
from copilot.formats.values import checked, map_files, to_text
from copilot.job import failures
from copilot.job.download import download_inputs
from copilot.job.failures import Failure, blame
from copilot.job.upload import upload_outputs

RunTask = Callable[[ArraySpec, int, dict[str, Any]], Mapping[str, Any] | str | None]

_ROWS_AT_ONCE = 256
_ROWS_KEPT = 8192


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
        """An attempt that is fated to commit runs the task, which may fail after all."""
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
        except BaseException:  # `sys.exit` and `pytest.fail` would end the host's thread.
            stderr = traceback.format_exc()
            record: Record = failures.of_exit(1, stderr[-failures.TAIL_BYTES :].strip()).record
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
            # Pods take turns, each at its own place in the table, so the rows of the others stay.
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
            for name in filter(outputs.__contains__, types):
                _write_output(folder, name, outputs[name], types[name])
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


def _write_output(folder: str, name: str, value: Any, type: ValueType) -> None:
    """Leave the value in the outputs folder, as a command would."""
    try:
        _write(os.path.join(folder, name), checked(value, type), type)
    except (FileNotFoundError, NotADirectoryError) as error:
        raise Failure("user", f"output {name!r} is missing", error) from None
    except (PermissionError, shutil.Error, shutil.SpecialFileError) as error:
        raise Failure("user", f"output {name!r} cannot be read", error) from None
    except ValueError as error:
        raise Failure("user", f"output {name!r} is not {type.required.noun}", error) from None


def _write(path: str, value: Any, type: ValueType, *, with_suffix: bool = True) -> None:
    if value is None and type.kind == "optional":
        return
    type = type.required
    if not type.has_files:
        # The reader drops one byte order mark and one line end, which must not be the value's own.
        with open(path, "xb") as file:
            file.write(f"{to_text(value, type)}\r\n".encode("utf-8-sig"))
    elif type.kind not in PATHS:
        os.mkdir(path)
        for key, element in value.items() if type.kind == "map" else enumerate(value):
            _write(os.path.join(path, str(key)), element, type.element, with_suffix=type.kind == "list")
    elif os.path.isdir(value):
        shutil.copytree(value, path, symlinks=True)
    else:
        shutil.copy(value, path + "".join(PurePath(value).suffixes) if with_suffix else path)
