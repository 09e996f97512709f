"""Where a simulated map's items come from, and the checks of each kind. The map runs the real intake."""

from concurrent.futures import Future

from arraynode.core.upstream import Outputs
from arraynode.hosting.stores.store import SavedMap
from arraynode.items.source import RowSource
from copilot.formats.table import ItemTable
from tests.simulation import bucket
from tests.simulation.checker import FINAL, require


class Listed:
    """Items that are known from the start."""

    may_cut_short = False
    """Something has happened in this generation for which the map may fail while it is open."""

    may_be_unreadable = False

    def __init__(self, size):
        self.values = bucket.first_values(size)
        self.items = {"x": self.values}

    def value(self, index):
        return self.values[index]

    def may_fail_unrun(self, index):
        return False

    def may_lack_input(self, subtask):
        return False

    def launching(self, index):
        pass

    def new_generation(self):
        pass

    def status_saved(self, status, subtasks):
        require(status.size == len(self.values) and not status.open, "a list is sealed from the start")

    def before_round(self, spec):
        pass

    def was_cut_short(self, status):
        """The map has failed for no other cause."""


class Pass:
    """One run of a generator: its rows, and then its `ending`."""

    def __init__(self, values, ending, on_take):
        self.values, self.ending, self._on_take = values, ending, on_take
        self.arrived = self.taken = 0
        """The ending arrives as one more row would."""
        self.has_stopped = False

    def __iter__(self):
        return self

    def __next__(self):
        if self.has_stopped:
            raise StopIteration
        if self.taken < len(self.values):
            self.taken += 1
            self._on_take(self.taken)
            return {"x": self.values[self.taken - 1]}
        self.has_stopped = True
        if self.ending == "wrong row":
            return {"x": "no number"}
        raise StopIteration if self.ending == "end" else OSError("injected fault")


class Reader:
    """Stands for the thread that reads a pass, and blocks until the next row has arrived."""

    def __init__(self, reading, read, rows):
        self._reading, self._read, self._rows = reading, read, rows
        self.future = Future()
        self._awaited = 0
        """The number of the row that it blocks for, from 1. A new node's reader may get that row first."""

    def go_on(self):
        """Returns whether it is blocked. It takes the row that it waits for, even past a new limit."""
        if not self.future.done():
            reading, limit = self._reading, self._reading.limit
            wanted = max(limit, self._awaited)
            reading.limit = min(wanted, self._rows.arrived)
            self._read()
            reading.limit = limit
            if reading.taken < wanted and not self._rows.has_stopped:
                self._awaited = reading.taken + 1
            else:
                self.future.set_result(None)
        return not self.future.done()


