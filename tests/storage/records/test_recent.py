from arraynode.storage.records import recent
from arraynode.storage.records.archive import Archive
from copilot import storage
from copilot.formats.records import Commit, Origin

PREFIX = "memory://recent"


def test_a_recent_commit_serves_its_own_map_until_the_prefix_is_forgotten():
    commit = Commit({"n": 1})
    storage.remove(PREFIX)
    recent.remember(PREFIX, Origin("map", 0, 0), commit)
    assert Archive(PREFIX, "map", uses_recent=True).record(0, 0) == commit
    assert Archive(PREFIX, "map").record(0, 0) is None
    assert Archive(PREFIX, "other", uses_recent=True).record(0, 0) is None
    recent.forget(PREFIX)
    assert Archive(PREFIX, "map", uses_recent=True).record(0, 0) is None


def test_a_large_commit_is_not_kept():
    recent.remember(PREFIX, Origin("map", 1, 0), Commit({"text": "x" * 2000}))
    assert recent.recall(PREFIX, Origin("map", 1, 0)) is None
