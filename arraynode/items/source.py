"""A stream of rows that is read in the background, and outlasts the nodes and generations of its map."""

import inspect
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from arraynode.core.spec import MAX_ITEMS, Rows
from arraynode.core.task import Task
from arraynode.items.columns import Column


def row_checker(
    task: Task, cwd: str | None, names: Iterable[str] | None = None
) -> Callable[[object], dict[str, Any]]:
    """Return a function that checks a row of the mapped inputs, or of `names`, as a list is checked.

    Local files must exist, relative to `cwd`. If `cwd` is None, they are not looked for.
    """
    types = task.signature.inputs
    wanted = [name for name in types if name not in task.constants] if names is None else list(names)
    is_here = cwd is not None and os.path.abspath(cwd) == os.getcwd()
    columns = {name: Column(types[name], "" if is_here else None) for name in wanted}
    # These columns only check that files exist: they join paths to `cwd`, and the table keeps paths as given.
    elsewhere = {name: Column(types[name], cwd) for name in wanted if types[name].has_files and not is_here}

    defaults = task.function.defaults if task.function else {}

    def check(row: object) -> dict[str, Any]:
        if not isinstance(row, Mapping):
            raise ValueError(f"a row must be a mapping of the inputs' names to values, not {row!r:.60}")
        if row.keys() != columns.keys() and (row := {**defaults, **row}).keys() != columns.keys():
            raise ValueError(f"it has the inputs {list(row)!r:.100}, and the task takes {wanted!r:.100}")
        values = {}
        for name, column in columns.items():
            try:
                values[name] = column.value(row[name])
                if name in elsewhere:
                    elsewhere[name].value(row[name])
            except ValueError as error:
                raise ValueError(f"input {name!r}: {error}") from None
        return values

    return check


def _is_started_generator(rows: Rows) -> bool:
    return inspect.isgenerator(rows) and inspect.getgeneratorstate(rows) != inspect.GEN_CREATED


class Reading:
    """One pass over a stream, from its first row. One thread reads, while another stores what was read."""

    def __init__(self, rows: Rows) -> None:
        self._rows: Rows = rows
        self._lock = threading.Lock()
        self.storing = threading.Lock()
        self.on_news: Callable[[], None] = lambda: None
        """The callback for a row that arrives while no other row waits to be stored."""
        self.unstored: deque[dict[str, Any]] = deque()
        """The rows from `stored` up to `taken`."""
        self.stored = self.taken = 0
        self.limit = 0
        """The index at which reading stops."""
        self.ended = False
        self.error = ""
        """Why the stream broke off. It is kept, since a generator that has raised seems to have ended."""

    @property
    def can_read(self) -> bool:
        return self.taken < self.limit and not (self.ended or self.error or self._lock.locked())

    def read(self, check: Callable[[object], dict[str, Any]]) -> None:
        """Take rows up to the limit, however long the stream blocks. `check` copies a row, or refuses it."""
        with self._lock:
            while self.taken < self.limit and not (self.ended or self.error):
                self._take(check)
                if len(self.unstored) == 1:
                    self.on_news()

    def mark_stored(self, count: int) -> None:
        for _ in range(count):
            self.unstored.popleft()
        self.stored += count

    def _take(self, check: Callable[[object], dict[str, Any]]) -> None:
        if not self.taken and _is_started_generator(self._rows):
            # The rest of a generator that has been read from could pass for the whole stream.
            self.error = "the source is a generator that has been read from: give a new one"
            return
        try:
            if not isinstance(self._rows, Iterator):
                self._rows = iter(self._rows)
            row = next(self._rows)
        except StopIteration:
            self.ended = True
            return
        except BaseException as error:
            cause = error if isinstance(error, ValueError) else f"{type(error).__name__}: {error}"
            self.error = f"the source broke off at item {self.taken}: {cause}"
            return
        try:
            if self.taken >= MAX_ITEMS:
                raise ValueError(f"a map takes at most {MAX_ITEMS:,} items")
            self.unstored.append(check(row))
            self.taken += 1
        except Exception as error:
            self.error = f"item {self.taken}: {error}"


class RowSource:
    """A stream to use as a spec's `items`. Until it is given rows, its map stays open and waits.

    Whoever calls `give` or `give_up` then wakes the map.
    """

    def __init__(self, rows: Rows | None = None) -> None:
        self.reading = None if rows is None else Reading(rows)
        self.is_given_up = False

    def __iter__(self) -> Iterator[Mapping[str, Any]]:
        raise TypeError("only its map reads a RowSource")

    def give(self, rows: Rows) -> None:
        """Start again with these rows. They must begin with the rows that the map has already stored."""
        self.pause()
        self.reading, self.is_given_up = Reading(rows), False

    def give_up(self) -> None:
        """Declare that no more rows will come. The stored rows finish, and the map fails as cut short."""
        self.pause()
        self.is_given_up = True

    def pause(self) -> None:
        """Take no more rows until the map's next round."""
        if self.reading:
            self.reading.limit = 0
