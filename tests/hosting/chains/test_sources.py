"""Maps that are followed, chained, reduced and fed by streams, on simulated pods."""

import gc
import threading
import weakref
from itertools import islice

import pytest
from attrs import evolve

from arraynode import ArraySpec, Host, MapPhase, MemoryStore, SubtaskPhase, Task
from arraynode.testing import SimulatedPods
from tests.waiting import until

DOUBLE = Task(command=["double"], inputs={"x": "int"}, outputs={"y": "int"})


class Cluster:
    """Doubles and sums. `fates` has the fate of some items, by map and index."""

    def __init__(self):
        self.fates, self.lists = {}, []
        self.pods = SimulatedPods(lambda spec, index, attempt: self.fate(spec, index), run=self.run)

    def fate(self, spec, index):
        return self.fates.get((spec.name, index), "succeed")

    def run(self, spec, index, inputs):
        if "ys" not in inputs:
            return {"y": inputs["x"] * 2}
        self.lists.append(inputs["ys"])
        return {"y": sum(filter(None, inputs["ys"]))}


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Cluster()


@pytest.fixture
def host(cluster):
    with Host(cluster.pods, "maps.db") as host:
        yield host


def doubling(name, xs=(1, 2, 3), **fields):
    return ArraySpec(name=name, task=DOUBLE, items={"x": xs}, output_prefix=name, **fields)


def streaming(rows, **fields):
    return ArraySpec(name="s", task=DOUBLE, items=rows, output_prefix="s", **fields)


def summing(upstream, type="list[int]"):
    constants = {"ys": upstream.outputs("y")}
    task = Task(command=["sum"], inputs={"ys": type}, outputs={"y": "int"}, constants=constants)
    return ArraySpec(name="sum", task=task, size=1, output_prefix="sum")


def rows(xs, then=lambda: None):
    yield from ({"x": x} for x in xs)
    then()


def values(run):
    return list(run.outputs("y"))


def succeeded(run):
    return run.status.counts()[SubtaskPhase.SUCCEEDED]


def test_follow_gives_each_result_once_as_it_ends(host, cluster):
    cluster.fates["a", 1] = "hang"
    run = host.submit(doubling("a", range(5), parallelism=2))
    ordered, unordered = run.follow(), run.follow(ordered=False)
    assert [result.outputs["y"] for result in islice(unordered, 4)] == [0, 4, 6, 8]
    assert next(ordered).index == 0
    run.abort()
    assert [(result.index, result.phase) for result in islice(unordered, 1)] == [(1, SubtaskPhase.ABORTED)]
    assert [result.index for result in islice(ordered, 4)] == [1, 2, 3, 4]


def test_items_that_never_started_are_followed_once_the_map_is_done(host, cluster):
    cluster.fates["a", 0] = "fail"
    run = host.submit(doubling("a", parallelism=1))
    assert [result.phase.label for result in islice(run.follow(), 3)] == ["failed", "pending", "pending"]
    with pytest.raises(ValueError, match="item 0 of the map a has no result: exit code 1"):
        values(run)


def test_an_unknown_output_is_refused_with_the_known_ones(host):
    with pytest.raises(ValueError, match="no output 'z'; it has: y"):
        host.submit(doubling("a")).outputs("z")


def test_a_downstream_map_does_not_wait_for_a_slow_last_item(host, cluster):
    cluster.fates["a", 9] = "hang"
    a = host.submit(doubling("a", range(10)))
    b = host.submit(doubling("b", a.outputs("y")))
    assert [result.outputs["y"] for result in islice(b.follow(), 9)] == [4 * x for x in range(9)]
    assert (succeeded(a), a.status.phase) == (9, MapPhase.RUNNING)
    cluster.fates.clear()
    cluster.pods.evict(9)
    assert values(b)[9] == 36


def test_a_workflow_waits_for_no_poll(cluster, monkeypatch):
    for name in (
        "hosting.loop.named_executors._POLL",
        "hosting.loop.leased.BUSY",
        "hosting.loop.rounds.BUSY",
        "hosting.waiting.LOOK",
        "node.BUSY",
        "node.IDLE",
    ):
        monkeypatch.setattr(f"arraynode.{name}_SECONDS", 1000)
    pods = SimulatedPods(lambda index, attempt: ["evict", "fail", "succeed"][attempt], run=cluster.run)
    with Host(pods) as host:
        a = host.submit(streaming(rows([1, 2, 3]), retries=1))
        b = host.submit(doubling("b", a.outputs("y"), retries=1))
        total = host.submit(evolve(summing(b), retries=1))
        total.wait(timeout=15)
        assert values(total) == [24]


