import sys
import threading
import time
from datetime import datetime, timedelta
from pathlib import Path

import pytest

from arraynode import ArrayNode, ArraySpec, Host, MapPhase, Status, Task
from arraynode.testing import SimulatedPods
from copilot import storage
from tests.waiting import until


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def spec_of(name="m", outputs=None, *, size=1, **fields):
    task = Task(command=["act"], inputs={"x": "int"}, outputs=outputs or {})
    return ArraySpec(name=name, **{"task": task, "items": {"x": range(size)}, "output_prefix": name} | fields)


def finished(pods, spec):
    with Host(pods) as host:
        run = host.submit(spec)
        run.wait(30)
    return run


def returning(value):
    return SimulatedPods(run=lambda spec, index, inputs: value)


def test_values_of_every_type_go_in_and_come_out():
    values = {
        "int": -7,
        "float": 0.1,
        "bool": True,
        "str": "\ufeff a\r\n",
        "json": {"k": [1, None]},
        "duration": 90.0,
        "datetime": "2025-03-04T00:00:00Z",
        "list[str]": ["a", ""],
        "map[int]": {"k": 1},
        "optional[int]": None,
    }
    types = {f"v{at}": type for at, type in enumerate(values)}
    named = {name: values[type] for name, type in types.items()}
    given = named | {"v5": timedelta(seconds=90), "v6": datetime(2025, 3, 4)}
    task = Task(command=["act"], inputs=types | {"x": "int"}, outputs=types, constants=given)

    def run(spec, index, inputs):
        assert inputs == named | {"x": index}
        inputs["v7"].append("only for this item")
        return given

    results = finished(SimulatedPods(run=run), spec_of(task=task, size=3, batch=2)).results()
    assert [(each.outputs, each.error) for each in results] == [(named, None)] * 3


@pytest.mark.parametrize("prefix", ["m", "memory://tasks/files"])
def test_files_are_stored_under_the_prefix_and_reach_a_later_task_as_paths(prefix):
    Path("d/e").mkdir(parents=True)
    Path("d/e/f.tar.gz").write_text("said")
    file = Path("d/e/f.tar.gz")
    types = {"one": "file", "all": "dir", "some": "list[file]", "named": "map[file]"}
    pods = returning({"one": file, "all": "d", "some": [file] * 11, "named": {"k": file}})
    (result,) = finished(pods, spec_of(outputs=types, output_prefix=prefix)).results()
    file.unlink()
    assert result.outputs["one"].endswith(f"{prefix}/0/0/outputs/one.tar.gz")
    assert storage.read_bytes(result.outputs["one"]) == b"said"

    def read(spec, index, inputs):
        paths = [inputs["one"], f"{inputs['all']}/e/f.tar.gz", *inputs["some"], inputs["named"]["k"]]
        return "".join(Path(path).read_text() for path in paths)

    task = Task(command=["act"], inputs=types | {"x": "int"}, constants=result.outputs)
    assert finished(SimulatedPods(run=read), spec_of("later", task=task)).log(0) == "said" * 14


@pytest.mark.parametrize(
    ("type", "returned", "fault"),
    [
        ("int", {}, "is missing"),
        ("int", None, "is missing"),
        ("int", {"y": "3"}, "is not an int"),
        ("str", {"y": None}, "is not a str"),
        ("optional[int]", {"y": 1.5}, "is not an int"),
        ("list[int]", {"y": [1, "x"]}, "is not a list[int]"),
        ("file", {"y": "folder"}, "is not a file"),
        ("dir", {"y": __file__}, "is not a dir"),
        ("file", {"y": "nowhere"}, "is missing"),
        ("optional[file]", {"y": "nowhere"}, "is missing"),
        ("list[file]", {"y": [__file__, "nowhere"]}, "is missing"),
    ],
)
def test_a_missing_or_mistyped_output_fails_its_item(type, returned, fault):
    Path("folder").mkdir()
    status = finished(returning(returned), spec_of(outputs={"y": type})).status
    assert (status.phase, status.subtask(0).cause) == (MapPhase.FAILED, f"output 'y' {fault}")


@pytest.mark.parametrize(
    ("run", "said"),
    [
        (lambda *_: 1 / 0, "ZeroDivisionError"),
        (lambda *_: sys.exit(3), "SystemExit: 3"),
        (lambda *_: [4], "run returned [4], not"),
    ],
)
def test_a_run_that_raises_spends_the_users_retries_and_logs_its_traceback(run, said):
    failed = finished(SimulatedPods(run=run), spec_of(retries=1))
    (result,) = failed.results()
    assert (result.attempts, failed.status.subtask(0).cause) == (2, f"exit code {3 if 'Exit' in said else 1}")
    assert said in result.error
    assert failed.log(0, attempt=0, stream="stderr").startswith("Traceback")


def test_a_task_with_no_outputs_gives_its_stdout_and_needs_no_folder():
    pods = SimulatedPods(run=lambda spec, index, inputs: "said\n" if index else None)
    results = finished(pods, spec_of(size=2)).results()
    assert [each.outputs for each in results] == [{"stdout": ""}, {"stdout": "said\n"}]
    assert not Path("m/0").exists()


