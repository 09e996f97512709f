"""Slips that are easy to make, and what is said about them."""

import pytest

from arraynode.document.command import refuse_line_of_shell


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
