"""Following, awaiting and deleting a map through its `Run`."""

import asyncio
import errno
import gc
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import pytest
from attrs import evolve

from arraynode import ArraySpec, Host, LocalExecutor, LostResult, MemoryStore, Run, SubtaskPhase, Task
from arraynode.hosting import following
from arraynode.hosting.places import place
from arraynode.testing import SimulatedPods
from copilot.storage import StorageUnavailable
from tests.waiting import until

DOUBLE = Task(command=["double"], inputs={"x": "int"}, outputs={"y": "int"})


class WatchedStore(MemoryStore):
    error = None

    def __init__(self):
        super().__init__()
        self.readers = set()

    def read(self, uid):
        self.readers.add(threading.current_thread())
        if self.error:
            raise self.error
        return super().read(uid)


@pytest.fixture
def fates(tmp_path, monkeypatch):
    """By map and index."""
    monkeypatch.chdir(tmp_path)
    return {}


@pytest.fixture
def pods(fates):
    return SimulatedPods(
        lambda spec, index, attempt: fates.get((spec.name, index), "succeed"),
        run=lambda spec, index, inputs: {"y": inputs["x"] * 2},
    )


@pytest.fixture
def store():
    return WatchedStore()


@pytest.fixture
def host(pods, store):
    with Host(pods, store) as host:
        yield host


def doubling(name="a", xs=(1, 2, 3), **fields):
    items = {"x": xs} if isinstance(xs, tuple | range) else ({"x": x} for x in xs)
    return ArraySpec(name=name, task=DOUBLE, items=items, **{"output_prefix": name} | fields)


def ys(results):
    return [result.outputs and result.outputs["y"] for result in results]


def test_a_map_that_is_built_on_a_broken_source_fails_and_is_whole_once_mended(host):
    def pipeline(xs):
        a = host.submit(doubling("a", iter(xs)))
        return host.submit(doubling("b", (result.outputs["y"] for result in a.follow())))

    b = pipeline([1, 2, "wrong", 4])
    assert "the map a ended before its source did" in b.wait().reason
    assert (b.status.phase.name, ys(b.results())) == ("FAILED", [4, 8])
    assert ys(pipeline([1, 2, 3, 4]).follow()) == [4, 8, 12, 16]


@pytest.mark.parametrize("fate", ["fail", "hang"])
def test_a_map_that_failed_fast_or_was_aborted_raises_after_its_results(host, fates, fate):
    fates["a", 2] = fate
    results = (run := host.submit(doubling(parallelism=1))).follow()
    assert ys(islice(results, 2)) == [2, 4]
    run.abort()
    assert ys([next(results)]) == [None]
    with pytest.raises(ValueError, match="the map a ended with 2 of 3 results"):
        next(results)


@pytest.mark.parametrize("policy", [{"keep_going": True}, {"min_successes": 2}])
def test_failures_that_the_spec_allows_end_quietly(host, fates, policy):
    fates["a", 1] = "fail"
    assert ys(host.submit(doubling(**policy)).follow()) == [2, None, 6]


def test_a_retry_is_followed_only_if_it_replaces_no_result_that_was_read(host, fates, monkeypatch):
    monkeypatch.setattr(following, "_RESULTS_AT_ONCE", 1)
    fates["a", 1] = "fail"
    (run := host.submit(doubling(keep_going=True))).wait()
    early, late = run.follow(), run.follow()
    assert (ys(islice(early, 1)), ys(islice(late, 2))) == ([2], [2, None])
    fates.clear()
    run.retry()
    assert ys(early) == [4, 6]
    with pytest.raises(ValueError, match="was retried while it was followed"):
        next(late)


def test_a_follower_never_gets_the_results_of_two_tables(host, monkeypatch):
    monkeypatch.setattr(following, "_RESULTS_AT_ONCE", 1)
    (run := host.submit(doubling())).wait()
    results = run.follow()
    assert ys([next(results)]) == [2]
    host.submit(doubling(xs=(7, 8, 9)), refresh=True).wait()
    with pytest.raises(ValueError, match="was refreshed while it was followed"):
        next(results)


