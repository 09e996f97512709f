"""Who pays when a worker dies: the attempt that killed it. If that is not known, the suspects run alone."""

from collections.abc import Iterable

from arraynode.core.jobs import STOPPED, VANISHED, JobReport, Outcome, Verdict
from arraynode.executors.pool.crew import HiredWorker, Tenure
from arraynode.executors.pool.ledger import Ledger
from arraynode.executors.pool.mailbox import Mailbox
from copilot.formats.attempts import NO_ATTEMPTS, Attempts
from copilot.formats.entries import COMMITTED, Entry
from copilot.formats.orders import OUT_OF_TIME, SHARED_A_KILL

DAMAGED_REPORT = Outcome(Verdict.SYSTEM, "its worker's report is damaged")


class Blame:
    """Remembers suspects and long items. A new host knows none, so each gets one more free run."""

    def __init__(self, ledger: Ledger, mailbox: Mailbox) -> None:
        self._ledger, self._mailbox = ledger, mailbox
        self._suspects: set[int] = set()
        self._long_items: set[int] = set()
        self._interrupted: set[int] = set()

    def suspects_among(self, attempts: Attempts) -> Attempts:
        return Attempts.of(
            each for each in (attempts if self._suspects else ()) if each.index in self._suspects
        )

    def long_items_among(self, attempts: Attempts) -> Attempts:
        """Return the attempts whose item has been cut short by a worker's time limit."""
        retries = Attempts.of_runs(run for run in (attempts.runs() if self._long_items else ()) if run[2])
        return Attempts.of(each for each in retries if each.index in self._long_items)

    def note(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            if entry.verdict == COMMITTED:
                self._suspects.discard(entry.index)
                self._long_items.discard(entry.index)
                self._interrupted.discard(entry.index)
            elif entry.cause == SHARED_A_KILL:
                self._suspects.add(entry.index)
            elif entry.cause == OUT_OF_TIME:
                self._long_items.add(entry.index)

    def charge(self, worker: HiredWorker, job: JobReport, *, has_outputs: bool, others_work: bool) -> Outcome:
        """End the attempts that a worker's end has cut short, and return how the worker ended."""
        ledger, is_damaged = self._ledger, worker.fault == DAMAGED_REPORT
        outcome = STOPPED if worker.tenure is Tenure.STOPPING else job.outcomes.get(worker.number, VANISHED)
        outcome = worker.fault or outcome
        is_bound = bool(worker.report and worker.report.is_binding and not is_damaged)
        may_have_run = (worker.running if is_bound else worker.holds) & ledger.open
        if has_outputs or worker.is_inherited:
            # The record may be a file, from the worker or from a host that died before its save.
            may_have_run = ledger.unrecorded(may_have_run, self._mailbox.archive)
        payer = NO_ATTEMPTS
        if outcome.verdict is not Verdict.STOPPED:
            is_known = is_bound and len(worker.running) == 1
            payer = may_have_run if is_known else self._payer_of_start(worker, outcome, others_work)
            for attempt in payer:
                self._mailbox.record_ending(worker.number, attempt, outcome)
            self._suspect(worker, {each.index for each in may_have_run - payer})
        # An abandoned worker may yet run all that it holds, so none of those attempts may count.
        free = (worker.holds if job.abandoned else worker.running) & ledger.open
        ledger.end([*((each, STOPPED) for each in free), *((each, outcome) for each in payer)])
        ledger.may_have_begun |= may_have_run
        worker.tenure, worker.charged = Tenure.CHARGED, free | payer
        return outcome

    def _suspect(self, worker: HiredWorker, items: set[int]) -> None:
        """Mark items as suspects. If the worker was told to stop, as by preemption, mark only repeats."""
        if worker.report and worker.report.state == "stopped":
            items, self._interrupted = items & self._interrupted, items | self._interrupted
        self._suspects |= items

    def _payer_of_start(self, worker: HiredWorker, outcome: Outcome, others_work: bool) -> Attempts:
        """Return the attempt, if any, that pays for a worker's failed start.

        Workers that cannot start would be hired for ever, so an item pays unless another worker works.
        """
        ledger, is_fatal = self._ledger, outcome.verdict is Verdict.FATAL
        if (worker.has_worked or worker.is_inherited) and not is_fatal:
            return NO_ATTEMPTS
        held = worker.holds & ledger.open
        if worker.sole:
            return Attempts.of([worker.sole]) & (held | ledger.waiting)
        return (held or ledger.waiting).first(1) if is_fatal or not others_work else NO_ATTEMPTS
