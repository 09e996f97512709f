"""Real workers under the example backend of the docs, whose jobs are detached processes."""

import os
import runpy
import signal
from pathlib import Path

import pytest
from attrs import evolve

from arraynode import ArraySpec, Host, MapPhase, PodOptions, Task
from arraynode.executors import BackendExecutor
from tests.waiting import until

Detached = runpy.run_path(str(Path(__file__).parents[3] / "docs/examples/detached.py"))["Detached"]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def spec_of(script, items, outputs=None, **policy):
    task = Task(command=["sh", "-c", script], inputs={"x": "int"}, outputs=outputs or {})
    items = {"x": range(items)} if isinstance(items, int) else items
    return ArraySpec(name="m", task=task, items=items, output_prefix="out", batch="auto", **policy)


def finished(spec):
    with BackendExecutor(Detached("jobs")) as executor, Host(executor) as host:
        status = (run := host.submit(spec)).wait(90)
        assert list(Path("jobs").iterdir()) == list(Path("out/.workers").glob("*/*")) == []
        return status, list(run.results())


def lines(name):
    return Path(name).read_text().splitlines() if Path(name).exists() else []


@pytest.mark.parametrize(
    ("script", "outputs"), [("echo {{x}}", None), ("echo {{x}} > {{outputs.y}}", {"y": "int"})]
)
def test_each_item_runs_once_on_few_workers(script, outputs):
    _, results = finished(spec_of(f"echo {{{{x}}}} $PPID >> ran; {script}", 200, outputs, parallelism=2))
    assert [int(*result.outputs.values()) for result in results] == list(range(200))
    assert sorted(int(line.split()[0]) for line in lines("ran")) == list(range(200))
    assert len({line.split()[1] for line in lines("ran")}) <= 2


def test_slow_items_in_a_row_are_shared_out_to_every_slot():
    # Each of the four ends only once all four run.
    meet = "echo $PPID {{slot}} >> met; until [ $(wc -l < met) = 4 ]; do sleep 0.1; done"
    status, _ = finished(spec_of("case {{x}} in 4[0-3]) " + meet + "; esac", 100, parallelism=2, slots=2))
    assert (status.phase, len(set(lines("met")))) == (MapPhase.SUCCEEDED, 4)


def test_only_the_item_that_kills_its_worker_pays():
    script = "[ {{x}} != 5 ] || kill -9 $PPID; echo {{x}}"
    status, results = finished(spec_of(script, 12, parallelism=1, slots=2, system_retries=0, keep_going=True))
    assert [result.index for result in results if result.outputs is None] == [5]
    assert list(map(str, status.errors())) == ["vanished: item 5"]


def test_a_failure_is_retried_and_a_timeout_ends_only_its_item():
    script = "case {{x}}-$ARRAYNODE_ATTEMPT in 1-0) exit 3;; 2-*) sleep 600;; esac; echo $PPID"
    status, results = finished(
        spec_of(script, 4, slots=2, parallelism=1, retries=1, timeout_seconds=2, keep_going=True)
    )
    assert [result.attempts for result in results] == [1, 2, 2, 1]
    assert list(map(str, status.errors())) == ["timed out: item 2"]
    assert len({result.outputs["stdout"] for result in results if result.outputs}) == 1


def test_a_worker_outlasts_a_pause_in_its_stream():
    def rows():
        for x in range(3):
            yield {"x": x}
            until(lambda x=x: len(lines("ran")) > x)

    status, _ = finished(spec_of("echo $PPID >> ran", rows(), parallelism=1))
    assert (status.phase, len(lines("ran")), len(set(lines("ran")))) == (MapPhase.SUCCEEDED, 3, 1)


def test_a_new_host_adopts_the_workers():
    spec = spec_of("echo {{x}} $PPID >> ran; until [ -e open ]; do sleep 0.1; done", 6, parallelism=2)
    with BackendExecutor(first := Detached("jobs")) as executor, Host(executor, store="maps.db") as host:
        host.submit(spec)
        until(lambda: len(lines("ran")) == 2)
    Path("open").touch()
    with BackendExecutor(Detached("jobs")) as executor, Host(executor, store="maps.db") as host:
        assert host.submit(spec).wait(90).phase is MapPhase.SUCCEEDED
    items, workers = zip(*map(str.split, lines("ran")), strict=True)
    assert (sorted(items), len(set(workers))) == (list("012345"), 2)
    for child in first.children:
        child.wait(60)