class Streamed(Listed):
    """Rows that arrive over time. Each host is given the stream again, or another, or none."""

    def __init__(self, size, ending, prefix):
        self.size, self.ending, self.prefix = size, ending, prefix
        self.window, self._readers = bucket.WINDOW, []
        self.items, self.current, self.passes = RowSource(), None, []
        self.values, self._writes_seen = [], None
        """The rows that have been seen in storage."""
        self.admitted = self.most_ahead = 0
        self.was_absent = False
        self.is_checked = lambda: True

    def replay(self, how, *, is_new_host):
        self.look()
        if is_new_host:
            self.items, self._readers = RowSource(), []
        self.current = None
        if how == "absent":
            self.items.give_up()
            self.may_cut_short = self.was_absent = True
        elif how != "later":
            values = bucket.first_values(max(0, self.size + {"shorter": -2, "longer": 1}.get(how, 0)))
            if how == "different":
                values[self.size // 2 :] = [value + 100 for value in values[self.size // 2 :]]
            self.current = Pass(values, "end" if how == "mended" else self.ending, self._taking)
            self.passes.append(self.current)
            self.items.give(self.current)

    def arrive(self, rows):
        if self.current:
            self.current.arrived += rows

    def start_reader(self, reading, read):
        self._readers.append(reader := Reader(reading, read, self.current))
        reader.go_on()
        return reader.future

    def before_round(self, spec):
        self.window = max(self.window, 2 * spec.parallelism * spec.batch)
        self._readers = [reader for reader in self._readers if reader.go_on()]
        self.look()

    def _taking(self, count):
        self.most_ahead = max(self.most_ahead, count - self.admitted)

    def look(self):
        # The reader takes any exception for its source's, so the window is judged here.
        require(self.most_ahead <= self.window, "the reader stays within its window", self.most_ahead)
        if self._writes_seen != bucket.Bucket.writes and self.is_checked():
            self._writes_seen = bucket.Bucket.writes
            try:
                stored = [row["x"] for row in ItemTable(self.prefix).rows()]
            except FileNotFoundError:
                stored = []
            require(stored[: len(self.values)] == self.values, "a stored row never changes", stored)
            is_given = any(each.values[: each.taken][: len(stored)] == stored for each in self.passes)
            require(is_given or not stored, "the stored rows are one source's", stored)
            self.values = stored
        if (current := self.current) and not self.may_cut_short:
            differs = current.values[: len(self.values)] != self.values
            self.may_cut_short = differs or (current.has_stopped and current.ending != "end")

    def new_generation(self):
        self.may_cut_short = self.items.is_given_up

    def was_cut_short(self, status):
        if self.passes == [self.current] and not self.was_absent:
            is_kept = status.size == self.size and f"item {self.size}" in status.reason
            require(is_kept, "the rows before a break are kept, and its place is named", status)

    def status_saved(self, status, subtasks):
        self.look()
        begun = [each.index for each in subtasks if each.phase.label != "pending"]
        # A retry of only some items leaves the others out, so they do not hold the reader back.
        self.admitted = max(self.admitted, status.size if status.partial else len(begun))
        if not self.is_checked():
            return
        require(status.size <= len(self.values), "the size never exceeds the stored rows", status)
        if not status.open:
            whole = [each.values for each in self.passes if each.has_stopped and each.ending == "end"]
            is_whole = self.values in whole and status.size == len(self.values)
            require(is_whole, "only a source that ended seals", status, self.values)


class Chained(Listed):
    """The outputs of another world's map."""

    def __init__(self, upstream):
        self.upstream = upstream
        spec = upstream.spec
        size = None if spec.open else spec.size
        self.items = {"x": Outputs(uid=spec.uid, name="y", type="str", size=size, read=self._read)}
        self.new_generation()

    def _read(self):
        return SavedMap(spec=self.upstream.spec, status=self.upstream.status)

    def value(self, index):
        """None while the upstream item has no saved success."""
        return self.upstream.storage.outputs.get(index)

    def new_generation(self):
        self.lacking, self.may_cut_short = set(), False
        self.before_round(None)

    def before_round(self, spec):
        status, saved = self.upstream.status, self.upstream.checker.saved
        for index, (phase, _) in saved.subtasks.items():
            if phase == "failed" or (status.done and phase != "succeeded"):
                self.lacking.add(index)
        self.may_cut_short |= status.open and saved.phase in FINAL

    @property
    def may_be_unreadable(self):
        return self.upstream.storage.is_anothers

    def may_fail_unrun(self, index):
        return index in self.lacking

    def may_lack_input(self, subtask):
        return subtask.phase.label != "succeeded"

    def left_waiting(self, status):
        """The items of a live map that have not begun, though their upstream's success is saved."""
        if status.phase.final or status.partial:
            return []
        begun = {each.index for each in status.subtasks() if each.phase.label != "pending"}
        above = self.upstream.status.subtasks()
        return [each.index for each in above if each.phase.label == "succeeded" and each.index not in begun]

    def launching(self, index):
        require(self.value(index), "a chained item waits for its upstream's success", index)

    def status_saved(self, status, subtasks):
        above = self.upstream.status
        require(status.size <= above.size, "the size never exceeds the stored rows", status, above)
        is_whole = not above.open and status.size == above.size
        require(status.open or is_whole, "only a source that ended seals", status, above)
