import uuid
from pathlib import Path

import pytest
from attrs import evolve

from arraynode import PodOptions, Task
from copilot.formats.table import ItemTable
from tests.storage.rounds import DOUBLE, Map, rows, succeeded

SUCCESS = ("SUCCEEDED", "")
ADD = Task(command=["add"], inputs={"x": "int", "z": "int"}, outputs={"y": "int"})


def add(spec, index, inputs):
    return {"y": inputs["x"] + inputs["z"]}


@pytest.mark.parametrize("batch", [1, 2])
def test_items_run_while_a_later_upstream_item_still_does(tmp_path, batch):
    a = Map(tmp_path, {"x": [1, 2, 3, 4]}, fates={3: "hang"}, timeout_seconds=20, retries=1)
    b = Map(tmp_path, {"x": a.outputs(), "z": [1, 0, 1, 0]}, "b", task=ADD, run=add, batch=batch)
    a.until(succeeded(3))
    assert b.until(succeeded(3)).ran == [0, 1, 2]
    assert (b.results[3].inputs, b.results[3].error) == ({}, None)
    a.fates.clear()
    a.finish()
    assert (b.restart().finish().end, b.values) == (SUCCESS, [3, 4, 7, 8])


@pytest.mark.parametrize("batch", [1, 3, "auto"])
def test_a_slow_upstream_item_holds_back_only_its_own_item(tmp_path, batch):
    a = Map(tmp_path, {"x": [1, 2, 3, 4, 5]}, fates={0: "hang", 2: "hang"}, timeout_seconds=20, retries=1)
    b = Map(tmp_path, {"x": a.outputs()}, "b", batch=batch, cache=str(tmp_path / "cache"))
    a.until(succeeded(3))
    assert b.until(succeeded(3)).values == [None, 8, None, 16, 20]
    b.restart().round()
    a.fates.clear()
    a.finish()
    assert (b.finish().end, b.values) == (SUCCESS, [4, 8, 12, 16, 20])
    assert [each.attempts for each in b.results] == [1] * 5


def test_an_item_of_two_upstreams_needs_both_results_or_one_failure(tmp_path):
    a = Map(tmp_path, {"x": [1, 2, 3]}, fates={0: "hang", 1: "hang"}).until(succeeded(1))
    z = Map(tmp_path, {"x": [1, 2, 3]}, "z", fates={1: "fail"}, keep_going=True).finish()
    c = Map(tmp_path, {"x": a.outputs(), "z": z.outputs()}, "c", task=ADD, run=add, keep_going=True)
    assert [each.phase.label for each in c.until(succeeded(1)).results] == ["pending", "failed", "succeeded"]


def test_an_item_fails_with_its_upstream_and_runs_after_both_are_retried(tmp_path):
    a = Map(tmp_path, {"x": [1, 2, 3]}, fates={1: "fail"}, keep_going=True).finish()
    b = Map(tmp_path, {"x": a.outputs()}, "b", keep_going=True).finish()
    assert (b.status.phase.name, b.values, b.ran) == ("FAILED", [4, None, 12], [0, 2])
    cause = f"upstream a failed: {a.status.subtask(1).cause}"
    assert (b.results[1].inputs, b.results[1].error) == ({}, cause)
    a.retry(), b.retry()
    assert {b.round().phase.name for _ in range(8)} == {"RUNNING"}
    a.finish()
    assert (b.finish().end, b.values, b.ran) == (SUCCESS, [4, 8, 12], [0, 1, 2])


def test_items_that_the_upstream_never_ran_fail_once_it_is_done(tmp_path):
    a = Map(tmp_path, {"x": [1, 2, 3]}, fates={1: "fail"}, parallelism=1).finish()
    b = Map(tmp_path, {"x": a.outputs()}, "b", min_successes=1).finish()
    assert (b.end, b.values) == (SUCCESS, [4, None, None])
    assert b.results[2].error.startswith("upstream a ended with no result: 1 of 3 items failed")


def test_a_map_grows_and_is_sealed_with_its_upstreams(tmp_path):
    a = Map(tmp_path, rows(1, 2, 3))
    b = Map(tmp_path, {"x": a.outputs()}, "b")
    c = Map(tmp_path, {"x": a.outputs(), "z": b.outputs()}, "c", task=ADD, run=add)
    c.until(lambda status: a.round() and b.round() and status.done)
    assert (c.end, c.status.open, c.values) == (SUCCESS, False, [6, 12, 18])


