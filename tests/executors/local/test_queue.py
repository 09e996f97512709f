import threading
from pathlib import Path

import psutil
import pytest
from attrs import evolve

from arraynode.core.jobs import COMMITTED, Outcome, Stage, Verdict
from arraynode.executors.local import LocalExecutor, backend, maps
from tests.executors.local.driving import drive, job, log, make_spec, process_in, reach, run
from tests.waiting import is_gone, until


def launch(executor, spec, *indexes):
    for index in indexes:
        executor.launch(spec, job(index), inherited=False)


def test_jobs_run_once_each_in_the_order_of_launch(executor, prefix, tmp_path):
    spec = make_spec(prefix, "echo {{index}} >> order")
    launch(executor, spec, 2, 0, 2, 3, 0, 1)
    reach(executor, spec, job(1))
    assert (tmp_path / "order").read_text().split() == ["2", "0", "3", "1"]


def test_processes_bounds_what_runs_and_a_job_stopped_in_the_queue_never_starts(prefix, tmp_path):
    spec = make_spec(prefix, "touch ran{{index}}; sleep 600")
    with LocalExecutor(processes=2, cwd=tmp_path) as executor:
        launch(executor, spec, 0, 1, 2, 3)
        reach(executor, spec, job(0), Stage.RUNNING)
        reach(executor, spec, job(1), Stage.RUNNING)
        executor.stop(spec, job(2))
        assert reach(executor, spec, job(2)).outcomes == {}
        assert executor.observe(spec).jobs[job(3).key].stage is Stage.QUEUED
        executor.stop(spec, job(0))
        reach(executor, spec, job(3), Stage.RUNNING)
    assert not (tmp_path / "ran2").exists()


def test_after_a_failure_a_fail_fast_map_waits_for_the_release(executor, prefix, tmp_path):
    spec = make_spec(prefix, "echo {{index}} >> order; [ {{index}} != 0 ]", keep_going=False)
    launch(executor, spec, 0, 1, 2)
    reach(executor, spec, job(0))
    executor.stop(spec, job(1))
    assert reach(executor, spec, job(1)).outcomes == {}
    executor.release(spec, job(0).key)
    reach(executor, spec, job(2))
    assert (tmp_path / "order").read_text().split() == ["0", "2"]


def test_a_batch_gives_each_attempt_its_own_outcome_and_log(executor, prefix):
    spec = make_spec(prefix, "echo {{index}}; [ {{index}} != 1 ]")
    executor.launch(spec, job(0, 1, 2), inherited=False)
    failed = Outcome(Verdict.USER, "exit code 1")
    assert reach(executor, spec, job(0)).outcomes == {0: COMMITTED, 1: failed, 2: COMMITTED}
    assert [log(spec, index=index) for index in range(3)] == [b"0\n", b"1\n", b"2\n"]


def test_a_stopped_batch_keeps_its_commits_and_starts_no_more(executor, prefix, tmp_path):
    spec = make_spec(prefix, "[ {{index}} = 0 ] || { echo $$ > pid; sleep 600; }")
    executor.launch(spec, job(0, 1, 2), inherited=False)
    process_in(tmp_path / "pid")
    executor.stop(spec, job(0, 1, 2))
    outcomes = reach(executor, spec, job(0)).outcomes
    assert {index: one.verdict for index, one in outcomes.items()} == {
        0: Verdict.COMMITTED,
        1: Verdict.STOPPED,
    }


def test_a_released_job_is_listed_until_its_process_is_gone(executor, prefix, tmp_path):
    spec = make_spec(prefix, "echo $$ > pid; sleep 600")
    launch(executor, spec, 0)
    task = process_in(tmp_path / "pid")
    executor.release(spec, job(0).key)
    until(lambda: not executor.observe(spec).jobs)
    assert is_gone(task)


