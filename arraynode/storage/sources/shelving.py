"""Puts the results of a map's present table on the shelf, for the next table to use."""

from collections.abc import Iterator, Sequence

from arraynode.core.jobs import Attempt
from arraynode.core.phases import MapPhase, SubtaskPhase
from arraynode.core.spec import ArraySpec
from arraynode.core.status import Status, Subtask
from arraynode.storage.inputs.staging import given_table, task_and_prefix
from arraynode.storage.records.archive import Archive, LostResult
from arraynode.storage.scan import Scan
from arraynode.storage.sources.book import SourceBook
from arraynode.storage.sources.checking import for_keeping
from arraynode.storage.sources.forced import ever_forced
from arraynode.storage.sources.named import Row
from arraynode.storage.sources.pages import by_page
from arraynode.storage.sources.shelf import ItemNames, Shelf, Shelved
from copilot.sources.observer import MadeFrom, Stamps
from copilot.sources.stamps import Stamp

_OLDEST = 1
"""The greatest age that is kept. The table that a request replaces has age 0, and the table before it 1."""


def next_shelf(book: SourceBook, spec: ArraySpec, status: Status, changed: Stamps) -> Shelf:
    """Return the shelf for the map's next table, with the `changed` facts added to each result."""
    shelf = Shelf.read(task_and_prefix(spec)[1], status)
    if status.has_begun:
        shelf = _with_present_table(shelf, book, spec, status)
    if changed:
        results = ((each, each.made_from) for each in shelf.results)
        shelf.results = [
            each._replace(made_from=MadeFrom({**shared, **changed}, own)) for each, (shared, own) in results
        ]
    return shelf


def _with_present_table(old: Shelf, book: SourceBook, spec: ArraySpec, status: Status) -> Shelf:
    book.load(scan := Scan())
    shelf = Shelf(first_attempt_beyond=old.first_attempt_beyond, written=sorted(book.written))
    shelf.first_attempts = list(map(old.first_attempt, range(max(status.size, len(old.first_attempts)))))
    unfinished, wrong, forced = set(), set(), ever_forced(task_and_prefix(spec)[1], status)
    for subtask, item, made_from, home in _present(book, spec, status, old, scan):
        index, is_pointer = subtask.index, home and home.index != subtask.index
        unused = subtask.attempt if is_pointer else subtask.attempts
        tried = (Attempt(index, number) for number in range(old.first_attempt(index), subtask.attempts))
        shelf.garbage += [each for each in tried if each != home]
        shelf.first_attempts[index] = max(shelf.first_attempts[index], unused)
        if index in forced:
            wrong.add(item)
        if home and made_from is not None:
            generation, is_cached = (
                getattr(status.columns, name).take([index])[0] for name in ("generation", "cached")
            )
            shelf.results.append(Shelved(item, home, index, 0, False, generation, bool(is_cached), made_from))
        else:
            unfinished.add(item)
    present, items = {each.home for each in shelf.results}, {each.item for each in shelf.results} | unfinished
    for each in old.results:
        # A result stays until its item has a newer result, and an aborted request makes no result older.
        age = max(each.age + (each.item not in unfinished and status.phase is not MapPhase.ABORTED), 1)
        if each.home in present:
            continue
        if age <= _OLDEST and each.item not in wrong:
            shelf.results.append(
                each._replace(age=age, is_superseded=each.is_superseded or each.item in items)
            )
        else:
            shelf.garbage.append(each.home)
    return shelf


def _present(
    book: SourceBook, spec: ArraySpec, status: Status, old: Shelf, scan: Scan
) -> Iterator[tuple[Subtask, str, MadeFrom | None, Attempt | None]]:
    """Yield each subtask with the name of its item, and for a success its sources and its home."""
    task, prefix = task_and_prefix(spec)
    table, names = given_table(prefix, task), ItemNames(spec, book.surroundings, book.cwd)
    facts = {label: Stamp("", text) for label, text in names.facts_of(table.constants).items()}
    with_facts: dict[int, tuple[Stamps, Stamps]] = {}
    with Archive(prefix, spec.uid) as archive:
        for page in by_page(range(status.size)):
            subtasks = status.subtasks_at(page)
            successes = [each for each in subtasks if each.phase is SubtaskPhase.SUCCEEDED]
            made = book.settled(status, [each.index for each in successes], scan) if successes else {}
            homes = dict(
                zip((each.index for each in successes), _homes(archive, successes, old, scan), strict=True)
            )
            rows: Iterator[Row | None] = table.rows_between(page[0], page[-1] + 1)
            for subtask, row in zip(subtasks, rows, strict=True):
                if (made_from := made.get(index := subtask.index)) is not None:
                    shared, own = for_keeping(made_from, index, book.written)
                    if id(shared) not in with_facts:
                        with_facts[id(shared)] = shared, {**shared, **facts}
                    made_from = MadeFrom(with_facts[id(shared)][1], own)
                yield subtask, "" if row is None else names.of(index, row), made_from, homes.get(index)


def _homes(
    archive: Archive, successes: Sequence[Subtask], old: Shelf, scan: Scan
) -> Iterator[Attempt | None]:
    """Return each success's home, or None if its commit is lost. A commit can point elsewhere only if it has
    the first unused number of its index, so no other commit is read.
    """

    def home_of(subtask: Subtask) -> Attempt | None:
        here = Attempt(subtask.index, subtask.attempt)
        if not (old.is_lost or (old.results and here.number == old.first_attempt(here.index))):
            return here
        try:
            return Attempt(*(archive.commit(*here).home or here))
        except LostResult:
            return None

    return scan.each(home_of, successes, is_quick=archive.is_local or not (old.results or old.is_lost))
