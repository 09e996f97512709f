"""Records what each success of a map was made from.

Sources are marked before any attempt of an item, and *settled* soon after its success is saved. Both are
stored, so the next host settles what this host has left.
"""

import logging
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial

from arraynode.core.phases import SubtaskPhase
from arraynode.core.spec import ArraySpec
from arraynode.core.status import Status, Subtask
from arraynode.storage.inputs.staging import given_table, outdated_copies, task_and_prefix
from arraynode.storage.records.archive import Archive, LostResult
from arraynode.storage.scan import FailureLimit, Scan
from arraynode.storage.sources.named import FUNCTION, INDEX, UNCHECKED, HostObserver, NamedPath, NamedSources
from arraynode.storage.sources.pages import (
    PAGE_LENGTH,
    Opening,
    OwnMarks,
    SourcePage,
    SourcePages,
    Success,
    by_page,
)
from arraynode.storage.sources.settling import Settling, Writes
from arraynode.storage.surroundings import Surroundings
from copilot import storage
from copilot.formats import layout
from copilot.formats.records import Commit, Span
from copilot.sources.observer import MadeFrom, Stamps, described
from copilot.sources.stamps import ABSENT, UNKNOWN, Sighting, Stamp

log = logging.getLogger(__name__)

LOST = MadeFrom({"record:the record of their sources": UNKNOWN}, {})
_TAKEN_FOR_A_LOG = (
    "%s: the tasks seem to write %r, so a change to that file reruns nothing. "
    "If they read it, name it with --depends-on or depends_on"
)
_SCRIPT_BYTES = 1 << 20
_BEGUN = (SubtaskPhase.QUEUED, SubtaskPhase.RUNNING, SubtaskPhase.SUCCEEDED)


