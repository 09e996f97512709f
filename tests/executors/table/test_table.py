"""The job table over a backend that a test steers by hand."""

import gc
import math
import threading
import time

import pytest
from attrs import evolve

from arraynode import ArraySpec, Task
from arraynode.core.jobs import COMMITTED, STOPPED, VANISHED, Attempt, Job, Outcome, Stage, Verdict
from arraynode.executors import Backend, BackendExecutor, Ending, JobFailed, JobState, Wait
from arraynode.executors.backend import job_name, map_id
from arraynode.executors.table import actions
from arraynode.executors.table.jobs import TrackedJob, TrackedMap
from arraynode.executors.table.pace import MAX_SUBMITS_AT_ONCE, SubmitPace
from arraynode.storage.records.archive import Archive
from copilot.formats.records import Commit, ErrorRecord
from tests.executors.one_job import BATCH, JOB, OneJob
from tests.waiting import until

RUNNING = JobState(Stage.RUNNING)
EXIT_3 = Ending(Verdict.USER, "exit code 3", "It failed.")


class HandBackend(Backend):
    """`before[method]` is a list of exceptions to raise, or functions to call, as that method begins."""

    poll_seconds = 0.005

    def __init__(self, states, *, finds_jobs):
        self.states, self.finds_jobs = states, finds_jobs
        self.before, self.submitted, self.cancelled, self.polls = {}, [], [], 0
        self.printed = None

    def begin(self, method):
        if steps := self.before.get(method):
            if isinstance(step := steps.pop(0), Exception):
                raise step
            step()

    def submit(self, jobs):
        self.begin("submit")
        for job in jobs:
            self.states[job.name] = RUNNING
        self.submitted += jobs

    def poll(self):
        self.begin("poll")
        self.polls += 1
        return self.states

    def cancel(self, jobs):
        self.begin("cancel")
        self.cancelled += [job.name for job in jobs]
        for job in jobs:
            self.states.pop(job.name, None)

    def log(self, job):
        self.begin("log")
        return self.printed


class Bench(OneJob):
    def __init__(self, folder):
        self.spec = ArraySpec(name="m", size=20, task=Task(command=["true"]), output_prefix=str(folder))
        self.name = job_name(map_id("m", self.spec.output_prefix), JOB.key)
        self.states, self.woken, self.executor = {}, [], None

    def start(self, *, finds_jobs=True, **before):
        if self.executor:
            self.executor.close()
        self.backend = HandBackend(self.states, finds_jobs=finds_jobs)
        self.backend.before = before
        self.executor = BackendExecutor(self.backend, on_change=self.woken.append)
        until(lambda: self.seen.ready or self.seen.blocked)
        return self.executor

    def run(self, job=JOB, **options):
        self.start(**options).launch(self.spec, job, inherited=False)
        until(lambda: self.report.current == 0)

    def release(self):
        self.executor.release(self.spec, JOB.key)
        until(lambda: not self.seen.jobs)

    def await_polls(self):
        polls = self.backend.polls
        until(lambda: self.seen and self.backend.polls > polls + 2)

    def save(self, attempt, record):
        with Archive(self.spec.output_prefix, "m", writable=True) as archive:
            archive.save(*attempt, None, None, record)

    def stored(self):
        with Archive(self.spec.output_prefix, "m") as archive:
            return archive.record(0, 0), b"".join(archive.log(0, 0, "stdout"))


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.setattr(actions, "FOLLOW_SECONDS", 0.005)
    monkeypatch.setattr(actions, "REPEAT_SECONDS", 0.02)
    bench = Bench(tmp_path)
    yield bench
    bench.executor.close()


@pytest.mark.parametrize(("record", "outcome"), [(Commit({}), COMMITTED), (None, VANISHED)])
def test_a_job_that_is_left_out_is_judged_by_its_record(bench, record, outcome):
    bench.run()
    bench.save(JOB.key, record)
    bench.states.clear()
    assert (bench.outcomes(), set(bench.woken)) == ({0: outcome}, {"m"})
    bench.release()
    assert (len(bench.backend.submitted), bench.backend.cancelled) == (1, [])


