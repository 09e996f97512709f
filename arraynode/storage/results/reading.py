"""Joins the status, the item table and the attempts' records into one result an item, in order."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import compress, groupby
from typing import Any

from attrs import evolve, field, frozen

from arraynode.core.phases import SubtaskPhase
from arraynode.core.spec import ArraySpec
from arraynode.core.status import Status, Subtask
from arraynode.core.upstream import Outputs
from arraynode.storage.inputs.staging import task_and_prefix
from arraynode.storage.prefix.owner import own_table
from arraynode.storage.records.archive import Archive, reading_result
from arraynode.storage.records.archive import LostResult as LostResult
from arraynode.storage.records.committed import checked_outputs
from copilot import storage
from copilot.formats.checksums import Checksum, checksum_of
from copilot.formats.layout import STDOUT_FILE, results_url
from copilot.formats.records import Commit, ErrorRecord, Span
from copilot.formats.types import ValueType

MAX_STDOUT_BYTES = 4 << 20

_OMITTED = f"more than {MAX_STDOUT_BYTES >> 20} MiB: read it with `arraynode logs`"

_Values = dict[str, Any]


class Printed(dict[str, Any]):
    """The outputs of a command that declares none: its `stdout`, or None and why it is `omitted`."""


@frozen
class Usage:
    """What an attempt's task used, with the processes that it started. A figure that is unknown is None."""

    seconds: float | None = None
    """How long the task ran, without its queueing and its transfers."""
    cpu_seconds: float | None = None
    """User and system time, on all cores together."""
    peak_memory_bytes: int | None = None
    """The most resident memory that the task was seen to hold at once."""

    @staticmethod
    def of(span: Span | None) -> "Usage":
        """Return the usage in a span. A span of no length was too short for its clock, so has no time."""
        return Usage(span.seconds or None, span.cpu_seconds, span.peak_memory_bytes) if span else _UNKNOWN


_UNKNOWN = Usage()


@frozen
class Result:
    """One item and what became of it. Only an item that succeeded has outputs.

    A chained item has no inputs until its upstream item has succeeded.
    """

    index: int
    phase: SubtaskPhase
    attempts: int
    inputs: dict[str, Any]
    outputs: dict[str, Any] | None
    error: str | None
    generation: int = field(default=0, kw_only=True, eq=False, repr=False)
    """The generation of the item's latest attempt: 0 for the first run, 1 for the first retry."""
    cached: bool = field(default=False, kw_only=True, eq=False, repr=False)
    """Whether the item's outputs came from the cache."""
    usage: Usage = field(default=_UNKNOWN, kw_only=True, eq=False, repr=False)
    """The usage of the attempt that made the result, even in an earlier run, or that failed last. The usage
    of a hit in the cache is unknown.
    """

    def to_dict(self) -> dict[str, Any]:
        """Return the line of results.jsonl. It has `generation` only above 0, and `cached` only for a hit."""
        line = {
            "index": self.index,
            "phase": self.phase.label,
            "attempts": self.attempts,
            "inputs": self.inputs,
            "outputs": self.outputs,
            "error": self.error,
        }
        if self.generation:
            line["generation"] = self.generation
        if self.cached:
            line["cached"] = self.cached
        return line


def with_origins(results: Iterable[Result], status: Status) -> Iterator[Result]:
    def with_origin(result: Result) -> Result:
        at, columns = [result.index], status.columns
        is_hit = result.phase is SubtaskPhase.SUCCEEDED and columns.cached.take(at) == [1]
        return evolve(result, generation=columns.generation.take(at)[0], cached=is_hit)

    return map(with_origin, results) if status.origins else iter(results)


def read_results(
    spec: ArraySpec,
    status: Status,
    start: int = 0,
    stop: int | None = None,
    *,
    items_digest: str = "",
    uses_recent: bool = False,
) -> Iterator[Result]:
    """Stream the results of items `start` to `stop`, finished or not. Raises OtherRun or LostResult.

    Reading them all compares the spec's items with the stored ones, unless their digest is given.
    """
    is_part = start > 0 or stop is not None
    stop = status.size if stop is None else min(stop, status.size)
    if start >= stop:
        return
    subtasks = status.subtasks(start, stop)
    if spec.task is None:
        yield from with_origins((_without_storage(spec, subtask) for subtask in subtasks), status)
        return
    # The table's digest covers the values of such constants, which only a host has resolved.
    has_references = any(isinstance(each, Outputs) for each in spec.task.constants.values())
    skips_items = has_references or (is_part and status.has_begun)
    try:
        table = own_table(evolve(spec, items=None) if skips_items else spec, status, items_digest)
    except (ValueError, NotADirectoryError):
        if status.has_begun or (spec.items is None and not (has_references or status.renewal)):
            raise
        # The map was refused, or has not been staged. Each item has its place, and the reason.
        yield from (_without_storage(spec, each._replace(cause=status.reason)) for each in subtasks)
        return
    task, prefix = task_and_prefix(spec)
    rows = table.rows_between(start, stop)
    with Archive(prefix, spec.uid, uses_recent=uses_recent) as archive:
        reader = _Reader(dict(task.signature.outputs), archive, spec.agent is not None, table.is_chained)
        reads = (
            partial(reader.result, subtask, row)
            for indexes in archive.reading_ahead(start, stop)
            for subtask, row in zip(status.subtasks_at(indexes), rows, strict=False)
        )
        with closing(archive.in_order(reads)) as results:
            yield from with_origins(results, status)


