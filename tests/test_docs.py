"""Runs the examples in the README and the docs.

A page's `python` blocks run as one program. In its `console` blocks, a line that starts with `$ ` is run by
sh, and the lines below are its stdout, where `...` matches anything.
"""

import json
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
from tests.cluster.plugin import read_kubeconfig
from tests.cluster.sandbox import STORAGE_VARIABLES

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
RUNBOOK = ROOT / "docs/guides/runbook.md"
"""Its commands need a cluster: see tests/controller/test_runbook.py."""
KUBERNETES = ROOT / "docs/guides/kubernetes.md"
ON_SLURM = [ROOT / "docs/guides/slurm.md", ROOT / "docs/guides/whole-node.md"]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE)


def name_of(page):
    return str(page.relative_to(ROOT))


def pages_with(language):
    return [
        pytest.param(page, id=name_of(page), marks=[pytest.mark.slurm] if page in ON_SLURM else [])
        for page in PAGES
        if blocks(page, language) and page not in (RUNBOOK, KUBERNETES)
    ]


@pytest.fixture
def run(tmp_path, page, request, monkeypatch):
    if page in ON_SLURM:
        request.getfixturevalue("slurm")
    shutil.copytree(ROOT / "docs/examples", tmp_path / "examples")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    return lambda *argv: subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True)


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


@pytest.mark.parametrize("page", [KUBERNETES], ids=name_of)
def test_the_kubernetes_guide_runs_with_our_images_and_bucket(page, cluster, run, tmp_path):
    config, _ = read_kubeconfig(cluster)
    config["contexts"][0]["context"]["namespace"] = cluster.namespace
    (tmp_path / "kubeconfig").write_text(json.dumps(config))
    keys = [f"{name}={cluster.environment[name]}\n" for name in STORAGE_VARIABLES]
    (tmp_path / "storage.env").write_text("".join(keys))
    cluster.kubectl("delete", "secret", cluster.storage_secret)
    ours = {
        "busybox:1.37": cluster.busybox_image,
        "registry.example.com/arraynode-copilot:0.1.0": cluster.copilot_image,
        "s3://results": f"s3://{cluster.bucket}",
    }

    exports = ["export KUBECONFIG=kubeconfig"]
    for written, shown in console_examples(page):
        command = re.sub("|".join(map(re.escape, ours)), lambda match: ours[match[0]], written)
        result = run("sh", "-c", "\n".join([*exports, command]))
        assert result.returncode == 0, (command, result.stderr)
        check_example(command, shown, result)
        if command.startswith("export "):
            exports.append(command)

    assert cluster.s3.find(cluster.bucket) == []


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_flags_offered_for_other_tools_habits_exist():
    ours = re.findall(r"^\|.*\|(.*)\|$", (ROOT / "docs/guides/other-tools.md").read_text(), re.MULTILINE)
    offered = set(re.findall(r"(?<=[` ])--?\w[\w-]*", " ".join(ours)))
    assert offered
    assert offered <= {spelling for flag in RUN for spelling in flag.opts}


def test_the_tables_of_phases_are_the_legal_moves():
    section = (ROOT / "docs/internals/architecture.md").read_text().split("## Phases")[1].split("\n## ")[0]
    shown = [re.findall(r"\w+", row) for row in section.splitlines() if row.startswith("| `")]
    phases = [phase for phase in (*MapPhase, *SubtaskPhase) if not phase.final]
    assert shown == [[phase.name for phase in (old, *MOVES[old])] for old in phases]


def test_ci_runs_the_readmes_test_command():
    assert (ROOT / ".ci/run").read_text().splitlines()[-1] in (ROOT / "README.md").read_text()
