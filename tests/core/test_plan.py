from attrs import evolve

from arraynode import ArraySpec, Status
from arraynode.core.jobs import Attempt, JobReport, Observation, Stage
from arraynode.core.plan import assignment, plan
from tests.host import Host


def test_a_later_job_is_claimed_while_an_earlier_one_is_launched():
    host = Host(size=3, batch=2)
    while not host.status.job_keys:
        host.round()
    seen = Observation({Attempt(2, 0): JobReport(Stage.QUEUED, unclaimed=True)})
    launched = plan(host.node.spec, host.status, seen).launch
    assert [list(job.indexes) for job in launched] == [[0, 1], [2]]


def test_a_map_that_is_asked_for_slots_back_keeps_one_worker():
    # With none, a new host would not look for the worker that its status still counts.
    spec = ArraySpec(name="m", size=9, batch="auto")
    status = evolve(Status.initial(spec), workers=3)
    kept = [assignment(spec, status, launching=True, fewer_workers=fewer).workers for fewer in (0, 1, 3)]
    assert kept == [3, 2, 1]
