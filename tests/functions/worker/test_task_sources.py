"""What the record of a function task's attempt says that it was made from."""

import os
from contextlib import closing
from pathlib import Path
from typing import Any

import pytest

from arraynode import ArraySpec, Host, LocalExecutor, MapPhase, Task
from arraynode.functions.worker.task_sources import MOST_SOURCES
from arraynode.storage.records.archive import Archive
from copilot.sources.observer import Observer


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def made_from(function, items, setup=None):
    spec = ArraySpec(name="m", task=Task.from_function(function, setup=setup), items=items, output_prefix="m")
    with LocalExecutor(processes=1) as executor, Host(executor) as host:
        status = host.submit(spec).wait(50)
    assert status.phase is MapPhase.SUCCEEDED, status.reason
    with closing(Archive(os.path.abspath("m"), status.uid)) as archive:
        return [archive.record(index, 0).made_from for index in range(status.size)]


def test_a_record_has_the_sources_that_the_host_cannot_foresee():
    def work(settings: str, typed: Path, text: str, more: Any) -> int:
        import attrs

        if more["reads_index"]:
            os.getenv("ARRAYNODE_INDEX")
        texts = [each.read_text() for each in (typed, Path(text), Path(more["file"]))]
        return len([*texts, os.getenv("MODEL"), attrs])

    for name in ("settings", "typed", "text", "a", "b"):
        Path(name).write_text(name)
    more = [{"file": "a", "reads_index": False}, {"file": "b", "reads_index": True}]
    items = {"typed": ["typed"] * 2, "text": ["text"] * 2, "more": more}
    first, second = made_from(work, items, lambda: Path("settings").absolute().read_text())
    assert set(first.shared) == {"file:settings", "variable:MODEL", "package:attrs"}
    assert second.shared == {**first.shared, "index": ("", "")}
    assert (list(first.own), list(second.own)) == (["file:a"], ["file:b"])
    Path("settings").write_text("edited")
    assert Observer(".", os.environ).changed({**first.shared, **first.own}) == ["file:settings"]


def test_too_many_sources_give_a_stamp_that_never_matches():
    def work(count: int) -> int:
        return sum(len(Path(f"{each}.txt").read_text()) for each in range(count))

    for each in range(MOST_SOURCES + 1):
        Path(f"{each}.txt").touch()
    few, many = made_from(work, {"count": [2, MOST_SOURCES + 1]})
    observer = Observer(".", os.environ)
    assert (len(few.shared), observer.changed(few.shared)) == (2, [])
    assert observer.changed(many.shared) == list(many.shared) == ["one of over 200 sources"]
