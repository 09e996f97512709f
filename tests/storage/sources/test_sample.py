"""A prefix and a cache with sources. Their map had the items a and b, and then b and an edited a."""

import shutil
from pathlib import Path

import pytest
from attrs import evolve

from arraynode import ArraySpec, Host, MemoryStore, Run, SavedMap, Task
from arraynode.testing import SimulatedPods

SAMPLES = Path(__file__).parents[2] / "samples"
TASK = Task(command=["copy", "{{text}}"], inputs={"text": "file"}, outputs={"y": "str"})
SPEC = ArraySpec(
    name="m", task=TASK, items={"text": ["b", "a"]}, output_prefix="prefix", depends_on=["settings"]
)


@pytest.fixture
def pods(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in {"a": "first", "b": "second", "settings": "1"}.items():
        Path(name).write_text(text)
    return SimulatedPods(run=lambda *_: {"y": "ran again"})


@pytest.mark.parametrize(("is_forced", "undone"), [(False, "first"), (True, "ran again")])
def test_version_1_reads_and_its_shelf_serves_an_undone_edit_unless_forced(pods, is_forced, undone):
    shutil.copytree(SAMPLES / "sources/v1", "prefix")
    if is_forced:
        shutil.copy(SAMPLES / "sources/forced-v1.json", "prefix/.sources/1-80b824ab8ba7/forced.json")
    ended, store = Run.open("prefix"), MemoryStore()
    assert [result.outputs["y"] for result in ended.results()] == ["second", "edited"]
    store.write(SavedMap(spec=evolve(ended.spec, items=SPEC.items), status=ended.status), replacing=None)
    with Host(pods, store) as host:
        assert list(host.submit(SPEC, refresh=True).outputs("y")) == ["second", undone]


@pytest.mark.parametrize(("settings", "expected"), [("1", ["second", "first"]), ("2", ["ran again"] * 2)])
def test_an_entry_of_version_2_is_a_hit_while_its_sources_are_the_same(pods, settings, expected):
    shutil.copytree(SAMPLES / "cache/v2", "cache")
    Path("settings").write_text(settings)
    with Host(pods) as host:
        assert list(host.submit(evolve(SPEC, cache="cache")).outputs("y")) == expected
