import functools
from datetime import timedelta
from pathlib import Path

import pytest
from flytekit import FlyteDirectory, FlyteFile, TaskMetadata, map_task

from tests.cli.in_process import InProcess
from tests.flyte import tasks
from tests.flyte.serialising import literals, raw_task, read_outputs, save, spec_of

RUN = "flyte task.pb inputs.pb --dir run"


@pytest.fixture
def shell(shell, capfd):
    return InProcess(shell.cwd, capfd)


def outputs(shell, **kinds):
    return read_outputs(shell.cwd / "run/data/outputs.pb", **kinds)


def test_python_task_is_mapped_and_a_retry_finds_its_checkpoint(shell):
    save(shell.cwd, tasks.describe, literals(x=([2, 3], list[int]), weights=([4, 6], list[int])))
    shell(f"{RUN} --bound weights")
    found = outputs(shell, o0=list[int], o1=list[FlyteFile])
    assert found["o0"] == [20, 30]
    assert [Path(file).read_text() for file in found["o1"]] == ["it's $HOME 0 0 demo", "it's $HOME 1 1 demo"]


def test_map_task_has_none_where_a_tolerated_item_failed(shell, monkeypatch):
    monkeypatch.setenv("_F_DES", "Earliest")
    task = map_task(functools.partial(tasks.divide, total=12), min_success_ratio=0.5)
    save(shell.cwd, task, literals(x=([4, 0, 6], list[int]), total=(12, int)))
    # The summary quotes the task's own traceback, which `shell()` would take for ours.
    runner = shell.start(f"{RUN} --min-success-ratio 0.5 --retries 1")
    stdout, stderr = runner.communicate()
    assert (runner.returncode, stdout) == (0, f"{shell.cwd}/run/data/outputs.pb\n"), stderr
    assert outputs(shell, o0=list[int | None]) == {"o0": [3, None, 2]}
    failed = shell.results()[1]
    assert "by zero" in failed["error"]
    assert failed["attempts"] == 1, "an error that is not recoverable is never retried"


def test_container_task_keeps_values_as_text_and_error_wins_over_outputs(shell):
    script = """
        echo $(( {{.inputs.index}} * 2 )) > /var/outputs/double
        echo "{{ .Inputs.word }}" $(cat /var/inputs/word) '{{.unknown}}' > "$1/text"
        mkdir /var/outputs/tree && echo {{.perRetryUniqueKey}} > /var/outputs/tree/key
        [ $(cat /var/inputs/index) != 2 ] || echo no twos > /var/outputs/_ERROR
    """
    kinds = {"double": int, "text": str, "tree": FlyteDirectory}
    task = raw_task(
        script, {"index": int, "word": str}, kinds, "/var/outputs", metadata=TaskMetadata(retries=1)
    )
    word = "$(touch${IFS}ran)'\"{{index}}/var/inputs"
    save(shell.cwd, task, literals(index=([1, 2, 3], list[int]), word=(word, str)))
    shell(f"{RUN} --min-success-ratio 0.6")
    found = outputs(shell, **{name: list[kind | None] for name, kind in kinds.items()})
    text = f"{word} {word} {{{{.unknown}}}}"
    assert (found["double"], found["text"]) == ([2, None, 6], [text, None, text])
    assert [tree and Path(tree, "key").read_text() for tree in found["tree"]] == [
        "run_n0_0\n",
        None,
        "run_n2_0\n",
    ]
    assert not (shell.cwd / "ran").exists()
    failed = shell.results()[1]
    assert (failed["attempts"], failed["error"]) == (2, "the task wrote _ERROR: no twos")
    assert "already" in shell(f"{RUN} --min-success-ratio 0.6").stderr


def test_container_task_reads_its_files_as_flyte_spells_them(shell):
    (shell.cwd / "a.txt").write_text("A")
    inputs = {"f": float, "d": timedelta, "o": int | None, "files": list[FlyteFile]}
    script = "cd /var/inputs; echo $(cat f) $(cat d) $(cat o) $(cat files/0) > /var/outputs/text"
    given = literals(
        f=([1.0, 1e-5], list[float]),
        d=([timedelta(hours=1), timedelta(microseconds=1500)], list[timedelta]),
        o=([None, 7], list[int | None]),
    )
    given.literals["files"].collection.literals.add().scalar.blob.uri = str(shell.cwd / "a.txt")
    task = raw_task(script, inputs, {"text": str})
    save(shell.cwd, task, given)
    (shell.cwd / "task.pb").write_bytes(spec_of(task).template.SerializeToString())
    shell(f"{RUN} --bound files")
    assert outputs(shell, text=list[str]) == {"text": ["1 1h0m0s null A", "0.00001 1.5ms 7 A"]}


def test_container_task_reads_an_item_that_an_earlier_map_offloaded(shell):
    given = literals(x=(["large"], list[str]))
    [item] = given.literals["x"].collection.literals
    (shell.cwd / "item.pb").write_bytes(item.SerializeToString())
    item.offloaded_metadata.uri = str(shell.cwd / "item.pb")
    save(shell.cwd, raw_task("cp /var/inputs/x /var/outputs/y", {"x": str}, {"y": str}), given)
    shell(RUN)
    assert outputs(shell, y=list[str]) == {"y": ["large"]}


def test_no_items_give_empty_collections(shell):
    save(shell.cwd, tasks.divide, literals(x=([], list[int]), total=(1, int)))
    shell(RUN)
    assert outputs(shell, o0=list[int]) == {"o0": []}


def test_failed_map_has_no_outputs(shell):
    save(shell.cwd, raw_task("true", {"x": int}, {"y": int}), literals(x=([1], list[int])))
    assert "output 'y' is missing" in shell(RUN, code=1).stderr
    assert not (shell.cwd / "run/data/outputs.pb").exists()


def test_swapped_files_are_refused_before_anything_is_made(shell):
    save(shell.cwd, tasks.divide, literals(x=([1], list[int]), total=(1, int)))
    assert "inputs.pb is not a serialised TaskTemplate" in shell.refused("flyte inputs.pb task.pb --dir run")
    assert not (shell.cwd / "run").exists()
