"""`--detach`, and reading a map on Slurm that has no runner."""

import os
import re
import signal

import psutil
import pytest

from tests.cli.shell import WAIT, Shell, sh, snapshot
from tests.cluster.slurm import on_each_version
from tests.waiting import until

ON_SLURM = "run --dir run --executor slurm"


@pytest.fixture
def shell(tmp_path):
    """A detached runner must not be a child of the test's own process."""
    return Shell(tmp_path)


def ended(cli):
    until(lambda: (status := cli.status())["done"] and not status["runner"], 60, 0.1)
    return cli.status()["phase"]


def runner_of(done):
    return psutil.Process(int(re.search(r"under process (\d+)", done.stderr)[1]))


def runner_jobs(slurm, state):
    return [job.split()[0] for job in slurm.queue("%i %T %j") if f"{state} arraynode-runner-" in job]


def test_a_detached_map_goes_on_through_a_resume_and_a_retry(shell, cli, tmp_path):
    started = shell("run --dir run --range 2 -j 1 --detach", *sh(f"{WAIT}; test -e mended && echo ok"))
    assert "arraynode status run" in started.stderr
    assert cli.status()["runner"]
    runner = runner_of(started)
    assert os.getsid(runner.pid) == runner.pid
    assert "in use" in cli.refused("resume run --detach")
    cli.started(0)
    runner.send_signal(signal.SIGTERM)
    until(lambda: not cli.status()["runner"])
    assert cli("status run").stdout.startswith("stopped")
    shell("resume run --detach")
    cli.go()
    assert ended(cli) == "failed"
    assert "exit code 1: items 0-1" in (tmp_path / "run/runner.log").read_text()
    (tmp_path / "mended").touch()
    assert shell("retry run --detach").stdout == ""
    assert ended(cli) == "succeeded"
    cli("rm run")
    assert not (tmp_path / "run").exists()


def test_an_abort_ends_a_detached_runner_and_its_tasks(shell, cli):
    shell("run --dir run --range 1 --detach", *sh(WAIT))
    task = cli.started(0)
    cli("abort run")
    assert not task.is_running()
    assert ended(cli) == "aborted"


def test_a_stream_from_a_file_is_detached(shell, cli, tmp_path):
    (tmp_path / "lines.txt").write_text("a\nb\n")
    shell("run --dir run --stream --items lines.txt --detach", "echo", "{{item}}")
    assert ended(cli) == "succeeded"
    assert [result["outputs"]["stdout"] for result in cli.results()] == ["a\n", "b\n"]


@pytest.mark.parametrize(
    ("flags", "program", "message"),
    [
        ("--stream --items -", "true", "stream from stdin"),
        ("--stream --items pipe", "true", "or a pipe"),
        ("--range 1", "no-such-program", "not found"),
    ],
)
def test_a_mistake_is_refused_in_the_foreground(cli, tmp_path, flags, program, message):
    os.mkfifo(tmp_path / "pipe")
    assert message in cli.refused(f"run --dir run --detach {flags}", program)
    assert not (tmp_path / "run").exists()


def test_a_runner_that_cannot_start_is_reported(cli, tmp_path, monkeypatch):
    (python := tmp_path / "python").write_text("#!/bin/sh\necho broken >&2\n")
    python.chmod(0o755)
    monkeypatch.setattr("sys.executable", str(python))
    assert "has stopped. broken" in cli("run --dir run --range 1 --detach", "true", code=1).stderr


@on_each_version
def test_on_slurm_the_runner_is_a_job_that_has_a_successor(cli, slurm, monkeypatch):
    monkeypatch.setenv("SBATCH_ACCOUNT", "ours")
    script = f"{WAIT}; echo $SLURM_JOB_ACCOUNT $SLURM_CPUS_PER_TASK $SLURM_MEM_PER_NODE"
    assert "under Slurm job" in cli(f"{ON_SLURM} --range 2 -j 1 --detach", *sh(script)).stderr
    until((cli.cwd / "started-0").exists, 60)
    slurm.run("scancel", *runner_jobs(slurm, "RUNNING"))
    assert cli.status()["runner"]
    cli.go()
    assert ended(cli) == "succeeded"
    assert [(each["attempts"], each["outputs"]["stdout"]) for each in cli.results()] == [(1, "ours\n")] * 2
    until(lambda: not slurm.queue(), 60, 0.2)


@pytest.mark.parametrize("ending", ["abort", "rm"])
def test_a_runner_in_the_queue_is_shown_and_goes_with_its_map(cli, slurm, monkeypatch, ending):
    monkeypatch.setattr("arraynode.executors.slurm.RunnerJob.start_seconds", 0)
    assert "invalid partition" in cli.refused(f"{ON_SLURM} --range 1 --partition no --detach", "{{item}}")
    monkeypatch.setenv("ARRAYNODE_SLURM_RUNNER_OPTIONS", "--hold")
    cli(f"{ON_SLURM} --range 1 --detach", "{{item}}")
    cli("resume run --detach")
    (job,) = slurm.queue()
    assert f"waiting: its runner, Slurm job {job}, is pending (JobHeld" in cli("status run").stdout
    assert cli.status()["runner"]
    cli(f"{ending} run")
    assert not slurm.queue()


def test_a_runner_does_not_take_the_room_that_the_only_node_has(cli, start_slurm):
    slurm = start_slurm("PartitionName=one Nodes=n1")
    on_one = f"{ON_SLURM} --range 1 --partition one --detach"
    for needs in ("--cpu 4", "--memory 3500Mi", "--sbatch=--exclusive"):
        assert "the only node, n1, has no room" in cli(f"{on_one} {needs}", "true", code=2).stderr
    assert not slurm.queue()
    cli(f"{on_one} --cpu 3", "true")
    assert ended(cli) == "succeeded"


def test_with_no_runner_the_records_are_read_and_nothing_is_written(cli, slurm, tmp_path):
    script = f"{WAIT}; echo {{{{item}}}}; test {{{{item}}}} != 1"
    runner = cli.start(f"{ON_SLURM} --range 6 -j 2 --batch 2", *sh(script))
    until(lambda: slurm.queue("%T") == ["RUNNING"] * 2, 60, 0.2)
    runner.kill()
    runner.wait()
    cli.go()
    until(lambda: not slurm.queue(), 60, 0.2)
    before = snapshot(tmp_path)
    said = cli("status run").stdout
    assert said.startswith("stopped: 6 items, 3 succeeded, 1 failed, 2 pending\nexit code 1: item 1")
    assert "keep running" not in said
    printed = [each["outputs"] and each["outputs"]["stdout"] for each in cli.results()]
    assert printed == ["0\n", None, "2\n", "3\n", None, None]
    assert cli("logs run 3").stdout == "3\n"
    assert "3 succeeded" in cli("ls").stdout
    assert snapshot(tmp_path) == before
