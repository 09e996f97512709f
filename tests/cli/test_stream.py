import os
import signal
import subprocess

import pytest

from tests.cli.shell import sh

STREAM = "run --items - --stream --dir run"
NOTED = sh("echo {{item}} | tee -a ran")


def test_results_come_while_the_pipe_is_open_and_ctrl_c_does_not_seal_the_map(cli):
    child = cli.start(STREAM, *NOTED, stdin=subprocess.PIPE)
    for line in ("a\n", "b\n"):
        os.write(child.stdin.fileno(), line.encode())
        assert child.stdout.readline() == line
    assert cli("status run").stdout.startswith("running: 2 items so far")
    assert (cli.status()["open"], cli.status()["seconds_left"]) == (True, None)
    assert "2 so far" in cli("report run -o -").stdout
    child.send_signal(signal.SIGINT)
    child.stdin.close()  # Ctrl-C kills the writer too.
    assert child.wait() == 130
    assert "repeat its `arraynode run`" in child.stderr.read()

    assert "cut short" in cli("resume run", code=1).stderr
    assert "cut short" in cli("retry run", code=1).stderr
    assert cli(STREAM, *NOTED, input="a\nb\nc\n").stdout == "a\nb\nc\n"
    assert (cli.cwd / "ran").read_text() == "a\nb\nc\n"
    assert cli.status()["open"] is False


def test_a_bad_row_stops_the_intake_and_the_mended_stream_goes_on(cli):
    flags = f"{STREAM} --input item:int -j 1"
    done = cli(flags, *NOTED, input="1\n2\nx\n4\n", code=1)
    assert done.stdout == "1\n2\n"
    assert "standard input, line 3" in done.stderr
    for _ in range(2):
        assert cli(flags, *NOTED, input="1\n2\n3\n").stdout == "1\n2\n3\n"
    for other in "1\n2\n3\n4\n", "1\n", "1\n5\n3\n":
        assert cli(flags, *NOTED, input=other).stdout == other
    assert (cli.cwd / "ran").read_text() == "1\n2\n3\n4\n5\n"


def test_going_on_with_a_stream_leaves_its_failed_items_to_retry(cli):
    flags, command = f"{STREAM} --input item:int --const c=1", sh("test {{item}} != {{c}} -o -e go")
    cli(flags, *command, input="1\nx\n", code=1)
    cli.go()
    cli(flags, *command, input="1\n2\n", code=1)
    assert cli("results run --field phase").stdout == "failed\nsucceeded\n"
    cli("retry run")


def test_an_empty_stream_is_a_map_of_no_items(cli):
    assert "succeeded: 0 items" in cli(STREAM, *NOTED, input="").stderr


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--range 2 --stream", "--stream needs --items"),
        ("--items a.json --stream", "cannot be streamed"),
        ("--items nowhere --stream", "cannot read items from nowhere"),
        ("--items - --stream --dry-run", "--stream cannot go with --dry-run"),
        ("--items-from a --publish stdout=x", "--items-from cannot go with --publish"),
        ("--items-from a --range 2", "--range cannot go with --items-from"),
        ("--items-from run", "the same folder"),
    ],
)
def test_refusals(cli, flags, words):
    assert words in cli.refused(f"run --dir run {flags}", "true")
    assert not (cli.cwd / "run").exists()
