import os
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import psutil
import pytest
from click.testing import CliRunner

from copilot import storage
from copilot.cli import main
from copilot.formats import layout
from copilot.formats.records import Commit, read_record, write_record
from copilot.formats.table import write_table
from copilot.formats.task import TaskFile
from copilot.formats.types import parse_type
from copilot.job import steps
from tests.waiting import is_gone, until

NOTE = 'echo $ARRAYNODE_ATTEMPT >> "$ARRAYNODE_CHECKPOINT/n"; cat "$ARRAYNODE_CHECKPOINT/n"; '


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def arguments(prefix, command, *attempts, outputs=None, timeout=None, uid="map"):
    write_table(prefix, {"n": parse_type("int")}, {}, [{"n": n} for n in (5, 6, 7)])
    argv = ["sh", "-c", command] if isinstance(command, str) else command
    storage.write_bytes(
        layout.task_url(prefix), TaskFile(uid, argv, outputs or {}, timeout).encode().encode()
    )
    flags = [f"--index={index} --attempt={number}".split() for index, number in attempts or [(0, 0)]]
    return ["run", f"--prefix={prefix}", *(flag for pair in flags for flag in pair)]


def run(*given, **settings):
    return CliRunner().invoke(main, arguments(*given, **settings), catch_exceptions=False).exit_code


def log(prefix, index=0, attempt=0, stream="stdout"):
    return storage.read_bytes(layout.log_url(prefix, index, attempt, stream)).decode()


def test_an_attempt_runs_once_and_leaves_its_record_and_logs_as_files(prefix):
    script = "echo ran >> runs; echo out; echo err >&2; echo $(({{n}} * 2)) > {{outputs.m}}"
    for _ in range(2):
        assert run(prefix, script, (1, 2), outputs={"m": "int"}) == 0
    assert read_record(prefix, 1, 2, "map") == Commit({"m": 12})
    assert (log(prefix, 1, 2), log(prefix, 1, 2, "stderr")) == ("out\n", "err\n")
    assert Path("runs").read_text() == "ran\n"
    assert not storage.exists(f"{prefix}/journal.sqlite")
    with pytest.raises(ValueError, match="another map"):
        read_record(prefix, 1, 2, "other")


def test_a_batch_goes_on_past_a_failure_and_a_timeout(prefix):
    script = "case {{n}} in 5) echo why >&2; exit 3;; 6) trap 'exit 0' TERM; sleep 600 & wait;; esac"
    assert run(prefix, script, (0, 0), (1, 0), (2, 1), timeout=1) == 1
    failed, late = read_record(prefix, 0, 0), read_record(prefix, 1, 0)
    assert (failed.verdict, failed.cause, failed.message) == ("user", "exit code 3", "why")
    assert (late.verdict, late.cause) == ("user", "timed out")
    assert read_record(prefix, 2, 1) == Commit({})


def test_a_fatal_verdict_is_stored_as_fatal_and_ends_the_batch_each_time(prefix):
    for command in (["no-such-program"], ["true"]):
        assert run(prefix, command, (0, 0), (1, 0)) == 2
        assert (read_record(prefix, 0, 0).verdict, read_record(prefix, 1, 0)) == ("fatal", None)


def test_a_task_with_no_outputs_can_report_a_failure(prefix):
    assert run(prefix, 'echo no > "$ARRAYNODE_OUTPUTS/_ERROR"') == 1
    assert read_record(prefix, 0, 0).cause == "the task wrote _ERROR"


def test_an_attempt_with_a_damaged_or_foreign_record_does_not_run(prefix):
    storage.write_bytes(layout.commit_url(prefix, 0, 0), b"{")
    write_record(prefix, 1, 0, Commit({}), "other")
    assert run(prefix, "echo {{index}} >> runs", (0, 0), (1, 0), (2, 0)) == 1
    assert Path("runs").read_text() == "2\n"