def test_a_chain_goes_on_after_a_restart_with_no_second_submit(cluster):
    cluster.fates["a", 2] = "hang"
    with Host(cluster.pods, "maps.db") as host:
        a = host.submit(doubling("a"))
        b = host.submit(doubling("b", a.outputs("y")))
        host.submit(summing(b))
        until(lambda: succeeded(b) == 2)
    cluster.fates.clear()
    cluster.pods.evict(2)
    with Host(cluster.pods, "maps.db") as host:
        assert [values(run) for run in host.runs()] == [[2, 4, 6], [4, 8, 12], [24]]


def test_another_hosts_map_is_not_mistaken_for_ours_of_the_same_uid(cluster):
    store, theirs = MemoryStore(), Cluster()
    theirs.fates["a", 2] = "hang"
    with Host(theirs.pods) as other:
        upstream = other.submit(evolve(doubling("a", [10, 20, 30]), output_prefix="theirs"))
        spec = doubling("b", upstream.outputs("y"))
        with Host(cluster.pods, store) as host:
            ours = host.submit(doubling("a"))
            b = host.submit(spec)
            until(lambda: ours.status.done and succeeded(b) == 2)
        theirs.fates.clear()
        theirs.pods.evict(2)
        with Host(cluster.pods, store) as host:
            with pytest.raises(ValueError, match="another host: submit it again"):
                host.runs()[1].wait()
            with pytest.raises(ValueError, match="other items"):
                host.submit(doubling("b", ours.outputs("y")))
            assert values(host.submit(spec)) == [40, 80, 120]


def test_other_references_are_other_items(host):
    a, other = host.submit(doubling("a")), host.submit(doubling("other"))
    for spec_over in (summing, lambda run: doubling("b", run.outputs("y"))):
        assert host.submit(spec_over(a)).wait() == host.submit(spec_over(a)).status
        with pytest.raises(ValueError, match="other items"):
            host.submit(spec_over(other))


def test_a_reduce_waits_saying_so_and_can_be_aborted_meanwhile(host, cluster):
    cluster.fates["a", 1] = "hang"
    total = host.submit(summing(host.submit(doubling("a"))))
    until(lambda: "needs the map a to end" in total.status.waiting)
    total.abort("enough")
    assert (total.wait().phase, total.status.reason) == (MapPhase.ABORTED, "enough")
    assert [result.outputs for result in total.results()] == [None]


def test_a_reduce_fails_with_its_upstreams_cause_and_goes_on_after_both_are_retried(host, cluster):
    cluster.fates["a", 1] = "fail"
    a = host.submit(doubling("a", keep_going=True))
    total = host.submit(summing(a))
    assert total.wait().reason == "item 1 of the map a has no result: exit code 1"
    cluster.fates.clear()
    a.retry()
    total.retry()
    assert values(total) == [12]
    assert next(total.results()).inputs == {"ys": [2, 4, 6]}


def test_an_optional_list_has_gaps_until_its_upstream_is_mended(host, cluster):
    cluster.fates |= {("a", 1): "fail", ("sum", 0): "fail"}
    a = host.submit(doubling("a", keep_going=True))
    total = host.submit(summing(a, "list[optional[int]]"))
    total.wait()
    cluster.fates.clear()
    a.retry()
    a.wait()
    total.retry()
    assert (values(total), cluster.lists) == ([12], [[2, 4, 6]])


def test_a_constant_beside_mapped_items_is_whole_for_each(host):
    spec = summing(host.submit(doubling("a")))
    task = evolve(spec.task, inputs={"ys": "list[int]", "x": "int"})
    run = host.submit(evolve(spec, task=task, items={"x": [1, 2]}, size=2))
    run.wait()
    assert [result.outputs["y"] for result in run.results()] == [12, 12]


@pytest.mark.parametrize("type", ["int", "list[str]"])
def test_a_constant_of_the_wrong_type_is_refused_at_once(host, type):
    with pytest.raises(ValueError, match=r"its type is list\[int\]|is str, but the output"):
        host.submit(summing(host.submit(doubling("a")), type))


def test_a_stream_that_broke_off_is_no_whole_list_until_it_is_submitted_again(host):
    run = host.submit(streaming(rows([1, 2], then=lambda: 1 / 0)))
    total = host.submit(summing(run))
    assert "ended before its source did" in total.wait().reason
    with pytest.raises(ValueError, match="ZeroDivisionError"):
        values(run)
    assert values(host.submit(streaming(rows([1, 2, 3])))) == [2, 4, 6]
    assert (run.status.generation, [result.attempts for result in run.results()]) == (1, [1, 1, 1])