def test_outcomes_that_the_backend_gives_are_taken_as_they_are(bench):
    bench.run(BATCH)
    bench.states[bench.name] = JobState(Stage.RUNNING, outcomes={0: COMMITTED}, current=1)
    until(lambda: (bench.report.current, bench.report.outcomes) == (1, {0: COMMITTED}))
    bench.states[bench.name] = JobState(Stage.ENDED, outcomes={0: COMMITTED, 1: EXIT_3.outcome})
    assert (bench.outcomes(), bench.stored()) == ({0: COMMITTED, 1: EXIT_3.outcome}, (None, b""))
    bench.release()
    assert bench.states == {}


def test_a_bare_task_that_will_not_end_is_recorded_with_its_log_before_it_is_cancelled(bench):
    stored = []
    bench.run(cancel=[lambda: stored.append(bench.stored())])
    bench.backend.printed = [b"hel", b"lo"]
    bench.states[bench.name] = JobState(Stage.RUNNING, ending=Ending(Verdict.COMMITTED), writes_records=False)
    assert (bench.outcomes(), stored) == ({0: COMMITTED}, [(Commit({}), b"hello")])


def test_a_job_that_ends_well_with_no_record_has_not_committed(bench):
    bench.run()
    bench.states[bench.name] = JobState(Stage.ENDED, ending=Ending(Verdict.COMMITTED))
    assert bench.outcomes() == {0: Outcome(Verdict.SYSTEM, "its outputs were not committed")}


def test_a_record_of_another_map_is_a_system_failure(bench):
    bench.run()
    with Archive(bench.spec.output_prefix, "other", writable=True) as archive:
        archive.save(0, 0, None, None, Commit({}))
    bench.states.clear()
    assert bench.outcomes() == {0: Outcome(Verdict.SYSTEM, "its record is damaged")}


def test_a_found_batch_is_left_alone_until_the_node_says_what_it_carries(bench):
    bench.spec = evolve(bench.spec, batch=4)
    bench.states[bench.name] = JobState(Stage.ENDED, ending=EXIT_3)
    bench.save(JOB.key, Commit({}))
    for _ in range(2):
        bench.start()
        bench.await_polls()
        assert (bench.report.unclaimed, bench.report.stage) == (True, Stage.QUEUED)
        bench.executor.launch(bench.spec, BATCH, inherited=True)
        assert (bench.outcomes(), bench.backend.submitted) == ({0: COMMITTED, 1: EXIT_3.outcome}, [])


@pytest.mark.parametrize(
    "record", [ErrorRecord("user", "out of memory", "", ends_job=True), ErrorRecord("stopped", "stopped", "")]
)
def test_the_attempts_after_a_record_that_ends_the_job_pay_nothing(bench, record):
    bench.run(BATCH)
    bench.save(JOB.key, record)
    until(lambda: bench.report.outcomes and bench.report.current is None)
    bench.states.clear()
    assert list(bench.outcomes()) == [0]


@pytest.mark.parametrize("finds_jobs", [True, False])
def test_an_inherited_job_with_all_its_records_is_not_submitted(bench, finds_jobs):
    bench.save(JOB.key, Commit({}))
    bench.start(finds_jobs=finds_jobs).launch(bench.spec, JOB, inherited=True)
    assert (bench.outcomes(), bench.backend.submitted) == ({0: COMMITTED}, [])


def test_an_inherited_batch_that_had_begun_and_is_not_found_has_vanished(bench):
    bench.save(JOB.key, Commit({}))
    bench.start().launch(bench.spec, BATCH, inherited=True)
    assert (bench.outcomes(), bench.backend.submitted) == ({0: COMMITTED, 1: VANISHED}, [])


def test_a_backend_that_finds_no_jobs_is_given_the_rest_of_an_inherited_batch(bench):
    bench.save(JOB.key, Commit({}))
    bench.start(finds_jobs=False).launch(bench.spec, evolve(BATCH, started=True), inherited=True)
    until(lambda: bench.report.current == 1)
    [job] = bench.backend.submitted
    assert (job.name, job.job.attempts, job.inherited) == (bench.name, BATCH.attempts[1:], True)


def test_a_backend_that_reads_records_is_given_even_a_recorded_job(bench):
    bench.save(JOB.key, Commit({}))
    bench.start(finds_jobs=False)
    bench.backend.reads_records = True
    bench.executor.launch(bench.spec, JOB, inherited=True)
    assert until(lambda: bench.backend.submitted)[0].inherited


def test_a_hidden_job_that_commits_as_it_is_cancelled_has_committed(bench):
    bench.start(finds_jobs=False, cancel=[lambda: bench.save(JOB.key, Commit({}))]).stop(bench.spec, JOB)
    assert (bench.outcomes(), bench.backend.cancelled) == ({0: COMMITTED}, [bench.name])


