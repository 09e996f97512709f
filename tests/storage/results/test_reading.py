import csv
import io
import json
from contextlib import closing
from pathlib import Path

import pytest

from arraynode.core.phases import SubtaskPhase
from arraynode.core.spec import ArraySpec
from arraynode.core.status import Status
from arraynode.core.task import Task
from arraynode.node import ArrayNode
from arraynode.report.results_csv import write_csv
from arraynode.storage.records.archive import Archive
from arraynode.storage.records.journal import ROWS_AHEAD, Journal
from arraynode.storage.results.reading import MAX_STDOUT_BYTES, LostResult, Result, gather, read_results
from arraynode.testing import SimulatedPods
from copilot import storage
from copilot.formats.layout import results_url
from copilot.formats.records import Commit, ErrorRecord, encode, write_record
from tests.storage.driving import stage

SAMPLE = Path(__file__).parents[2] / "samples" / "results" / "results.jsonl"


@pytest.fixture(params=["local", "remote"])
def prefix(request, tmp_path):
    return str(tmp_path) if request.param == "local" else f"memory://results{tmp_path}"


def finished(size, failing=(), retried=()):
    def outcome(index, attempt):
        return "fail" if index in failing or (index in retried and attempt == 0) else "succeed"

    spec = ArraySpec(name="m", size=size, min_successes=0, retries=1 if retried else 0)
    pods = SimulatedPods(outcome=outcome)
    node, status = ArrayNode(spec, executor=pods, clock=pods.clock), Status.initial(spec)
    while not status.done:
        status = node.reconcile(status).status
        pods.tick()
    return status


def staged(prefix, size, **outputs):
    task = Task(command=["true"], inputs={"item": "int"}, outputs=outputs)
    spec = ArraySpec(name="m", task=task, items={"item": range(size)}, output_prefix=prefix)
    stage(spec)
    return spec


def test_each_result_is_that_of_its_own_item_and_last_attempt(prefix):
    spec, status = staged(prefix, 100, n="int"), finished(100, failing={3, 4}, retried={7})
    for index in set(range(100)) - {3, 4}:
        write_record(prefix, index, 0, Commit({"n": index * 2}))
    write_record(prefix, 7, 1, Commit({"n": -7}))
    write_record(prefix, 3, 1, ErrorRecord("user", "exit code 1", "no such sample"))

    results = list(read_results(spec, status))

    special = {3: None, 4: None, 7: {"n": -7}}
    assert [(each.index, each.inputs, each.outputs) for each in results] == [
        (index, {"item": index}, special.get(index, {"n": index * 2})) for index in range(100)
    ]
    cause = status.subtask(3).cause
    assert [each.error for each in results[2:5]] == [None, f"{cause}: no such sample", cause]
    assert list(read_results(spec, status, 5, 9)) == results[5:9]
    assert list(read_results(spec, status, 98, 500)) == results[98:]


@pytest.mark.parametrize("start", [0, ROWS_AHEAD - 1])
def test_a_journal_that_is_read_ahead_gives_each_item_its_last_attempt(tmp_path, start):
    size = 2 * ROWS_AHEAD + 5
    retried = set(range(0, size, 3))
    spec, status = staged(str(tmp_path), size, n="int"), finished(size, retried=retried)
    with closing(Journal(str(tmp_path), writable=True)) as journal:
        for index in range(size):
            journal.put(index, 0, encode(Commit({"n": index})), None, None)
        for index in retried:
            journal.put(index, 1, encode(Commit({"n": -index})), None, None)

    assert [(each.index, each.inputs, each.outputs) for each in read_results(spec, status, start)] == [
        (index, {"item": index}, {"n": -index if index in retried else index}) for index in range(start, size)
    ]


