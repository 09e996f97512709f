"""Follows the jobs that hold a slot: records what their attempts did, and notices those that are overdue.

A report may be late or repeated, so each is applied only to subtasks that are still in flight.
"""

import math
from itertools import islice

from attrs import define

from arraynode.core.columns import Overdue, Row
from arraynode.core.draft import Draft
from arraynode.core.errors import intern_cause
from arraynode.core.jobs import STOPPED, VANISHED, Attempt, JobReport, Observation, Outcome, Stage, Verdict
from arraynode.core.phases import MapPhase, SubtaskPhase
from arraynode.core.retries import MAX_BACKOFF_SECONDS, charge
from arraynode.core.spec import ArraySpec

_IN_FLIGHT = (SubtaskPhase.QUEUED, SubtaskPhase.RUNNING)
_TIMEOUTS: dict[int, Outcome] = {
    Overdue.RUNNING: Outcome(Verdict.USER, "timed out"),
    Overdue.UNSCHEDULABLE: Outcome(Verdict.SYSTEM, "no spot node in time"),
    Overdue.STARTING: Outcome(Verdict.SYSTEM, "did not start in time"),
}


@define
class Follower:
    spec: ArraySpec
    draft: Draft
    now: float
    next_deadline: float = math.inf

    def follow_all(self, seen: Observation) -> None:
        columns = self.draft.columns
        keys = self.draft.base.job_keys
        news = [
            (report, indexes)
            for key, phase in zip(keys, columns.phases([key.index for key in keys]), strict=True)
            if (report := seen.jobs.get(key)) and (indexes := self._concerned(key, phase, report))
        ]
        rows = iter(columns.rows([index for _, indexes in news for index in indexes]))
        for report, indexes in news:
            self._follow(list(islice(rows, len(indexes))), report)

    def _concerned(self, key: Attempt, first_phase: SubtaskPhase, report: JobReport) -> list[int]:
        """The subtasks that a report may change, after the job's first. Only these are unpacked."""
        columns = self.draft.columns
        if report.stage is Stage.ENDED:
            return columns.members_of(key, self.spec.batch)
        if not report.outcomes:
            still_queued = report.stage is Stage.QUEUED and not report.waiting
            still_running = first_phase is SubtaskPhase.RUNNING and report.current == key.index
            if still_queued or (still_running and self.spec.timeout_seconds is None):
                return []
        if self.spec.batch == 1:
            return [key.index]
        named = sorted(
            {*report.outcomes, key.index if report.current is None else report.current} - {key.index}
        )
        phases = columns.phases(named)
        return [
            key.index,
            *(index for index, phase in zip(named, phases, strict=True) if phase in _IN_FLIGHT),
        ]

    def _follow(self, rows: list[Row], report: JobReport) -> None:
        ended = report.stage is Stage.ENDED
        if ended or report.outcomes:
            for row in rows:
                if row.phase in _IN_FLIGHT and (outcome := self._outcome(row, rows[0], report)):
                    self._settle(row, outcome)
        if ended:
            self._free_slot(rows)
        else:
            self._watch(rows, report)

    def _outcome(self, row: Row, first: Row, report: JobReport) -> Outcome | None:
        outcome = report.outcomes.get(row.index)
        if outcome is None and report.stage is Stage.ENDED:
            if row.overdue or row.phase is SubtaskPhase.RUNNING:
                outcome = STOPPED
            elif row is first and not self.draft.base.phase.final:
                # The first attempt names the job, so it must be spent or the name would come again.
                outcome = VANISHED
        if row.overdue and outcome and outcome.verdict in (Verdict.STOPPED, Verdict.SYSTEM):
            return _TIMEOUTS[row.overdue]
        return outcome

    def _settle(self, row: Row, outcome: Outcome) -> None:
        draft = self.draft
        if outcome.verdict is Verdict.COMMITTED:
            self._finish(row, SubtaskPhase.SUCCEEDED)
            return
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

    def _free_slot(self, members: list[Row]) -> None:
        off_spot = self.spec.interruptible and any(
            row.off_spot or row.overdue == Overdue.UNSCHEDULABLE for row in members
        )
        for row in members:
            if row.phase is SubtaskPhase.QUEUED:
                self.draft.move(row, SubtaskPhase.PENDING)
            row.held, row.overdue, row.due = False, 0, not row.phase.final
            row.off_spot = off_spot and row.due
            row.memory_doublings *= row.due
            self.draft.touch(row)

    def _watch(self, rows: list[Row], report: JobReport) -> None:
        spec, first = self.spec, rows[0]
        if report.stage is Stage.RUNNING:
            for row in rows:
                if row.index == report.current and row.phase in _IN_FLIGHT:
                    if row.phase is SubtaskPhase.QUEUED:
                        self.draft.move(row, SubtaskPhase.RUNNING)
                    self._limit(row, report, spec.timeout_seconds, Overdue.RUNNING)
        elif first.phase is SubtaskPhase.QUEUED:
            self.draft.waiting = self.draft.waiting or report.waiting
            if report.stage is Stage.STARTING:
                self._limit(first, report, spec.start_timeout_seconds, Overdue.STARTING)
            elif report.stage is Stage.UNSCHEDULABLE and spec.interruptible and not first.off_spot:
                self._limit(first, report, spec.unschedulable_timeout_seconds, Overdue.UNSCHEDULABLE)

    def _limit(self, row: Row, report: JobReport, limit_seconds: float | None, overdue: Overdue) -> None:
        if limit_seconds is None or row.overdue or self.draft.phase.final:
            return
        deadline = report.since + limit_seconds
        if self.now >= deadline:
            row.overdue = overdue
            self.draft.touch(row)
        else:
            self.next_deadline = min(self.next_deadline, deadline)
