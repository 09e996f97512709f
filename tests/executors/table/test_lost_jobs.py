"""The job table over a backend whose jobs no cancel ends."""

import time

import pytest
from attrs import evolve

from arraynode.core.jobs import ABANDONED, COMMITTED, Stage
from arraynode.executors import JobState, Lost
from arraynode.storage.records.archive import Archive
from copilot.formats.records import Commit
from tests.executors.one_job import JOB
from tests.executors.table.test_table import Bench, HandBackend
from tests.waiting import until


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.setattr(HandBackend, "cancel", lambda backend, jobs: backend.cancelled.append(jobs[0].name))
    bench = Bench(tmp_path)
    bench.states[bench.name] = JobState(Stage.RUNNING, lost=Lost(time.time() - 100, "job 7", "is silent"))
    bench.start()
    yield bench
    bench.executor.close()


def test_a_lost_job_is_named_blocks_no_other_and_may_come_back(bench):
    until(lambda: bench.seen.waiting == "job 7 is silent")
    assert (bench.report.stage, bench.seen.blocked, bench.seen.abandoned) == (Stage.RUNNING, "", ())
    bench.states[bench.name] = JobState(Stage.RUNNING)
    until(lambda: not bench.seen.waiting)
    assert bench.backend.cancelled == []


@pytest.mark.parametrize("outcome", [COMMITTED, ABANDONED])
def test_at_the_timeout_a_commit_wins_and_no_host_waits_for_the_job_again(bench, outcome):
    if outcome is COMMITTED:
        with Archive(bench.spec.output_prefix, writable=True) as archive:
            archive.save(0, 0, None, None, Commit({}))
    bench.spec = evolve(bench.spec, start_timeout_seconds=99)
    assert (bench.outcomes(), bench.report.abandoned) == ({0: outcome}, True)
    for _ in range(2):
        bench.executor.release(bench.spec, JOB.key)
        until(lambda: not bench.seen.jobs)
        polls = bench.backend.polls
        until(lambda polls=polls: bench.backend.polls > polls + 3)
        assert (bench.seen.jobs, bench.seen.waiting, bench.seen.abandoned) == ({}, "", ("job 7",))
        assert bench.backend.cancelled == [bench.name]
        bench.start()
    bench.executor.release(bench.spec, JOB.key)
    bench.states.clear()
    until(lambda: not bench.executor._maps)
