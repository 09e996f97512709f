"""Follows the jobs that hold a slot: records what their attempts did, and notices those that are overdue.

A report may be late or repeated, so each is applied only to subtasks that are still in flight.
Commits and starts are taken as selections. Only a subtask that fails or has a deadline is unpacked to a row.
"""

import math

from attrs import Factory, define

from arraynode.core.columns import Overdue, Row, rest_of_batch
from arraynode.core.draft import Draft
from arraynode.core.errors import intern_cause
from arraynode.core.jobs import (
    ABANDONED,
    ABORTED_ALONE,
    STOPPED,
    VANISHED,
    Attempt,
    JobReport,
    Observation,
    Outcome,
    Outcomes,
    Progress,
    Stage,
    Verdict,
)
from arraynode.core.phases import MapPhase, SubtaskPhase
from arraynode.core.retries import MAX_BACKOFF_SECONDS, charge
from arraynode.core.selection import Selection
from arraynode.core.sizes import NO_SIZES, TIMEOUT, ItemSizes
from arraynode.core.spec import ArraySpec
from copilot.formats.attempts import Attempts

NO_START = Outcome(Verdict.SYSTEM, "did not start in time")
_IN_FLIGHT = (SubtaskPhase.QUEUED, SubtaskPhase.RUNNING)
_TIMEOUTS: dict[int, Outcome] = {
    Overdue.RUNNING: Outcome(Verdict.USER, "timed out"),
    Overdue.UNSCHEDULABLE: Outcome(Verdict.SYSTEM, "no spot node in time"),
    Overdue.STARTING: NO_START,
}


@define
class _News:
    """What a round's reports say. It has no object for each job, which the garbage collector would walk."""

    committed: list[range] = Factory(list)
    ended: list[range] = Factory(list)
    abandoned: list[range] = Factory(list)
    running: list[int] = Factory(list)
    named: list[int] = Factory(list)
    """The subtasks that must be examined one by one."""

    def add(self, span: range, report: JobReport, *, has_timeout: bool) -> None:
        """Take in a job's report, ignoring what the report says of indexes outside the job's `span`."""
        if report.outcomes:
            outcomes = Outcomes.of(report.outcomes)
            for run in outcomes.committed:
                self.committed.append(range(max(run.start, span.start), min(run.stop, span.stop)))
            self.named += filter(span.__contains__, outcomes.others)
        if report.stage is not Stage.RUNNING:
            self.named.append(span.start)
        elif report.current is not None and report.current in span:
            self.running.append(report.current)
            if has_timeout:
                self.named.append(report.current)
        if report.stage is Stage.ENDED:
            self.ended.append(span)
            if report.abandoned:
                self.abandoned.append(span)


