"""The package as users get it. `nox -s release` runs the README's example after a real `pip install`."""

import ast
import os
import re
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

from tests.readme import check_example

ROOT = Path(__file__).parents[1]
PACKAGES = ("arraynode", "copilot")
PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
# Several distributions share the namespace `google`.
GOOGLE = {"google.protobuf": ["protobuf"], "google.rpc": ["googleapis-common-protos"]}


def sources(pattern):
    found = (path for package in PACKAGES for path in (ROOT / package).rglob(pattern))
    return [path for path in found if path.is_file() and "__pycache__" not in path.parts]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level == 0:
            yield node.module


def canonical(requirement):
    return re.match(r"[\w-]+", requirement)[0].lower().replace("_", "-")


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(folder), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "site")
    return folder / "site"


def test_the_wheel_holds_every_file_of_both_packages_and_no_other(unpacked):
    files = {path.relative_to(unpacked) for path in unpacked.rglob("*") if path.is_file()}
    packed = {path for path in files if not path.parts[0].endswith(".dist-info")}
    assert packed == {path.relative_to(ROOT) for path in sources("*")}
    assert {Path(package, "py.typed") for package in PACKAGES} <= packed


def test_the_wheel_holds_and_names_its_licence(unpacked):
    (info,) = unpacked.glob("*.dist-info")
    assert "Apache License" in (info / "licenses/LICENSE").read_text()
    assert "License-Expression: Apache-2.0" in (info / "METADATA").read_text().splitlines()


@pytest.mark.slow
def test_the_readmes_example_runs_from_the_wheel(unpacked, tmp_path):
    env = os.environ | {"PATH": PATH, "PYTHONPATH": str(unpacked), "PYTHONDONTWRITEBYTECODE": "1"}
    where = [sys.executable, "-c", "import arraynode; print(arraynode.__file__)"]
    assert Path(subprocess.check_output(where, cwd=tmp_path, env=env, text=True)).is_relative_to(unpacked)
    check_example(tmp_path, env)


def test_the_declared_dependencies_are_those_that_the_source_imports():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    declared = (
        project["dependencies"] + extras["flyte"] + extras["joblib"] + extras["postgres"] + extras["tables"]
    )
    modules = {
        re.match(r"(google\.)?\w+", module)[0] for path in sources("*.py") for module in imports(path)
    } - {*sys.stdlib_module_names, *PACKAGES}
    providers = packages_distributions() | GOOGLE
    imported = {canonical(name) for module in modules for name in providers[module]}
    # fsspec imports s3fs when it meets an s3:// path, as it does the drivers of the other extras.
    # Only pandas writes a period, so whoever has a file with one is asked to install it.
    assert imported - {"pandas"} | {"s3fs"} == set(map(canonical, declared))


def complete(*argv, **env):
    done = subprocess.run(argv, env=os.environ | {"PATH": PATH} | env, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("arraynode resul", "results"),
        ("arraynode run --execu", "--executor"),
        ("arraynode results --format c", "csv"),
    ],
)
def test_bash_completes_commands_flags_and_choices(line, offered):
    script = """
        eval "$(_ARRAYNODE_COMPLETE=bash_source arraynode)"
        COMP_WORDS=($LINE); COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
        _arraynode_completion arraynode
        printf '%s\\n' "${COMPREPLY[@]}"
    """
    assert complete("bash", "-c", script, LINE=line) == [offered]


@pytest.mark.parametrize(("shell", "position"), [("zsh", "1"), ("fish", "resul")])
def test_zsh_and_fish_get_a_script_and_an_answer(shell, position):
    script = complete("arraynode", _ARRAYNODE_COMPLETE=f"{shell}_source")
    assert any(f"_ARRAYNODE_COMPLETE={shell}_complete" in line for line in script)
    words = {"COMP_WORDS": "arraynode resul", "COMP_CWORD": position}
    answer = complete("arraynode", _ARRAYNODE_COMPLETE=f"{shell}_complete", **words)
    assert re.split(r"[,\s]", "\n".join(answer))[:2] == ["plain", "results"]
