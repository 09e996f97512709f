import contextlib
import errno
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from arraynode.core.jobs import COMMITTED, STOPPED, Outcome, Verdict
from arraynode.executors.local import LocalExecutor, maps, workplace
from arraynode.storage.records.archive import Archive
from copilot.job import orphans
from tests.executors.local.driving import job, log, make_spec, process_in, reach, record, run
from tests.waiting import is_gone, until

HOST = """
import sys
from arraynode.executors.local import LocalExecutor
from tests.executors.local.driving import job, make_spec
LocalExecutor(cwd=sys.argv[1]).launch(make_spec(sys.argv[2], sys.argv[3]), job(0), inherited=False)
sys.stdin.read()
"""
HANGS_ONCE = "[ -e pid ] || exec {} sh -c 'echo $$ > pid; exec sleep 600'"


@contextlib.contextmanager
def host(*arguments):
    root = Path(__file__).parents[3]
    with subprocess.Popen(
        [sys.executable, "-c", HOST, *arguments], stdin=subprocess.PIPE, cwd=root
    ) as process:
        yield process


def test_close_ends_tasks_and_their_daemons_and_records_nothing(executor, prefix, tmp_path):
    daemon = "import os, time; os.setsid(); print(os.getpid(), flush=True); time.sleep(600)"
    spec = make_spec(prefix, f"'{sys.executable}' -c '{daemon}' > daemon & echo $$ > pid; sleep 600")
    executor.launch(spec, job(0), inherited=False)
    processes = [process_in(tmp_path / name) for name in ("pid", "daemon")]
    executor.close()
    assert all(map(is_gone, processes))
    assert record(spec) is None
    assert not (prefix / ".scratch").exists()


def test_an_inherited_attempt_runs_only_if_it_has_no_record(executor, prefix, tmp_path):
    spec = make_spec(
        prefix, "echo {{index}} >> runs; echo 1 > {{outputs.n}}; [ {{index}} != 1 ]", outputs={"n": "int"}
    )
    run(executor, spec, 0)
    run(executor, spec, 1)
    executor.close()
    (prefix / "2" / "0").mkdir(parents=True)
    (prefix / "2" / "0" / "half-written").touch()
    with LocalExecutor(cwd=tmp_path) as second:
        second.launch(spec, job(0, 1, 2, started=True), inherited=True)
        outcomes = reach(second, spec, job(0)).outcomes
    assert outcomes == {0: COMMITTED, 1: Outcome(Verdict.USER, "exit code 1"), 2: COMMITTED}
    assert (tmp_path / "runs").read_text().split() == ["0", "1", "2"]
    assert not (prefix / "2" / "0" / "half-written").exists()


def test_stopping_an_unlisted_job_judges_it_by_its_records(executor, prefix):
    spec = make_spec(prefix, ["true"])
    run(executor, spec, 0)
    executor.close()
    jobs = [job(0, started=True), job(1, started=True), job(2)]
    with LocalExecutor() as second:
        for one in jobs:
            second.stop(spec, one)
        assert [reach(second, spec, one).outcomes for one in jobs] == [{0: COMMITTED}, {1: STOPPED}, {}]


@pytest.mark.parametrize("wrapper", ["", "env -i"])
def test_tasks_die_with_a_killed_host(prefix, tmp_path, wrapper):
    with host(tmp_path, prefix, HANGS_ONCE.format(wrapper)) as first:
        task = process_in(tmp_path / "pid")
        until(lambda: any(note.read_bytes() for note in prefix.rglob(orphans.NOTE_NAME)))
        first.kill()
    until(lambda: is_gone(task))


