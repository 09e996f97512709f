"""Takes an open map's rows from its source, a bounded way ahead of the items that were admitted."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from arraynode.background import InBackground
from arraynode.core.intake import Intake
from arraynode.core.sizes import size_of
from arraynode.core.spec import ArraySpec, Rows
from arraynode.core.status import Status
from arraynode.items.source import Reading, RowSource, row_checker
from arraynode.storage.inputs.staging import RowWriter, task_and_prefix
from arraynode.storage.prefix.owner import check_owner, own_table
from arraynode.storage.records.archive import LostResult
from arraynode.storage.repeated import RepeatedWork

WINDOW = 4096
"""The most rows that are taken beyond the items admitted, unless two jobs for each slot need more."""
CUT_SHORT = "the stream was cut short: give its source again to go on"


def window_of(spec: ArraySpec) -> int:
    return max(WINDOW, 2 * spec.parallelism * spec.batch_size)


class RowStream:
    """The source of one open map, through all its generations.

    Rows are stored through `submit`, which counts as work on storage. They are read through `background`,
    since a source may block for ever.
    """

    def __init__(
        self,
        spec: ArraySpec,
        submit: InBackground,
        background: InBackground,
        wake: Callable[[], None],
        cwd: str,
    ) -> None:
        self._background, self._wake = background, wake
        self._check = row_checker(task_and_prefix(spec)[0], cwd)
        self._size_placeholders = spec.size_placeholders
        self._constants = task_and_prefix(spec)[0].constants
        self._storing = RepeatedWork(submit)
        self._reader: Future[None] | None = None
        self._items: object = None
        self._source = RowSource()
        self._source.give_up()

    def pause(self) -> None:
        self._source.pause()

    def advance(self, spec: ArraySpec, status: Status, writer: RowWriter, now: float) -> Intake:
        source, storing = self._source_of(spec), self._storing
        self._size_placeholders = spec.size_placeholders
        reading, is_given_up = source.reading, source.is_given_up
        if storing.begin((status.generation, reading)):
            self._reader = None
        # `found` is how many rows were in storage when this generation, or this pass over the source, began.
        at_least = max(status.size, reading.stored if reading else 0)
        found = storing.once(partial(_count_rows, writer, at_least), now)
        if found is None:
            return Intake(error=storing.error, waiting=storing.waiting)
        storing.result()
        if reading is None:
            error, waiting = (CUT_SHORT, "") if is_given_up else ("", "its source has not been given")
            return Intake(size=found, error=error, waiting=waiting)

        if storing.error or is_given_up:
            source.pause()
        else:
            self._read(reading, status, window_of(spec))
        # The reader goes on meanwhile, so its end is noted before its rows are counted.
        ended, error = reading.ended and not is_given_up, reading.error or CUT_SHORT * is_given_up
        if reading.stored < reading.taken or storing.is_running:
            storing.start(partial(_store, reading, writer, spec.uid), now)
            return Intake(size=reading.stored, error=storing.error, waiting=storing.waiting)
        if ended and reading.stored < found:
            return Intake(size=reading.stored, error=_ended_early(reading.stored, found))
        return Intake(size=max(reading.stored, found if error else 0), ended=ended, error=error)

    def _checked(self, row: object) -> dict[str, Any]:
        values = self._check(row)
        if placeholders := self._size_placeholders:
            size_of(placeholders, {**self._constants, **values})
        return values

    def _source_of(self, spec: ArraySpec) -> RowSource:
        if spec.items is not None and spec.items is not self._items:
            self.pause()
            self._items = rows = spec.items
            self._source = rows if isinstance(rows, RowSource) else RowSource(rows)  # type: ignore[arg-type]
        return self._source

    def _read(self, reading: Reading, status: Status, window: int) -> None:
        limit = min(status.size - status.columns.due.count(1), reading.stored) + window
        # The limit moves in long steps, so that a quick source fills large segments.
        if not 0 <= limit - reading.limit < window // 2:
            reading.limit = limit
        reading.on_news = self._wake
        if reading.can_read and (self._reader is None or self._reader.done()):
            self._reader = self._background(partial(reading.read, self._checked))
            self._reader.add_done_callback(lambda _: reading.on_news())


def check_replay(spec: ArraySpec, status: Status, rows: Rows, cwd: str = "") -> None:
    """Read a sealed map's source again, to its end. Raises ValueError if a stored row differs."""
    table, reading = own_table(spec, status), Reading(rows)
    # This checks that no row is missing, so that `add` below only compares.
    _count_rows(RowWriter(spec), status.size)
    check = row_checker(task_and_prefix(spec)[0], cwd)
    while not reading.ended:
        reading.limit = min(reading.stored + WINDOW, status.size + 1)
        reading.read(check)
        if reading.taken > status.size:
            raise ValueError(f"the source has more than the {status.size:,} items with which it ended before")
        table.add(dict(enumerate(reading.unstored, reading.stored)))
        reading.mark_stored(len(reading.unstored))
        if reading.error:
            raise ValueError(reading.error)
    if reading.stored < status.size:
        raise ValueError(_ended_early(reading.stored, status.size))


def _ended_early(count: int, stored: int) -> str:
    return f"the source ended after {count:,} items, but {stored:,} are stored"


def _count_rows(writer: RowWriter, at_least: int) -> int:
    if (size := writer.count()) < at_least:
        raise LostResult(f"the item table under {writer.prefix} has {size:,} items, not {at_least:,}")
    return size


def _store(reading: Reading, writer: RowWriter, uid: str) -> None:
    check_owner(writer.prefix, uid)
    # A node that was replaced may still be storing the same rows.
    with reading.storing:
        for count in writer.add(dict(enumerate(reading.unstored.copy(), reading.stored))):
            reading.mark_stored(count)
