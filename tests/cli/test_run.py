import csv
import io
import os
import pty
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import version

import pytest

from tests.cli.shell import WAIT, sh
from tests.waiting import is_gone

AWKWARD = ["a b", "it's", "$(touch x)", "{{index}}", "-rf", 'say "hi"', "`touch x`", "é*"]


def test_stdout_comes_in_index_order_whatever_order_items_end_in(cli):
    script = "[ {{item}} = 0 ] && until [ -e 3 ]; do sleep 0.02; done; echo {{item}}; touch {{item}}"
    done = cli("run --range 4 -j 2 --dir run", *sh(script))
    assert done.stdout == "0\n1\n2\n3\n"
    assert "succeeded: 4 items, 4 succeeded" in done.stderr.splitlines()
    assert cli.results()[2] == {
        "index": 2,
        "phase": "succeeded",
        "attempts": 1,
        "inputs": {"item": 2},
        "outputs": {"stdout": "2\n"},
        "error": None,
    }


def test_the_finished_prefix_is_printed_while_later_items_run(cli):
    runner = cli.start(
        "run --range 2 --dir run", *sh(f"echo {{{{item}}}}; [ {{{{item}}}} = 0 ] && exit; {WAIT}")
    )
    assert runner.stdout.readline() == "0\n"
    assert runner.poll() is None


