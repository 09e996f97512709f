"""`abort --only`, `retry --force`, `--no-retry-on`, and the items that `status` names."""

import json
import os
import shlex
import subprocess
import sys

import pytest

import arraynode
from arraynode import Run
from tests.cli.shell import sh
from tests.waiting import is_gone, until

ONE_HANGS = "test {{item}} != 1 -o $ARRAYNODE_ATTEMPT != 0 || { echo $$ > pid; exec sleep 600; }"
SAYS_WORD = "echo {{item}} >> ran; cat $(printf wor)d"
"""Its source is hidden from arraynode, so that only a user can know that a result is wrong."""


def ends(cli):
    return [(each["phase"], each["error"], each["attempts"]) for each in cli.results()]


def abort_the_item_that_hangs(cli, runner):
    until(lambda: cli.status()["counts"]["succeeded"] == 5)
    [hung] = until(lambda: cli.status()["longest_running"])
    assert (hung["index"], hung["attempt"]) == (1, 0)
    until(lambda: "longest running: item 1 for 0:" in cli("status run").stdout)
    assert cli("abort run --only 0-1").stderr.splitlines() == ["succeeded already: item 0", "aborted: item 1"]
    assert runner.wait(120) == 1
    assert ends(cli) == [("succeeded", None, 1), ("failed", "aborted", 1), *[("succeeded", None, 1)] * 4]


@pytest.mark.parametrize("batch", ["1", "auto"])
def test_a_stuck_item_is_named_and_aborted_once_and_can_be_retried(cli, batch):
    runner = cli.start(f"run --dir run --range 6 -j 2 --retries 3 --batch {batch}", *sh(ONE_HANGS))
    until((cli.cwd / "pid").exists)
    until(lambda: cli.status()["longest_running"] and cli.status()["seconds_left"] is None)
    cli("report run -o page.html")
    assert "Longest running" in (cli.cwd / "page.html").read_text()
    abort_the_item_that_hangs(cli, runner)
    assert is_gone(int((cli.cwd / "pid").read_text()))
    cli("retry run")
    assert ends(cli)[1] == ("succeeded", None, 2)


def test_on_slurm_the_other_slot_of_the_worker_goes_on(cli, slurm):
    runner = cli.start("run --dir run --executor slurm --range 6 -j 1 --slots 2 --retries 3", *sh(ONE_HANGS))
    until((cli.cwd / "pid").exists)
    abort_the_item_that_hangs(cli, runner)


def test_on_pods_the_slot_of_an_aborted_item_takes_the_next(pods, cli):
    script = "echo item {{item}} begins; test {{item}} != 1 || exec sleep 600"
    runner = pods.start(f"{pods.with_copilot} --range 4 -j 1 --batch auto --retries 3", script)
    until(pods.names)
    run = Run.open(cli.cwd / "run")
    until(lambda: [each.index for each in run.longest_running()] == [1])
    kubectl = shlex.split(cli("logs run 1").stderr.partition("Until then: ")[2])
    until(lambda: "item 1 begins" in subprocess.check_output(kubectl, text=True))
    cli("abort run --only 1")
    pods.ended(runner, code=1)
    assert ends(cli) == [("succeeded", None, 1), ("failed", "aborted", 1), *[("succeeded", None, 1)] * 2]


def test_an_item_that_fits_no_node_is_named_and_leaves_the_end_unknown(pods, cli):
    (cli.cwd / "s.csv").write_text("mem\n32Mi\n900Ti\n32Mi\n")
    runner = pods.start(f"{pods.plain} --items s.csv -j 3 --memory {{{{mem}}}}", "true")
    until(pods.names)
    until(lambda: cli.status()["counts"]["succeeded"] == 2)
    assert "Insufficient memory\nqueued: item 1\n" in cli("status run").stdout
    assert cli.status()["seconds_left"] is None
    cli("abort run --only 1")
    pods.ended(runner, code=1)


def test_an_item_of_a_stopped_run_is_aborted_when_that_goes_on(cli):
    flags = "run --dir run --range 3 -j 1"
    runner = cli.start(flags, *sh(ONE_HANGS))
    until((cli.cwd / "pid").exists)
    runner.terminate()
    runner.wait(60)
    assert cli.status()["longest_running"] == []
    assert "there is no item 3" in cli.refused("abort run --only 3")
    assert cli("abort run --only 1").stderr == "to be aborted at `arraynode resume run`: item 1\n"
    cli(flags, *sh(ONE_HANGS), code=1)
    assert [phase for phase, *_ in ends(cli)] == ["succeeded", "failed", "succeeded"]


def test_exit_codes_that_are_not_retried(cli):
    assert "from 1 to 255" in cli.refused("run --range 1 --no-retry-on 0", "true")
    cli("run --dir run --range 3 --retries 1 --no-retry-on 2-3", *sh("exit $(({{item}} + 1))"), code=1)
    assert [attempts for *_, attempts in ends(cli)] == [2, 1, 1]
    cli("retry run --no-retry-on 1,3", code=1)
    assert [attempts for *_, attempts in ends(cli)] == [3, 3, 2]