@pytest.mark.parametrize(("wrapper", "notes_lost"), [("", True), ("env -i", False)])
def test_a_new_executor_ends_what_outlived_its_worker(executor, prefix, tmp_path, wrapper, notes_lost):
    script = HANGS_ONCE.format(wrapper)
    with host(tmp_path, prefix, script) as first:
        task = process_in(tmp_path / "pid")
        (note,) = until(lambda: [note for note in prefix.rglob(orphans.NOTE_NAME) if note.read_bytes()])
        first.send_signal(signal.SIGSTOP)
        os.waitpid(first.pid, os.WUNTRACED)
        task.parent().kill()
        first.kill()
    if notes_lost:
        note.unlink()
    assert not is_gone(task)

    spec = make_spec(prefix, script)
    assert run(executor, spec, inherited=True) == COMMITTED
    assert is_gone(task)
    assert not note.parent.exists()


def test_a_task_whose_worker_is_killed_ends_too_and_the_next_gets_a_new_one(executor, prefix):
    spec = make_spec(prefix, "[ {{index}} = 1 ] || { echo $$; sleep 600; }")
    executor.launch(spec, job(0), inherited=False)
    psutil.Process(int(until(lambda: log(spec)))).parent().kill()
    assert reach(executor, spec, job(0)).outcomes[0] == Outcome(Verdict.SYSTEM, "killed by SIGKILL")
    assert is_gone(int(log(spec)))
    assert run(executor, spec, 1) == COMMITTED


@pytest.mark.parametrize("then", ["true", "false", "sleep 600"])
@pytest.mark.parametrize("end", ["close", "kill"])
def test_a_daemon_with_no_trace_of_its_task_is_ended(prefix, tmp_path, then, end):
    daemon = "(env -i setsid sh -c 'echo $$ > pid; exec sleep 600' > /dev/null 2>&1 &)"
    script = f"{daemon}; until [ -s pid ]; do sleep 0.01; done; {then}"
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=True) as hosts_own:
        if end == "kill":
            with host(tmp_path, prefix, script) as runner:
                process = process_in(tmp_path / "pid")
                runner.kill()
            until(lambda: is_gone(process))
        else:
            with LocalExecutor(cwd=tmp_path) as executor:
                executor.launch(make_spec(prefix, script), job(0), inherited=False)
                process = process_in(tmp_path / "pid")
        assert is_gone(process)
        assert hosts_own.poll() is None


def test_a_process_that_only_has_a_noted_id_is_spared(tmp_path):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=True) as stranger:
        (tmp_path / "0").mkdir()
        born = psutil.Process(stranger.pid).create_time()
        (tmp_path / "0" / orphans.NOTE_NAME).write_text(f"{stranger.pid} {born - 60}")
        orphans.end_orphans("no-such-mark", [tmp_path])
        assert stranger.poll() is None


def test_a_map_of_the_same_name_under_another_prefix_is_left_alone(executor, prefix, tmp_path):
    executor.launch(make_spec(prefix, "echo $$ > pid; sleep 600"), job(0), inherited=False)
    task = process_in(tmp_path / "pid")
    with LocalExecutor() as other:
        run(other, make_spec(tmp_path / "other", ["true"]))
    assert not is_gone(task)


@contextlib.contextmanager
def file_size_limit():
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.fixture
def small_disk(tmp_path):
    """A folder, and whether it is a disk of 1 MB. Mounting one takes a privilege."""
    folder = tmp_path / "disk"
    folder.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", folder]
    mounted = subprocess.run(mount, capture_output=True).returncode == 0
    yield folder, mounted
    if mounted:
        subprocess.run(["umount", "-l", folder], check=True)


