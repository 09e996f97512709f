from arraynode.storage.records.archive import Archive
from arraynode.storage.records.recent import RecentCommits
from copilot import storage
from copilot.formats.records import Commit, Origin

PREFIX = "memory://recent"


def test_a_recent_commit_serves_its_own_map_until_the_prefix_is_forgotten():
    recent, commit = RecentCommits(), Commit({"n": 1})
    storage.remove(PREFIX)
    recent.add(PREFIX, Origin("map", 0, 0), commit)
    assert Archive(PREFIX, "map", recent=recent).record(0, 0) == commit
    assert Archive(PREFIX, "other", recent=recent).record(0, 0) is None
    recent.forget(PREFIX)
    assert Archive(PREFIX, "map", recent=recent).record(0, 0) is None


def test_a_large_commit_is_not_kept():
    recent = RecentCommits()
    recent.add(PREFIX, Origin("map", 0, 0), Commit({"text": "x" * 2000}))
    assert recent.get(PREFIX, Origin("map", 0, 0)) is None