def test_a_submit_that_raised_but_took_effect_is_not_repeated(bench):
    def take_effect_and_raise():
        bench.states[bench.name] = RUNNING
        raise OSError("the answer was lost")

    bench.run(submit=[take_effect_and_raise])
    assert (bench.backend.submitted, bench.seen.blocked) == ([], "")


def test_a_job_whose_second_submit_is_answered_can_be_stopped_at_once(bench):
    bench.start(submit=[Wait("no answer", may_appear_seconds=3600)])
    bench.backend.poll = lambda: dict.fromkeys(bench.states, JobState(Stage.QUEUED))
    bench.executor.launch(bench.spec, JOB, inherited=False)
    until(lambda: bench.backend.submitted)
    bench.executor.stop(bench.spec, JOB)
    assert (bench.outcomes(), bench.backend.submitted[0].inherited) == ({0: STOPPED}, True)


def test_a_released_job_is_listed_for_as_long_as_its_submit_may_take_effect(bench):
    bench.start(submit=[Wait("no answer", at_least_seconds=3600, may_appear_seconds=3600)])
    bench.executor.launch(bench.spec, JOB, inherited=False)
    until(lambda: bench.seen.blocked == "no answer")
    bench.executor.release(bench.spec, JOB.key)
    bench.await_polls()
    assert list(bench.seen.jobs) == [JOB.key]
    bench.states[bench.name] = RUNNING
    until(lambda: not bench.seen.jobs)
    assert bench.states == {}


def test_a_job_that_appears_after_it_was_judged_is_cancelled(bench):
    bench.start().stop(bench.spec, JOB)
    assert bench.outcomes() == {}
    bench.states[bench.name] = RUNNING
    until(lambda: not bench.states)
    assert bench.outcomes() == {0: STOPPED}


def test_a_job_that_lives_again_under_its_name_is_not_reported_as_ended(bench):
    bench.run(cancel=[Wait("away")] * 1000)
    bench.states[bench.name] = JobState(Stage.ENDED, ending=EXIT_3)
    assert bench.outcomes() == {0: EXIT_3.outcome}
    bench.states[bench.name] = RUNNING
    until(lambda: bench.report.stage is Stage.RUNNING)


def test_a_job_that_got_no_answer_and_committed_between_two_polls_is_not_submitted_again(bench):
    bench.start(submit=[Wait("no answer", at_least_seconds=3600, may_appear_seconds=3600)])
    bench.executor.launch(bench.spec, JOB, inherited=False)
    until(lambda: bench.seen.blocked == "no answer")
    bench.await_polls()
    bench.save(JOB.key, Commit({}))
    assert (bench.outcomes(), bench.backend.submitted) == ({0: COMMITTED}, [])


def test_a_fatal_refusal_is_recorded_and_holds_back_the_other_jobs(bench):
    bench.start(submit=[JobFailed(Verdict.FATAL, "no such queue")]).launch(bench.spec, JOB, inherited=False)
    assert bench.outcomes() == {0: Outcome(Verdict.FATAL, "no such queue")}
    bench.executor.launch(bench.spec, Job((Attempt(1, 0),)), inherited=False)
    bench.await_polls()
    assert (bench.backend.submitted, bench.stored()[0].verdict) == ([], "fatal")


def test_while_polls_fail_nothing_is_submitted_and_nothing_has_vanished(bench):
    bench.run()
    bench.backend.before["poll"] = [Wait("away")] * 1000
    until(lambda: bench.seen.blocked == "away")
    bench.executor.launch(bench.spec, Job((Attempt(1, 0),)), inherited=False)
    assert (bench.report.current, len(bench.backend.submitted)) == (0, 1)
    bench.backend.before.clear()
    bench.backend.wake()
    until(lambda: len(bench.backend.submitted) == 2 and not bench.seen.blocked)


def test_a_poll_that_returns_nonsense_is_waited_out(bench):
    bench.run()
    bench.states[bench.name] = "running"
    until(lambda: "unexpected AttributeError" in bench.seen.blocked)
    bench.states.clear()
    assert bench.outcomes() == {0: VANISHED}


