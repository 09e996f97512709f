"""Slips that are easy to make, and what is said about them."""

import os
import re
import shutil

import pytest

from arraynode.document.command import refuse_line_of_shell
from tests.cli.shell import sh


def test_a_run_whose_task_changed_the_globbed_folder_is_offered_resume(cli):
    (cli.cwd / "a.txt").touch()
    run = "run --dir run --glob *.txt", "cp", "{{item}}", "{{item}}.txt"
    cli(*run)
    assert cli.refused(*run).endswith("arraynode resume run")
    assert "resume" not in cli.refused(run[0], "true")
    cli("resume run")


@pytest.mark.parametrize(
    ("kind", "make", "remove"), [("file", "touch", os.remove), ("dir", "mkdir -p", shutil.rmtree)]
)
def test_results_name_the_item_and_the_output_that_is_gone(cli, kind, make, remove):
    cli(f"run --dir run --range 2 --output made:{kind}", *sh(make + " {{outputs.made}}"))
    remove(cli.results()[1]["outputs"]["made"])
    message = cli("results run", code=2).stderr
    assert "item 1 succeeded" in message
    assert re.search(r"outputs/made/? is missing; `retry --only 1`", message)


def test_a_line_of_shell_as_one_word_is_refused_before_anything_starts(cli):
    assert "sh -c" in cli.refused("run --dir run --range 2", "echo {{item}} | wc -c")
    assert not (cli.cwd / "run").exists()


@pytest.mark.parametrize("word", ["echo {{item}}", "{{item}}>out", "/bin/echo {{item}}", "./a {{item}} && b"])
def test_other_lines_of_shell_are_refused(word):
    with pytest.raises(ValueError, match="sh -c"):
        refuse_line_of_shell([word])


@pytest.mark.parametrize("word", ["{{item}}", "{{ my tool }}", "./my tools/{{item}}"])
def test_a_program_may_have_a_space_or_a_placeholder(word):
    assert refuse_line_of_shell([word]) is None


def test_a_glob_that_starts_with_a_dot_keeps_a_name_from_being_an_option(cli):
    (cli.cwd / "-n").write_text("content\n")
    assert cli("run --dir run --glob ./-*", "cat", "{{item}}").stdout == "content\n"
