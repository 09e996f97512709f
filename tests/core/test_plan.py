from arraynode.core.jobs import Attempt, JobReport, Observation, Stage
from arraynode.core.plan import plan
from tests.host import Host


def test_a_later_job_is_claimed_while_an_earlier_one_is_launched():
    host = Host(size=3, batch=2)
    while not host.status.job_keys:
        host.round()
    seen = Observation({Attempt(2, 0): JobReport(Stage.QUEUED, unclaimed=True)})
    launched = plan(host.node.spec, host.status, seen).launch
    assert [list(job.indexes) for job in launched] == [[0, 1], [2]]
