from arraynode.storage import recent
from copilot import storage
from copilot.formats.records import Commit, write_record


def test_only_the_latest_small_commits_are_remembered_and_only_while_asked(monkeypatch):
    monkeypatch.setattr(recent, "MAX_RECORDS", 2)
    prefix, commits = "memory://recent", [Commit({"n": value}) for value in (0, 1, 2, "long" * 1000)]
    with recent.remembering(prefix):
        assert recent.read_record(prefix, 0, 0) is None
        for index, commit in enumerate(commits):
            write_record(prefix, index, 0, commit)
            assert recent.read_record(prefix, index, 0) == commit
        storage.remove(prefix)
        assert [recent.read_record(prefix, index, 0) for index in range(4)] == [None, *commits[1:3], None]
        assert recent.read_record(prefix, 1, 1) is None
    assert recent.read_record(prefix, 1, 0) is None
