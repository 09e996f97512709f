"""`Task.from_function`: what a signature becomes, and what a host keeps of the function."""

import functools
import io
import json
import subprocess
import sys
import zipfile
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Annotated, Any, NamedTuple, NotRequired, Optional, TypedDict

import pytest

from arraynode import AgentOptions, ArraySpec, Host, LocalExecutor, MapPhase, Task
from arraynode.executors.agents.submission import check_spec
from arraynode.functions import task as task_module
from arraynode.storage.prefix.removal import remove_data
from arraynode.testing import SimulatedPods
from tests.waiting import until


@dataclass
class Stats:
    count: int
    report: "Path | None"


class Pair(NamedTuple):
    count: int
    report: Path | None


class Fields(TypedDict):
    count: int
    report: NotRequired[Path]


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["local", "simulated"])
def host(request):
    if request.param == "simulated":
        with Host(SimulatedPods()) as host:
            yield host
    else:
        with LocalExecutor(processes=2) as executor, Host(executor) as host:
            yield host


def spec_of(task, items, name="m", **options):
    return ArraySpec(name=name, task=task, items=items, output_prefix=name, **options)


def outputs_of(run):
    assert (status := run.wait(60)).phase is MapPhase.SUCCEEDED, (status.reason, list(run.results()))
    return [each.outputs for each in run.results()]


def annotated(hint, returned=None):
    def f(x): ...

    f.__annotations__ = {"x": hint, "return": returned}
    return f


@pytest.mark.parametrize(
    ("hint", "expected"),
    [
        (timedelta, "duration"),
        (Annotated[Path, "dir"], "dir"),
        (Annotated[Path, "a remark"], "file"),
        (list[dict[str, Path]], "list[map[file]]"),
        (Optional[datetime], "optional[datetime]"),  # noqa: UP045
        ("list['bool'] | None", "optional[list[bool]]"),
        (dict[str, Any], "map[json]"),
        (Any, "json"),
        (dict | None, "json"),
        (list, "json"),
    ],
)
def test_an_annotation_becomes_a_type(hint, expected):
    task = Task.from_function(annotated(hint, hint))
    assert (task.inputs, task.outputs) == ({"x": expected}, {"result": expected})


@pytest.mark.parametrize("record", [Stats, Pair, Fields, "Stats"])
def test_a_record_gives_an_output_for_each_field(record):
    assert Task.from_function(annotated(int, record)).outputs == {"count": "int", "report": "optional[file]"}


def unreturned(x: int): ...
def starred(*rest: int) -> None: ...
def keyworded(**options: int) -> None: ...


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([lambda size: 1], r"<lambda>\(\) cannot be a task: the parameter 'size' has no annotation"),
        ([annotated(set[int])], r"the parameter 'x' has the type set\[int\]"),
        ([annotated(dict[int, str])], "the parameter 'x' has the type dict"),
        ([annotated(int | str)], "the parameter 'x' has the type"),
        ([annotated(list[Stats])], "the parameter 'x' has the type .*Stats"),
        ([annotated("Absent")], "the parameter 'x' cannot be evaluated: name 'Absent'"),
        ([annotated(int, bytes)], "the return value has the type bytes"),
        ([annotated(int, NamedTuple("Odd", [("z", complex)]))], "the field 'z' of Odd has the type complex"),
        ([unreturned], "the return value has no annotation"),
        ([starred], "the parameter 'rest' takes any number"),
        ([keyworded], "the parameter 'options' takes any number"),
        ([keyworded, dict], "no first parameter to take the result of setup"),
        ([annotated(int), None, {"y": 1}], "the constant 'y' is none of its inputs"),
        ([annotated(int), 3], "must be callable, not 3"),
    ],
)
def test_what_has_no_type_of_ours_is_refused_by_name(arguments, message):
    with pytest.raises(ValueError, match=message):
        Task.from_function(*arguments)


def test_the_annotation_of_what_setup_gives_is_never_evaluated():
    def f(model: "Absent", x: int) -> None: ...  # noqa: F821

    assert Task.from_function(f, setup=dict).inputs == {"x": "int"}