def test_the_task_may_be_given_in_place_of_the_stored_one(prefix):
    given = TaskFile("map", ["echo", "given"], {}).encode()
    assert CliRunner().invoke(main, [*arguments(prefix, "false"), f"--task={given}"]).exit_code == 0
    assert log(prefix) == "given\n"


def test_a_checkpoint_goes_to_the_next_attempt_of_the_same_map_only(prefix):
    for number, uid in enumerate(["other", "map", "map"]):
        assert run(prefix, NOTE + "exit 1", (0, number), uid=uid) == 1
    if not storage.is_local(prefix):
        with storage.reading(layout.checkpoint_url(prefix, 0)) as file, tarfile.open(fileobj=file) as packed:
            assert {("ARRAYNODE.uid", "map"), ("ARRAYNODE.attempt", "2")} <= packed.pax_headers.items()
    for number in (3, 4):
        assert run(prefix, NOTE, (0, number)) == 0
    assert [log(prefix, 0, number).split() for number in (1, 3, 4)] == [["1"], ["1", "2", "3"], ["4"]]


def test_an_outage_is_waited_out_and_is_not_the_tasks_time(prefix, monkeypatch):
    upload, back_at = steps.upload_outputs, time.monotonic() + 1.2

    def flaky(*given, **settings):
        if time.monotonic() < back_at:
            raise storage.StorageUnavailable("no route")
        return upload(*given, **settings)

    monkeypatch.setattr(steps, "upload_outputs", flaky)
    assert run(prefix, "echo 1 | tee -a runs > {{outputs.m}}", outputs={"m": "int"}, timeout=1) == 0
    assert Path("runs").read_text() == "1\n"


@pytest.mark.parametrize(("how", "exit_code"), [("terminate", 143), ("kill", -9)])
def test_a_stop_ends_the_whole_task_keeps_its_log_and_commits_nothing(tmp_path, how, exit_code):
    prefix, script = (
        str(tmp_path / "data"),
        "trap 'exit 0' TERM; echo so far; sleep 600 & echo $! > pid; wait",
    )
    command = [sys.executable, "-m", "copilot", *arguments(prefix, script, (0, 0), (1, 0))]
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(tmp_path)}) as copilot:
        until(
            lambda: (
                Path("pid").exists() and Path("pid").read_text() and Path(prefix, "0/0/stdout.log").exists()
            )
        )
        child = psutil.Process(int(Path("pid").read_text()))
        until(lambda: log(prefix))
        getattr(copilot, how)()
    assert copilot.returncode == exit_code
    until(lambda: is_gone(child))
    assert (read_record(prefix, 0, 0), read_record(prefix, 1, 0), log(prefix)) == (None, None, "so far\n")


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--prefix absent --index 0 --attempt 0", "absent/task.json"),
        ("--prefix p --index 0 --index 1 --attempt 0", "one --attempt for each"),
        ("--prefix p --index 0 --attempt 0 --task {}", "--task is damaged"),
    ],
)
def test_bad_usage_is_named(flags, named):
    result = CliRunner().invoke(main, f"run {flags}")
    assert (result.exit_code, os.listdir()) == (2, [])
    assert named in result.stderr


@pytest.mark.parametrize("victim", ["none", "first", "second"])
def test_a_daemon_with_no_trace_of_its_task_ends_with_either_process_of_the_job(tmp_path, victim):
    daemon = "(env -i setsid sh -c 'echo $$ > pid; exec sleep 600' > /dev/null 2>&1 &)"
    given = arguments(str(tmp_path / "data"), f"{daemon}; until [ -e open ]; do sleep 0.01; done")
    command = [sys.executable, "-m", "copilot", *given]
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(tmp_path)}) as copilot:
        left = psutil.Process(int(until(lambda: Path("pid").exists() and Path("pid").read_text())))
        [second] = psutil.Process(copilot.pid).children()
        {"none": Path("open").touch, "first": copilot.kill, "second": second.kill}[victim]()
    assert copilot.returncode == (0 if victim == "none" else -9)
    until(lambda: is_gone(left) and is_gone(second))