def test_a_repeated_submit_does_not_disturb_a_follower(host, fates, monkeypatch):
    fates["a", 2] = "hang"
    results = (run := host.submit(doubling())).follow()
    assert ys(islice(results, 2)) == [2, 4]
    may_settle = threading.Event()
    monkeypatch.setattr("arraynode.hosting.submitting.Submit.take_from_prefix", lambda _: may_settle.wait())

    async def main():
        host.submit(doubling())
        try:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(anext(results), 0.1)
        finally:
            may_settle.set()

    asyncio.run(main())
    run.abort()
    assert next(results).index == 2


def test_a_read_that_a_refresh_overtakes_is_dropped(host, monkeypatch):
    (run := host.submit(doubling())).wait()
    read = place._read_under_prefix

    def overtaken(spec, status, indexes):
        yield from read(spec, status, indexes)
        host.submit(doubling(xs=(7, 8)), refresh=True).wait()

    monkeypatch.setattr(place, "_read_under_prefix", overtaken)
    assert ys(run.follow()) == [14, 16]


def test_a_lost_result_is_raised_after_those_before_it(host):
    (run := host.submit(doubling())).wait()
    Path("a/1/0/outputs.json").unlink()
    results = run.follow()
    assert ys([next(results)]) == [2]
    with pytest.raises(LostResult):
        next(results)


async def awaited(run):
    return await run


READERS = {
    "wait": lambda run: run.wait().size,
    "await": lambda run: asyncio.run(awaited(run)).size,
    "follow": lambda run: len(list(run.follow())),
    "outputs": lambda run: len(list(run.outputs("y"))),
}


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_a_store_that_is_out_of_reach_is_waited_for_and_a_damaged_or_full_one_is_not(host, store, read):
    (run := host.submit(doubling())).wait()
    store.error = ConnectionError("failover")
    threading.Timer(0.1, setattr, [store, "error", None]).start()
    assert read(run) == 3
    for store.error in (ValueError("garbage"), OSError(errno.ENOSPC, "full")):
        with pytest.raises(type(store.error), match=r"garbage|full"):
            read(run)


def test_a_timeout_holds_during_an_outage_and_names_it(host, store):
    run = host.submit(doubling())
    store.error = ConnectionError("failover")
    with pytest.raises(TimeoutError, match="failover"):
        run.wait(0.05)


def test_a_bucket_that_goes_away_midway_costs_no_result(host, monkeypatch):
    read, outages = place._read_under_prefix, [1, 0]

    def flaky(spec, status, indexes):
        if outages:
            yield from read(spec, status, indexes[: outages.pop()])
            raise StorageUnavailable("out of reach")
        yield from read(spec, status, indexes)

    monkeypatch.setattr(place, "_read_under_prefix", flaky)
    assert (ys(host.submit(doubling()).follow()), outages) == ([2, 4, 6], [])


def test_asyncio_reads_on_neither_its_own_thread_nor_its_default_executor(host, store):
    runs = [host.submit(doubling(f"m{number}")) for number in range(20)]
    results = runs[0].follow()
    assert ys([next(results)]) == [2]
    store.readers.clear()

    async def main():
        asyncio.get_running_loop().set_default_executor(closed := ThreadPoolExecutor())
        closed.shutdown()
        return [result async for result in results], await asyncio.gather(*runs)

    rest, statuses = asyncio.run(main())
    assert (ys(rest), {status.phase.name for status in statuses}) == ([4, 6], {"SUCCEEDED"})
    assert threading.current_thread() not in store.readers


def test_a_cancelled_reader_leaves_nothing_behind_and_loses_no_result(host):
    results = (run := host.submit(doubling(suspend=True))).follow()

    async def main():
        for waiting in (anext(results), run):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(waiting, 0.05)
        assert (len(asyncio.all_tasks()), dict(run._driver._watchers)) == (1, {})
        run.resume()
        return [result async for result in results]

    assert ys(asyncio.run(main())) == [2, 4, 6]


