import asyncio
import errno
import random
import shutil
import sqlite3
import threading
import time
from contextlib import closing
from pathlib import Path

import pytest
from attrs import evolve

from arraynode import ArraySpec, Busy, Host, LocalExecutor, MapPhase, MemoryStore, Run, SubtaskPhase, Task
from arraynode.hosting import submitting
from arraynode.testing import MemorySink, SimulatedPods
from tests.waiting import until

SAMPLE = Path(__file__).parents[1] / "samples/host-store/v1.db"
DOUBLE = "echo out {{n}}; echo err >&2; echo $(( {{n}} * 2 )) > {{outputs.y}}"


def spec_of(name="m", script=DOUBLE, numbers=(1, 2, 3), **fields):
    task = Task(command=["sh", "-c", script], inputs={"n": "int"}, outputs={"y": "int"})
    return ArraySpec(name=name, task=task, items={"n": list(numbers)}, **{"output_prefix": name} | fields)


def gated(name="m", **fields):
    return spec_of(name, "until [ -e open ]; do sleep 0.01; done; " + DOUBLE, **fields)


def values(run):
    return [result.outputs and result.outputs["y"] for result in run.results()]


def running(run):
    return run.status.counts()[SubtaskPhase.RUNNING]


@pytest.fixture
def executor(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with LocalExecutor(processes=4) as executor:
        yield executor


@pytest.fixture(params=[None, "maps.db"])
def host(request, executor):
    with Host(executor, request.param) as host:
        yield host


def test_a_map_gives_its_results_and_logs_even_once_the_host_is_closed(host):
    run = host.submit(spec_of())
    assert run.wait().phase is MapPhase.SUCCEEDED
    host.close()
    assert values(run) == [2, 4, 6]
    assert (run.log(1), run.log(1, stream="stderr")) == ("out 2\nerr\n", "err\n")
    with pytest.raises(ValueError, match="there is no item 3"):
        run.log(3)
    with pytest.raises(RuntimeError, match="closed"):
        host.submit(spec_of("late"))


def test_maps_are_yielded_as_they_end_and_can_be_awaited(host):
    slow, quick = host.submit(gated("slow", parallelism=1)), host.submit(spec_of("quick"))
    completed = host.as_completed([slow, quick])
    assert next(completed) is quick
    with pytest.raises(TimeoutError):
        slow.wait(timeout=0.01)

    async def open_and_await():
        asyncio.get_running_loop().call_soon(Path("open").touch)
        return await slow

    assert asyncio.run(open_and_await()).done
    assert list(completed) == [slow]
    assert [run.spec.name for run in host.runs()] == ["slow", "quick"]


@pytest.mark.parametrize(
    ("other", "difference"),
    [
        (spec_of(script="true"), "another task"),
        (spec_of(numbers=[1, 2, 4]), "other items"),
        (spec_of(numbers=[1]), "other items"),
        (spec_of(output_prefix="elsewhere"), "another output prefix"),
        (spec_of(batch=2), "another batch"),
    ],
)
def test_a_uid_is_not_given_to_another_map(host, other, difference):
    host.submit(spec_of())
    with pytest.raises(ValueError, match=difference):
        host.submit(other)


def test_a_retry_runs_what_failed_and_its_changes_outlast_a_second_submit(host):
    broken = spec_of(script="test {{n}} != 2 && echo 0 > {{outputs.y}}", keep_going=True)
    run = host.submit(broken)
    assert run.wait().phase is MapPhase.FAILED
    run.retry(task=spec_of().task, retries=2)
    assert (run.wait().phase, values(run)) == (MapPhase.SUCCEEDED, [0, 4, 0])
    again = host.submit(evolve(broken, parallelism=7))
    assert (again.spec.task, again.spec.retries, again.spec.parallelism) == (spec_of().task, 2, 7)
    assert again.status.generation == 1


def test_a_map_is_scaled_aborted_and_retried(host):
    run = host.submit(gated(parallelism=1))
    until(lambda: running(run) == 1)
    with pytest.raises(ValueError, match="done"):
        run.retry()
    run.scale(3)
    until(lambda: running(run) == 3)
    run.abort("enough")
    assert (run.wait().phase, run.status.reason) == (MapPhase.ABORTED, "enough")
    Path("open").touch()
    run.retry()
    assert (run.wait().phase, values(run)) == (MapPhase.SUCCEEDED, [2, 4, 6])


def test_the_next_host_goes_on_with_what_the_last_one_left(executor):
    with Host(executor, "maps.db") as host:
        run = host.submit(gated())
        until(lambda: running(run))
        with pytest.raises(Busy, match=r"maps\.db is in use"):
            Host(executor, "maps.db")
    with pytest.raises(RuntimeError, match="closed"):
        run.wait()
    Path("open").touch()
    with Host(executor, "maps.db") as host:
        (run,) = host.runs()
        assert (run.wait().phase, values(run)) == (MapPhase.SUCCEEDED, [2, 4, 6])
        assert [result.attempts for result in host.submit(gated()).results()] == [1, 1, 1]


class FailingStore(MemoryStore):
    def __init__(self, error, rate):
        super().__init__()
        self.error, self.rate, self.random = error, rate, random.Random(1)

    def write(self, saved, *, replacing):
        fails = replacing and self.random.random() < self.rate
        if not fails or self.random.random() < 0.5:
            super().write(saved, replacing=replacing)
        if fails:
            raise self.error


def test_lost_saves_cost_no_attempt(executor):
    sink = MemorySink()
    with Host(executor, FailingStore(ConnectionError("lost"), 0.3), sink=sink) as host:
        run = host.submit(spec_of())
        assert run.wait().phase is sink.phase is MapPhase.SUCCEEDED
    assert [(result.attempts, result.outputs["y"]) for result in run.results()] == [(1, 2), (1, 4), (1, 6)]


def test_a_full_disk_is_raised_by_wait_and_the_map_goes_on_once_there_is_room(executor):
    store = FailingStore(OSError(errno.ENOSPC, "No space left on device"), 1)
    with Host(executor, store) as host:
        run = host.submit(spec_of())
        with pytest.raises(OSError, match="No space"):
            run.wait()
        store.rate = 0
        until(lambda: run.status.done)
        assert values(run) == [2, 4, 6]


def test_an_executor_with_only_the_four_methods_is_enough(executor):
    methods = {name: getattr(executor, name) for name in ("observe", "launch", "stop", "release")}
    with Host(type("Bare", (), {name: staticmethod(method) for name, method in methods.items()})()) as host:
        run = host.submit(spec_of())
        assert (run.wait().phase, values(run)) == (MapPhase.SUCCEEDED, [2, 4, 6])


def test_a_mistyped_item_is_refused_at_once(host):
    with pytest.raises(ValueError, match=r"'n': at \[1\]: 'two' is not an int"):
        host.submit(spec_of(numbers=[1, "two"]))
    assert host.runs() == []


def test_lists_that_the_caller_changes_later_do_not_reach_the_map(host):
    run = host.submit(spec := spec_of())
    spec.items["n"][0] = 7
    run.wait()
    spec.items["n"][1] = 8
    assert values(run) == [2, 4, 6]


def test_a_threshold_that_is_submitted_replaces_the_other_kind_from_a_retry(host):
    run = host.submit(spec_of(script="false", min_successes=3))
    run.wait()
    run.retry(min_success_ratio=0.5)
    assert host.submit(spec_of(script="false", min_successes=1)).spec.threshold == 1


def test_an_unknown_stream_is_refused(host):
    with pytest.raises(ValueError, match="stream must be"):
        host.submit(spec_of()).log(0, stream="both")


def test_a_folder_is_no_store(executor):
    Path("maps").mkdir()
    with pytest.raises(ValueError, match="maps is a folder"):
        Host(executor, "maps")
    assert not Path("maps.lock").exists()


def test_a_file_that_is_no_store_is_refused_and_left_alone(executor):
    with closing(sqlite3.connect("other.db")) as db:
        db.execute("CREATE TABLE notes (text)")
    Path("notes.txt").write_text("not a database, but long enough to be taken for a header " * 4)
    for name, message in (("other.db", "not a store of maps"), ("notes.txt", "damaged")):
        before = Path(name).read_bytes()
        with pytest.raises(ValueError, match=message):
            Host(executor, name)
        assert Path(name).read_bytes() == before


def test_the_sample_store_opens_and_goes_on(executor):
    shutil.copy(SAMPLE, "maps.db")
    with Host(executor, "maps.db") as host:
        run = host.submit(spec_of())
        assert len(host.runs()) == 1
        assert (run.wait().phase, values(run)) == (MapPhase.SUCCEEDED, [2, 4, 6])


def test_a_map_runs_on_the_executor_that_it_names_and_remembers_it(executor):
    pods = SimulatedPods(run=lambda spec, index, inputs: {"y": -inputs["n"]})
    executors = {"here": executor, "pods": pods}
    with Host(executors, "maps.db") as host:
        here, there = host.submit(spec_of("a")), host.submit(spec_of("b", suspend=True), executor="pods")
        with pytest.raises(ValueError, match="no executor 'moon'; it has: here, pods"):
            host.submit(spec_of("c"), executor="moon")
        with pytest.raises(ValueError, match="another executor"):
            host.submit(spec_of("b"), executor="here")
        here.wait()
    with Host(executors, "maps.db") as host:
        (there := host.runs()[1]).resume()
        there.wait()
    assert (values(here), values(there)) == ([2, 4, 6], [-1, -2, -3])


def test_a_slow_sink_holds_up_only_its_own_map(executor):
    class SlowSink:
        def send(self, event):
            if event.uid == "slow":
                entered.set()
                released.wait()

    entered, released = threading.Event(), threading.Event()
    with Host(executor, sink=SlowSink()) as host:
        slow = host.submit(spec_of("slow"))
        entered.wait()
        try:
            assert host.submit(spec_of("quick")).wait(30).phase is MapPhase.SUCCEEDED
        finally:
            released.set()
        assert slow.wait().phase is MapPhase.SUCCEEDED


def test_as_completed_raises_the_error_of_a_map_upstream(executor):
    class FullDisk(SimulatedPods):
        def observe(self, spec):
            if spec.uid == "a":
                raise OSError(errno.ENOSPC, "No space left on device")
            return super().observe(spec)

    with Host(FullDisk(run=lambda *_: {"y": 0})) as host:
        upstream = host.submit(gated("a"))
        chained = host.submit(evolve(spec_of("b"), items={"n": upstream.outputs("y")}))
        with pytest.raises(OSError, match="No space"):
            list(host.as_completed([chained]))


def test_a_submit_in_an_event_loop_does_not_wait_for_storage(host, monkeypatch):
    answered = threading.Event()
    monkeypatch.setattr(submitting, "latest_status", lambda prefix: answered.wait() and None)
    monkeypatch.setattr("arraynode.hosting.host._PREFIX_SECONDS", 1000)

    async def main():
        run = host.submit(spec_of())
        answered.set()
        return [result.outputs["y"] async for result in run.follow()]

    assert asyncio.run(main()) == [2, 4, 6]


def test_a_map_that_is_aborted_while_it_is_staged_writes_nothing_after_close(host):
    run = host.submit(spec_of(numbers=range(50_000)))
    until(Path("m/owner.json").exists, pause_seconds=0.001)
    run.abort()
    assert run.wait().phase is MapPhase.ABORTED
    host.close()
    at_close = sorted(Path("m").rglob("*"))
    time.sleep(0.5)
    assert sorted(Path("m").rglob("*")) == at_close
    Run.open("m").delete(data=True)
    assert not Path("m").exists()


def test_a_submit_waits_out_a_short_outage_of_the_store(executor):
    class Restarting(MemoryStore):
        refusals = 2

        def read(self, uid):
            if self.refusals:
                self.refusals -= 1
                raise ConnectionError("the store is restarting")
            return super().read(uid)

    with Host(executor, Restarting()) as host:
        assert host.submit(spec_of()).wait().phase is MapPhase.SUCCEEDED


def test_a_task_with_no_inputs_needs_only_a_size(host):
    run = host.submit(
        ArraySpec(name="m", task=Task(command=["echo", "{{index}}"]), size=2, output_prefix="m")
    )
    run.wait()
    assert list(run.outputs("stdout")) == ["0", "1"]


def test_a_host_with_only_hanging_pods_makes_few_rounds(executor, monkeypatch):
    pods, looks = SimulatedPods(lambda index, attempt: "hang"), []
    with Host(pods) as host:
        run = host.submit(ArraySpec(name="m", size=3))
        until(lambda: running(run) == 3)
        observe = pods.observe
        monkeypatch.setattr(pods, "observe", lambda spec: looks.append(spec) or observe(spec))
        time.sleep(0.5)
    assert len(looks) < 5