class SourceBook:
    """The record of sources, for one generation under one host or for one request. Threads may share it."""

    def __init__(
        self, spec: ArraySpec, status: Status, surroundings: Surroundings, *, is_read_only: bool = False
    ) -> None:
        self.named, self.surroundings = NamedSources(spec, surroundings), surroundings
        self._spec, self._inherited = spec, status
        self._task, self._prefix = task_and_prefix(spec)
        folder = layout.sources_folder(self._prefix, status.renewal)
        self.pages = SourcePages(folder, is_read_only=is_read_only)
        self._lock, self._is_open = threading.RLock(), False
        self._stored: Opening | None = None
        self._ours: Stamps | None = None
        """The shared sources as this host found them, for the attempts that it starts on its own machine."""
        self._writes = Writes(set())
        self._unreachable = FailureLimit(
            "an input is out of this host's reach, so a change of it is not seen"
        )

    @property
    def written(self) -> set[str]:
        """The labels of the files that tasks write, which do not count as sources."""
        return self._writes.written

    @property
    def cwd(self) -> str:
        """The folder in which the stored results were made."""
        return (self._stored and self._stored.cwd) or self._observer().cwd

    def load(self, scan: Scan) -> None:
        """Read the record. A map that is older than such records gets a record of the present sources."""
        with self._lock:
            if self._stored or self.named.is_empty:
                return
            if (stored := self.pages.read_opening()) is None:
                stored = self._adopt(scan) if self._inherited.has_begun else Opening(-1, "", {})
            self._stored, self._writes = stored, Writes(set(stored.written))

    def open(self, scan: Scan, written: Iterable[str] = (), suspects: Iterable[str] = ()) -> None:
        """Stamp the shared sources for the attempts that are to come."""
        with self._lock:
            self.load(scan)
            if self._is_open or (stored := self._stored) is None:
                return
            status, observer = self._inherited, self._observer()
            stamps = now = self._shared_now()
            if status.has_begun and stored.generation == status.generation:
                # A job keeps the environment of the host that started it, and no record names that host.
                unsure = filter(_is_from_environment, stored.stamps)
                differing = observer.changed({label: stored.stamps[label] for label in unsure})
                stamps = {**stored.stamps, **dict.fromkeys(differing, UNKNOWN)}
            else:
                for page in by_page(status.columns.phase.find(SubtaskPhase.SUCCEEDED.value)):
                    self.settled(status, page, scan)
            self.written.update(written)
            self._writes.suspects.update(suspects)
            self.pages.write_opening(
                opening := Opening(status.generation, observer.cwd, stamps, self.written)
            )
            self._stored, self._is_open = opening, True
            self._ours = None if self.surroundings.outlives_host else now

    def mark(self, indexes: Iterable[int], scan: Scan) -> None:
        """Store the marks of some items' own files, before the items' next attempts."""
        if not self.named.has_own:
            return
        table, observer = given_table(self._prefix, self._task), self._observer()
        for page in by_page(indexes):
            paths = [(index, self.named.own(index, row)) for index, row in table.rows_at(page) if row]
            is_quick = all(storage.is_local(each.path) for _, own in paths for each in own.values())
            found = scan.each(partial(self._marks_of, observer), paths, is_quick=is_quick)
            marks = dict(found)
            for index in outdated_copies(self._spec, page, observer.cwd):
                marks[index] = {label: (path, "") for label, (path, _) in marks[index].items()}
            with self.pages.editing(page[0] // PAGE_LENGTH) as stored:
                stored.marks |= marks
                stored.is_changed = True

    def put(self, successes: dict[int, Success]) -> None:
        """Record the sources of results that were made earlier. They must be in ascending order of index."""
        for page in () if self.named.is_empty else by_page(successes):
            with self.pages.editing(page[0] // PAGE_LENGTH) as stored:
                stored.successes |= {index: successes[index] for index in page}
                stored.is_changed = True

    def settled(self, status: Status, successes: Sequence[int], scan: Scan) -> dict[int, MadeFrom]:
        """Return what some successes of one page were made from, and record those that have no record."""
        if self._stored is None:
            return dict.fromkeys(successes, MadeFrom({}, {}))
        number, subtasks = successes[0] // PAGE_LENGTH, status.subtasks_at(successes)
        with self.pages.editing(number) as page:
            known = {
                each.index: success.made_from
                for each in subtasks
                if (success := page.successes.get(each.index)) and success.attempt == each.attempt
            }
            unsettled = [each for each in subtasks if each.index not in known]
            before = SourcePage(dict(page.marks), is_damaged=page.is_damaged) if unsettled else page
        if unsettled:
            written = set(self.written)
            found = dict(self._settle(status, unsettled, before, scan))
            if written != self.written:
                for label in self.written - written:
                    log.warning(_TAKEN_FOR_A_LOG, self._spec.name, described(label))
                self._stored.written = self.written
                self.pages.write_opening(self._stored)
            with self.pages.editing(number) as page:
                for each in unsettled:
                    page.successes[each.index] = Success(each.attempt, found[each.index])
                    page.marks.pop(each.index, None)
                page.is_changed, page.is_damaged = True, False
            known |= found
        return known

    def shared_before_attempts(self) -> Stamps:
        stamps = self._stored.stamps if self._stored else {}
        return {label: stamp for label, stamp in stamps.items() if label not in self.written}

    def own_before_attempt(self, index: int) -> Stamps:
        """Return the marks that an unfinished item's own files had before its attempt."""
        with self.pages.editing(index // PAGE_LENGTH) as page:
            return {label: Stamp(mark, "") for label, (_, mark) in page.marks.get(index, {}).items()}

    def _settle(
        self, status: Status, subtasks: list[Subtask], page: SourcePage, scan: Scan
    ) -> Iterator[tuple[int, MadeFrom]]:
        assert self._stored is not None
        stored, indexes = self._stored, [each.index for each in subtasks]
        paths = self.named.shared(self._constants())
        settling = Settling(self._observer(), self.surroundings, paths, self._writes)
        count_marks = cache(lambda: Counter(mark for own in page.marks.values() for _, mark in own.values()))
        inherited = [index for index in indexes if index < self._inherited.size]
        phases = zip(inherited, self._inherited.columns.phases(inherited), strict=True)
        theirs = {index for index, phase in phases if phase in _BEGUN}
        origins = status.columns.generation.take(indexes), status.columns.cached.take(indexes)

        def settle(item: tuple[Subtask, int, int]) -> tuple[int, MadeFrom]:
            (index, _, attempt, _), generation, is_hit = item
            marks = page.marks.get(index, None if self.named.has_own else {})
            if marks is None or page.is_damaged or generation != stored.generation:
                return index, LOST
            before = self._ours if self._ours is not None and index not in theirs else stored.stamps
            span_of = partial(_span_of, archive, index, attempt)
            made = MadeFrom(settling.shared(before, span_of), settling.own(marks, span_of, count_marks))
            if (is_hit or self.named.is_reported) and (more := _commit_of(archive, index, attempt).made_from):
                made = MadeFrom({**made.shared, **more.shared}, {**made.own, **more.own})
            return index, made

        with Archive(self._prefix, self._spec.uid) as archive:
            items = zip(subtasks, *origins, strict=True)
            is_remote = any(
                not storage.is_local(path.path) for own in page.marks.values() for path, _ in own.values()
            )
            yield from scan.each(settle, items, is_quick=archive.is_local and not is_remote)

    def _adopt(self, scan: Scan) -> Opening:
        stamps = self._shared_now()
        status, observer, shared = self._inherited, self._observer(), {**stamps, UNCHECKED: UNKNOWN}
        self.mark(range(status.size), scan)
        for indexes in by_page(status.columns.phase.find(SubtaskPhase.SUCCEEDED.value)):
            with self.pages.editing(indexes[0] // PAGE_LENGTH) as page:
                for index, _, attempt, _ in status.subtasks_at(indexes):
                    marks = page.marks.pop(index, {}).items()
                    own = {
                        label: observer.with_content(observer.look_at_named(at)) for label, (at, _) in marks
                    }
                    page.successes[index] = Success(attempt, MadeFrom(shared, own))
                page.is_changed = True
        self.pages.write_opening(opening := Opening(status.generation, observer.cwd, stamps))
        return opening

    def _shared_now(self) -> Stamps:
        observer, stamps = self._observer(), dict[str, Stamp]()
        sightings = {
            label: self._look(observer, named)
            for label, named in self.named.shared(self._constants()).items()
        }
        for label in self.named.literal(observer):
            if label.startswith("variable:"):
                stamps[label] = observer.stamp(label)
            elif not observer.is_out_of_bounds(observer.path_of(label)):
                sightings[label] = observer.look(label)
        for label, sighting in sightings.items():
            if sighting.mark != ABSENT.mark:
                stamps[label] = observer.with_content(sighting)
                stamps |= {INDEX: UNKNOWN} if _reads_index(sighting) else {}
        stamps |= {label: observer.stamp(label) for label in self.named.declared(observer)}
        return stamps | ({FUNCTION: Stamp("", self._task.digest)} if self._task.digest else {})

    def _marks_of(
        self, observer: HostObserver, item: tuple[int, dict[str, NamedPath]]
    ) -> tuple[int, OwnMarks]:
        index, paths = item
        marks = {label: (named, self._look(observer, named).mark) for label, named in paths.items()}
        return index, {label: each for label, each in marks.items() if each[1] != ABSENT.mark}

    def _look(self, observer: HostObserver, named: NamedPath) -> Sighting:
        """Look at a path. A file that the host cannot see, or that is no source, counts as absent."""
        is_remote = named.kind and not storage.is_local(named.path)
        if not (is_remote and self._unreachable.is_reached):
            try:
                sighting = observer.look_at_named(named)
            except storage.StorageUnavailable as error:
                self._unreachable.fail(error)
            else:
                if is_remote:
                    self._unreachable.reset()
                if named.kind or sighting.mark == ABSENT.mark or not observer.is_out_of_bounds(named.path):
                    return sighting
        return Sighting(ABSENT.mark)

    def _observer(self) -> HostObserver:
        return HostObserver(self._spec, self.surroundings)

    def _constants(self) -> dict[str, object]:
        """Return the constants from the item table, since only the table has the value of a reduced list."""
        return dict(given_table(self._prefix, self._task).constants) if self._task.constants else {}


def _is_from_environment(label: str) -> bool:
    return label.startswith("variable:") or (label.startswith("program:") and "/" not in label)


def _reads_index(sighting: Sighting) -> bool:
    """Return whether the file is small, as a script is, and mentions the variable with the item's index."""
    if len(sighting.files) == 1 and sighting.files[0][2] <= _SCRIPT_BYTES:
        with suppress(OSError):
            return b"ARRAYNODE_INDEX" in storage.read_bytes(sighting.files[0][1])
    return False


def _commit_of(archive: Archive, index: int, attempt: int) -> Commit:
    try:
        return archive.commit(index, attempt)
    except LostResult:
        return Commit({}, made_from=LOST)


def _span_of(archive: Archive, index: int, attempt: int) -> Span | None:
    return _commit_of(archive, index, attempt).span
