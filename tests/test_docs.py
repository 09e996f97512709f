"""Runs the examples in the README and the docs.

A page's `python` blocks run as one program. In its `console` blocks, a line that starts with `$ ` is run by
sh, and the lines below are its stdout, where `...` matches anything.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from arraynode import MapPhase, SubtaskPhase
from arraynode.cli.flags import RUN
from arraynode.core.phases import MOVES

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
RUNBOOK = ROOT / "docs/guides/runbook.md"
"""Its commands need a cluster: see tests/controller/test_runbook.py."""
SLURM = ROOT / "docs/guides/slurm.md"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE)


def name_of(page):
    return str(page.relative_to(ROOT))


def pages_with(language):
    return [
        pytest.param(page, id=name_of(page), marks=[pytest.mark.slurm] if page == SLURM else [])
        for page in PAGES
        if blocks(page, language) and page != RUNBOOK
    ]


@pytest.fixture
def run(tmp_path, page, request):
    if page == SLURM:
        request.getfixturevalue("slurm")
    shutil.copytree(ROOT / "docs/examples", tmp_path / "examples")
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    return lambda *argv: subprocess.run(argv, cwd=tmp_path, env=env, capture_output=True, text=True)


@pytest.mark.parametrize("page", pages_with("python"))
def test_python_examples_run(page, run, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(blocks(page, "python")))
    result = run(sys.executable, "page.py")
    assert result.returncode == 0, result.stderr


def console_examples(page):
    examples = re.split(r"^\$ ", "".join(blocks(page, "console")), flags=re.MULTILINE)[1:]
    return [re.split(r"(?<!\\)\n", example, maxsplit=1) for example in examples]


def check_example(command, shown, result):
    pattern = ".*".join(map(re.escape, shown.strip().split("...")))
    assert re.fullmatch(pattern, result.stdout.strip(), re.DOTALL), (command, result.stdout, result.stderr)
    assert result.returncode in (0, 1) or "$?" in command, (command, result.stderr)


@pytest.mark.parametrize("page", pages_with("console"))
def test_console_examples_print_what_they_show(page, run):
    for command, shown in console_examples(page):
        check_example(command, shown, run("sh", "-c", command))


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_flags_offered_for_other_tools_habits_exist():
    ours = re.findall(r"^\|.*\|(.*)\|$", (ROOT / "docs/guides/other-tools.md").read_text(), re.MULTILINE)
    offered = set(re.findall(r"(?<=[` ])--?\w[\w-]*", " ".join(ours)))
    assert offered
    assert offered <= {spelling for flag in RUN for spelling in flag.opts}


def test_the_state_diagrams_are_the_table_of_moves():
    drawn = [
        re.findall(r"(\w+) --> (\w+)", block)
        for block in blocks(ROOT / "docs/internals/architecture.md", "mermaid")
    ]
    legal = [
        [(old.name, new.name) for old in kind for new in MOVES[old]] for kind in (MapPhase, SubtaskPhase)
    ]
    assert drawn == legal


def test_ci_runs_the_readmes_test_command():
    assert (ROOT / ".ci/run").read_text().splitlines()[-1] in (ROOT / "README.md").read_text()
