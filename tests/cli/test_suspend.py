"""`suspend`, and the `resume` that lifts it."""

import subprocess
from contextlib import suppress

import pytest

from arraynode import ArraySpec, Host, Run
from arraynode.testing import SimulatedPods
from tests.cli.shell import WAIT, sh
from tests.waiting import until


def started(cli):
    return sorted(int(path.name.partition("-")[2]) for path in cli.cwd.glob("started-*"))


def test_neither_queued_jobs_nor_the_rest_of_a_batch_start_until_resume(cli):
    """The quick items have the host admit ahead, so jobs are queued behind item 41."""
    script = f"echo {{{{item}}}} >> ran; test {{{{item}}}} -lt 41 || {{ {WAIT}; }}"
    runner = cli.start("run --dir run --range 80 -j 1 --batch 4 --system-retries 0", *sh(script))
    cli.started(41)
    assert cli("suspend run").stderr.startswith("suspended: 80 items")
    cli.go()
    run = Run.open(cli.cwd / "run")
    until(lambda: run.status.subtask(41).phase.final)
    with pytest.raises(TimeoutError):
        run.wait(0.4)
    assert started(cli) == [41]
    # On a slow machine, item 41 runs long enough for the summary to show usage.
    lines = cli("status run").stdout.splitlines()
    assert [line for line in lines if not line.startswith(("usage", "most memory"))] == [
        "suspended: 80 items, 42 succeeded, 38 pending",
        "waiting: the map is suspended",
        "to go on: arraynode resume run",
    ]
    assert "under its runner" in cli("resume run").stderr
    assert runner.wait(60) == 0
    assert sorted(map(int, (cli.cwd / "ran").read_text().split())) == list(range(80))
    assert {result["attempts"] for result in cli.results()} == {1}
    assert "nothing to suspend" in cli("suspend run").stderr


def test_an_item_that_waits_for_the_rate_stays_back_too(cli):
    flags = "run --dir run --range 2 --batch 2 --rate 30/m --system-retries 0"
    runner = cli.start(flags, *sh("touch started-{{item}}"))
    until(lambda: started(cli))
    cli("suspend run")
    before = started(cli)
    with suppress(subprocess.TimeoutExpired):
        runner.wait(2.5)
    assert started(cli) == before
    cli("resume run")
    assert runner.wait(60) == 0
    assert [result["attempts"] for result in cli.results()] == [1, 1]


@pytest.mark.parametrize("verbs", [["resume"], ["abort", "retry"]])
def test_a_suspension_outlasts_its_runner(cli, verbs):
    flags = "run --dir run --range 3 -j 1"
    runner = cli.start(flags, *sh(WAIT))
    cli.started(0)
    cli("suspend run")
    runner.terminate()
    runner.wait()
    cli.go()
    runner = cli.start(flags, *sh(WAIT))
    assert runner.stderr.readline() == "the map is suspended, and waits for: arraynode resume run\n"
    runner.terminate()
    runner.wait()
    assert (cli.status()["suspended"], started(cli)) == (True, [0])
    for verb in verbs:
        cli(f"{verb} run")
    assert cli.status()["phase"] == "succeeded"


def test_a_host_keeps_a_map_suspended_through_a_restart(tmp_path):
    spec = ArraySpec(name="m", size=3, suspend=True)
    for verb in (Run.suspend, Run.resume):
        with Host(SimulatedPods(), store=tmp_path / "maps.db") as host:
            verb(run := host.submit(spec))
            if verb is Run.suspend:
                until(lambda run=run: run.status.phase.name == "RUNNING")
                assert (run.status.waiting, run.status.has_begun) == ("the map is suspended", False)
            else:
                assert run.wait(30).phase.name == "SUCCEEDED"