def test_a_forced_retry_replaces_a_wrong_result_in_the_cache_too(cli):
    word = cli.cwd / "word"
    word.write_text("wrong")
    cli("run --dir run --range 2 --cache cache", *sh(SAYS_WORD))
    word.write_text("right")
    assert "succeeded" in cli.refused("retry run --only 1")
    assert "--force needs --only" in cli("retry run --force", code=2).stderr
    cli("retry run --only 1 --force")
    assert cli("results run --field stdout").stdout == "wrong\nright\n"
    assert cli("run --dir other --range 2 --cache cache", *sh(SAYS_WORD)).stdout == "wrongright"
    assert sorted((cli.cwd / "ran").read_text().split()) == ["0", "1", "1"]


def test_a_wrong_result_does_not_come_back_after_its_forced_retry_has_failed(cli):
    word = cli.cwd / "word"
    word.write_text("wrong")
    for size in 2, 3:
        cli(f"run --dir run --range {size} --cache cache", *sh(SAYS_WORD))
    word.unlink()
    cli("retry run --only 1 --force", code=1)
    word.write_text("right")
    assert cli("run --dir run --range 4 --cache cache", *sh(SAYS_WORD)).stdout == "wrongrightwrongright"


MAP = """
import json, os, sys, time, arraynode

def f(x):
    if x == 1 and sys.argv[2] == "hang":
        time.sleep(600)
    return os.popen("cat word").read()

options = dict(dir="run", parallelism=2, retries=3, errors="return", executor=sys.argv[1])
results = arraynode.map(f, range(int(sys.argv[3])), **options)
print(json.dumps([each if isinstance(each, str) else repr(each) for each in results]))
"""


def call(cli, *arguments):
    (cli.cwd / "script.py").write_text(MAP)
    return subprocess.Popen([sys.executable, "script.py", *arguments], cwd=cli.cwd, stdout=subprocess.PIPE)


@pytest.mark.parametrize("executor", ["local", pytest.param("slurm", marks=pytest.mark.slurm)])
def test_a_stuck_call_of_a_function_is_aborted(cli, request, executor):
    if executor == "slurm":
        request.getfixturevalue("slurm")
    (cli.cwd / "word").write_text("done")
    with call(cli, executor, "hang", "4") as caller:
        until((cli.cwd / "run/run.db").exists)
        until(lambda: 1 in [each["index"] for each in cli.status()["longest_running"]])
        assert cli("abort run --only 1").stderr == "aborted: item 1\n"
        first, aborted, *rest = json.load(caller.stdout)
    assert ([first, *rest], aborted) == (["done"] * 3, "CancelledError('aborted')")


def test_a_functions_wrong_result_is_dropped_from_every_journal(cli):
    def results(size):
        with call(cli, "local", "work", str(size)) as caller:
            return json.load(caller.stdout)

    (cli.cwd / "word").write_text("wrong")
    assert results(4)[:3] == results(3)
    (cli.cwd / "word").write_text("right")
    assert "repeat its arraynode.map" in cli("retry run --only 1 --force").stderr
    assert [each["phase"] for each in cli.results()] == ["succeeded", "retrying", "succeeded"]
    assert results(3) == results(3) == ["wrong", "right", "wrong"]
    assert results(4) == ["wrong", "right", "wrong", "wrong"]


def test_a_signal_counts_as_its_exit_code_in_a_shell(cli):
    cli("run --dir run --range 1 --retries 1 --no-retry-on 139", *sh("kill -SEGV $$ # {{item}}"), code=1)
    assert ends(cli) == [("failed", "killed by SIGSEGV", 1)]


@pytest.mark.parametrize(
    ("flags", "script", "copy"),
    [
        ("--publish stdout=out/{{index}}", SAYS_WORD, "out/{}"),
        (
            "--output d:dir --publish d=out/{{index}}",
            f"mkdir -p {{{{outputs.d}}}}; {SAYS_WORD} > {{{{outputs.d}}}}/f",
            "out/{}/f",
        ),
    ],
)
def test_a_wrong_results_published_copy_goes_unless_it_was_edited(cli, flags, script, copy):
    (cli.cwd / "word").write_text("wrong")
    cli(f"run --dir run --range 3 {flags}", *sh(script))
    (cli.cwd / "word").unlink()
    (cli.cwd / copy.format(2)).write_text("by hand")
    cli("retry run --only 1-2 --force", code=1)
    assert sorted(path.name for path in (cli.cwd / "out").iterdir()) == ["0", "2"]
    assert (cli.cwd / copy.format(2)).read_text() == "by hand"


def test_a_functions_other_results_and_logs_stay_when_the_first_of_many_is_redone(cli, monkeypatch):
    def process_of(x):
        if x == 0:
            print("log")
        return os.getpid()

    def call_map():
        return arraynode.map(process_of, range(400), dir="run", parallelism=1)

    monkeypatch.chdir(cli.cwd)
    before = call_map()
    cli("retry run --only 1-40,200 --force")
    after = call_map()
    assert [index for index in range(400) if before[index] != after[index]] == [*range(1, 41), 200]
    assert (call_map(), cli("logs run 0").stdout) == (after, "log\n")
