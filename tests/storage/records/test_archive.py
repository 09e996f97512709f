import contextlib
import shutil
import sqlite3
from pathlib import Path

import pytest

from arraynode.storage.records.archive import Archive
from copilot.formats.records import Commit, ErrorRecord

SAMPLE = Path(__file__).parents[2] / "samples" / "journal" / "v1"


@pytest.fixture
def sample(tmp_path):
    return shutil.copytree(SAMPLE, tmp_path / "a name with ?#%41")


def test_a_saved_attempt_reads_back_before_any_sync(tmp_path):
    with Archive(str(tmp_path), "map", writable=True) as archive:
        for index in range(3):
            archive.save(index, 0, b"%d" % index, None, Commit({}))
        assert (archive.commit(2, 0), archive.log_head(2, 0, "stdout", 9)) == (Commit({}), b"2")


def test_the_sample_journal_still_reads(sample):
    with Archive(str(sample)) as archive:
        assert archive.record(0, 0) == Commit({})
        assert archive.record(1, 0) == ErrorRecord("user", "exit code 3", "no such sample")
        assert archive.record(1, 1) is None
        assert list(archive.log(0, 0, "stdout", start=2)) == [b"llo\n"]
        assert list(archive.log(0, 0, "stderr")) == []


def test_a_reader_creates_nothing_and_sees_what_a_later_writer_saves(tmp_path):
    prefix = tmp_path / "data"
    with Archive(str(prefix)) as reader:
        assert (reader.record(0, 0), list(reader.log(0, 0, "stdout"))) == (None, [])
        assert not prefix.exists()
        with Archive(str(prefix), writable=True) as writer:
            writer.save(0, 0, b"so far", b"")
            assert (reader.record(0, 0), list(reader.log(0, 0, "stdout"))) == (None, [b"so far"])
            writer.save(0, 0, b"so far, so good", b"", Commit({}))
            assert reader.record(0, 0) == Commit({})


def test_wipe_removes_only_that_attempt(tmp_path):
    with Archive(str(tmp_path), writable=True) as archive:
        for attempt in (0, 1):
            archive.save(0, attempt, b"log", b"", Commit({"n": 1}), has_outputs=True)
        archive.wipe(0, 1)
        assert (archive.record(0, 1), list(archive.log(0, 1, "stdout"))) == (None, [])
        assert (archive.record(0, 0), list(archive.log(0, 0, "stdout"))) == (Commit({"n": 1}), [b"log"])


@pytest.mark.parametrize("writable", [False, True])
def test_a_newer_journal_is_refused(sample, writable):
    with contextlib.closing(sqlite3.connect(sample / "journal.sqlite")) as db:
        db.execute("PRAGMA user_version = 2")
    with (
        pytest.raises(ValueError, match="upgrade arraynode"),
        Archive(str(sample), writable=writable) as archive,
    ):
        archive.record(0, 0)


@pytest.mark.parametrize("writable", [False, True])
@pytest.mark.parametrize("damage", [lambda data: b"x" * len(data), lambda data: data[: len(data) // 2]])
def test_a_damaged_journal_is_named(sample, writable, damage):
    path = sample / "journal.sqlite"
    path.write_bytes(damage(path.read_bytes()))
    with (
        pytest.raises(ValueError, match="sqlite is damaged"),
        Archive(str(sample), writable=writable) as archive,
    ):
        archive.record(0, 0)
