"""Follows the jobs that hold a slot: records what their attempts did, and notices those that are overdue.

A report may be late or repeated, so each is applied only to subtasks that are still in flight.
Commits are taken as runs. Only a subtask that fares otherwise is unpacked to a row.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from attrs import define

from arraynode.core.columns import Overdue, Row, rest_of_batch
from arraynode.core.draft import Draft
from arraynode.core.errors import intern_cause
from arraynode.core.jobs import (
    ABANDONED,
    STOPPED,
    VANISHED,
    Attempt,
    JobReport,
    Observation,
    Outcome,
    Outcomes,
    Stage,
    Verdict,
)
from arraynode.core.phases import MapPhase, SubtaskPhase
from arraynode.core.retries import MAX_BACKOFF_SECONDS, charge
from arraynode.core.selection import Selection
from arraynode.core.spec import ArraySpec

_IN_FLIGHT = (SubtaskPhase.QUEUED, SubtaskPhase.RUNNING)
_TIMEOUTS: dict[int, Outcome] = {
    Overdue.RUNNING: Outcome(Verdict.USER, "timed out"),
    Overdue.UNSCHEDULABLE: Outcome(Verdict.SYSTEM, "no spot node in time"),
    Overdue.STARTING: Outcome(Verdict.SYSTEM, "did not start in time"),
}


class _Job(NamedTuple):
    span: range
    """From its first subtask to the end of its batch. What a report says of other indexes is ignored."""
    report: JobReport
    outcomes: Outcomes

    def committed(self) -> Iterator[range]:
        span = self.span
        return (
            range(max(run.start, span.start), min(run.stop, span.stop)) for run in self.outcomes.committed
        )

    def named(self) -> Iterator[int]:
        """The first subtask, the one that runs, and those that failed."""
        indexes = (self.span.start, self.report.current, *self.outcomes.others)
        return (index for index in indexes if index is not None and index in self.span)


@define
class Follower:
    spec: ArraySpec
    draft: Draft
    now: float
    next_deadline: float = math.inf

    def follow_all(self, seen: Observation) -> None:
        draft, batch = self.draft, self.spec.batch
        keys = draft.base.job_keys
        jobs = {
            key.index // batch: _Job(rest_of_batch(key.index, batch), report, Outcomes.of(report.outcomes))
            for key, phase in zip(keys, draft.columns.phases([key.index for key in keys]), strict=True)
            if (report := seen.jobs.get(key)) and self._may_have_news(key, phase, report)
        }
        if not jobs:
            return
        committed = draft.select_runs(run for job in jobs.values() for run in job.committed())
        draft.move_all(
            draft.in_phase(committed, *_IN_FLIGHT), SubtaskPhase.SUCCEEDED, user_failures=0, system_failures=0
        )
        spans = draft.select_runs(job.span for job in jobs.values() if job.report.stage is Stage.ENDED)
        ended = draft.columns.held.where_nonzero(spans)
        named = draft.select(index for job in jobs.values() for index in job.named())
        cut_short = draft.in_phase(ended, SubtaskPhase.RUNNING) | draft.columns.overdue.where_nonzero(ended)
        cut_short |= draft.select_runs(job.span for job in jobs.values() if job.report.abandoned) & ended
        for row in draft.columns.rows(list(draft.in_phase(named | cut_short, *_IN_FLIGHT))):
            job = jobs[row.index // batch]
            if outcome := self._outcome(row, job):
                self._settle(row, outcome)
            elif job.report.stage is not Stage.ENDED:
                self._watch(row, job)
        draft.flush()
        if ended:
            self._free_slots(ended)

    def _may_have_news(self, key: Attempt, first_phase: SubtaskPhase, report: JobReport) -> bool:
        if report.stage is Stage.ENDED or report.outcomes:
            return True
        still_queued = report.stage is Stage.QUEUED and not report.waiting
        still_running = first_phase is SubtaskPhase.RUNNING and report.current == key.index
        return not (still_queued or (still_running and self.spec.timeout_seconds is None))

    def _outcome(self, row: Row, job: _Job) -> Outcome | None:
        outcome = job.outcomes.others.get(row.index)
        if outcome is None and job.report.stage is Stage.ENDED:
            if row.overdue or row.phase is SubtaskPhase.RUNNING or job.report.abandoned:
                outcome = STOPPED
            elif row.index == job.span.start and not self.draft.base.phase.final:
                # The first attempt names the job, so it must be spent or the name would come again.
                outcome = VANISHED
        if outcome == ABANDONED:
            return outcome
        if row.overdue and outcome and outcome.verdict in (Verdict.STOPPED, Verdict.SYSTEM):
            return _TIMEOUTS[row.overdue]
        return outcome

    def _settle(self, row: Row, outcome: Outcome) -> None:
        draft = self.draft
        wait_seconds = charge(self.spec, row, outcome)
        if wait_seconds is not None and draft.phase.final:
            self._finish(row, SubtaskPhase.ABORTED)
            return
        row.cause = intern_cause(draft.causes, outcome.cause)
        if wait_seconds is not None:
            draft.move(row, SubtaskPhase.RETRYING)
            # What is left of a batch goes on together, after the longest of its back-offs.
            batch, until_ms = row.index // self.spec.batch, int((self.now + wait_seconds) * 1000)
            # One that was set before the clock jumped back would be dropped, and take this one with it.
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
        draft.fill(due, due=True)
        draft.fill(due & off_spot, off_spot=True)

    def _off_spot(self, members: Selection) -> Selection:
        """One subtask that leaves the spot nodes takes the rest of its batch with it."""
        if not self.spec.interruptible:
            return Selection()
        columns, batch = self.draft.columns, self.spec.batch
        leaving = columns.off_spot.where_nonzero(members) | columns.overdue.where(
            members, Overdue.UNSCHEDULABLE
        )
        starts = {index - index % batch for index in leaving}
        return self.draft.select_runs(rest_of_batch(start, batch) for start in starts)

    def _watch(self, row: Row, job: _Job) -> None:
        spec, report = self.spec, job.report
        if report.stage is Stage.RUNNING:
            if row.index == report.current:
                if row.phase is SubtaskPhase.QUEUED:
                    self.draft.move(row, SubtaskPhase.RUNNING)
                self._limit(row, report, spec.timeout_seconds, Overdue.RUNNING)
        elif row.index == job.span.start and row.phase is SubtaskPhase.QUEUED:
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
