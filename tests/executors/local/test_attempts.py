import errno
import uuid

import pytest
from fsspec.implementations.memory import MemoryFileSystem

from arraynode.core.jobs import COMMITTED, STOPPED, Outcome, Stage, Verdict
from arraynode.executors.local import LocalExecutor
from copilot import storage
from copilot.formats.records import Commit, resolve_outputs
from tests.executors.local.driving import drive, job, log, make_spec, process_in, reach, record, run
from tests.waiting import is_gone, until


def test_a_task_gets_its_folder_inputs_numbers_and_no_stdin(executor, prefix, tmp_path):
    script = 'pwd -P; cat; cat "$ARRAYNODE_INPUTS/item"; echo " $ARRAYNODE_INDEX $ARRAYNODE_ATTEMPT"'
    spec = make_spec(prefix, script, items=[7, 8])
    assert run(executor, spec, 1) == COMMITTED
    assert log(spec, index=1).decode().split() == [str(tmp_path.resolve()), "8", "1", "0"]


def test_an_item_with_no_output_and_small_logs_makes_no_folder(executor, prefix):
    spec = make_spec(prefix, "echo a > /dev/stderr; echo b > /dev/stderr")
    assert run(executor, spec) == COMMITTED
    executor.close()
    assert (record(spec), log(spec, "stderr")) == (Commit({}), b"a\nb\n")
    assert [path for path in prefix.iterdir() if path.is_dir()] == []


@pytest.mark.parametrize("remote", [False, True])
def test_outputs_and_logs_of_any_size_reach_the_prefix(executor, prefix, remote):
    url = f"memory://{uuid.uuid4().hex}" if remote else prefix
    script = "echo 42 > {{outputs.n}}; echo text > {{outputs.f}}; seq 100000; echo small >&2"
    spec = make_spec(url, script, outputs={"n": "int", "f": "file"})
    assert run(executor, spec) == COMMITTED
    outputs = resolve_outputs(record(spec), spec.task.signature.outputs, str(url), 0, 0)
    assert (outputs["n"], storage.read_bytes(outputs["f"])) == (42, b"text\n")
    assert storage.exists(f"{url}/0/0/outputs.json")
    assert log(spec) == b"".join(b"%d\n" % n for n in range(1, 100001))
    assert log(spec, "stderr") == b"small\n"


@pytest.mark.parametrize("lines", [3, 20000])
def test_the_log_of_a_running_task_can_be_read(executor, prefix, lines):
    spec = make_spec(prefix, f"echo; sleep 0.3; seq {lines}; sleep 600")
    executor.launch(spec, job(0), inherited=False)
    until(lambda: log(spec).endswith(b"\n%d\n" % lines))
    assert record(spec) is None


@pytest.mark.parametrize(
    ("command", "verdict", "cause"),
    [
        ("exit 3", Verdict.USER, "exit code 3"),
        ("ulimit -c 0; kill -SEGV $$", Verdict.USER, "killed by SIGSEGV"),
        ("kill -KILL $$", Verdict.SYSTEM, "killed by SIGKILL"),
        ("kill -TERM $$", Verdict.SYSTEM, "killed by SIGTERM"),
        (["no-such-program"], Verdict.FATAL, "command not found: no-such-program"),
        (["/dev/null"], Verdict.FATAL, "command cannot be run: /dev/null"),
        (["./no-such-{{item}}"], Verdict.PERMANENT, "command not found"),
        (["echo", "x" * 3_000_000], Verdict.PERMANENT, "the command line is too long"),
    ],
)
def test_each_failure_has_its_verdict_and_a_record(executor, prefix, command, verdict, cause):
    spec = make_spec(prefix, command)
    assert run(executor, spec) == Outcome(verdict, cause)
    assert (record(spec).verdict, record(spec).cause) == (verdict.value, cause)


def test_a_failure_keeps_the_tail_of_stderr(executor, prefix):
    spec = make_spec(prefix, "seq 100000 >&2; exit 1")
    run(executor, spec)
    assert record(spec).message.endswith("99999\n100000")
    assert len(record(spec).message) < 5000


@pytest.mark.parametrize(
    ("script", "cause"),
    [("true", "output 'n' is missing"), ("echo many > {{outputs.n}}", "output 'n' is not an int")],
)
def test_a_bad_output_is_the_tasks_fault(executor, prefix, script, cause):
    assert run(executor, make_spec(prefix, script, outputs={"n": "int"})) == Outcome(Verdict.USER, cause)


@pytest.mark.parametrize(
    "mess",
    [
        "echo 1 > {{outputs.n}}",
        "mkdir -p {{outputs.n}}/deep; chmod 0 {{outputs.n}}",
        'rm -r "$ARRAYNODE_OUTPUTS" "$ARRAYNODE_INPUTS"',
        'rmdir "$ARRAYNODE_OUTPUTS"; ln -s "$PWD/mine" "$ARRAYNODE_OUTPUTS"',
    ],
)
def test_the_next_task_in_a_slot_finds_nothing_of_the_last(executor, prefix, tmp_path, mess):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "n").write_text("5")
    spec = make_spec(prefix, f"if [ $ARRAYNODE_INDEX = 0 ]; then {mess}; exit 1; fi", outputs={"n": "int"})
    run(executor, spec, 0)
    assert run(executor, spec, 1).cause == "output 'n' is missing"
    assert (tmp_path / "mine" / "n").exists()


