"""Finds which items of a map have sources that are no longer as they were."""

from collections.abc import Iterator
from itertools import starmap

from arraynode.core.phases import SubtaskPhase
from arraynode.core.spec import ArraySpec
from arraynode.core.status import Status
from arraynode.storage.inputs.staging import given_table, task_and_prefix
from arraynode.storage.scan import Scan
from arraynode.storage.sources.book import SourceBook
from arraynode.storage.sources.checking import Checker
from arraynode.storage.sources.pages import Success, by_page
from copilot.sources.observer import MadeFrom
from copilot.sources.tally import Tally


def tally_of_successes(
    book: SourceBook, spec: ArraySpec, status: Status, scan: Scan, *, keeps_stale: bool
) -> Tally:
    """Check each success against `spec`, which may have another function or `depends_on` than the book's."""
    tally, successes = Tally(), status.columns.phase.find(SubtaskPhase.SUCCEEDED.value)
    if book.named.is_empty and not spec.depends_on:
        tally.kept = status.counts()[SubtaskPhase.SUCCEEDED]
        return tally
    book.load(scan)
    table = given_table(task_and_prefix(spec)[1], task_and_prefix(spec)[0])
    checker = Checker(spec, book.surroundings, table.constants, book.written)
    for page in by_page(successes):
        made = book.settled(status, page, scan)
        needs_rows = any(each.own for each in made.values())
        rows = dict(enumerate(table.rows_between(page[0], page[-1] + 1), page[0])) if needs_rows else {}
        pairs = [(made[index], index, rows.get(index)) for index in page]
        has_urls = needs_rows and "://" in str(rows[page[0]])
        findings = (
            scan.each(lambda each: checker.check(*each), pairs) if has_urls else starmap(checker.check, pairs)
        )
        touched = {}
        for subtask, finding in zip(status.subtasks_at(page), findings, strict=True):
            finding.count_in(tally, is_kept=keeps_stale or not finding.is_stale)
            if finding.made_from != made[subtask.index]:
                touched[subtask.index] = Success(subtask.attempt, finding.made_from)
        book.put(touched)
        scan.tick()
    return tally


def mended_items(book: SourceBook, spec: ArraySpec, status: Status, scan: Scan) -> Iterator[int]:
    """Yield the items whose sources have changed, among those that failed or wait with an uploaded copy."""
    waiting = [each.value for each in SubtaskPhase if each is not SubtaskPhase.SUCCEEDED]
    phases = waiting if book.surroundings.needs_uploads else [SubtaskPhase.FAILED.value]
    if book.named.is_empty or not (indexes := status.columns.phase.among(phases)).count(1):
        return
    book.load(scan)
    table = given_table(task_and_prefix(spec)[1], task_and_prefix(spec)[0])
    checker, shared = Checker(spec, book.surroundings, table.constants), book.shared_before_attempts()
    for page in by_page(indexes.nonzero()):
        rows = dict(enumerate(table.rows_between(page[0], page[-1] + 1), page[0]))
        for index in page:
            before = MadeFrom(shared, book.own_before_attempt(index))
            if (before.shared or before.own) and checker.check(before, index, rows[index]).is_stale:
                yield index