def test_a_function_that_carries_too_much_is_refused(monkeypatch):
    monkeypatch.setattr(task_module, "MAX_BYTES", 1 << 20)
    data = bytes(2 << 20)

    def f(x: int) -> int:
        return data[x]

    with pytest.raises(ValueError, match=r"f\(\) carries 2 MB.*file constant.*setup"):
        Task.from_function(f)


def test_values_arrive_as_python_values_and_files_are_copied(host):
    def f(at: datetime, wait: timedelta, /, files: dict[str, Path], folder: Annotated[Path, "dir"]) -> Pair:
        (report := folder / "report.txt").write_text(f"{at + wait} {files['a'].read_text()}")
        return Pair(len(files), report)

    Path("a.txt").write_text("read")
    Path("folder").mkdir()
    row = {"at": datetime(2025, 1, 1, tzinfo=UTC), "wait": timedelta(hours=1), "files": {"a": "a.txt"}}
    [outputs] = outputs_of(host.submit(spec_of(Task.from_function(f, constants={"folder": "folder"}), [row])))
    report = Path(outputs["report"])
    assert (outputs["count"], report.suffix, report.read_text()) == (
        1,
        ".txt",
        "2025-01-01 01:00:00+00:00 read",
    )
    assert Path("folder/report.txt").exists()


def test_defaults_fill_what_items_and_constants_leave_out(host):
    def f(x: int, k: float = float("inf"), word: str | None = "w", c: int = 0) -> str:
        return f"{x} {k} {word} {c}"

    task = Task.from_function(f, constants={"c": 9})
    stream = iter([{"x": 1}, {"x": 2, "k": 3}, {"x": 3, "word": None}])
    runs = [
        host.submit(spec_of(task, items, name))
        for name, items in {"bare": {"x": [1]}, "given": {"x": [1], "k": [2]}, "stream": stream}.items()
    ]
    assert [[each["result"] for each in outputs_of(run)] for run in runs] == [
        ["1 inf w 9"],
        ["1 2.0 w 9"],
        ["1 inf w 9", "2 3.0 w 9", "3 inf None 9"],
    ]


def test_async_functions_share_one_loop_with_their_setup(host):
    import asyncio

    async def start():
        return asyncio.get_running_loop()

    async def f(loop, x: int, factor: int) -> int:
        await asyncio.sleep(0)
        return x * factor * (loop is asyncio.get_running_loop())

    task = Task.from_function(functools.partial(f, factor=2), setup=start)
    assert outputs_of(host.submit(spec_of(task, {"x": [1, 2]}))) == [{"result": 2}, {"result": 4}]


def test_an_exception_and_a_mistyped_result_fail_their_items(host):
    def f(x: int) -> int:
        return {0: 0, 1: "one"}[x]

    run = host.submit(spec_of(Task.from_function(f), {"x": [0, 1, 2]}, keep_going=True))
    causes = [each.cause for each in run.wait(60).subtasks()]
    assert causes[1:] == ["output 'result' is not an int", "raised KeyError"]
    errors = [each.error for each in run.results()]
    assert (errors[0], "'one' is not an int" in errors[1], "KeyError: 2" in errors[2]) == (None, True, True)