@pytest.mark.parametrize(("memory", "workers"), [("{{x}}Gi", 1), ("9Gi", 2)])
def test_a_new_host_keeps_only_a_worker_of_the_size_that_it_wants(memory, workers):
    script = "echo $PPID >> ran; until [ -e open ]; do sleep 0.1; done"
    spec = spec_of(script, {"x": [1] * 8}, parallelism=1, pod=PodOptions(resources={"memory": "{{x}}Gi"}))
    with BackendExecutor(first := Detached("jobs")) as executor, Host(executor, store="maps.db") as host:
        host.submit(spec)
        until(lambda: lines("ran"))
    Path("open").touch()
    spec = evolve(spec, pod=PodOptions(resources={"memory": memory}))
    with BackendExecutor(Detached("jobs")) as executor, Host(executor, store="maps.db") as host:
        assert host.submit(spec).wait(90).phase is MapPhase.SUCCEEDED
    assert (len(lines("ran")), len(set(lines("ran")))) == (8, workers)
    for child in first.children:
        child.wait(60)


def test_an_abort_ends_what_runs_and_starts_no_more():
    with BackendExecutor(Detached("jobs")) as executor, Host(executor) as host:
        run = host.submit(spec_of("echo {{x}} >> ran; sleep 600", 9, parallelism=1, slots=2))
        until(lambda: len(lines("ran")) == 2)
        run.abort()
        phases = [each.phase.label for each in run.wait(90).subtasks()]
    assert phases == ["aborted"] * 2 + ["pending"] * 7
    assert (list(Path("jobs").iterdir()), len(lines("ran"))) == ([], 2)


def test_items_of_a_worker_that_was_told_to_stop_run_again_side_by_side():
    # The second attempts end only once both run.
    wait = 'until [ $ARRAYNODE_ATTEMPT = 1 ] && [ $(grep -c "^1 " ran) = 2 ]; do sleep 0.1; done'
    spec = spec_of(
        f"echo $ARRAYNODE_ATTEMPT $PPID >> ran; {wait}", 2, parallelism=1, slots=2, system_retries=0
    )
    with BackendExecutor(Detached("jobs")) as executor, Host(executor) as host:
        run = host.submit(spec)
        until(lambda: len(lines("ran")) == 2)
        os.kill(int(lines("ran")[0].split()[1]), signal.SIGTERM)
        assert run.wait(90).phase is MapPhase.SUCCEEDED


def test_suspects_are_shared_out_like_any_other_items():
    # The first attempts wait to be killed. Then each suspect ends only once another runs too.
    wait = 'until [ $ARRAYNODE_ATTEMPT = 1 ] && [ $(grep -c "^1 " ran) = 2 ]; do sleep 0.1; done'
    spec = spec_of(
        f"echo $ARRAYNODE_ATTEMPT $PPID >> ran; {wait}", 2, parallelism=2, slots=2, system_retries=0
    )
    with BackendExecutor(Detached("jobs")) as executor, Host(executor) as host:
        run = host.submit(spec)
        until(lambda: len(lines("ran")) == 2)
        os.kill(int(lines("ran")[0].split()[1]), signal.SIGKILL)
        assert run.wait(90).phase is MapPhase.SUCCEEDED
    assert len({line.split()[1] for line in lines("ran")}) == 3


def test_a_variable_stays_as_it_is_in_a_job_that_has_no_slots(monkeypatch):
    monkeypatch.setenv("ARRAYNODE_ENV", '{"GPU": "{{slot}}"}')
    _, [result] = finished(evolve(spec_of("echo $GPU", 1), batch=1))
    assert result.outputs == {"stdout": "{{slot}}\n"}


def test_a_job_that_enforces_the_timeout_itself_is_listed_as_running():
    spec = evolve(spec_of("until [ -e open ]; do sleep 0.1; done", 1, timeout_seconds=600), batch=1)
    with BackendExecutor(Detached("jobs")) as executor, Host(executor) as host:
        run = host.submit(spec)
        until(lambda: run.status.running_since)
        Path("open").touch()
        assert run.wait(90).phase is MapPhase.SUCCEEDED
