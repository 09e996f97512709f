"""Looks at the first job of a map, through its executor."""

from arraynode.core.jobs import Attempt, Job, Stage
from tests.waiting import until

JOB = Job((Attempt(0, 0),))
BATCH = Job((Attempt(0, 0), Attempt(1, 2), Attempt(3, 0)))


class OneJob:
    """A subclass sets `executor` and `spec`."""

    @property
    def seen(self):
        return self.executor.observe(self.spec)

    @property
    def report(self):
        return self.seen.jobs[JOB.key]

    def outcomes(self):
        until(lambda: self.report.stage is Stage.ENDED)
        return self.report.outcomes