@pytest.mark.parametrize("record", [None, Commit({}), ErrorRecord("user", "x", "y")])
def test_a_success_without_its_outputs_is_an_error_and_gathers_nothing(prefix, record):
    spec = staged(prefix, 2, n="int")
    write_record(prefix, 0, 0, Commit({"n": 1}))
    if record:
        write_record(prefix, 1, 0, record)
    with pytest.raises(LostResult, match="item 1 succeeded"):
        gather(spec, finished(2))
    assert not storage.exists(results_url(prefix))


def test_gathering_writes_the_lines_of_the_committed_sample(prefix):
    spec = staged(prefix, 2, n="int")
    write_record(prefix, 0, 0, Commit({"n": 42}))
    write_record(prefix, 1, 0, ErrorRecord("user", "exit code 1", "no such sample"))
    gather(spec, finished(2, failing={1}))
    assert storage.read_bytes(results_url(prefix)) == SAMPLE.read_bytes()


def test_with_no_declared_output_the_output_is_stdout(prefix):
    spec = staged(prefix, 3)
    printed = ["é\n".encode() + b"\xff", b"", b"x" * (MAX_STDOUT_BYTES + 1)]
    with Archive(prefix, writable=True) as archive:
        for index, stdout in enumerate(printed):
            archive.save(index, 0, stdout, b"", Commit({}))
        archive.sync()
    gather(spec, finished(3))

    odd, empty, large = (
        json.loads(line)["outputs"] for line in storage.read_bytes(results_url(prefix)).splitlines()
    )
    assert odd["stdout"].encode(errors="surrogateescape") == printed[0]
    assert empty == {"stdout": ""}
    assert large["stdout"] is None
    assert "arraynode logs" in large["omitted"]


def test_a_map_with_no_task_has_results_without_storage():
    results = read_results(ArraySpec(name="m", items={"a": ["x", "y"]}), finished(2, failing={1}))
    assert [(each.inputs, each.outputs) for each in results] == [({"a": "x"}, {}), ({"a": "y"}, None)]


def sheet(task, *results):
    stream = io.StringIO()
    write_csv(task, results, stream)
    return list(csv.reader(io.StringIO(stream.getvalue().encode().decode())))


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@A1", "\t=1", "\r=1", " =1", "\uff1d1"])
def test_no_text_becomes_a_formula(text):
    task = Task(command=["true"], inputs={"a": "str"})
    _, row = sheet(task, Result(0, SubtaskPhase.FAILED, 1, {"a": text}, {"stdout": text}, text))
    assert row[3:] == ["'" + text] * 3


def test_the_sheet_has_a_column_for_each_output_that_any_agent_returned():
    returned = [None, {"stdout": "a"}, {"omitted": 2, "=x": [1]}]
    results = [Result(at, SubtaskPhase.SUCCEEDED, 1, {}, each, None) for at, each in enumerate(returned)]
    assert [row[3:-1] for row in sheet(Task(), *results)] == [
        ["stdout", "omitted", "'=x"],
        ["", "", ""],
        ["a", "", ""],
        ["", "2", "[1]"],
    ]
    with pytest.raises(ValueError, match="over 1,000 names"):
        sheet(Task(), Result(0, SubtaskPhase.SUCCEEDED, 1, {}, dict.fromkeys(map(str, range(1001))), None))


def test_the_sheet_keeps_numbers_and_tells_alike_names_apart():
    task = Task(
        command=["true"], inputs={"n": "int", "error": "str"}, outputs={"n": "list[int]", "ok": "bool"}
    )
    assert sheet(
        task,
        Result(0, SubtaskPhase.SUCCEEDED, 1, {"n": -1, "error": "a\n\udcff"}, {"n": [1], "ok": True}, None),
        Result(1, SubtaskPhase.FAILED, 2, {"n": 2, "error": ""}, None, "timeout"),
    ) == [
        ["index", "phase", "attempts", "inputs.n", "inputs.error", "outputs.n", "ok", "error"],
        ["0", "succeeded", "1", "-1", "a\n\\udcff", "[1]", "true", ""],
        ["1", "failed", "2", "2", "", "", "", "timeout"],
    ]
