"""What jobs have recorded since their runner stopped, laid over its last status. Nothing is written."""

import time
from contextlib import closing

from arraynode.core.draft import Draft
from arraynode.core.follow import Follower
from arraynode.core.jobs import Job, JobReport, Observation, Stage
from arraynode.core.spec import ArraySpec
from arraynode.core.status import Status
from arraynode.executors.table.records import MapRecords


def with_records(spec: ArraySpec, status: Status) -> Status:
    """The status is only for showing. A job that died and left no record still counts as running."""
    now, reports = time.time(), {}
    with closing(MapRecords(spec)) as records:
        for key in status.job_keys:
            outcomes, unrecorded = records.read(Job(status.columns.attempts_of(key, spec.batch_size)), {})
            if unrecorded is None:
                reports[key] = JobReport(Stage.ENDED, outcomes=outcomes)
            elif outcomes:
                reports[key] = JobReport(Stage.RUNNING, now, unrecorded.index, outcomes)
    Follower(spec, draft := Draft(status), now).follow_all(Observation(reports))
    return draft.freeze()