def test_a_missing_input_fails_only_its_item(executor, prefix, tmp_path):
    paths = [tmp_path / "a", tmp_path / "b"]
    for path in paths:
        path.write_text("text")
    spec = make_spec(prefix, ["cat", "{{item}}"], items=map(str, paths), kind="file")
    paths[0].unlink()
    assert run(executor, spec, 0).verdict is Verdict.PERMANENT
    assert run(executor, spec, 1) == COMMITTED


@pytest.mark.parametrize("trap", ["exit 0", ""], ids=["exits 0", "ignores SIGTERM"])
def test_a_stopped_task_ends_with_its_children_and_never_commits(
    executor, prefix, tmp_path, in_workers, trap
):
    in_workers("from copilot.job import process; process.GRACE_SECONDS = 0.2")
    spec = make_spec(prefix, f"trap '{trap}' TERM; echo so far; sleep 600 & echo $! > pid; wait")
    executor.launch(spec, job(0), inherited=False)
    child = process_in(tmp_path / "pid")
    assert reach(executor, spec, job(0), Stage.RUNNING).current == 0
    executor.stop(spec, job(0))
    assert reach(executor, spec, job(0)).outcomes == {0: STOPPED}
    assert is_gone(child)
    assert (record(spec), log(spec)) == (None, b"so far\n")


def test_storage_out_of_reach_blocks_the_map_and_runs_nothing_twice(executor, tmp_path, monkeypatch):
    spec = make_spec(f"memory://{uuid.uuid4().hex}", "echo ran >> runs")

    def unreachable(*_):
        raise OSError(errno.EHOSTUNREACH, "no route")

    with monkeypatch.context() as patch:
        patch.setattr(MemoryFileSystem, "put_file", unreachable)
        patch.setattr(MemoryFileSystem, "pipe_file", unreachable)
        executor.launch(spec, job(0), inherited=False)
        assert until(lambda: executor.observe(spec).blocked) == "storage is out of reach"
    assert reach(executor, spec, job(0)).outcomes == {0: COMMITTED}
    assert executor.observe(spec).blocked == ""
    assert (tmp_path / "runs").read_text() == "ran\n"


def test_a_missing_working_folder_is_named(prefix, tmp_path):
    with LocalExecutor(cwd=tmp_path / "gone") as executor:
        outcome = run(executor, make_spec(prefix, ["true"]))
    assert outcome == Outcome(Verdict.FATAL, "the working folder cannot be entered")


def test_a_script_with_no_interpreter_line_gets_advice(executor, prefix, tmp_path):
    (tmp_path / "task").write_text("echo hello\n")
    (tmp_path / "task").chmod(0o755)
    spec = make_spec(prefix, ["./task"])
    assert run(executor, spec).verdict is Verdict.FATAL
    assert "#!/bin/sh" in record(spec).message


def test_a_task_with_no_outputs_can_report_a_failure_which_the_next_does_not_find(executor, prefix):
    spec = make_spec(prefix, '[ {{index}} = 1 ] || echo no > "$ARRAYNODE_OUTPUTS/_ERROR"')
    assert run(executor, spec, 0) == Outcome(Verdict.USER, "the task wrote _ERROR")
    assert run(executor, spec, 1) == COMMITTED


def test_a_task_that_runs_past_its_timeout_is_ended_and_the_batch_goes_on(executor, prefix):
    script = "[ {{index}} = 1 ] || { trap 'exit 0' TERM; sleep 600 & wait; }"
    spec = make_spec(prefix, script, timeout_seconds=0.5)
    executor.launch(spec, job(0, 1), inherited=False)
    assert reach(executor, spec, job(0)).outcomes == {0: Outcome(Verdict.USER, "timed out"), 1: COMMITTED}


@pytest.mark.parametrize("transfer", ["download_inputs", "upload_outputs"])
def test_a_timeout_does_not_count_transfers(executor, prefix, in_workers, transfer):
    in_workers(f"""import time; from copilot.job import steps; quick = steps.{transfer}
steps.{transfer} = lambda *given, **named: time.sleep(0.8) or quick(*given, **named)""")
    spec = make_spec(
        prefix, "sleep 0.1; echo 1 > {{outputs.n}}", items=[0], outputs={"n": "int"}, timeout_seconds=0.7
    )
    assert drive(executor, spec).phase.name == "SUCCEEDED"


def test_a_relative_file_item_is_found_from_the_executors_folder(executor, prefix, tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text("text ")
    monkeypatch.chdir(tmp_path)
    spec = make_spec(prefix, 'cat {{item}} "$ARRAYNODE_INPUTS/item"', items=["a.txt"], kind="file")
    monkeypatch.chdir(prefix)
    assert (run(executor, spec), log(spec)) == (COMMITTED, b"text text ")


def test_a_changed_task_is_used_from_the_next_job_on(executor, prefix):
    assert run(executor, make_spec(prefix, ["false"]), 0).cause == "exit code 1"
    assert run(executor, make_spec(prefix, ["true"]), 1) == COMMITTED


def test_maps_of_one_name_under_two_prefixes_keep_their_own_results(executor, tmp_path):
    specs = [make_spec(tmp_path / day, ["echo", day]) for day in ("monday", "tuesday")]
    assert [(run(executor, spec), log(spec)) for spec in specs] == [
        (COMMITTED, b"monday\n"),
        (COMMITTED, b"tuesday\n"),
    ]