def test_a_tilde_that_the_shell_left_in_the_prefix_is_the_home_folder(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    cli("run --range 1 --output-prefix=~/out", "true")
    assert (tmp_path / "home/out/results.jsonl").exists()


@pytest.mark.parametrize("blocking", [True, False])
def test_large_binary_stdout_passes_unchanged(cli, tmp_path, blocking):
    data = bytes(range(256)) * 12_000
    (tmp_path / "blob").write_bytes(data)
    runner = cli.start(
        "run --range 2", "cat", "blob", text=False, preexec_fn=lambda: os.set_blocking(1, blocking)
    )
    assert runner.communicate()[0] == data * 2


@pytest.mark.parametrize(
    "command",
    [
        ("printf", r"%s\n", "{{item}}"),
        sh(r"printf '%s\n' {{item}}"),
        sh(r"printf '%s\n' '{{item}}'"),
        sh(r'printf "%s\n" "{{item}}"'),
    ],
)
def test_awkward_items_reach_the_command_unchanged(cli, tmp_path, command):
    done = cli("run --items -", *command, input="\n".join(AWKWARD))
    assert done.stdout.splitlines() == AWKWARD
    assert not (tmp_path / "x").exists()


def test_typed_inputs_constants_and_outputs(cli, tmp_path):
    (tmp_path / "rows.csv").write_text("id,n\n007,2\n008,3\n")
    cli(
        "run --items rows.csv --input n:int --const by=10 --input by:int --output product:int --dir run",
        *sh("expr {{n}} '*' {{by}} > {{outputs.product}}"),
    )
    first, second = cli.results()
    assert (first["inputs"]["id"], first["inputs"]["n"]) == ("007", 2)
    assert [first["outputs"], second["outputs"]] == [{"product": 20}, {"product": 30}]
    rows = csv.DictReader(io.StringIO(cli("results run --format csv").stdout))
    assert [row[name] for row in rows for name in row if name.endswith("product")] == ["20", "30"]


def test_no_items_is_a_success(cli):
    assert cli("run --range 0 --dir run", "false").stdout == ""
    assert cli.results() == []


def test_without_dir_each_run_gets_a_fresh_folder_and_names_it(cli):
    folders = {
        re.search(r"run folder: (\.arraynode/\S+)", cli("run --range 1", "true").stderr)[1] for _ in "ab"
    }
    assert [cli.status(folder)["phase"] for folder in folders] == ["succeeded"] * 2


def test_it_goes_on_past_failures_and_groups_them_with_an_example(cli):
    script = "case {{item}} in 1|2|4) echo oops {{item}} >&2; exit 3;; esac; echo {{item}}"
    done = cli("run --range 6 -j 1 --dir run", *sh(script), code=1)
    assert done.stdout == "0\n3\n5\n"
    assert "failed: 6 items, 3 succeeded, 3 failed\n" in done.stderr
    assert "exit code 3: items 1-2, 4\n  item 1 | oops 1\n" in done.stderr
    assert done.stderr.count("oops") == 1
    assert [(e["cause"], e["count"]) for e in cli.status()["errors"]] == [("exit code 3", 3)]


def test_fail_fast_ends_the_others(cli):
    script = f"if [ {{{{item}}}} = 0 ]; then until [ -s started-1 ]; do sleep 0.02; done; exit 1; fi; {WAIT}"
    cli("run --range 50 -j 2 --fail-fast --dir run", *sh(script), code=1)
    phases = [result["phase"] for result in cli.results()]
    assert phases[:2] == ["failed", "aborted"]
    assert phases[10:] == ["pending"] * 40


def test_a_ratio_lets_some_items_fail(cli):
    cli("run --range 4 --min-success-ratio 0.75", "test", "{{item}}", "!=", "2")
    cli("run --range 4 --min-success-ratio 0.76", "test", "{{item}}", "!=", "2", code=1)


def test_a_retry_prints_only_the_last_attempt_and_keeps_every_log(cli):
    script = "echo out $ARRAYNODE_ATTEMPT; echo err $ARRAYNODE_ATTEMPT >&2; [ $ARRAYNODE_ATTEMPT = 1 ]"
    assert cli("run --range 1 --retries 1 --dir run", *sh(script)).stdout == "out 1\n"
    assert cli.results()[0]["attempts"] == 2
    first = cli("logs run 0 --attempt 0")
    assert (first.stdout, first.stderr) == ("out 0\n", "err 0\n")
    assert cli("logs run 0").stdout == "out 1\n"
    assert "no attempt 2" in cli.refused("logs run 0 --attempt 2")
    assert "no item 1" in cli.refused("logs run 1")


def test_a_timeout_ends_the_whole_process_group(cli):
    runner = cli.start("run --range 1 --timeout 2s --dir run", *sh("sleep 200 & echo $! > started-0; wait"))
    child = cli.started(0)
    assert runner.wait() == 1
    assert is_gone(child)
    assert "time" in cli.status()["errors"][0]["cause"]


def test_a_missing_or_mistyped_output_fails_that_item_and_is_named(cli):
    script = "case {{item}} in 0) echo 7 > {{outputs.n}};; 1) echo seven > {{outputs.n}};; esac"
    done = cli("run --range 3 --output n:int --dir run", *sh(script), code=1)
    assert "output 'n' is not an int: item" in done.stderr
    assert "output 'n' is missing: item" in done.stderr
    assert "seven" in done.stderr
    assert [result["phase"] for result in cli.results()] == ["succeeded", "failed", "failed"]


def test_a_glob_does_not_find_the_runs_own_files(cli, tmp_path):
    (tmp_path / "a.json").write_text("1\n")
    for _ in range(2):
        assert cli("run --glob **/*.json --dir run", "cat", "{{item}}").stdout == "1\n"


def test_a_moved_folder_opens_with_its_file_outputs(cli, tmp_path):
    cli("run --range 1 --output f:file --dir run", *sh("echo kept > {{outputs.f}}"))
    shutil.move(tmp_path / "run", tmp_path / "moved?#%20")
    (result,) = cli.results("moved?#%20")
    assert (tmp_path / result["outputs"]["f"]).read_text() == "kept\n"
    cli("resume moved?#%20")


def test_a_terminal_gets_a_bar_with_counts_rate_and_time_left(cli):
    ours, theirs = pty.openpty()
    script = f"echo line {{{{item}}}}; [ {{{{item}}}} -lt 3 ] && exit; {WAIT}"
    env = {**os.environ, "TERM": "xterm", "COLUMNS": "100", "PYTHONUTF8": "1"}
    runner = cli.start("run --range 4 -j 1", *sh(script), stdout=theirs, stderr=theirs, env=env)
    os.close(theirs)
    screen = b""
    with open(ours, "rb", buffering=0) as terminal, suppress(OSError):
        while chunk := terminal.read(4096):
            screen += chunk
            if re.search(rb"3/4 done, 1 running, [\d.,]+/\w+, \d+:\d\d left", screen):
                cli.go()
    assert runner.wait() == 0
    assert "━" in screen.decode()
    visible = [line.rpartition("\r\x1b[2K")[2] for line in screen.decode().split("\r\n")]
    assert visible[1:] == ["line 0", "line 1", "line 2", "line 3", "succeeded: 4 items, 4 succeeded", ""]


def test_elsewhere_progress_is_plain_lines(cli):
    runner = cli.start("run --range 1 --dir run", *sh(WAIT))
    assert re.fullmatch(r"0/1 done(, 1 running)?\n", runner.stderr.readline())


def test_version(cli):
    assert cli("--version").stdout == f"arraynode {version('arraynode')}\n"


def test_help_imports_little_more_than_click():
    command = [sys.executable, "-X", "importtime", "-m", "arraynode", "run", "--help"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "click" in imported
    assert not imported & {"attrs", "bitarray", "cattrs", "fsspec", "psutil", "rich", "sqlite3"}
    assert {name for name in imported if name.startswith("copilot.")} == {
        "copilot.first_process",
        "copilot.utf8_mode",
    }


def test_a_placeholder_may_spell_a_header_with_spaces_or_hyphens(cli, tmp_path):
    (tmp_path / "items.csv").write_text("Sample ID,index-file\n007,a.txt\n")
    assert cli("run --items items.csv", "echo", "{{ Sample ID }}", "{{index-file.stem}}").stdout == "007 a\n"


def test_the_summary_shows_the_end_of_stderr_once(cli):
    done = cli("run --range 1", *sh("echo 'exit code 3 is near' >&2; echo oops >&2; exit 3"), code=1)
    assert done.stderr.endswith("exit code 3: item 0\n  item 0 | exit code 3 is near\n  item 0 | oops\n")