@define
class Follower:
    spec: ArraySpec
    draft: Draft
    now: float
    sizes: ItemSizes = NO_SIZES
    next_deadline: float = math.inf

    def follow_all(self, seen: Observation) -> None:
        draft, batch, has_timeout = self.draft, self.spec.batch_size, self.spec.timeout_seconds is not None
        keys, key_of_batch, news = draft.base.job_keys, {}, _News()
        for key, phase in zip(keys, draft.columns.phases([key.index for key in keys]), strict=True):
            if (report := seen.jobs.get(key)) and self._may_have_news(key, phase, report):
                key_of_batch[key.index // batch] = key
                news.add(rest_of_batch(key.index, batch), report, has_timeout=has_timeout)
        if key_of_batch:
            self._apply(news, key_of_batch, seen)

    def follow_items(self, progress: Progress) -> None:
        """Record the progress of a map on workers, and stop holding the items that have ended."""
        draft, in_flight = self.draft, self.draft.base.in_flight

        def select(attempts: Attempts) -> Selection:
            return draft.select_runs((attempts & in_flight).ranges())

        draft.move_all(select(progress.committed), SubtaskPhase.SUCCEEDED, user_failures=0, system_failures=0)
        unstarted = select(progress.unstarted)
        # An attempt that an earlier host saw running, and that was then cut short, did start.
        outcomes = dict.fromkeys(draft.in_phase(unstarted, SubtaskPhase.RUNNING), STOPPED)
        outcomes |= {each.index: outcome for each, outcome in progress.failed.items() if each in in_flight}
        for row in draft.columns.rows(sorted(outcomes)):
            self._settle(row, outcomes[row.index])
        draft.flush()
        draft.move_all(draft.in_phase(select(progress.running), SubtaskPhase.QUEUED), SubtaskPhase.RUNNING)
        held = draft.columns.held.selected()
        if ended := (held - draft.in_phase(held, *_IN_FLIGHT)) | unstarted:
            self._free_slots(ended)

    def _apply(self, news: _News, key_of_batch: dict[int, Attempt], seen: Observation) -> None:
        draft, batch = self.draft, self.spec.batch_size
        if news.committed:
            committed = draft.in_phase(draft.select_runs(news.committed), *_IN_FLIGHT)
            draft.move_all(committed, SubtaskPhase.SUCCEEDED, user_failures=0, system_failures=0)
        named = draft.select(news.named)
        if ended := draft.columns.held.where_nonzero(draft.select_runs(news.ended)):
            named |= draft.in_phase(ended, SubtaskPhase.RUNNING) | draft.columns.overdue.where_nonzero(ended)
            named |= draft.select_runs(news.abandoned) & ended
        for row in draft.columns.rows(list(draft.in_phase(named, *_IN_FLIGHT))):
            key = key_of_batch[row.index // batch]
            report, is_first = seen.jobs[key], row.index == key.index
            if outcome := self._outcome(row, report, is_first=is_first):
                self._settle(row, outcome)
            elif report.stage is not Stage.ENDED:
                self._watch(row, report, is_first=is_first)
        draft.flush()
        if news.running:
            started = draft.in_phase(draft.select(news.running), SubtaskPhase.QUEUED)
            draft.move_all(started, SubtaskPhase.RUNNING)
        if ended:
            self._free_slots(ended)

    def _may_have_news(self, key: Attempt, first_phase: SubtaskPhase, report: JobReport) -> bool:
        if report.stage is Stage.ENDED or report.outcomes:
            return True
        still_queued = report.stage is Stage.QUEUED and not report.waiting
        still_running = first_phase is SubtaskPhase.RUNNING and report.current == key.index
        return not (still_queued or (still_running and self.spec.timeout_seconds is None))

    def _outcome(self, row: Row, report: JobReport, *, is_first: bool) -> Outcome | None:
        """Return how the attempt of an uncommitted subtask ended, or None if there is nothing to settle."""
        outcome = report.outcomes.get(row.index)
        if outcome is None and report.stage is Stage.ENDED:
            if row.overdue or row.phase is SubtaskPhase.RUNNING or report.abandoned:
                outcome = STOPPED
            elif is_first and not self.draft.base.phase.final:
                # The first attempt names the job, so it must be spent or the name would come again.
                outcome = VANISHED
        if outcome is None or outcome == ABANDONED:
            return outcome
        if row.overdue in _TIMEOUTS and outcome.verdict in (Verdict.STOPPED, Verdict.SYSTEM):
            return _TIMEOUTS[row.overdue]
        return outcome

    def _settle(self, row: Row, outcome: Outcome) -> None:
        draft = self.draft
        if row.overdue == Overdue.ABORTED and outcome.verdict is not Verdict.FATAL:
            outcome = ABORTED_ALONE
        wait_seconds = charge(self.spec, row, outcome, self.sizes.of([row.index]))
        if wait_seconds is not None and draft.phase.final:
            self._finish(row, SubtaskPhase.ABORTED)
            return
        row.cause = intern_cause(draft.causes, outcome.cause)
        if wait_seconds is not None:
            draft.move(row, SubtaskPhase.RETRYING)
            # What is left of a batch goes on together, after the longest of its back-offs.
            batch, until_ms = row.index // self.spec.batch_size, int((self.now + wait_seconds) * 1000)
            # A back-off from before the clock jumped back is capped, or the batch's wait would be dropped.
            latest_ms = int((self.now + MAX_BACKOFF_SECONDS) * 1000)
            draft.backoffs[batch] = max(until_ms, min(draft.backoffs.get(batch, until_ms), latest_ms))
            return
        self._finish(row, SubtaskPhase.FAILED)
        if outcome.verdict is Verdict.FATAL and not draft.phase.final:
            draft.move_map(MapPhase.FAILED, outcome.cause)

    def _finish(self, row: Row, phase: SubtaskPhase) -> None:
        self.draft.move(row, phase)
        # Spent budgets no longer matter, and zeros cost nothing to store.
        row.user_failures = row.system_failures = 0

    def _free_slots(self, members: Selection) -> None:
        draft = self.draft
        draft.move_all(draft.in_phase(members, SubtaskPhase.QUEUED), SubtaskPhase.PENDING)
        due = draft.in_phase(members, SubtaskPhase.PENDING, SubtaskPhase.RETRYING)
        off_spot = self._off_spot(members)
        draft.fill(members, held=False, overdue=Overdue.NO, off_spot=False)
        draft.fill(members - due, memory_doublings=0)
        if due:
            draft.fill(due, due=True)
            draft.fill(due & off_spot, off_spot=True)

    def _off_spot(self, members: Selection) -> Selection:
        """One subtask that leaves the spot nodes takes the rest of its batch with it."""
        if not self.spec.interruptible:
            return Selection()
        columns, batch = self.draft.columns, self.spec.batch_size
        leaving = columns.off_spot.where_nonzero(members) | columns.overdue.where(
            members, Overdue.UNSCHEDULABLE
        )
        starts = {index - index % batch for index in leaving}
        return self.draft.select_runs(rest_of_batch(start, batch) for start in starts)

    def _watch(self, row: Row, report: JobReport, *, is_first: bool) -> None:
        spec = self.spec
        if report.stage is Stage.RUNNING:
            if row.index == report.current:
                limit = spec.timeout_seconds
                seconds = self.sizes.of([row.index]).get(TIMEOUT) if isinstance(limit, str) else limit
                self._limit(row, report, seconds, Overdue.RUNNING)
        elif is_first and row.phase is SubtaskPhase.QUEUED:
            self.draft.waiting = self.draft.waiting or report.waiting
            if report.stage is Stage.STARTING:
                self._limit(row, report, spec.start_timeout_seconds, Overdue.STARTING)
            elif report.stage is Stage.UNSCHEDULABLE and spec.interruptible and not row.off_spot:
                self._limit(row, report, spec.unschedulable_timeout_seconds, Overdue.UNSCHEDULABLE)

    def _limit(self, row: Row, report: JobReport, limit_seconds: float | None, overdue: Overdue) -> None:
        if limit_seconds is None or row.overdue or self.draft.phase.final:
            return
        deadline = report.since + limit_seconds
        if self.now >= deadline:
            row.overdue = overdue
            self.draft.touch(row)
        else:
            self.next_deadline = min(self.next_deadline, deadline)