@pytest.mark.parametrize("batch", [1, 2, "auto"])
def test_on_this_machine_a_chain_passes_a_slow_item_also_in_a_refresh(fates, batch):
    def step(name, script, xs, **fields):
        task = evolve(DOUBLE, command=["sh", "-c", script + "; echo $(( {{x}} * 2 )) > {{outputs.y}}"])
        spec = ArraySpec(name=name, task=task, items={"x": xs}, output_prefix=name, parallelism=4, **fields)
        return host.submit(spec, refresh=True)

    with LocalExecutor() as executor, Host(executor) as host:
        for xs in ([10, 1, 2, 3], [20, 3, 4, 1]):
            a = step("a", "while [ {{x}} -gt 9 -a ! -d go ]; do sleep .02; done", xs)
            b = step("b", "echo {{x}} >> ran", a.outputs("y"), batch=batch)
            assert sorted(each.index for each in islice(b.follow(ordered=False), 3)) == [1, 2, 3]
            Path("go").mkdir()
            assert ys(b.follow()) == [4 * x for x in xs]
            Path("go").rmdir()
    assert sorted(map(int, Path("ran").read_text().split())) == [2, 4, 6, 8, 20, 40]


def test_a_run_of_a_finished_map_holds_no_items(pods):
    with Host(pods, "maps.db") as host:
        host.submit(doubling()).wait()
    with Host(pods, "maps.db") as host:
        (run,) = host.runs()
        spec = weakref.ref(run.spec)
        until(lambda: gc.collect() is not None and spec() is None)
        assert run.status.counts()[SubtaskPhase.SUCCEEDED] == 3


def test_only_a_map_that_has_ended_is_deleted_and_its_data_stays(host):
    run = host.submit(doubling(suspend=True))
    with pytest.raises(ValueError, match="has not ended"):
        run.delete()
    run.resume()
    run.wait()
    run.delete()
    assert (host.runs(), ys(Run.open("a").results())) == ([], [2, 4, 6])
    with pytest.raises(ValueError, match="no longer in its store"):
        run.wait()
    with pytest.raises(ValueError, match="give data=True"):
        Run.open("a").delete()
    Run.open("a").delete(data=True)
    assert not Path("a").exists()


def test_deleting_data_leaves_the_users_files_and_frees_the_name(host):
    (run := host.submit(doubling())).wait()
    Path("a/notes.txt").write_text("mine")
    run.delete(data=True)
    assert list(Path("a").iterdir()) == [Path("a/notes.txt")]
    assert ys(host.submit(doubling(xs=(5,))).follow()) == [10]


@pytest.mark.parametrize("name", ["a", "other"])
def test_a_map_that_was_refused_its_prefix_removes_nothing_there(host, name):
    (run := host.submit(doubling())).wait()
    with Host(SimulatedPods(run=lambda *_: {"y": 0})) as second:
        refused = second.submit(doubling(name, (7, 8, 9), output_prefix="a"))
        assert refused.wait().phase.name == "FAILED"
        refused.delete(data=True)
        assert second.runs() == []
    assert ys(run.results()) == [2, 4, 6]


def test_data_that_another_host_has_renewed_is_not_removed(host):
    (run := host.submit(doubling())).wait()
    with Host(SimulatedPods(run=lambda *_: {"y": 0})) as second:
        (newer := second.submit(doubling())).wait()
        second.submit(doubling(xs=(7,)), refresh=True).wait()
        run.delete(data=True)
        assert (host.runs(), ys(newer.results())) == ([], [0])


def test_a_store_that_cannot_delete_loses_no_data(pods):
    class Released:
        def __init__(self):
            inner = MemoryStore()
            self.uids, self.read, self.write = inner.uids, inner.read, inner.write

    with Host(pods, Released()) as host:
        (run := host.submit(doubling())).wait()
        with pytest.raises(ValueError, match="no method delete"):
            run.delete(data=True)
        assert ys(run.results()) == [2, 4, 6]


@pytest.mark.parametrize("data", [False, True])
def test_a_run_folder_goes_and_a_prefix_outside_it_only_with_data(fates, data):
    command = ["run", "--dir", "run", "--output-prefix", "out", "--range", "1", "--", "true"]
    subprocess.run([sys.executable, "-m", "arraynode", *command], check=True, capture_output=True)
    Run.open("run").delete(data=data)
    assert (Path("run").exists(), Path("out").exists()) == (False, not data)
