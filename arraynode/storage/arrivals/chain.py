"""A chained map's rows, from the results of its upstream maps."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

from attrs import frozen

from arraynode.core.intake import Intake
from arraynode.core.phases import SubtaskPhase
from arraynode.core.selection import Selection
from arraynode.core.sizes import size_of
from arraynode.core.spec import ArraySpec
from arraynode.core.status import Status, Subtask
from arraynode.core.upstream import Outputs
from arraynode.items.source import row_checker
from arraynode.storage.inputs.staging import task_and_prefix
from arraynode.storage.results.reading import Printed, passed_on, results_at
from copilot import storage
from copilot.formats.values import checked, map_files


@frozen
class _SavedUpstream:
    spec: ArraySpec
    status: Status

    @classmethod
    def read(cls, outputs: Outputs, at_least: int) -> Self:
        saved: Any = outputs.read() if outputs.read else None
        if saved is None:
            raise ValueError(f"the upstream map {outputs.folder or outputs.uid} is not found")
        size = None if saved.status.source and outputs.size is None else saved.status.size
        has_shrunk = saved.status.done and saved.status.size < at_least
        if (saved.status.uid, size) != (outputs.uid, outputs.size) or has_shrunk:
            raise ValueError(
                f"another map has taken the place of the upstream {outputs.folder or outputs.uid}"
            )
        return cls(saved.spec, saved.status)

    def in_phase(self, items: Selection, size: int, phase: SubtaskPhase) -> Selection:
        """Select among the items of a downstream map, whose `size` may differ while either map is open."""
        return self.status.columns.phase.where(items.resized(self.status.size), phase.value).resized(size)

    def failure(self, subtask: Subtask) -> str:
        """Return why the subtask will give no result, or "" if it has a result or still may."""
        if subtask.phase is SubtaskPhase.FAILED:
            return f"upstream {self.spec.name} failed: {subtask.cause}"
        if self.status.done and subtask.phase is not SubtaskPhase.SUCCEEDED:
            return f"upstream {self.spec.name} ended with no result: {self.status.reason or subtask.cause}"
        return ""

    def outputs(self, indexes: Sequence[int]) -> Iterator[Mapping[str, Any]]:
        try:
            for result in results_at(self.spec, self.status, indexes):
                yield passed_on(result.outputs or {})
        except ValueError as error:
            raise ValueError(f"upstream {self.spec.name}: {error}") from error


class Chain:
    """The upstream maps as they are saved now. Raises ValueError if one of them is gone or replaced."""

    def __init__(self, spec: ArraySpec, size: int) -> None:
        self._spec, self._size = spec, size
        references = {(each.uid, each.folder): each for each in spec.upstreams.values()}
        self._maps = {key: _SavedUpstream.read(each, size) for key, each in references.items()}

    def growth(self) -> Intake:
        maps = sorted(self._maps.values(), key=lambda each: (each.status.size, each.status.open))
        shortest, longest = maps[0], maps[-1]
        size, name = shortest.status.size, shortest.spec.name
        if not shortest.status.open and longest.status.size > size:
            detail = f"upstream {name} has {size:,} items, and {longest.spec.name} has more"
            return Intake(size=size, error=f"mapped lists must be equally long: {detail}")
        for each in maps:
            if each.status.open and each.status.done and each.status.size == size:
                cause = f"upstream {each.spec.name} ended before its source did: {each.status.reason}"
                return Intake(size=size, error=cause)
        return Intake(size=size, ended=not any(each.status.open for each in maps))

    def decided(self, items: Selection) -> Selection:
        """Select the items that have all their upstream results, or that will never have one of them."""
        shortest = min(each.status.size for each in self._maps.values())
        complete = known = items.resized(shortest).resized(self._size)
        lacking = Selection()
        for each in self._maps.values():
            succeeded = each.in_phase(known, self._size, SubtaskPhase.SUCCEEDED)
            complete &= succeeded
            lacking |= (
                known - succeeded
                if each.status.done
                else each.in_phase(known, self._size, SubtaskPhase.FAILED)
            )
        return complete | lacking

    def failures(self, decided: Sequence[int]) -> dict[int, str]:
        """Return why each item cannot run, or "" if it can."""
        columns = [map(each.failure, each.status.subtasks_at(decided)) for each in self._maps.values()]
        return {
            index: next(filter(None, causes), "") for index, *causes in zip(decided, *columns, strict=True)
        }

    def rows(self, indexes: Sequence[int], cwd: str) -> Iterator[dict[str, Any] | str]:
        """Yield each item's row, or why it has none. All their upstream items must have succeeded."""
        task, references = task_and_prefix(self._spec)[0], self._spec.upstreams
        lists = {name: each for name, each in (self._spec.lists or {}).items() if isinstance(each, Sequence)}
        types, check = task.signature.inputs, row_checker(task, cwd, lists)
        streams = {key: each.outputs(indexes) for key, each in self._maps.items()}
        for index in indexes:
            outputs = {key: next(stream) for key, stream in streams.items()}
            if any(isinstance(each, Printed) and "omitted" in each for each in outputs.values()):
                yield "its upstream printed too much: pass large data as a file"
                continue
            try:
                row = check({name: column[index] for name, column in lists.items()})
                for name, each in references.items():
                    found = outputs[each.uid, each.folder]
                    if each.name not in found:
                        raise ValueError(f"its upstream has no output {each.name!r}")
                    row[name] = map_files(checked(found[each.name], types[name]), types[name], full_path)
                if placeholders := self._spec.size_placeholders:
                    size_of(placeholders, {**task.constants, **row})
            except ValueError as error:
                raise ValueError(f"item {index}: {error}") from None
            yield row


def full_path(path: str, _kind: str) -> str:
    return storage.absolute(path)