@pytest.mark.parametrize("error", [Wait("away"), FileNotFoundError(), JobFailed(Verdict.FATAL, "denied")])
def test_no_error_of_the_log_holds_up_a_stop(bench, error):
    bench.run(log=[error] * 1000)
    bench.executor.stop(bench.spec, JOB)
    assert bench.outcomes() == {0: STOPPED}


def test_an_error_of_the_log_is_not_taken_for_one_of_storage(bench):
    bench.run(log=[FileNotFoundError()])
    bench.states[bench.name] = JobState(Stage.ENDED, ending=EXIT_3)
    assert bench.outcomes() == {0: EXIT_3.outcome}


def test_a_cancel_is_repeated_until_the_job_is_gone(bench):
    bench.run(cancel=[Wait("away")])
    bench.backend.poll = lambda: {} if len(bench.backend.cancelled) > 1 else {bench.name: RUNNING}
    bench.executor.stop(bench.spec, JOB)
    assert bench.outcomes() == {0: STOPPED}


@pytest.mark.parametrize("finds_jobs", [True, False])
@pytest.mark.parametrize("call", ["stop", "release"])
@pytest.mark.parametrize("state", ["refused", "being submitted", *Stage])
def test_a_job_can_be_given_up_in_any_state_and_then_nothing_is_kept(bench, state, call, finds_jobs):
    began, answer = threading.Event(), threading.Event()
    steps = {
        "refused": [Wait("full", at_least_seconds=0.05)] * 1000,
        "being submitted": [lambda: (began.set(), answer.wait(60))],
    }
    bench.start(finds_jobs=finds_jobs, submit=steps.get(state)).launch(bench.spec, JOB, inherited=False)
    until(lambda: bench.seen.blocked or began.is_set() or bench.states)
    if isinstance(state, Stage):
        bench.states[bench.name] = JobState(state)
        until(lambda: bench.report.stage is state)
    if call == "stop":
        bench.executor.stop(bench.spec, JOB)
        answer.set()
        assert bench.outcomes() == {"refused": {}, Stage.ENDED: {0: VANISHED}}.get(state, {0: STOPPED})
    bench.executor.release(bench.spec, JOB.key)
    answer.set()
    until(lambda: not bench.seen.jobs)
    assert (bench.states, bench.seen.blocked, bench.executor._maps) == ({}, "", {})


def test_the_memory_and_the_threads_of_a_finished_map_are_freed(bench):
    def kept():
        gc.collect()
        ours = [each for each in gc.get_objects() if type(each) in (TrackedJob, TrackedMap)]
        return [each for each in ours if getattr(each, "map", each).spec is bench.spec]

    threads = set(threading.enumerate())
    bench.run()
    assert kept()
    bench.release()
    bench.backend.submitted.clear()
    until(lambda: not kept())
    bench.executor.close()
    until(lambda: set(threading.enumerate()) <= threads)


def test_maps_of_one_uid_are_kept_apart_by_their_prefixes(bench):
    bench.run()
    other = evolve(bench.spec, output_prefix=f"{bench.spec.output_prefix}/other")
    bench.start()
    assert (bench.executor.observe(other).jobs, list(bench.seen.jobs)) == ({}, [JOB.key])


@pytest.mark.parametrize(("own_limit", "is_timed"), [(None, False), (30, False), (90, True)])
def test_the_node_times_only_a_job_whose_own_limit_is_longer(bench, own_limit, is_timed):
    bench.spec = evolve(bench.spec, timeout_seconds=60)
    bench.states[bench.name] = JobState(Stage.RUNNING, timeout_seconds=own_limit)
    bench.start()
    assert math.isfinite(bench.report.since) == is_timed


def send(pace):
    while pace.has_room:
        pace.out += 1
    sent, pace.out = pace.out, 0
    return sent


def test_rounds_of_submits_double_up_to_a_limit():
    pace, sizes = SubmitPace(time.monotonic), []
    for _ in range(5):
        sizes.append(send(pace))
        for _ in range(sizes[-1]):
            pace.succeeded()
    assert sizes == [1, 2, 4, MAX_SUBMITS_AT_ONCE, MAX_SUBMITS_AT_ONCE]


def test_an_error_stops_the_submits_for_as_long_as_the_server_asks():
    now, pace = 0, SubmitPace(lambda: now)
    pace.succeeded()
    assert pace.failed("too many", at_least_seconds=60) == 60
    pace.succeeded()
    now = 59
    assert (send(pace), pace.trouble) == (0, "too many")
    now = 60
    assert send(pace) == 1