def test_an_input_file_that_is_gone_fails_for_good():
    task = Task(command=["act"], inputs={"x": "file"})
    spec = spec_of(task=task, items={"x": ["memory://tasks/nowhere"]}, retries=3)
    subtask = finished(returning(None), spec).status.subtask(0)
    assert (subtask.attempts, subtask.cause) == (1, "an input file is missing")


def test_a_task_with_no_run_is_refused_at_submit():
    with Host(SimulatedPods()) as host, pytest.raises(ValueError, match=r"'m' has a task.* give them run="):
        host.submit(spec_of())


def test_a_fault_in_a_batch_costs_only_its_own_item_in_its_own_map():
    ran = []
    pods = SimulatedPods(
        lambda spec, index, attempt: "evict" if (spec.name, index, attempt) == ("b", 1, 0) else "succeed",
        run=lambda spec, index, inputs: ran.append((spec.name, index)),
    )
    with Host(pods) as host:
        runs = [host.submit(spec_of(name, size=3, batch=3)) for name in "ab"]
        assert [run.wait(30).phase for run in runs] == [MapPhase.SUCCEEDED] * 2
    assert sorted(ran) == [(name, index) for name in "ab" for index in range(3)]
    assert pods.launched_of("a") == [(0, 0), (1, 0), (2, 0)]
    assert [index for index, _ in pods.launched_of("b")] == [0, 1, 1, 2]
    assert (len(pods.launched), pods.launched_of("c")) == (7, [])


@pytest.mark.parametrize("disrupt", [SimulatedPods.evict, SimulatedPods.delete])
def test_another_thread_disrupts_one_map(disrupt):
    pods = SimulatedPods(lambda index, attempt: "succeed" if attempt else "hang", run=lambda *_: None)
    with Host(pods) as host:
        _, b = (host.submit(spec_of(name)) for name in "ab")
        until(lambda: pods.live_of("a") and pods.live_of("b"))
        disrupt(pods, 0, uid="b")
        assert b.wait(30).subtask(0).attempts == 2
        assert (pods.live_of("a"), pods.live_of("b")) == ({(0, 0)}, set())


def test_a_test_can_look_at_the_pods_while_run_waits_for_it():
    began, looked = threading.Event(), threading.Event()
    pods = SimulatedPods(run=lambda *_: began.set() or str(looked.wait(30)))
    with Host(pods) as host:
        run = host.submit(spec_of())
        assert began.wait(30)
        assert (pods.launched, pods.live) == ([(0, 0)], {(0, 0)})
        looked.set()
        run.wait(30)
    assert run.log(0) == "True"


def test_a_mistake_in_outcome_reaches_whoever_waits():
    with pytest.raises(ValueError, match="'suceed', not one of"):
        finished(SimulatedPods(lambda *_: "suceed", run=lambda *_: None), spec_of())


def test_a_retry_runs_the_mended_task():
    pods = SimulatedPods(run=lambda spec, index, inputs: {"mended": "well"}[spec.task.command[0]])
    with Host(pods) as host:
        run = host.submit(spec_of())
        assert run.wait(30).phase is MapPhase.FAILED
        run.retry(task=Task(command=["mended"], inputs={"x": "int"}))
        assert (run.wait(30).phase, run.log(0)) == (MapPhase.SUCCEEDED, "well")


def test_maps_of_one_uid_are_kept_apart_by_their_prefixes():
    pods = SimulatedPods(run=lambda spec, index, inputs: spec.name)
    with Host(pods) as one, Host(pods) as other:
        runs = [host.submit(spec_of(name, uid="same")) for host, name in ((one, "a"), (other, "b"))]
        assert [run.wait(30) and run.log(0) for run in runs] == ["a", "b"]


def test_a_prefix_that_is_staged_afresh_is_read_afresh():
    pods = SimulatedPods(run=lambda spec, index, inputs: str(inputs["x"]))
    for x in (1, 2):
        assert finished(pods, spec_of(items={"x": [x]})).log(0) == str(x)
        storage.remove("m")


def test_the_cache_spares_a_second_map_its_pods():
    for name, launches in (("first", 2), ("second", 0)):
        pods = SimulatedPods(run=lambda spec, index, inputs: {"y": index})
        results = finished(pods, spec_of(name, {"y": "int"}, size=2, cache="cache")).results()
        assert ([each.outputs["y"] for each in results], len(pods.launched)) == ([0, 1], launches)


@pytest.mark.parametrize(
    ("fate", "attempts"), [("succeed", [1, 1, 1]), ("oom", [1, 2, 1]), ("hang", [1, 2, 1])]
)
def test_new_pods_go_on_from_the_records_that_no_status_has_seen(fate, attempts):
    spec, ran = spec_of(size=3, batch=3, retries=1), []

    def drive(status, pods, is_over):
        node = ArrayNode(spec, executor=pods, clock=pods.clock)
        while not is_over(status := node.reconcile(status).status):
            pods.tick()
            time.sleep(0.001)
        return status, node

    def run(spec, index, inputs):
        ran.append(index)

    first = SimulatedPods(lambda index, attempt: fate if index == 1 else "succeed", run=run)
    status, _ = drive(Status.initial(spec), first, lambda _: first.live)
    first.tick(3)
    status, node = drive(status, SimulatedPods(run=run), lambda status: status.done)
    assert ([each.attempts for each in node.results(status)], ran) == (attempts, [0, 1, 2])
