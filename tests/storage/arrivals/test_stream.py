import itertools
import queue
import uuid
from pathlib import Path

import pytest

from arraynode import ArraySpec, PodOptions, Task
from arraynode.items import source
from arraynode.items.source import RowSource
from arraynode.storage.arrivals import stream
from arraynode.storage.arrivals.stream import CUT_SHORT, check_replay
from arraynode.storage.records.archive import LostResult
from copilot import storage
from copilot.formats.table import ItemTable
from tests.storage.driving import drive, values
from tests.storage.rounds import Map, rows, succeeded

SUCCESS = ("SUCCEEDED", "")


@pytest.fixture(autouse=True)
def _small_window(monkeypatch):
    monkeypatch.setattr(stream, "WINDOW", 4)


def broken(*given, error=OSError("the line dropped")):  # noqa: B008
    yield from rows(*given)
    raise error


def stored(a):
    return [row["x"] for row in ItemTable(a.spec.output_prefix).rows()]


@pytest.mark.parametrize(("count", "batch"), [(0, 1), (9, 1), (9, 2)])
def test_a_stream_is_sealed_and_gathered(tmp_path, count, batch):
    a = Map(tmp_path, rows(*range(count)), batch=batch, parallelism=2).finish()
    assert (a.end, a.status.open, a.values) == (SUCCESS, False, [2 * x for x in range(count)])
    assert len((tmp_path / "a/results.jsonl").read_text().splitlines()) == count


def test_an_empty_list_of_rows_succeeds(tmp_path):
    assert Map(tmp_path, []).finish().end == SUCCESS


def test_a_lone_row_runs_while_its_source_blocks(tmp_path):
    lines = queue.Queue()
    task = Task(command=["sh", "-c", "echo {{x}} > {{outputs.v}}"], inputs={"x": "int"}, outputs={"v": "int"})
    items = RowSource(iter(lines.get, None))
    spec, status = ArraySpec(name="a", task=task, items=items, output_prefix=str(tmp_path)), None
    for count in (1, 2):
        lines.put({"x": count})
        _, status = drive(spec, status, until=succeeded(count))
        assert status.open
    lines.put(None)
    assert values(*drive(spec, status)) == [1, 2]


def test_the_reader_keeps_to_its_window_and_stops_with_the_map(tmp_path):
    taken = itertools.count()
    items = RowSource({"x": x} for x in taken)
    a = Map(tmp_path, items, parallelism=1, fates={9: "fail"})
    while not (status := a.round()).done:
        admitted = sum(each.phase.name != "PENDING" for each in status.subtasks())
        assert status.size <= items.reading.taken <= admitted + 4
    assert (a.status.phase.name, items.reading.limit) == ("FAILED", 0)


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ({"x": "two"}, "input 'x': 'two' is not an int"),
        ({"z": 2}, "it has the inputs ['z'], and the task takes ['x']"),
        (2, "a row must be a mapping"),
    ],
)
def test_a_wrong_row_stops_the_intake_and_a_retry_does_not_skip_it(tmp_path, bad, cause):
    a = Map(tmp_path, iter([*rows(0, 1), bad, *rows(3)]))
    for _ in range(2):
        assert a.finish().status.reason.startswith(f"item 2: {cause}")
        assert (a.status.open, a.values) == (True, [0, 2])
        a.retry()


@pytest.mark.parametrize("error", [OSError("gone"), SystemExit("gone")])
def test_a_source_that_raises_never_seals(tmp_path, error):
    a = Map(tmp_path, broken(1, 2, error=error)).finish()
    reason = f"the source broke off at item 2: {type(error).__name__}: gone"
    assert (a.end, a.values) == (("FAILED", reason), [2, 4])
    assert a.retry().finish().end == ("FAILED", reason)
    assert "has been read from" in a.retry().restart().finish().status.reason
    assert (a.retry().restart(items=rows(1, 2, 3)).finish().end, a.ran) == (SUCCESS, [0, 1, 2])


def test_a_generator_that_another_node_has_read_from_is_no_replay(tmp_path):
    a = Map(tmp_path, rows(*[1] * 12), parallelism=1).until(succeeded(1))
    assert "has been read from" in a.restart().finish().status.reason


def test_the_limit_on_items_stops_the_intake(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "MAX_ITEMS", 2)
    assert Map(tmp_path, rows(1, 2), "full").finish().end == SUCCESS
    assert Map(tmp_path, rows(1, 2, 3)).finish().end == ("FAILED", "item 2: a map takes at most 2 items")


def test_a_row_is_copied_before_its_source_changes_it(tmp_path):
    row = {}
    assert Map(tmp_path, (row.update(x=x) or row for x in range(3))).finish().values == [0, 2, 4]


