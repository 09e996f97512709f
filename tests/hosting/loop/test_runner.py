"""`Run.open` on a run folder."""

import asyncio
import gc
import os
import signal
import sqlite3
import subprocess
import sys
import threading

import psutil
import pytest

from arraynode import ArraySpec, Host, MapPhase, Run, Task
from arraynode.sinks.sqlite import SqliteSink
from arraynode.testing import SimulatedPods
from tests.cli.shell import WAIT, sh
from tests.waiting import is_gone, until

HELD = sh(f"echo {{{{item}}}} >> ran; [ -e mended ] || exit 3; {WAIT}; echo out {{{{item}}}}")


@pytest.fixture
def run(cli):
    """Two items, in a retry that has no runner. Each waits for `go`."""
    cli("run --dir run --range 2 -j 1 --system-retries 0 --publish stdout=out/{{index}}", *HELD, code=1)
    (cli.cwd / "ran").rename(cli.cwd / "mended")
    run = Run.open(str(cli.cwd / "run"))
    run.retry()
    return run


def begin(run):
    with pytest.raises(TimeoutError):
        run.wait(0)


def ran(cli):
    return sorted((cli.cwd / "ran").read_text().split())


@pytest.mark.parametrize("awaited", [False, True])
def test_a_wait_drives_the_map_publishes_and_frees_the_folder(cli, run, awaited):
    async def wait():
        return await run

    cli.go()
    assert (asyncio.run(wait()) if awaited else run.wait()).phase is MapPhase.SUCCEEDED
    assert not cli.status()["runner"]
    assert [result.outputs["stdout"] for result in run.results()] == ["out 0\n", "out 1\n"]
    assert run.log(1) == (cli.cwd / "out/1").read_text() == "out 1\n"


def test_following_drives_the_map_and_a_host_reads_its_stdout_from_the_folder(cli, run):
    task = Task(command=["shout"], inputs={"line": "str"})
    pods = SimulatedPods(run=lambda spec, index, inputs: f"{inputs['line']}!")
    with Host(pods, cli.cwd / "maps.db") as host:
        items, prefix = {"line": run.outputs("stdout")}, str(cli.cwd / "loud")
        loud = host.submit(ArraySpec(name="loud", task=task, items=items, output_prefix=prefix))
        cli.go()
        assert [result.outputs["stdout"] for result in run.follow()] == ["out 0\n", "out 1\n"]
        assert (cli.cwd / "out/1").exists()
        assert list(loud.outputs("stdout")) == ["out 0!", "out 1!"]


def test_a_timeout_stops_no_task_and_a_scale_takes_effect(cli, run):
    begin(run)
    cli.started(0)
    run.scale(2)
    cli.started(1)
    assert "already running" in cli.refused("resume run")
    cli.go()
    assert run.wait().phase is MapPhase.SUCCEEDED
    assert ran(cli) == ["0", "1"]


def test_a_wait_follows_another_process_and_takes_over_when_that_is_killed(cli, run):
    runner = cli.start("resume run")
    task = cli.started(0)
    begin(run)
    assert runner.pid in [parent.pid for parent in task.parents()]
    runner.kill()
    runner.wait()
    until(lambda: is_gone(task))
    cli.go()
    assert run.wait().phase is MapPhase.SUCCEEDED
    assert ran(cli) == ["0", "0", "1"]


def test_an_abort_reaches_another_process(cli, run):
    runner = cli.start("resume run")
    task = cli.started(0)
    run.abort("enough")
    status = run.wait()
    assert (status.phase, status.reason, runner.wait()) == (MapPhase.ABORTED, "enough", 1)
    assert is_gone(task)


def test_ctrl_c_in_a_wait_ends_the_tasks_and_spends_nothing(cli, run):
    tasks = []
    threading.Thread(
        target=lambda: (tasks.append(cli.started(0)), os.kill(os.getpid(), signal.SIGINT))
    ).start()
    with pytest.raises(KeyboardInterrupt):
        run.wait()
    assert is_gone(tasks[0])
    cli.go()
    run.wait()
    assert [result.attempts for result in run.results()] == [2, 2]


def test_a_program_that_ends_leaves_no_task(cli, run):
    program = (
        "import arraynode, contextlib, os\nrun = arraynode.Run.open('run')\n"
        "while not (os.path.exists('started-0') and os.path.getsize('started-0')):\n"
        "    with contextlib.suppress(TimeoutError): run.wait(0.05)"
    )
    done = subprocess.run([sys.executable, "-c", program], cwd=cli.cwd, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert is_gone(int((cli.cwd / "started-0").read_text()))


def test_a_run_that_is_dropped_lets_go_of_everything(cli, run, request):
    def held():
        return [each.path for each in psutil.Process().open_files() if str(cli.cwd) in each.path]

    gc.collect()
    gc.disable()
    request.addfinalizer(gc.enable)
    before = held()
    for _ in range(20):
        assert Run.open(cli.cwd / "run").log(0, attempt=0) == ""
    assert held() == before
    other = Run.open(cli.cwd / "run")
    begin(other)
    task = cli.started(0)
    del other
    until(lambda: is_gone(task) and held() == before and not cli.status()["runner"])


def test_a_command_that_cannot_run_is_refused(cli, run):
    run.abort()
    run.wait()
    with pytest.raises(ValueError, match="'no-such-program' is not found"):
        run.retry(command=["no-such-program"])
    run.retry(command=["echo", "new"])
    run.wait()
    assert run.log(0) == "new\n"


def test_a_sink_that_fails_stops_the_run_resumably(cli, run, monkeypatch):
    def fail(*_):
        raise sqlite3.OperationalError("database or disk is full")

    cli.go()
    with monkeypatch.context() as patch:
        patch.setattr(SqliteSink, "send", fail)
        with pytest.raises(OSError, match="events cannot be recorded"):
            run.wait()
        last_line = cli("resume run", code=1).stderr.splitlines()[-1]
    assert last_line.startswith("arraynode: stopped: events cannot be recorded")
    assert last_line.endswith("arraynode resume run")
    assert run.wait().phase is MapPhase.SUCCEEDED


def test_it_stays_with_its_folder_when_the_current_one_changes(cli, run, monkeypatch):
    monkeypatch.chdir(cli.cwd)
    relative = Run.open("run")
    monkeypatch.chdir("/")
    cli.go()
    assert relative.wait().phase is MapPhase.SUCCEEDED


def test_it_has_the_members_of_any_run_and_no_others(run):
    assert {name for name in dir(run) if not name.startswith("_")} <= set(dir(Run))