def test_an_upstream_that_ends_unsealed_fails_the_map_after_its_items(tmp_path):
    a = Map(tmp_path, rows(1, 2, "x")).finish()
    b = Map(tmp_path, {"x": a.outputs()}, "b").finish()
    assert b.status.reason.startswith("upstream a ended before its source did: item 2")
    assert (b.status.open, b.values) == (True, [4, 8])


def test_open_upstreams_of_different_lengths_fail_the_map(tmp_path):
    a, b = Map(tmp_path, rows(1, 2)).finish(), Map(tmp_path, rows(1), "b").finish()
    c = Map(tmp_path, {"x": a.outputs(), "z": b.outputs()}, "c", task=ADD, run=add).finish()
    assert ("equally long" in c.status.reason, c.values) == (True, [4])


@pytest.mark.parametrize("for_pods", [False, True])
def test_a_file_passes_by_its_full_path_unless_pods_cannot_reach_it(tmp_path, monkeypatch, for_pods):
    monkeypatch.chdir(tmp_path)
    Path("made").write_text("7")
    write = evolve(DOUBLE, outputs={"y": "file"})
    a = Map(Path(), {"x": [1]}, task=write, run=lambda *_: {"y": Path("made")}).finish()
    remote = {"output_prefix": f"memory://{uuid.uuid4().hex}", "pod": PodOptions(image="i")}
    b = Map(
        Path(),
        {"x": a.outputs(type="file")},
        "b",
        task=evolve(DOUBLE, inputs={"x": "file"}),
        run=lambda spec, index, inputs: {"y": int(Path(inputs["x"]).read_text())},
        **(remote if for_pods else {}),
    ).finish()
    assert (b.values, b.results[0].inputs) == ([7], {"x": str(tmp_path / a.values[0])})
    assert ItemTable(b.spec.output_prefix).row(0)["x"].startswith("memory://" if for_pods else str(tmp_path))


def test_stdout_passes_without_its_last_newline_unless_it_is_too_long(tmp_path, monkeypatch):
    monkeypatch.setattr("arraynode.storage.results.reading.MAX_STDOUT_BYTES", 4)
    task = evolve(DOUBLE, inputs={"x": "str"}, outputs={})
    a = Map(tmp_path, {"x": ["too long", "a\n\n"]}, task=task, run=lambda *given: given[2]["x"]).finish()
    b = Map(tmp_path, {"x": a.outputs("stdout", "str")}, "b", task=task, run=lambda *_: "", keep_going=True)
    first, second = b.finish().results
    assert ("printed too much" in first.error, second.inputs) == (True, {"x": "a\n"})


def test_an_input_must_fit_the_output(tmp_path):
    outputs = Map(tmp_path, {"x": [1]}).outputs()
    for kind in ("optional[int]", "float", "json"):
        Map(tmp_path, {"x": outputs}, task=evolve(DOUBLE, inputs={"x": kind}))
    with pytest.raises(ValueError, match="the input 'x' is str, but the output 'y' is int"):
        Map(tmp_path, {"x": outputs}, task=evolve(DOUBLE, inputs={"x": "str"}))


def test_a_lost_result_is_an_error_after_the_items_before_it(tmp_path):
    a = Map(tmp_path, {"x": [1, 2, 3]}).finish()
    (tmp_path / "a/1/0/outputs.json").unlink()
    b = Map(tmp_path, {"x": a.outputs()}, "b", min_successes=1).finish()
    assert b.status.reason.startswith("upstream a: item 1 succeeded, but its result is lost")
    assert (b.status.phase.name, b.values) == ("FAILED", [4, None, None])


def test_another_map_does_not_pass_for_the_upstream(tmp_path):
    a, other = Map(tmp_path, {"x": [1]}).finish(), Map(tmp_path, {"x": [5]}, "other").finish()
    for name, read, reason in [("b", lambda: other, "has taken the place"), ("c", None, "is not found")]:
        assert reason in Map(tmp_path, {"x": evolve(a.outputs(), read=read)}, name).finish().status.reason
    Map(tmp_path, {"x": a.outputs()}, "d").finish()
    assert "other items" in Map(tmp_path, {"x": other.outputs()}, "d").finish().status.reason
    a.spec = evolve(a.spec, output_prefix=other.spec.output_prefix)
    assert "another run's" in Map(tmp_path, {"x": a.outputs()}, "e").finish().status.reason


def test_a_shorter_map_of_the_same_name_is_not_waited_for(tmp_path):
    a = Map(tmp_path, rows(1, 2)).until(lambda status: status.size == 2)
    b = Map(tmp_path, {"x": a.outputs()}, "b").until(lambda status: status.size == 2)
    a.status = Map(tmp_path / "again", rows(1)).finish().status
    assert "has taken the place" in b.finish().status.reason
