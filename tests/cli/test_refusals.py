import shutil
import sqlite3
from contextlib import closing

import pytest

from tests.cli.shell import Shell, sh, snapshot


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--range 3 --retires 1", "--retires"),
        ("--range -1", "--range"),
        ("--range 10000001", "the range has more than 10,000,000"),
        ("--range 3 -j 0", "-j"),
        ("", "--range"),
        ("--range 3 --glob *", "exactly one"),
        ("--range 3 --timeout soon", "--timeout"),
        ("--range 3 --min-success-ratio 2", "min_success_ratio"),
        ("--range 3 --const a", "NAME=VALUE"),
        ("--range 3 --const a=1 --const a=2", "twice"),
        ("--range 3 --const item=1", "--const item"),
        ("--range 3 --output n:integer", "integer"),
        ("--range 3 --input item:integer", "arraynode: input 'item': unknown type"),
        ("--product a.b=1", "arraynode: --product: "),
        ("--range 3 --input nobody:int", "nobody"),
        ("--items absent.csv", "absent.csv"),
        ("--items uneven.json", "long"),
        ("--items paths.txt --input item:file", "absent.bin"),
        ("--range 3 --output-prefix .", "not empty"),
        ("--range 3 --output-prefix paths.txt", "paths.txt"),
        ("--range 3 --output-prefix paths.txt/out", "paths.txt"),
        ("--range 3 --output-prefix new", "not empty"),
        ("--range 3 --output-prefix new/run", "in the way"),
        ("--range 3 --output-prefix nosuch://x", "nosuch"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(cli, tmp_path, flags, named):
    (tmp_path / "uneven.json").write_text('{"a": [1, 2], "b": [1]}')
    (tmp_path / "paths.txt").write_text("absent.bin\n")
    before = snapshot(tmp_path)
    assert named in cli.refused(f"run --dir new/run {flags}", "touch", "ran")
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("command", "named"),
    [(("echo", "{{itme}}"), "itme"), (("no-such-program",), "no-such-program"), ((), "COMMAND")],
)
def test_a_bad_command_is_refused(cli, tmp_path, command, named):
    assert named in cli.refused("run --range 3", *command)
    assert snapshot(tmp_path) == {}


@pytest.mark.parametrize("command", ["status {}", "results {}", "logs {} 0", "resume {}", "abort {}"])
def test_what_is_not_a_run_folder_is_refused(cli, command):
    assert "no run folder at absent" in cli.refused(command.format("absent"))
    assert "not a run folder" in cli.refused(command.format("."))


def test_a_folder_with_other_files_is_left_alone(cli, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    assert "not empty" in cli.refused("run --range 1 --dir .", "true")
    assert snapshot(tmp_path) == {tmp_path / "notes.txt": b"mine"}


def test_another_map_in_the_same_folder_is_refused(cli, tmp_path):
    cli("run --range 2 --const c=1 --dir run", "true")
    before = snapshot(tmp_path)
    assert "another command" in cli.refused("run --range 2 --const c=1 --dir run", "false")
    assert "constants" in cli.refused("run --range 2 --const c=2 --dir run", "true")
    assert "prefix" in cli.refused("run --range 2 --const c=1 --dir run --output-prefix out", "true")
    assert snapshot(tmp_path) == before


def test_another_runs_prefix_is_never_taken_for_ours(cli, tmp_path):
    cli("run --range 2 --dir first --output-prefix out", "echo", "first")
    before = snapshot(tmp_path)
    assert "another run" in cli.refused("run --range 2 --dir second --output-prefix out", "echo", "second")
    assert snapshot(tmp_path) == before
    shutil.rmtree(tmp_path / "out")
    cli("run --range 2 --dir second --output-prefix out", "echo", "second")
    assert "another run" in cli.refused("results first")


DAMAGE = {
    "missing": lambda path: path.unlink(),
    "empty": lambda path: path.write_bytes(b""),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
    "garbage": lambda path: path.write_bytes(b"\xfe garbage " * (path.stat().st_size // 10 + 1)),
}
RUN = ("run --range 3 --dir run", *sh("echo {{item}}"))


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    shell = Shell(tmp_path_factory.mktemp("whole"))
    shell(*RUN)
    # A write-ahead log that is left over would make up for damage to the journal.
    with closing(sqlite3.connect(shell.cwd / "run/data/journal.sqlite")) as journal:
        journal.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    return shell.cwd / "run"


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_to_any_file_gets_one_line(cli, tmp_path, whole, damage):
    # No command reads results.jsonl. A run writes the task's files anew, as SQLite does its side files.
    unread = ("results.jsonl", "final-status.json", "task.json", "task-digest.v1", "-shm", "-wal")
    files = [path for path in whole.rglob("*") if path.is_file() and not path.name.endswith(unread)]
    files = [path for path in files if ".sources" not in path.parts]  # Their items just run again.
    assert len(files) >= 5
    for path in files:
        shutil.copytree(whole, tmp_path / "run")
        DAMAGE[damage](tmp_path / "run" / path.relative_to(whole))
        repeated = cli(*RUN, code=2)
        *summary, refusal = repeated.stderr.splitlines()
        assert (repeated.stdout, "run" in refusal) == ("", True), path
        assert all("succeeded" in line for line in summary), path
        if path.name != "events.db":
            assert "run" in cli.refused("results run"), path
        shutil.rmtree(tmp_path / "run")


def test_files_of_the_same_names_in_another_folder_are_other_items(cli, tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "x.txt").write_text(name)
    run = ("run --glob *.txt --dir ../run", "cat", "{{item}}")
    assert cli(*run, cwd=tmp_path / "a").stdout == "a"
    assert cli(*run, cwd=tmp_path / "b").stdout == "b"
    shutil.rmtree(tmp_path / "run/data/.sources")
    assert "another --dir" in cli.refused(*run, cwd=tmp_path / "a")