def test_the_host_is_woken_when_a_job_ends(prefix):
    spec = make_spec(prefix, ["true"])
    ended = threading.Event()

    def on_change(uid):
        if uid == spec.uid and any(report.outcomes for report in executor.observe(spec).jobs.values()):
            ended.set()

    with LocalExecutor(on_change=on_change) as executor:
        launch(executor, spec, 0)
        assert ended.wait(60)


def test_a_faulty_callback_stops_nothing(prefix):
    with LocalExecutor(on_change=lambda uid: 1 / 0) as executor:
        assert run(executor, make_spec(prefix, ["true"])) == COMMITTED


@pytest.mark.parametrize("processes", [0, -1, 1.5, "2"])
def test_a_bad_number_of_processes_is_refused(processes):
    with pytest.raises(ValueError, match="processes must be"):
        LocalExecutor(processes=processes)


def running(executor, spec):
    return {key.index for key, report in executor.observe(spec).jobs.items() if report.stage is Stage.RUNNING}


def test_each_map_has_its_own_live_bound_within_the_executors(prefix, tmp_path):
    one, other = (make_spec(prefix / name, ["sleep", "600"], parallelism=1) for name in "ab")
    with LocalExecutor(processes=3) as executor:
        launch(executor, one, 0, 1, 2, 3)
        launch(executor, other, 0, 1)
        until(lambda: running(executor, one) == running(executor, other) == {0})
        one = evolve(one, parallelism=4)
        until(lambda: running(executor, one) == {0, 1})
        executor.resize(9)
        until(lambda: running(executor, one) == {0, 1, 2, 3})
        assert running(executor, other) == {0}


def test_running_tasks_take_no_thread_each(prefix):
    spec = make_spec(prefix, ["sleep", "600"], items=range(30), parallelism=30)
    before = threading.active_count()
    with LocalExecutor(processes=30) as executor:
        launch(executor, spec, *range(30))
        until(lambda: len(running(executor, spec)) == 30)
        assert threading.active_count() < before + 10


def test_maps_that_wait_hold_no_descriptors_and_can_be_stopped(executor, prefix, tmp_path, monkeypatch):
    monkeypatch.setattr(backend, "SPARE_WORKPLACES", 1)
    specs = [make_spec(prefix / str(n), "until [ -e open ]; do sleep 0.01; done") for n in range(8)]
    for spec in specs:
        launch(executor, spec, 0)
    until(lambda: any(running(executor, spec) for spec in specs))
    until(lambda: len(list(prefix.glob("*/.scratch"))) >= 2)
    assert len(list(prefix.glob("*/.scratch"))) == 2

    specs.remove(stopped := next(spec for spec in specs if not Path(spec.output_prefix, ".scratch").exists()))
    executor.stop(stopped, job(0))
    assert reach(executor, stopped, job(0)).outcomes == {}
    executor.release(stopped, job(0).key)
    (tmp_path / "open").touch()
    while specs:
        spec = until(
            lambda: next((each for each in specs if executor.observe(each).jobs[0, 0].outcomes), None)
        )
        executor.release(spec, job(0).key)
        specs.remove(spec)


def test_maps_that_nobody_releases_do_not_hold_up_the_others(executor, prefix, monkeypatch):
    monkeypatch.setattr(backend, "SPARE_WORKPLACES", 0)
    monkeypatch.setattr(maps, "IDLE_SECONDS", 0.01)
    one, other = (make_spec(prefix / name, ["true"]) for name in "ab")
    assert [run(executor, one, 0), run(executor, other), run(executor, one, 1)] == [COMMITTED] * 3


def test_maps_that_are_done_hold_nothing(executor, prefix):
    me, counts, threads = psutil.Process(), [], threading.active_count()
    for number in range(6):
        drive(executor, make_spec(prefix / str(number), ["true"], items=[0]))
        assert [path for path in (prefix / str(number)).iterdir() if path.is_dir()] == []
        counts.append((len(me.children()), me.num_fds()))
    assert counts[-1] <= counts[0]
    until(lambda: threading.active_count() <= threads)
