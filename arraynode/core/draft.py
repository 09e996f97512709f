"""A status while a round changes it: the only mutable form of a map's state, and never shared."""

from collections import defaultdict
from collections.abc import Iterable

from attrs import evolve

from arraynode.core.columns import Row
from arraynode.core.errors import storable
from arraynode.core.packed import PackedArray
from arraynode.core.phases import MOVES, MapPhase, SubtaskPhase, check_move
from arraynode.core.selection import Selection
from arraynode.core.status import Status

_SOURCES = {new: [old.value for old in SubtaskPhase if new in MOVES[old]] for new in SubtaskPhase}


class Draft:
    """Subtasks that fare alike are changed together, as a selection. Any other is changed as a row."""

    def __init__(self, status: Status) -> None:
        self.base = status
        self.phase = status.phase
        self.reason = status.reason
        self.waiting = ""
        self.claim, self.abandoned = status.claim, status.abandoned
        self.size, self.source, self.workers = status.size, status.source, status.workers
        self.causes = list(status.causes)
        self.backoffs = {batch: until_ms for until_ms, batches in status.backoffs for batch in batches}
        self.columns = status.columns
        self.moved: list[Selection] = []
        """The subtasks that have news for the sink."""
        self._moved_rows: list[int] = []
        self._changed: dict[int, Row] = {}

    def move(self, row: Row, phase: SubtaskPhase) -> None:
        check_move(row.phase, phase, row.index)
        row.phase = phase
        self._moved_rows.append(row.index)
        self._changed[row.index] = row

    def touch(self, row: Row) -> None:
        """Keep a change to a row that is no news to the sink."""
        self._changed[row.index] = row

    def flush(self) -> None:
        """Write the changed rows to the columns, which can then be counted and searched."""
        if self._changed:
            self.columns = self.columns.with_rows(self._changed.values())
            self._changed.clear()
        if self._moved_rows:
            self.moved.append(self.select(self._moved_rows))
            self._moved_rows.clear()

    def grow(self, size: int) -> None:
        self.size, self.columns = size, self.columns.grown(size)
        self.moved = [subtasks.resized(size) for subtasks in self.moved]

    def select(self, indexes: Iterable[int]) -> Selection:
        return Selection.of(self.size, indexes)

    def select_runs(self, runs: Iterable[range]) -> Selection:
        return Selection.of_runs(self.size, runs)

    def in_phase(self, subtasks: Selection, *phases: SubtaskPhase) -> Selection:
        return self.columns.phase.where(subtasks, *[phase.value for phase in phases])

    def move_all(self, subtasks: Selection, phase: SubtaskPhase, **values: int) -> None:
        """Move the subtasks to a phase, and set the columns that `values` names."""
        if not subtasks:
            return
        for index in subtasks - self.columns.phase.where(subtasks, *_SOURCES[phase]):
            check_move(self.columns.phases([index])[0], phase, index)
        self.fill(subtasks, phase=phase.value, **values)
        self.moved.append(subtasks)

    def fill(self, subtasks: Selection, **values: int) -> None:
        """Give columns, by name, one value for all these subtasks."""
        if subtasks:
            filled = {
                name: getattr(self.columns, name).fill(subtasks, value) for name, value in values.items()
            }
            self.columns = evolve(self.columns, **filled)

    def clear(self, column: str) -> None:
        if getattr(self.columns, column).largest():
            self.columns = evolve(self.columns, **{column: PackedArray.flags(self.size)})

    def count(self, phase: SubtaskPhase) -> int:
        return self.columns.phase.count(phase.value)

    def move_map(self, phase: MapPhase, reason: str = "") -> None:
        check_move(self.phase, phase)
        self.phase, self.reason = phase, storable(reason)

    def freeze(self) -> Status:
        self.flush()
        due_at = defaultdict(list)
        for batch, until_ms in sorted(self.backoffs.items()):
            due_at[until_ms].append(batch)
        return evolve(
            self.base,
            phase=self.phase,
            reason=self.reason,
            waiting=storable(self.waiting),
            claim=self.claim,
            abandoned=self.abandoned,
            size=self.size,
            source=self.source,
            workers=self.workers,
            causes=tuple(self.causes),
            backoffs=tuple((until_ms, tuple(due_at[until_ms])) for until_ms in sorted(due_at)),
            columns=self.columns,
        )