@pytest.mark.parametrize("waits_first", [False, True])
def test_a_stream_is_awaited_after_a_restart_until_someone_waits_for_its_map(cluster, waits_first):
    blocked = threading.Event()
    with Host(cluster.pods, "maps.db") as host:
        run = host.submit(streaming(rows([1, 2], then=blocked.wait)))
        assert [result.outputs["y"] for result in islice(run.follow(), 2)] == [2, 4]
    blocked.set()
    with Host(cluster.pods, "maps.db") as host:
        (run,) = host.runs()
        until(lambda: "source" in run.status.waiting)
        if waits_first:
            assert "cut short" in run.wait().reason
        assert values(host.submit(streaming(rows([1, 2, 3])))) == [2, 4, 6]
        assert (run.status.phase, run.status.generation) == (MapPhase.SUCCEEDED, waits_first)


@pytest.mark.parametrize("other", [[1], [1, 5], [1, 2, 3]])
def test_a_stream_that_has_ended_is_adopted_only_by_the_same_rows(host, other):
    spec = streaming(rows([1, 2]))
    assert values(host.submit(spec)) == values(host.submit(streaming(rows([1, 2])))) == [2, 4]
    assert host.submit(spec).status.done
    with pytest.raises(ValueError, match="item"):
        host.submit(streaming(rows(other)))


def test_a_failed_item_is_not_retried_by_a_second_submit_and_a_retry_reads_on(host, cluster):
    cluster.fates["s", 0], blocked = "fail", threading.Event()
    spec = streaming(rows([1, 2], then=blocked.wait))
    assert host.submit(spec).wait().phase is MapPhase.FAILED
    run = host.submit(spec)
    assert run.wait().generation == 0
    cluster.fates.clear()
    blocked.set()
    run.retry()
    assert values(run) == [2, 4]


def test_a_stream_that_has_ended_is_let_go(host):
    source = rows([1, 2])
    reference, run = weakref.ref(source), host.submit(streaming(source))
    del source
    run.wait()
    until(lambda: gc.collect() is not None and reference() is None)


def test_waiting_downstream_gives_up_a_stream_that_nobody_gave(cluster):
    blocked = threading.Event()
    with Host(cluster.pods, "maps.db") as host:
        b = host.submit(doubling("b", host.submit(streaming(rows([1], then=blocked.wait))).outputs("y")))
        host.submit(summing(b))
        until(lambda: succeeded(b) == 1)
    blocked.set()
    with Host(cluster.pods, "maps.db") as host:
        assert "cut short" in host.runs()[2].wait(timeout=10).reason


def test_waiting_downstream_says_what_holds_up_a_map_between(cluster):
    theirs = Cluster()
    theirs.fates["a", 0] = "hang"
    with Host(theirs.pods) as other, Host(cluster.pods, "maps.db") as host:
        host.submit(summing(host.submit(doubling("b", other.submit(doubling("a")).outputs("y")))))
    with Host(cluster.pods, "maps.db") as host, pytest.raises(ValueError, match="map b reads from a map of"):
        host.runs()[1].wait(timeout=10)


@pytest.mark.parametrize("kind", [iter, lambda each: (row for row in each)])
def test_a_second_submit_does_not_skip_a_wrong_row(host, kind):
    spec = streaming(kind([{"x": "one"}, {"x": 2}]))
    for _ in range(2):
        assert host.submit(spec).wait().reason.startswith("item 0: input 'x'")


def test_two_maps_do_not_split_one_stream(host):
    blocked = threading.Event()
    spec = streaming(iter(blocked.wait, True))
    host.submit(spec)
    with pytest.raises(ValueError, match="the map s reads the same iterator"):
        host.submit(evolve(spec, name="t", uid="t", output_prefix="t"))
    blocked.set()
    assert len(host.runs()) == 1


def test_a_map_stays_in_the_folder_where_it_was_submitted(cluster, tmp_path, monkeypatch):
    cluster.fates["a", 2], spec = "hang", doubling("a", cache="cache")
    with Host(cluster.pods, "maps.db") as host:
        run = host.submit(spec)
        until(lambda: succeeded(run) == 2)
    (other := tmp_path / "other").mkdir()
    monkeypatch.chdir(other)
    cluster.fates.clear()
    cluster.pods.evict(2)
    with Host(cluster.pods, tmp_path / "maps.db") as host:
        run = host.submit(spec)
        assert (values(run), host.submit(run.spec).wait().phase) == ([2, 4, 6], MapPhase.SUCCEEDED)
    assert not list(other.iterdir())
