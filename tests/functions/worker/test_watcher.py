"""The watcher of a worker whose caller cannot see its machine."""

import os
from pathlib import Path

from arraynode.functions.worker.settings import Watching
from arraynode.functions.worker.watcher import SourceWatcher
from copilot.sources.observer import Observer


def test_on_a_pod_only_the_variables_that_the_caller_gave_can_change(tmp_path, monkeypatch):
    monkeypatch.setenv("GIVEN", "1")
    monkeypatch.setenv("OF_THE_IMAGE", "2")
    for name in ("named", "opened"):
        (tmp_path / name).touch()
    watcher = SourceWatcher(Watching(only_variables=("GIVEN",)))
    watcher.start()
    try:
        watcher.begin_call(tmp_path / "named")
        Path(tmp_path, "opened").read_text()
        assert (os.getenv("GIVEN"), os.getenv("OF_THE_IMAGE")) == ("1", "2")
    finally:
        watcher.stop()
    assert (watcher.end_call(), list(watcher.shared)) == ({}, ["variable:GIVEN", "variable:OF_THE_IMAGE"])
    assert Observer(".", {"GIVEN": "1"}).changed(watcher.shared) == []
    assert Observer(".", {"GIVEN": "3"}).changed(watcher.shared) == ["variable:GIVEN"]
