import gzip
import os
import resource
import signal
import sysconfig
from collections import Counter
from pathlib import Path

import pytest

from tests.cli.shell import WAIT, Shell, sh
from tests.waiting import is_gone, until

# Item 0 ends at once, and the others wait.
SCRIPT = sh(f"echo {{{{item}}}} >> ran; echo {{{{item}}}}; [ {{{{item}}}} = 0 ] && exit; {WAIT}")


def ran(cli):
    path = cli.cwd / "ran"
    return Counter(map(int, path.read_text().split())) if path.exists() else Counter()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_stops_the_tasks_and_spends_nothing(cli, number):
    runner = cli.start("run --range 3 -j 1 --system-retries 0 --dir run", *SCRIPT)
    task = cli.started(1)
    runner.send_signal(number)
    assert "arraynode resume run" in runner.communicate()[1]
    assert runner.returncode == 130
    assert is_gone(task)
    assert cli.status()["counts"]["running"] == 0
    assert cli("status run").stdout.startswith("stopped")
    cli.go()
    assert cli("resume run").stdout == "0\n1\n2\n"
    assert ran(cli) == {0: 1, 1: 2, 2: 1}


def test_after_a_kill_no_attempt_runs_twice_at_once_and_the_policy_may_change(cli, tmp_path):
    runner = cli.start("run --range 3 -j 1 --system-retries 0 --dir run", *SCRIPT)
    orphan = cli.started(1)
    runner.kill()
    runner.wait()
    (tmp_path / "started-1").unlink()
    runner = cli.start("run --range 3 -j 2 --system-retries 0 --timeout 1h --dir run", *SCRIPT)
    cli.started(1)
    assert is_gone(orphan)
    cli.started(2)
    cli.go()
    assert runner.communicate()[0] == "0\n1\n2\n"
    assert runner.returncode == 0
    assert ran(cli) == {0: 1, 1: 2, 2: 1}


def test_a_finished_run_prints_again_and_runs_nothing(cli):
    for _ in range(2):
        assert cli("run --range 1 --dir run", *SCRIPT).stdout == "0\n"
    assert ran(cli) == {0: 1}


def test_resume_runs_tasks_in_the_original_folder(cli, tmp_path):
    runner = cli.start("run --range 1 --dir run", *sh(f"{WAIT}; pwd -P"))
    cli.started(0)
    runner.terminate()
    runner.wait()
    cli.go()
    (tmp_path / "elsewhere").mkdir()
    assert cli("resume ../run", cwd=tmp_path / "elsewhere").stdout == f"{tmp_path.resolve()}\n"


def test_a_closed_pipe_stops_the_run_resumably(cli):
    runner = cli.start("run --range 3 -j 1 --dir run", *SCRIPT)
    runner.stdout.close()
    assert runner.wait() == 130
    cli.go()
    assert cli("resume run").stdout == "0\n1\n2\n"


def test_a_reader_that_does_not_read_holds_up_neither_tasks_nor_a_stop(cli, tmp_path):
    runner = cli.start("run --range 20 --dir run", "head", "-c", "100000", "/dev/zero")
    until((tmp_path / "run/data/results.jsonl").exists)
    runner.terminate()
    assert runner.wait() == 130


def test_a_disk_that_takes_no_more_stops_the_run_and_spends_nothing(cli):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))

    run = ("run --range 400 --system-retries 0 --dir run", "printf", r"%01000d\n", "{{item}}")
    limited = Shell(cli.cwd)(*run, code=1, preexec_fn=limit_file_size)
    assert "arraynode resume run" in limited.stderr.splitlines()[-1]
    assert list(map(int, cli("resume run").stdout.split())) == list(range(400))


def test_status_results_and_logs_show_a_running_map(cli):
    # With a rate, a slot takes one item at a time, so even quick items start in order.
    script = sh(f"echo hi; [ {{{{item}}}} -lt 60 ] && exit; {WAIT}; echo bye")
    runner = cli.start("run --range 100 -j 2 --rate 1000/s --dir run", *script)
    expected = {"succeeded": 60, "failed": 0, "aborted": 0, "running": 2, "retrying": 0, "pending": 38}
    cli.started(61)
    until(lambda: cli.status()["counts"] == expected)
    assert cli.status()["parallelism"] == 2
    assert [result["phase"] for result in cli.results()[59:62]] == ["succeeded", "running", "running"]
    assert until(lambda: cli("logs run 60").stdout) == "hi\n"
    follower = cli.start("logs run 60 --follow")
    assert follower.stdout.readline() == "hi\n"
    cli.go()
    assert follower.stdout.read() == "bye\n"
    assert (follower.wait(), runner.wait()) == (0, 0)


def test_a_second_runner_is_refused(cli):
    runner = cli.start("run --range 2 --dir run", *SCRIPT)
    cli.started(1)
    assert "already running" in cli.refused("run --range 2 --dir run", *SCRIPT)
    assert "already running" in cli.refused("resume run")
    cli.go()
    assert runner.wait() == 0


@pytest.mark.parametrize("has_runner", [True, False])
def test_abort_returns_when_the_map_is_done_and_is_final(cli, has_runner):
    runner = cli.start("run --range 30 -j 1 --dir run", *SCRIPT)
    task = cli.started(1)
    if not has_runner:
        runner.kill()
        runner.wait()
    cli("abort run")
    assert is_gone(task)
    status = cli.status()
    assert (status["phase"], status["done"], status["counts"]["succeeded"]) == ("aborted", True, 1)
    assert runner.wait() == (1 if has_runner else -signal.SIGKILL)
    assert "nothing to abort" in cli("abort run").stderr
    cli("resume run", code=1)
    assert ran(cli) == {0: 1, 1: 1}


def test_the_standard_library_killed_halfway_gives_what_gzip_and_wc_give(cli, tmp_path):
    library = Path(sysconfig.get_path("stdlib"))
    files = sorted(path for path in library.glob("[a-e]*/**/*.py") if path.is_file())
    files = [path for path in files if "dist-packages" not in path.parts][:300]
    assert len(files) > 100
    for path in files:
        link = tmp_path / "lib" / path.relative_to(library)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(path)
    run = (
        "run --glob lib/**/*.py --output gz:file --output lines:int -j 2 --system-retries 0 --dir run",
        *sh(
            f"[ {{{{index}}}} = {len(files) // 2} ] && {{ {WAIT}; }}; echo {{{{index}}}} >> ran;"
            "gzip -n < {{item}} > {{outputs.gz}}; wc -l < {{item}} > {{outputs.lines}}"
        ),
    )
    runner = cli.start(*run)
    cli.started(len(files) // 2)
    runner.kill()
    runner.wait()
    committed = {int(path.parts[-3]) for path in tmp_path.glob("run/data/*/*/outputs.json")}
    assert len(files) // 3 < len(committed) < len(files)
    cli.go()
    cli(*run)

    runs = ran(cli)
    assert {runs[index] for index in committed} == {1}
    results = cli.results()
    sources = [tmp_path / result["inputs"]["item"] for result in results]
    assert sorted(map(os.path.realpath, sources)) == sorted(map(os.path.realpath, files))
    for source, result in zip(sources, results, strict=True):
        text, packed = source.read_bytes(), Path(result["outputs"]["gz"]).read_bytes()
        assert gzip.decompress(packed) == text
        assert result["outputs"]["lines"] == text.count(b"\n")
