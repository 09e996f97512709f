"""What `arraynode-copilot run` reads under a prefix."""

from pathlib import Path

from attrs import evolve

from arraynode import ArrayNode, ArraySpec, MapPhase, Status, Task
from arraynode.executors import Observation
from copilot.formats.task import TaskFile
from tests.waiting import until

SAMPLE = Path(__file__).parents[1] / "samples/task-file/v2/task.json"
DOUBLE = Task(command=["double", "{{x}}", "{{outputs.y}}"], inputs={"x": "int"}, outputs={"y": "int"})


class NeverReady:
    def observe(self, spec):
        return Observation(ready=False)


def running(folder):
    spec = ArraySpec(
        name="sample", task=DOUBLE, items={"x": [1]}, output_prefix=str(folder), timeout_seconds=30
    )
    node = ArrayNode(spec, executor=NeverReady())
    until(lambda: node.reconcile(Status.initial(spec)).status.phase is MapPhase.RUNNING)
    return node, node.reconcile(Status.initial(spec)).status


def test_it_is_there_before_the_map_runs_and_is_as_the_sample(tmp_path):
    running(tmp_path)
    assert (tmp_path / "task.json").read_bytes() == SAMPLE.read_bytes()
    assert TaskFile.decode(SAMPLE.read_bytes(), "") == TaskFile("sample", DOUBLE.command, DOUBLE.outputs, 30)


def test_version_3_may_take_the_timeout_from_an_input():
    data = (SAMPLE.parents[1] / "v3/task.json").read_bytes()
    assert (task := TaskFile.decode(data, "")) == TaskFile("sample", DOUBLE.command, DOUBLE.outputs, "{{x}}m")
    assert f"{task.encode()}\n".encode() == data


def test_version_1_names_no_function():
    data = (SAMPLE.parents[1] / "v1/task.json").read_bytes()
    assert TaskFile.decode(data, "") == TaskFile("sample", DOUBLE.command, DOUBLE.outputs, 30, function=None)


def test_it_follows_a_timeout_that_changes(tmp_path):
    node, status = running(tmp_path)
    node.spec = evolve(node.spec, timeout_seconds=5)
    node.reconcile(status)
    until(lambda: TaskFile.decode((tmp_path / "task.json").read_bytes(), "").timeout_seconds == 5)


def test_a_map_that_began_without_one_gets_it(tmp_path):
    node, status = running(tmp_path)
    (tmp_path / "task.json").unlink()
    ArrayNode(node.spec, executor=NeverReady()).reconcile(status)
    until((tmp_path / "task.json").exists)