def test_a_setup_that_raises_fails_the_map_and_a_retry_can_mend_it(host):
    def f(state, x: int, k: int = 2) -> int:
        return x * k

    task = Task.from_function(f, setup=lambda: 1 // 0)
    run = host.submit(spec_of(task, {"x": [1, 2]}, keep_going=True, retries=9))
    assert "the function's setup failed: ZeroDivisionError" in run.wait(60).reason
    run.retry(task=Task.from_function(f, setup=dict))
    assert outputs_of(run) == [{"result": 2}, {"result": 4}]


def test_functions_and_commands_feed_each_other():
    def size(text: Path) -> int:
        return len(text.read_text())

    def total(sizes: list[int]) -> int:
        return sum(sizes)

    def command(script, inputs, outputs):
        return Task(command=["sh", "-c", script], inputs=inputs, outputs=outputs)

    count = command("seq {{n}} > {{outputs.text}}", {"n": "int"}, {"text": "file"})
    double = command("echo $(({{n}} * 2)) > {{outputs.n}}", {"n": "int"}, {"n": "int"})
    with LocalExecutor(processes=2) as executor, Host(executor) as host:
        run = host.submit(spec_of(count, {"n": [1, 2]}, "a"))
        run = host.submit(spec_of(Task.from_function(size), {"text": run.outputs("text")}, "b"))
        run = host.submit(spec_of(double, {"n": run.outputs("result")}, "c"))
        run = host.submit(
            spec_of(Task.from_function(total, None, {"sizes": run.outputs("n")}), None, "d", size=1)
        )
        assert outputs_of(run) == [{"result": 12}]


CONTROLLER = """
import sys
from arraynode import ArraySpec, Host, LocalExecutor, Task

WORDS = {{"a", "b", "c"}}

def f(x: int) -> int:
    open("calls", "a").write("!")
    return x + len(WORDS) + {added}

with LocalExecutor() as executor, Host(executor, "maps.db") as host:
    name, task = sys.argv[1], Task.from_function(f)
    run = host.submit(ArraySpec(name=name, task=task, items={{"x": [1]}}, output_prefix=name, cache="cache"))
    run.wait()
    print(*(each.outputs["result"] for each in run.results()))
"""


def test_another_process_knows_the_same_function_and_an_edited_one():
    def control(name, added):
        Path("controller.py").write_text(CONTROLLER.format(added=added))
        done = subprocess.run([sys.executable, "controller.py", name], capture_output=True, text=True)
        return done.stdout.strip() or done.stderr, Path("calls").read_text()

    assert [control("m", 0), control("m", 0), control("cached", 0)] == [("4", "!")] * 3
    assert "was first submitted with another task" in control("m", 1)[0]
    assert control("edited", 1) == ("5", "!!")


def test_simulated_pods_wait_for_a_restarted_host_to_be_given_the_function():
    calls = []

    def f(x: int) -> None:
        calls.append(x)

    spec = spec_of(Task.from_function(f), {"x": [1, 2]})
    (full := SimulatedPods()).quota = 0
    with Host(full, "maps.db") as host:
        host.submit(spec)
    with Host(SimulatedPods(), "maps.db") as host:
        [run] = host.runs()
        until(lambda: "submit it again" in run.status.waiting)
        assert (host.submit(spec).wait(60).phase, sorted(calls)) == (MapPhase.SUCCEEDED, [1, 2])


def test_simulated_pods_prefer_their_own_run():
    with Host(SimulatedPods(run=lambda spec, index, inputs: {"result": 7})) as host:
        run = host.submit(spec_of(Task.from_function(annotated(int, int)), {"x": [1]}))
        assert outputs_of(run) == [{"result": 7}]


def test_only_the_stored_spec_and_the_functions_folder_hold_its_bytes():
    spec = spec_of(Task.from_function(annotated(int)), {"x": [1]})
    assert ArraySpec.from_dict(spec.to_dict()).task.function.files == spec.task.function.files
    with Host(SimulatedPods()) as host:
        outputs_of(run := host.submit(spec))
        submitted = host._loop.store.read("m").submitted
    texts = repr(spec), json.dumps(submitted), Path("m/final-status.json").read_text()
    assert max(map(len, texts)) < 10_000
    assert {each.name for each in Path("m/.function").glob("*/*")} == spec.task.function.files.keys()
    remove_data(spec, run.status)
    assert list(Path("m").iterdir()) == []


def test_the_program_needs_only_the_standard_library():
    Path("program.pyz").write_bytes(data := Task.from_function(annotated(int)).function.files["program.pyz"])
    names = [name.removesuffix(".py") for name in zipfile.ZipFile(io.BytesIO(data)).namelist()]
    modules = [name.replace("/", ".") for name in names if "__" not in name]
    code = f"import sys; sys.path.insert(0, 'program.pyz'); import {', '.join(modules)}"
    assert subprocess.run([sys.executable, "-IS", "-c", code]).returncode == 0
    assert "arraynode.functions.worker.unpacking" in modules


def test_agents_refuse_a_function():
    task = Task.from_function(annotated(int))
    with pytest.raises(ValueError, match="an agent cannot run a Python function"):
        spec_of(task, {"x": [1]}, agent=AgentOptions("sensor"))
    with pytest.raises(ValueError, match="an agent cannot run a Python function"):
        check_spec(spec_of(task, {"x": [1]}))
