"""Whole workflows, as their author writes them: the same code on simulated pods, processes and real pods."""

import threading
from pathlib import Path

import pytest

from arraynode import ArraySpec, Host, KubernetesExecutor, LocalExecutor, PodOptions, Task
from arraynode.testing import SimulatedPods

WAIT_SECONDS = 180
WRITE = Task(
    command=["sh", "-c", "seq 1 {{n}} > {{outputs.lines}}"], inputs={"n": "int"}, outputs={"lines": "file"}
)
COUNT = Task(
    command=["sh", "-c", "wc -l < {{lines}} > {{outputs.count}}"],
    inputs={"lines": "file"},
    outputs={"count": "int"},
)
ADD = """
sum={{start}}
for each in "$ARRAYNODE_INPUTS"/counts/*; do sum=$((sum + $(cat "$each"))); done
echo $sum > {{outputs.sum}}
"""


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def kubernetes(cluster):
    with KubernetesExecutor(
        namespace=cluster.namespace,
        kubeconfig=cluster.kubeconfig,
        copilot_image=cluster.copilot_image,
        storage_secret=cluster.storage_secret,
    ) as executor:
        yield executor


def test_one_map_feeds_another():
    double = Task(command=["double", "{{x}}", "{{outputs.y}}"], inputs={"x": "int"}, outputs={"y": "int"})
    pods = SimulatedPods(run=lambda spec, index, inputs: {"y": inputs["x"] * 2})

    with Host(pods, store="maps.db") as host:
        a = host.submit(ArraySpec(name="a", task=double, items={"x": [1, 2, 3]}, output_prefix="a"))
        b = host.submit(ArraySpec(name="b", task=double, items={"x": a.outputs("y")}, output_prefix="b"))
        assert b.wait().phase.name == "SUCCEEDED"
        assert [result.outputs["y"] for result in b.results()] == [4, 8, 12]


def three_stages(host, folder, pod=None):
    def submit(name, task, **items):
        return host.submit(
            ArraySpec(name=name, task=task, items=items, output_prefix=f"{folder}/{name}", pod=pod)
        )

    write = submit("write", WRITE, n=[3, 1, 4])
    count = submit("count", COUNT, lines=write.outputs("lines"))
    add = Task(
        command=["sh", "-c", ADD],
        inputs={"start": "int", "counts": "list[int]"},
        outputs={"sum": "int"},
        constants={"counts": count.outputs("count")},
    )
    return write, count, submit("add", add, start=[100])


def check_three_stages(executor, folder, pod=None):
    with Host(executor, store="maps.db") as host:
        runs = three_stages(host, folder, pod)
        ends = [run.wait(WAIT_SECONDS) for run in runs]
        assert [(status.phase.name, status.reason) for status in ends] == [("SUCCEEDED", "")] * 3
        written, counted, (added,) = results = [list(run.results()) for run in runs]
    # A file is passed by reference: the second map reads it where the first one stored it.
    assert [each.inputs for each in counted] == [each.outputs for each in written]
    assert [each.outputs for each in counted] == [{"count": 3}, {"count": 1}, {"count": 4}]
    assert (added.inputs, added.outputs) == ({"start": 100, "counts": [3, 1, 4]}, {"sum": 108})
    return [[each.attempts for each in stage] for stage in results]


def stand_in(spec, index, inputs):
    if spec.name == "write":
        Path("lines").write_text("line\n" * inputs["n"])
        return {"lines": "lines"}
    if spec.name == "count":
        return {"count": len(Path(inputs["lines"]).read_text().splitlines())}
    return {"sum": inputs["start"] + sum(inputs["counts"])}


def test_three_stages_on_simulated_pods_with_evictions(tmp_path):
    evicted = {("write", 1, 0), ("write", 1, 1), ("count", 2, 0), ("add", 0, 0)}
    pods = SimulatedPods(
        lambda spec, index, attempt: "evict" if (spec.name, index, attempt) in evicted else "succeed",
        run=stand_in,
    )
    assert check_three_stages(pods, tmp_path) == [[1, 3, 1], [1, 1, 2], [2]]


def test_three_stages_as_local_processes(tmp_path):
    with LocalExecutor(processes=2) as executor:
        check_three_stages(executor, tmp_path)


def test_three_stages_on_a_cluster(cluster, kubernetes):
    check_three_stages(kubernetes, cluster.prefix, PodOptions(image=cluster.busybox_image))


def check_stream(executor, folder, pod=None):
    first_has_ended = threading.Event()

    def rows():
        yield {"n": 2}
        assert first_has_ended.wait(WAIT_SECONDS)
        yield {"n": 3}

    task = Task(
        command=["sh", "-c", "echo $(({{n}} * {{n}})) > {{outputs.y}}"],
        inputs={"n": "int"},
        outputs={"y": "int"},
    )
    with Host(executor) as host:
        run = host.submit(
            ArraySpec(name="rows", task=task, items=rows(), output_prefix=f"{folder}/rows", pod=pod)
        )
        squares = []
        for result in run.follow():
            squares.append(result.outputs)
            first_has_ended.set()
        assert (run.wait(WAIT_SECONDS).phase.name, squares) == ("SUCCEEDED", [{"y": 4}, {"y": 9}])


def test_a_stream_of_rows_on_simulated_pods(tmp_path):
    check_stream(SimulatedPods(run=lambda spec, index, inputs: {"y": inputs["n"] ** 2}), tmp_path)


def test_a_stream_of_rows_on_a_cluster(cluster, kubernetes):
    check_stream(kubernetes, cluster.prefix, PodOptions(image=cluster.busybox_image))
