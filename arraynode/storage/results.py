"""Joins the status, the item table and the attempts' records into one result an item, in order."""

import json
from collections.abc import Iterator
from functools import partial
from typing import Any

from attrs import frozen

from arraynode.core.phases import SubtaskPhase
from arraynode.core.spec import ArraySpec
from arraynode.core.status import Status, Subtask
from arraynode.core.task import Task
from arraynode.storage.archive import Archive
from arraynode.storage.overlap import overlapped
from arraynode.storage.staging import given_table
from copilot import storage
from copilot.formats.layout import results_url
from copilot.formats.records import Commit, ErrorRecord, resolve_outputs
from copilot.formats.table import ItemTable
from copilot.formats.types import ValueType
from copilot.formats.values import map_files

MAX_STDOUT_BYTES = 4 << 20

_Values = dict[str, Any]


class LostResult(ValueError):
    """The status says that an item succeeded, but storage does not have its result."""


class Printed(dict[str, Any]):
    """The outputs of a command that declares none: its `stdout`, or None and why it is `omitted`."""


@frozen
class Result:
    """One item and what became of it. Only an item that succeeded has outputs."""

    index: int
    phase: SubtaskPhase
    attempts: int
    inputs: dict[str, Any]
    outputs: dict[str, Any] | None
    error: str | None

    def to_dict(self) -> dict[str, Any]:
        return {
            "index": self.index,
            "phase": self.phase.label,
            "attempts": self.attempts,
            "inputs": self.inputs,
            "outputs": self.outputs,
            "error": self.error,
        }


def read_results(
    spec: ArraySpec, status: Status, start: int = 0, stop: int | None = None
) -> Iterator[Result]:
    """Stream the results of items `start` to `stop`, finished or not."""
    stop = status.size if stop is None else min(stop, status.size)
    if start >= stop:
        return
    subtasks = status.subtasks(start, stop)
    if spec.task is None or spec.output_prefix is None:
        yield from (_without_storage(spec, subtask) for subtask in subtasks)
        return
    prefix = spec.output_prefix
    table = _open_table(prefix, spec.task, status.size)
    rows = table.rows() if start == 0 else map(table.row, range(start, stop))
    with Archive(prefix) as archive:
        reader = _Reader(prefix, dict(spec.task.signature.outputs), archive, spec.agent is not None)
        reads = (partial(reader.result, subtask, row) for subtask, row in zip(subtasks, rows, strict=False))
        if storage.is_local(prefix):
            yield from (read() for read in reads)
        else:
            yield from overlapped(reads)


def gather(spec: ArraySpec, status: Status) -> None:
    """Write results.jsonl, which appears whole or not at all."""
    if spec.task is None or spec.output_prefix is None:
        return
    with storage.writing(results_url(spec.output_prefix)) as stream:
        for result in read_results(spec, status):
            stream.write(json.dumps(result.to_dict()).encode() + b"\n")


def _open_table(prefix: str, task: Task, size: int) -> ItemTable:
    try:
        table = given_table(prefix, task)
    except FileNotFoundError:
        raise LostResult(f"the item table under {prefix} is missing") from None
    if table.size != size:
        raise LostResult(f"the item table under {prefix} has {table.size:,} items, not {size:,}")
    return table


def _check_present(name: str, path: str, _kind: str) -> None:
    if not storage.exists(path):
        raise ValueError(f"its output {name!r} is gone from {path}")


def _without_storage(spec: ArraySpec, subtask: Subtask) -> Result:
    inputs = {name: column[subtask.index] for name, column in (spec.items or {}).items()}
    if subtask.phase is SubtaskPhase.SUCCEEDED:
        return Result(subtask.index, subtask.phase, subtask.attempts, inputs, {}, None)
    return Result(subtask.index, subtask.phase, subtask.attempts, inputs, None, subtask.cause or None)


@frozen
class _Reader:
    prefix: str
    output_types: dict[str, ValueType]
    archive: Archive
    is_over_agents: bool

    def result(self, subtask: Subtask, inputs: _Values) -> Result:
        succeeded = subtask.phase is SubtaskPhase.SUCCEEDED
        outputs, error = (self._outputs(subtask), None) if succeeded else (None, self._error(subtask))
        return Result(subtask.index, subtask.phase, subtask.attempts, inputs, outputs, error)

    def _outputs(self, subtask: Subtask) -> _Values:
        index, attempt = subtask.index, subtask.attempt
        try:
            record = self.archive.record(index, attempt)
            if not isinstance(record, Commit):
                raise ValueError(f"attempt {attempt} has no commit record under {self.prefix}")
            if missing := sorted(self.output_types.keys() - record.outputs.keys()):
                raise ValueError(f"its record has no output {missing[0]!r}")
            if not self.output_types and record.stdout is not None:
                return Printed(stdout=record.stdout)
            if not self.output_types:
                return dict(record.outputs) if self.is_over_agents else self._stdout(index, attempt)
            outputs = resolve_outputs(record, self.output_types, self.prefix, index, attempt)
            # In object storage this would cost a request a file.
            if storage.is_local(self.prefix):
                for name, kind in self.output_types.items():
                    map_files(outputs[name], kind, partial(_check_present, name))
            return outputs
        except ValueError as error:
            raise LostResult(f"item {index} succeeded, but its result is lost: {error}") from error

    def _stdout(self, index: int, attempt: int) -> _Values:
        data = bytearray()
        for chunk in self.archive.log(index, attempt, "stdout"):
            data += chunk
            if len(data) > MAX_STDOUT_BYTES:
                note = f"more than {MAX_STDOUT_BYTES >> 20} MiB: read it with `arraynode logs`"
                return Printed(stdout=None, omitted=note)
        return Printed(stdout=data.decode(errors="surrogateescape"))

    def _error(self, subtask: Subtask) -> str | None:
        cause = subtask.cause or None
        if cause is None or subtask.phase is not SubtaskPhase.FAILED:
            return cause
        try:
            record = self.archive.record(subtask.index, subtask.attempt)
        except ValueError as error:
            return f"{cause} (no detail: {error})"
        if not isinstance(record, ErrorRecord) or not record.message:
            return cause
        return record.message if record.message.startswith(cause) else f"{cause}: {record.message}"