@pytest.mark.parametrize(
    "target", ["", "> {{outputs.f}}", "> {{outputs.f}} || { rm {{outputs.f}}; exit 1; }"]
)
def test_a_full_disk_stops_the_run_and_charges_nothing(small_disk, tmp_path, target):
    folder, mounted = small_disk
    # Where no disk can be mounted, the log meets a limit on file size instead.
    flood = f"head -c 2000000 /dev/zero {target if mounted else ''}"
    script = "echo ok > {{outputs.f}}; if [ {{index}} = 1 ] && [ ! -e mended ]; then " + flood + "; fi"
    spec = make_spec(folder / "data", script, outputs={"f": "file"})
    with contextlib.nullcontext() if mounted else file_size_limit(), LocalExecutor(cwd=tmp_path) as first:
        assert run(first, spec, 0) == COMMITTED
        with pytest.raises(OSError, match=r"space|full|too large") as raised:
            run(first, spec, 1)
    assert raised.value.errno in (errno.ENOSPC, errno.EFBIG)
    assert record(spec, 0) is not None
    assert record(spec, 1) is None

    (tmp_path / "mended").touch()
    with LocalExecutor(cwd=tmp_path) as second:
        assert run(second, spec, 1, inherited=True) == COMMITTED


@pytest.mark.parametrize("failing", ["__init__", "save", "sync"])
def test_a_map_goes_on_once_the_disk_has_room(executor, prefix, tmp_path, monkeypatch, failing):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    def outcomes():
        with contextlib.suppress(OSError):
            return [dict(report.outcomes) for report in executor.observe(spec).jobs.values()]

    monkeypatch.setattr(maps, "FAULT_PAUSE_SECONDS", 0.05)
    spec = make_spec(prefix, "echo {{index}} >> runs")
    with monkeypatch.context() as disk:
        disk.setattr(workplace.JournalWorkplace, failing, full)
        executor.launch(spec, job(0, 1), inherited=False)
        executor.launch(spec, job(2), inherited=False)
        until(lambda: outcomes() is None)
    until(lambda: outcomes() == [{0: COMMITTED, 1: COMMITTED}, {2: COMMITTED}])
    assert (tmp_path / "runs").read_text().split()[-3:] == ["0", "1", "2"]


@pytest.mark.parametrize("batch", ["1", "40"])
@pytest.mark.parametrize("victims", ["$runner", "$runner $PPID"], ids=["runner", "runner and worker"])
def test_a_record_is_written_before_the_next_task_starts(tmp_path, batch, victims):
    """So a `kill -9` costs at most the tasks that were running."""
    kill = f"touch killed; runner=$(cut -d' ' -f4 /proc/$PPID/stat); kill -9 {victims}; sleep 600"
    script = f"echo {{{{index}}}} | tee -a runs; [ {{{{index}}}} != 30 -o -e killed ] || {{ {kill}; }}"
    command = [sys.executable, "-m", "arraynode"]
    flags = ["run", "--dir", "run", "--range", "40", "-j", "1", "--batch", batch, "--", "sh", "-c", script]
    assert subprocess.run([*command, *flags], cwd=tmp_path, capture_output=True).returncode == -9
    subprocess.run([*command, "resume", "run"], cwd=tmp_path, capture_output=True, check=True)
    assert list(map(int, (tmp_path / "runs").read_text().split())) == [*range(31), *range(30, 40)]
    with Archive(str(tmp_path / "run/data")) as archive:
        assert [int(b"".join(archive.log(index, 0, "stdout"))) for index in range(40)] == list(range(40))


def test_a_fatal_verdict_is_still_fatal_after_a_restart(executor, prefix):
    spec = make_spec(prefix, ["no-such-program"])
    assert (outcome := run(executor, spec)).verdict is Verdict.FATAL
    executor.close()
    with LocalExecutor() as second:
        assert run(second, spec, inherited=True) == outcome


def test_a_commit_that_follows_a_lost_record_in_its_batch_is_not_run_again(executor, prefix, tmp_path):
    spec = make_spec(prefix, "echo {{index}} >> runs")
    run(executor, spec, 1)
    executor.launch(spec, job(0, 1, started=True), inherited=True)
    assert reach(executor, spec, job(0)).outcomes == {0: COMMITTED, 1: COMMITTED}
    assert (tmp_path / "runs").read_text().split() == ["1", "0"]
