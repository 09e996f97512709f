"""Sizes by item, from a map's rows to its jobs, on simulated pods and local processes."""

import math
import time
from concurrent.futures import Future

import pytest

import arraynode
from arraynode import ArrayNode, ArraySpec, Host, MapPhase, PodOptions, Status, Task
from arraynode.core.draft import Draft
from arraynode.executors.local import LocalExecutor
from arraynode.storage.inputs.sizes import SizeReader
from arraynode.testing import SimulatedPods
from tests.waiting import until

TASK = Task(command=["true"], inputs={"x": "str"})
MEMORY = PodOptions(image="i", resources={"memory": "{{x}}"})


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class NotingPods(SimulatedPods):
    """Notes the memory that each attempt's job asks for. Each item prints its input."""

    def __init__(self, outcome=lambda index, attempt: "succeed"):
        super().__init__(outcome, run=lambda spec, index, inputs: inputs["x"])
        self.memory = {}

    def launch(self, spec, job, *, inherited):
        memory = spec.pod and spec.pod.resources_after(job.memory_doublings, job.size)["memory"]
        self.memory |= dict.fromkeys(job.attempts, memory)
        super().launch(spec, job, inherited=inherited)


def spec_of(items, name="m", task=TASK, **fields):
    items = {"x": items} if isinstance(items, list) else items
    return ArraySpec(name=name, task=task, items=items, output_prefix=name, keep_going=True, **fields)


def test_a_batch_asks_for_what_its_largest_item_needs():
    with Host(pods := NotingPods()) as host:
        host.submit(spec_of(["1Mi", "3Mi", "2Mi"], pod=MEMORY, batch=2)).wait(60)
    assert pods.memory == {(0, 0): "3Mi", (1, 0): "3Mi", (2, 0): "2Mi"}


def test_memory_doubles_from_the_items_own_value_and_one_above_the_cap_keeps_its_own():
    pod = PodOptions(image="i", resources={"memory": "{{x}}Mi"}, max_memory="10Mi")
    with Host(pods := NotingPods(lambda index, attempt: "oom")) as host:
        host.submit(spec_of(["3", "8", "50"], pod=pod)).wait(60)
    tried = [[memory for (i, _), memory in sorted(pods.memory.items()) if i == index] for index in range(3)]
    assert tried == [["3Mi", "6Mi", "10Mi"], ["8Mi", "10Mi"], ["50Mi"]]


def test_the_node_times_each_item_of_a_job_that_keeps_no_time():
    ends = {}
    pods = SimulatedPods(
        lambda *_: "hang",
        run=lambda *_: None,
        trace=lambda _, attempt: ends.update({attempt.index: pods.clock()}),
    )
    with Host(pods) as host:
        status = host.submit(spec_of(["1h", "90"], timeout_seconds="{{x}}")).wait(60)
    assert list(map(str, status.errors())) == ["timed out: items 0-1"]
    assert (round(ends[0], -2), round(ends[1], -2)) == (3600, 100)


def test_a_wrong_value_is_refused_by_submit_and_by_a_retry():
    task = Task(command=["true"], inputs={"x": "str", "big": "str", "bad": "str"})
    items = {"x": ["1Mi", "2Mi"], "big": ["5Mi", "6Mi"], "bad": ["1Gi", "?"]}
    with Host(pods := NotingPods(lambda index, attempt: "oom" if index else "succeed")) as host:
        with pytest.raises(ValueError, match=r"item 1 .*input 'x'"):
            host.submit(spec_of(["1Gi", "?"], pod=MEMORY))
        (run := host.submit(spec_of(items, task=task, pod=MEMORY))).wait(60)
        with pytest.raises(ValueError, match=r"item 1 .*input 'bad'"):
            run.retry(memory="{{bad}}")
        for memory in ("{{big}}", "8Mi"):
            run.retry(memory=memory)
            run.wait(60)
    assert pods.memory == {(0, 0): "1Mi", (1, 0): "2Mi", (1, 1): "6Mi", (1, 2): "8Mi"}


def test_a_bare_node_fails_the_map_before_it_launches_anything():
    spec = spec_of(["1Gi", "?"], pod=MEMORY)
    node, statuses = ArrayNode(spec, executor=(pods := NotingPods())), [Status.initial(spec)]
    until(lambda: statuses.append(node.reconcile(statuses[-1]).status) or statuses[-1].done)
    assert (statuses[-1].phase, pods.memory) == (MapPhase.FAILED, {})
    assert "item 1 (row 2 of the items): input 'x'" in statuses[-1].reason


@pytest.mark.parametrize("is_chained", [False, True])
def test_a_wrong_row_that_comes_late_fails_the_map_after_those_before_it(is_chained):
    values = ["1Mi", "2Mi", "?"]
    with Host(pods := NotingPods()) as host:
        items = iter([{"x": value} for value in values])
        if is_chained:
            (first := host.submit(spec_of(values, name="first"))).wait(60)
            items = {"x": first.outputs("stdout")}
            pods.memory.clear()
        status = host.submit(spec_of(items, pod=MEMORY)).wait(60)
    assert (status.phase, pods.memory) == (MapPhase.FAILED, {(0, 0): "1Mi", (1, 0): "2Mi"})
    assert "item 2: input 'x'" in status.reason


def test_a_round_does_not_wait_for_the_rows_of_a_stream_that_are_not_admitted():
    draft = Draft(Status.initial(spec := spec_of(iter(()), pod=MEMORY)))
    draft.move_map(MapPhase.RUNNING)
    draft.grow(5)
    assert SizeReader(lambda work: Future(), math.inf).advance(spec, draft.freeze(), 0) is not None


def nap(seconds: int) -> int:
    time.sleep(seconds)
    return seconds


@pytest.mark.parametrize("wrap", [list, iter])
def test_a_function_need_not_take_the_input_that_gives_its_timeout(wrap):
    rows = wrap([{"seconds": 600, "limit": "0.2s"}, {"seconds": 1, "limit": 60}])
    spec = ArraySpec(
        name="m",
        task=Task.from_function(nap),
        items=rows,
        output_prefix="m",
        timeout_seconds="{{limit}}",
        keep_going=True,
    )
    with LocalExecutor() as executor, Host(executor) as host:
        status = (run := host.submit(spec)).wait(60)
        assert list(map(str, status.errors())) == ["timed out: item 0"]
        assert [result.outputs for result in run.results()] == [None, {"result": 1}]
        run.retry(task=Task.from_function(nap))
        assert run.wait(60).generation == 1


@pytest.mark.parametrize("options", [{"timeout": "{{x}}"}, {"executor": "slurm", "memory": "{{x}}"}])
def test_mapped_calls_refuse_a_placeholder(options):
    with pytest.raises(ValueError, match="no named inputs"):
        arraynode.map(abs, [1], **options)
    with pytest.raises(ValueError, match="no named inputs"):
        arraynode.Pool(**options)
