"""What jobs have recorded since their runner stopped, laid over its last status. Nothing is written."""

import time
from contextlib import closing, suppress

from arraynode.core.draft import Draft
from arraynode.core.follow import Follower
from arraynode.core.jobs import COMMITTED, Job, JobReport, Observation, Progress, Stage
from arraynode.core.spec import ArraySpec
from arraynode.core.status import Status
from arraynode.executors.table.records import MapRecords, recorded_outcome
from arraynode.storage.records.archive import Archive
from copilot.formats.attempts import Attempts
from copilot.formats.orders import WorkerReport, listed_reports, read_report


def with_records(spec: ArraySpec, status: Status) -> Status:
    """Return the status with the jobs' records applied, for display only. A job that died and left no record
    still counts as running.
    """
    follower = Follower(spec, draft := Draft(status), time.time())
    if spec.batch == "auto":
        reports = _latest_reports(spec)
        live = [report for report in reports if report.state in ("open", "leaving")]
        draft.workers = max(draft.workers - len(reports), 0) + len(live)
        follower.follow_items(_of_workers(spec, status, Attempts.union(report.running for report in live)))
    else:
        follower.follow_all(_of_jobs(spec, status, follower.now))
    return draft.freeze()


def _of_jobs(spec: ArraySpec, status: Status, now: float) -> Observation:
    reports = {}
    with closing(MapRecords(spec)) as records:
        for key in status.job_keys:
            outcomes, unrecorded = records.read(Job(status.columns.attempts_of(key, spec.batch_size)), {})
            if unrecorded is None:
                reports[key] = JobReport(Stage.ENDED, outcomes=outcomes)
            elif outcomes:
                reports[key] = JobReport(Stage.RUNNING, now, unrecorded.index, outcomes)
    return Observation(reports)


def _of_workers(spec: ArraySpec, status: Status, running: Attempts) -> Progress:
    with Archive(spec.output_prefix or "", spec.uid) as archive:
        outcomes = {attempt: recorded_outcome(archive.record, attempt) for attempt in status.in_flight}
    return Progress(
        committed=Attempts.of(attempt for attempt, outcome in outcomes.items() if outcome == COMMITTED),
        failed={
            attempt: outcome for attempt, outcome in outcomes.items() if outcome and outcome != COMMITTED
        },
        running=running,
    )


def _latest_reports(spec: ArraySpec) -> list[WorkerReport]:
    prefix, reports = spec.output_prefix or "", []
    for worker, number in dict(sorted(listed_reports(prefix))).items():
        with suppress(FileNotFoundError, ValueError):
            reports.append(read_report(prefix, worker, number))
    return reports
