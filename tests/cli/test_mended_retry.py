"""`retry` with a new command, image or environment."""

import csv
import json

import pytest

from arraynode import Run, Task
from copilot.formats.layout import task_url
from tests.cli.shell import WAIT, sh, snapshot

RUN = "run --dir run --range 3"
FIRST = sh("[ {{item}} != 1 ] && echo old {{item}}")
MENDED = ("echo", "new", "{{item}}")
MIXED = "old 0\nnew 1\nold 2\n"


def test_a_new_command_runs_only_what_failed_and_each_result_names_its_generation(cli):
    cli(RUN, *FIRST, code=1)
    assert "arraynode retry run -- NEW COMMAND" in (refusal := cli.refused(RUN, *MENDED))
    assert "--cache" not in refusal

    mended = cli("retry run", *MENDED)
    assert mended.stdout == MIXED
    assert "results: 2 from generation 0, 1 from generation 1" in mended.stderr
    assert "since generation 1: echo new '{{item}}'" in cli("status run").stdout
    assert cli.status()["commands"] == [list(FIRST), list(MENDED)]
    assert [line.get("generation") for line in cli.results()] == [None, 1, None]
    assert (cli.cwd / "run/data/results.jsonl").read_text() == cli("results run").stdout
    assert cli("results run --field generation").stdout.split() == ["0", "1", "0"]
    rows = csv.DictReader(cli("results run --format csv").stdout.splitlines(keepends=True))
    assert [row["generation"] for row in rows] == ["0", "1", "0"]
    assert [result.generation for result in Run.open(cli.cwd / "run").results()] == [0, 1, 0]

    assert cli(RUN, *MENDED).stdout == cli("retry run", *MENDED).stdout == MIXED
    repeated = cli(RUN, *FIRST)
    assert (repeated.stdout, "that stays: echo new" in repeated.stderr) == (MIXED, True)
    assert "another command" in cli.refused(RUN, "echo", "{{item}}")
    assert "the task is not changed" in cli("retry run", "echo", "third", "{{item}}").stderr
    assert cli.status()["commands"] == [list(FIRST), list(MENDED)]


def test_a_later_retry_keeps_the_new_command_and_environment(cli):
    cli(RUN, *sh("exit 3 # {{item}}"), code=1)
    assert "retry run --env NAME=VALUE" in cli.refused(f"{RUN} --env WORD=one", *sh("exit 3 # {{item}}"))
    cli("retry run --only 0 --env WORD=one", *(says := sh("echo $WORD {{item}}")), code=1)
    cli("retry run --only 1", code=1)
    run = Run.open(cli.cwd / "run")
    run.retry(env={"WORD": "two"})
    assert (run.spec.pod, run.wait().phase.name) == (None, "SUCCEEDED")
    assert cli(RUN, *sh("exit 3 # {{item}}")).stdout == "one 0\none 1\ntwo 2\n"
    assert cli("results run --field generation").stdout.split() == ["1", "2", "3"]
    assert cli.status()["commands"][1:] == [list(says)] * 3
    assert cli("status run").stdout.count("(with other variables)") == 2
    assert "WORD=" not in cli("status run").stdout + json.dumps(cli.status())


def test_a_new_command_is_checked_like_a_first_one_and_a_refusal_changes_nothing(cli):
    cli(RUN, *FIRST, code=1)
    before = snapshot(cli.cwd / "run")
    for command, words in {
        ("echo", "{{itme}}"): "itme",
        ("echo", "{{outputs.y}}"): "outputs.y",
        ("echo {{item}} | wc",): "sh -c",
        ("no-such-program", "{{item}}"): "not found",
    }.items():
        assert words in cli.refused("retry run", *command)
    assert "goes after --" in cli("retry run true", code=2).stderr
    assert "is for pods" in cli.refused("retry run --image busybox")
    assert "environment variable" in cli.refused("retry run --env 1=2")
    with pytest.raises(ValueError, match="no other types"):
        Run.open(cli.cwd / "run").retry(task=Task(command=MENDED, inputs={"item": "str"}))
    assert snapshot(cli.cwd / "run") == before
    assert "{} reaches the command as it is" in cli("retry run", "echo", "{}").stderr


WAITS = sh(f"{WAIT}; echo new {{{{item}}}}")


@pytest.mark.parametrize(
    "again", [("resume run",), ("retry run", *WAITS), (RUN, *FIRST), (RUN, *WAITS)], ids=lambda each: each[0]
)
def test_a_mended_retry_that_was_killed_goes_on_with_its_command(cli, again):
    cli(RUN, *FIRST, code=1)
    runner = cli.start("retry run", *WAITS)
    cli.started(1)
    runner.kill()
    runner.wait()
    assert "arraynode abort run" in cli.refused("retry run", *MENDED)
    assert "arraynode abort run && arraynode retry run --" in cli.refused(RUN, *MENDED)
    cli.go()
    assert cli(*again).stdout == MIXED
    assert cli.status()["commands"] == [list(FIRST), list(WAITS)]


def test_a_new_command_gets_no_old_checkpoint_and_the_cache_keeps_the_commands_apart(cli):
    first = sh("echo old > $ARRAYNODE_CHECKPOINT/state; [ {{item}} != 1 ] && echo old {{item}}")
    mended = sh("ls $ARRAYNODE_CHECKPOINT; echo new {{item}}")
    cli(f"{RUN} --cache cache", *first, code=1)
    assert cli("retry run", *mended).stdout == MIXED
    assert cli("run --dir new --range 3 --cache cache", *mended).stdout == "new 0\nnew 1\nnew 2\n"
    assert cli("results new --field cached").stdout.split() == ["false", "true", "false"]
    assert cli("run --dir old --range 3 --cache cache", *first, code=1).stdout == "old 0\nold 2\n"


def test_pods_and_their_task_file_get_the_new_command_and_environment(pods, cli, cluster):
    run = f"{pods.with_copilot} --range 2 --batch 2 --output word:str"
    first = sh("[ {{item}} = 0 ] && printf old > {{outputs.word}}")
    cli(run, *first, code=1)
    cli("retry run --env WORD=new", *(mended := sh("printf $WORD{{item}} > {{outputs.word}}")))
    assert cli("results run --field word").stdout == "old\nnew1\n"
    assert json.loads(cluster.s3.cat_file(task_url(cluster.prefix)))["command"] == list(mended)
    assert "that stays" in cli(run, *first).stderr
    assert pods.names() == []
