"""The host's account of the attempts in flight: which wait for a worker, and how the others have ended."""

from collections.abc import Iterable
from functools import partial

from arraynode.core.assignment import Assignment
from arraynode.core.jobs import STOPPED, Attempt, Outcome, Progress, Verdict
from arraynode.executors.table.records import recorded_outcome
from arraynode.storage.records.archive import Archive
from copilot.formats.attempts import NO_ATTEMPTS, Attempts
from copilot.formats.entries import COMMITTED, Entry


class Ledger:
    """For one map, and one thread at a time. An attempt that is in none of its sets is with a worker."""

    def __init__(self, assignment: Assignment) -> None:
        self.assignment = assignment
        self.unread = assignment.attempts
        """The attempts that may have run unseen, as under an earlier host. They wait for `look_up`."""
        self.may_have_begun = NO_ATTEMPTS
        """The attempts found to have no record. A worker must first wipe what they may have left."""
        self.waiting = self._committed = self._failed_attempts = NO_ATTEMPTS
        self._failed: dict[Attempt, Outcome] = {}

    def follow(self, assignment: Assignment) -> None:
        """Forget the attempts whose end is saved. The new ones wait, as no other host can have seen them."""
        attempts, before, self.assignment = assignment.attempts, self.assignment.attempts, assignment
        if attempts != before:
            self.waiting = (self.waiting & attempts) | (attempts - before)
            self.unread &= attempts
            self.may_have_begun &= attempts
            self._committed &= attempts
            self._failed_attempts &= attempts
            self._failed = {each: outcome for each, outcome in self._failed.items() if each in attempts}
        self._end_unwanted()

    def look_up(self, archive: Archive) -> None:
        """Read the records of the unread attempts. If storage raises, they all stay unread."""
        self.note_unrecorded(self.unrecorded(self.unread, archive))

    def note_unrecorded(self, attempts: Attempts) -> None:
        """Let those of the unread attempts wait for a worker, since they were found to have no record."""
        attempts &= self.unread
        self.unread -= attempts
        self.may_have_begun |= attempts
        self.give_back(attempts)

    def unrecorded(self, attempts: Attempts, archive: Archive) -> Attempts:
        """End those of the attempts that have a record, and return the others."""
        outcomes = archive.in_order(partial(recorded_outcome, archive.record, each) for each in attempts)
        recorded = {each: outcome for each, outcome in zip(attempts, outcomes, strict=True) if outcome}
        self.end(recorded.items())
        return attempts - Attempts.of(recorded)

    @property
    def open(self) -> Attempts:
        """The attempts that are not known to have ended."""
        return self.assignment.attempts - self._committed - self._failed_attempts

    def take(self, attempts: Attempts) -> Attempts:
        self.waiting -= attempts
        return attempts

    def give_back(self, attempts: Attempts) -> None:
        self.waiting |= (attempts & self.assignment.attempts) - self._committed - self._failed_attempts
        self._end_unwanted()

    def end(self, outcomes: Iterable[tuple[Attempt, Outcome]]) -> None:
        """Take in how some attempts have ended, once their records are durable."""
        ends = dict(outcomes)
        failed = {each: outcome for each, outcome in ends.items() if outcome.verdict is not Verdict.COMMITTED}
        self._end(Attempts.of(ends.keys() - failed.keys()), failed)

    def end_as_logged(self, entries: Iterable[Entry]) -> None:
        """As `end`, for the entries of a worker's log."""
        committed, failed = [], {}
        for index, number, verdict, cause, *_ in entries:
            if verdict == COMMITTED:
                committed.append((index, index + 1, number))
            elif verdict:
                failed[Attempt(index, number)] = Outcome(Verdict(verdict), cause)
        self._end(Attempts.of_runs(committed), failed)

    @property
    def has_failures(self) -> bool:
        """Whether the node has yet to save a failure, after which it may want to end the map."""
        return bool(self._failed)

    def progress(self, running: Attempts) -> Progress:
        return Progress(
            committed=self._committed,
            failed=dict(self._failed),
            running=running,
            unstarted=self.waiting if self.assignment.is_over else NO_ATTEMPTS,
            is_clear=not self.assignment.attempts,
        )

    def _end_unwanted(self) -> None:
        if self.assignment.to_stop:
            self._end(NO_ATTEMPTS, dict.fromkeys(self.waiting & self.assignment.to_stop, STOPPED))

    def _end(self, committed: Attempts, failed: dict[Attempt, Outcome]) -> None:
        attempts, ended = self.assignment.attempts, committed | Attempts.of(failed)
        self._committed |= committed & attempts
        self._failed_attempts |= (ended - committed) & attempts
        self._failed |= {each: outcome for each, outcome in failed.items() if each in attempts}
        self.waiting, self.unread = self.waiting - ended, self.unread - ended
