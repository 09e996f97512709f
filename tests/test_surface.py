"""What the package offers its users, and what a reader of its source can count on."""

import ast
import re
from collections import Counter
from pathlib import Path

import pytest

import arraynode
from arraynode import executors, sinks
from arraynode.document import changes
from arraynode.functions.options import MapOptions
from arraynode.hosting.settings import NAMED

ROOT = Path(__file__).parents[1]
SOURCES = {path: path.read_text() for top in ("arraynode", "copilot") for path in (ROOT / top).rglob("*.py")}


@pytest.mark.parametrize("package", [arraynode, executors, sinks])
def test_every_public_exception_is_an_error_of_ours(package):
    public = [getattr(package, name) for name in package.__all__]
    exceptions = [each for each in public if isinstance(each, type) and issubclass(each, BaseException)]
    assert exceptions
    assert [each for each in exceptions if not issubclass(each, arraynode.Error)] == []


def test_the_typed_keywords_of_a_retry_are_those_that_it_takes():
    assert changes.Changes.__optional_keys__ == changes._KEYWORDS - changes._FIXED


@pytest.mark.parametrize("executor", ["kubernetes", "slurm"])
def test_each_keyword_of_an_executor_is_typed_for_map(executor):
    assert set(NAMED[executor].keywords) <= MapOptions.__optional_keys__


def test_no_class_name_is_used_twice():
    nodes = (node for text in SOURCES.values() for node in ast.walk(ast.parse(text)))
    counts = Counter(node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in counts.items() if count > 1] == []


def test_the_architecture_page_has_each_named_thread_and_only_files_that_exist():
    page = (ROOT / "docs/internals/architecture.md").read_text()
    threads = set(re.findall(r'(?:Background\("|\bname="arraynode-)([a-z-]+)"', "".join(SOURCES.values())))
    table = page.split("## Threads and processes")[1]
    assert {name for name in threads if f"`{name}`" not in table} == {"simulated"}  # It starts no thread.
    files = re.findall(r"`([\w/]+\.py)`", page)
    assert [name for name in files if not any(str(path).endswith(f"/{name}") for path in SOURCES)] == []
