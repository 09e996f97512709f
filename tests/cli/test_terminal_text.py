"""Users' text on a terminal, in a pipe, and under an ASCII locale."""

import json
import os
import pty
import subprocess
from contextlib import suppress

import pytest

from tests.cli.shell import Shell, sh

HOSTILE = "a\x1b]0;title\x07\r\x9b2J\u202eé"
SHOWN = r"a\x1b]0;title\x07\r\x9b2J\u202eé"


def on_terminal(cli, flags, *command):
    ours, theirs = pty.openpty()
    child = cli.start(flags, *command, stdout=theirs, stderr=theirs)
    os.close(theirs)
    screen = b""
    with open(ours, "rb", buffering=0) as terminal, suppress(OSError):
        while chunk := terminal.read(4096):
            screen += chunk
    child.wait()
    return screen.decode().replace("\r\n", "\n")


@pytest.mark.parametrize(
    "words", ["run --dry-run --items items.jsonl -- echo {{item}}", "results run --format csv"]
)
def test_a_terminal_gets_escapes_and_a_pipe_the_exact_text(cli, words):
    (cli.cwd / "items.jsonl").write_text(json.dumps({"item": HOSTILE}))
    cli("run --dir run --items items.jsonl -- true {{item}}")
    screen = on_terminal(cli, words)
    assert SHOWN in screen
    assert screen.replace("\n", "").isprintable()
    assert HOSTILE.encode() in cli.start(words, text=False).communicate()[0]


def test_a_message_is_escaped(cli):
    assert cli("status", HOSTILE, code=2).stderr == f"arraynode: there is no run folder at {SHOWN}\n"


def test_an_ascii_locale_changes_no_text(tmp_path):
    env = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    (tmp_path / "é.csv").write_text("word\n日本 é\n", encoding="utf-8")
    shell = Shell(tmp_path)

    def printed(*words):
        return shell.start(*words, env=env, encoding="utf-8", stderr=subprocess.STDOUT).communicate()[0]

    script = "echo ü {{word}} $LC_ALL $PYTHONUTF8 | tee /dev/stderr > seen; false"
    assert "item 0 | ü 日本 é C 0" in printed("run --dir ö --items é.csv", *sh(script))
    assert (tmp_path / "seen").read_bytes() == "ü 日本 é C 0\n".encode()
    assert "item 0 | ü 日本 é C 0" in printed("status ö")
    assert printed("run --dry-run --items é.csv -- echo {{word}}") == "echo '日本 é'\n"