@pytest.mark.parametrize(
    ("again", "reason"),
    [
        ((1, 2, 7, 4), "item 2 differs from the stored one: [7], not [3]"),
        ((1, 2), "the source ended after 2 items, but 3 are stored"),
    ],
)
def test_a_repeated_source_that_differs_is_refused(tmp_path, again, reason):
    a = Map(tmp_path, broken(1, 2, 3)).finish()
    assert a.retry().restart(items=rows(*again)).finish().end == ("FAILED", reason)
    afresh = Map(tmp_path, rows(*again)).finish()
    assert (afresh.end, afresh.values, stored(a)) == (("FAILED", reason), [2, 4], [1, 2, 3])


@pytest.mark.parametrize(
    ("again", "refusal"),
    [([0, 1, 2, 3, 9], "item 4 differs"), (range(4), "after 4"), (range(6), "more than")],
)
def test_the_source_of_a_sealed_map_can_be_compared(tmp_path, again, refusal):
    a = Map(tmp_path, rows(*range(5))).finish()
    check_replay(a.spec, a.status, rows(*range(5)))
    with pytest.raises(ValueError, match=refusal):
        check_replay(a.spec, a.status, rows(*again))
    assert stored(a) == list(range(5))


def test_with_no_source_even_rows_that_no_status_showed_finish(tmp_path):
    a = Map(tmp_path, rows(1, 2)).until(lambda status: status.phase.name == "RUNNING")
    saved = a.status
    a.until(lambda status: status.size).status = saved
    assert (a.restart(items=None).finish().end, a.values) == (("FAILED", CUT_SHORT), [2, 4])


def test_an_empty_source_is_waited_for_until_it_is_given_or_given_up(tmp_path):
    items = RowSource()
    a = Map(tmp_path, items).until(lambda status: "source" in status.waiting)
    items.give_up()
    assert a.finish().end == ("FAILED", CUT_SHORT)
    items.give(rows(1))
    assert (a.retry().finish().end, a.values) == (SUCCESS, [2])


@pytest.mark.parametrize("is_written", [False, True])
def test_storage_that_is_out_of_reach_is_waited_for(tmp_path, monkeypatch, is_written):
    write = storage.write_bytes

    def failing(url, data):
        if is_written or not url.endswith(".index"):
            write(url, data)
        if url.endswith(".index"):
            raise storage.StorageUnavailable("no answer")

    monkeypatch.setattr(storage, "write_bytes", failing)
    a = Map(tmp_path, rows(1, 2)).until(lambda status: "no answer" in status.waiting)
    assert a.status.size == 0
    monkeypatch.setattr(storage, "write_bytes", write)
    assert (a.finish().end, a.values) == (SUCCESS, [2, 4])


def test_lost_rows_are_an_error_and_are_not_replaced(tmp_path):
    a = Map(tmp_path, broken(1, 2)).finish()
    (tmp_path / "a/items/0.index").unlink()
    with pytest.raises(LostResult, match="has lost item 0"):
        a.results  # noqa: B018
    assert "has 0 items, not 2" in a.retry().restart(items=rows(7, 8)).finish().status.reason


@pytest.mark.parametrize(
    "other",
    [{"items": {"x": [1]}}, {"items": iter(()), "task": Task(command=["other"], inputs={"x": "int"})}],
)
def test_another_map_does_not_take_the_prefix(tmp_path, other):
    a = Map(tmp_path, rows(1)).finish()
    assert "holds a map" in Map(tmp_path, **other).finish().status.reason
    assert a.values == [2]


def test_local_files_are_uploaded_for_pods_up_to_one_that_cannot_be(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "123":
        Path(name).write_text(name)
    Path("loop").mkdir()
    Path("loop/back").symlink_to(tmp_path / "loop")
    task = Task(
        command=["add"],
        inputs={"x": "file", "k": "file", "d": "optional[dir]"},
        outputs={"y": "str"},
        constants={"k": "3"},
    )
    a = Map(
        tmp_path,
        iter([{"x": "1", "d": None}, {"x": "2", "d": None}, {"x": "2", "d": "loop"}]),
        task=task,
        run=lambda spec, index, inputs: {"y": Path(inputs["x"]).read_text() + Path(inputs["k"]).read_text()},
        output_prefix=f"memory://{uuid.uuid4().hex}",
        pod=PodOptions(image="i"),
    ).finish()
    assert a.status.reason.startswith("item 2: the input")
    assert (a.values, a.results[0].inputs) == (["13", "23"], {"x": "1", "k": "3", "d": None})
    row = ItemTable(a.spec.output_prefix).row(1)
    assert all(row[name].startswith(a.spec.output_prefix) for name in "xk")
