"""Reads what a map's items ask for from their rows: to check them, and for the rounds of a running map."""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from arraynode.background import InBackground
from arraynode.core.phases import MapPhase
from arraynode.core.sizes import NO_SIZES, ItemSizes, Size, for_slots
from arraynode.core.spec import ArraySpec, Rows
from arraynode.core.status import Status
from arraynode.storage.inputs.staging import task_and_prefix
from arraynode.storage.repeated import RepeatedWork
from copilot.formats.table import ItemTable


def sizes_in(spec: ArraySpec, rows: Rows | None = None, worker_seconds: float = math.inf) -> ItemSizes:
    """Read the sizes in `rows`, or else in the spec's lists. Raises ValueError for a wrong value."""
    sizes = ItemSizes(spec.size_placeholders, worker_seconds)
    if spec.size_placeholders and spec.task:
        if rows is None:
            lists = {} if spec.has_late_rows else spec.lists or {}
            rows = (dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True))
        constants = spec.task.constants
        sizes.add(enumerate({**constants, **row} for row in rows))
    return sizes


def size_of_first_job(spec: ArraySpec, rows: Rows, worker_seconds: float = math.inf) -> Size:
    """For a preview of a map that has items: the size of its first batch, or of its workers."""
    sizes = sizes_in(spec, rows, worker_seconds)
    if spec.batch == "auto":
        return for_slots(sizes.of_slot, spec.slots)
    return sizes.of(range(min(spec.batch_size, spec.size)))


def check_stored_sizes(spec: ArraySpec, size: int) -> None:
    """Raise ValueError if a stored row has no size where the spec's placeholders look for one."""
    rows = ItemTable(task_and_prefix(spec)[1]).rows_between(0, size)
    ItemSizes(spec.size_placeholders).add((index, row) for index, row in enumerate(rows) if row)


class SizeReader:
    """Sizes are not in the status, so each node reads them again, in the background."""

    def __init__(self, submit: InBackground, worker_seconds: float) -> None:
        self.work, self._worker_seconds = RepeatedWork(submit), worker_seconds
        self._sizes = NO_SIZES

    def advance(self, spec: ArraySpec, status: Status, now: float) -> ItemSizes | None:
        """Return None until the size of each item that may be in flight is known."""
        work, is_running = self.work, status.phase is MapPhase.RUNNING
        if work.begin((status.generation, is_running, spec.size_placeholders)):
            self._sizes = ItemSizes(spec.size_placeholders, self._worker_seconds) if is_running else NO_SIZES
        work.result()
        if not is_running:
            return NO_SIZES
        if work.is_running:
            return None
        sizes = self._sizes
        unknown: Sequence[int] = range(sizes.count, status.size)
        if spec.has_late_rows:
            # Only admitted items are waited for, or a stream that keeps growing would hold up every round.
            admitted = [index for index in status.columns.held.nonzero() if not sizes.has(index)]
            # A chained map's rows come in any order, and only an item that was admitted surely has one.
            unknown = unknown if admitted and not spec.upstreams else admitted
        if not unknown:
            return sizes
        work.start(partial(_read, sizes, task_and_prefix(spec)[1], unknown), now)
        return None


def _read(sizes: ItemSizes, prefix: str, indexes: Sequence[int]) -> None:
    table = ItemTable(prefix)
    rows: Iterable[tuple[int, dict[str, Any] | None]] = table.rows_at(indexes)
    if isinstance(indexes, range):
        rows = enumerate(table.rows_between(indexes.start, indexes.stop), indexes.start)
    # For a row that is missing, `row` raises the error that says so.
    sizes.add((index, row or table.row(index)) for index, row in rows)