def results_at(spec: ArraySpec, status: Status, indexes: Sequence[int]) -> Iterator[Result]:
    """Stream the results at some ascending indexes. Neighbours are read together."""
    for _, pairs in groupby(enumerate(indexes), lambda pair: pair[1] - pair[0]):
        consecutive = [index for _, index in pairs]
        yield from read_results(spec, status, consecutive[0], consecutive[-1] + 1)


def gather(spec: ArraySpec, status: Status, *, items_digest: str = "") -> None:
    """Write results.jsonl, which appears whole or not at all. Only the map's own node calls this."""
    if not status.size:
        own_table(spec, status, items_digest)  # With no result to read, nothing else would ask for the owner.
    with storage.writing(results_url(task_and_prefix(spec)[1])) as stream:
        for result in read_results(spec, status, items_digest=items_digest, uses_recent=True):
            stream.write(json.dumps(result.to_dict()).encode() + b"\n")


def lost_among(spec: ArraySpec, status: Status, indexes: Iterable[int]) -> list[int]:
    """Read every byte of some items' results, and return the successes that are missing or damaged."""
    subtasks = status.subtasks_at(sorted({index for index in indexes if 0 <= index < status.size}))
    successes = [each for each in subtasks if each.phase is SubtaskPhase.SUCCEEDED]
    if not (successes and spec.task and status.done):
        return []
    task, prefix = task_and_prefix(spec)

    def is_lost(archive: Archive, index: int, attempt: int) -> bool:
        try:
            commit = archive.commit(index, attempt)
            checked_outputs(archive, index, attempt, commit, task.signature.outputs, reads_all=True)
            checksum_of(archive.stdout(index, attempt, commit))
        except LostResult:
            return True
        return False

    with Archive(prefix, spec.uid) as archive:
        answers = archive.in_order(partial(is_lost, archive, each.index, each.attempt) for each in successes)
        return [each.index for each in compress(successes, answers)]


def passed_on(outputs: _Values) -> _Values:
    """Return an item's outputs as another map takes them: what was printed loses its last newline."""
    if isinstance(outputs, Printed) and outputs["stdout"]:
        return Printed(stdout=outputs["stdout"].removesuffix("\n"))
    return outputs


def _without_storage(spec: ArraySpec, subtask: Subtask) -> Result:
    lists = (spec.lists or {}).items()
    inputs = {name: column[subtask.index] for name, column in lists if isinstance(column, Sequence)}
    if subtask.phase is SubtaskPhase.SUCCEEDED:
        return Result(subtask.index, subtask.phase, subtask.attempts, inputs, {}, None)
    return Result(subtask.index, subtask.phase, subtask.attempts, inputs, None, subtask.cause or None)


@frozen
class _Reader:
    output_types: dict[str, ValueType]
    archive: Archive
    is_over_agents: bool
    is_chained: bool

    def result(self, subtask: Subtask, inputs: _Values | None) -> Result:
        succeeded = subtask.phase is SubtaskPhase.SUCCEEDED
        if inputs is None and (succeeded or not self.is_chained):
            raise LostResult(f"the item table under {self.archive.prefix} has lost item {subtask.index}")
        if not succeeded:
            error, usage = failure_of(self.archive, subtask)
            return Result(
                subtask.index, subtask.phase, subtask.attempts, inputs or {}, None, error, usage=usage
            )
        commit = self.archive.commit(subtask.index, subtask.attempt)
        attempts = commit.home[1] + 1 if commit.home else subtask.attempts
        outputs, usage = self._outputs(subtask, commit), Usage.of(commit.span)
        return Result(subtask.index, subtask.phase, attempts, inputs or {}, outputs, None, usage=usage)

    def _outputs(self, subtask: Subtask, record: Commit) -> _Values:
        index, attempt = subtask.index, subtask.attempt
        with reading_result(index):
            if self.output_types:
                if missing := sorted(self.output_types.keys() - record.outputs.keys()):
                    raise ValueError(f"its record has no output {missing[0]!r}")
                return checked_outputs(self.archive, index, attempt, record, self.output_types)
            if self.is_over_agents and record.stdout is None:
                return dict(record.outputs)
            return self._stdout(index, attempt, record)

    def _stdout(self, index: int, attempt: int, commit: Commit) -> _Values:
        committed = commit.files.get(STDOUT_FILE) or Checksum()
        if committed.size > MAX_STDOUT_BYTES:
            self.archive.check_stdout_size(*(commit.home or (index, attempt)), committed)
            return Printed(stdout=None, omitted=_OMITTED)
        data = bytearray()
        for chunk in self.archive.stdout(index, attempt, commit):
            data += chunk
            # A record from before checksums has no size.
            if len(data) > MAX_STDOUT_BYTES and not committed.size:
                return Printed(stdout=None, omitted=_OMITTED)
        return Printed(stdout=data.decode(errors="surrogateescape"))


def error_of(archive: Archive, subtask: Subtask) -> str | None:
    return failure_of(archive, subtask)[0]


def failure_of(archive: Archive, subtask: Subtask) -> tuple[str | None, Usage]:
    """Return the error of a subtask that has not succeeded, and what its last attempt used if it failed."""
    cause = subtask.cause or None
    if cause is None or subtask.phase is not SubtaskPhase.FAILED:
        return cause, _UNKNOWN
    try:
        record = archive.record(subtask.index, subtask.attempt)
    except ValueError as error:
        return f"{cause} (no detail: {error})", _UNKNOWN
    usage = Usage.of(record.span if record else None)
    if not isinstance(record, ErrorRecord) or not record.message:
        return cause, usage
    return record.message if record.message.startswith(cause) else f"{cause}: {record.message}", usage
